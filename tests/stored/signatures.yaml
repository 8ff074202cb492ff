ehat.Comparison: ['* finetune_subnets=0', '* subnet_files=()', '* train_subtransformers_from_scratch=False',
  '* finetune_epochs=None']
ehat.GenerationSettings: ['* max_new_tokens=None', '* min_new_tokens=0', '* num_beams=1', '*
    num_return_sequences=1', '* length_penalty=1.0', '* do_sample=False', '* temperature=1.0',
  '* top_k=0', '* top_p=1.0', '* repetition_penalty=1.0']
ehat.GroupedSpace: [hidden_sizes, key_heads, group_sizes, ffn_sizes, num_layers, head_size,
  layer_order=None]
ehat.GroupedSpace.largest: []
ehat.GroupedSpace.sample: [rng]
ehat.GroupedSpace.sample_distinct: [count, seed]
ehat.GroupedSpace.save: [path]
ehat.GroupedSpace.size: []
ehat.GroupedSpace.smallest: []
ehat.GroupedSpace.subnet: [hidden, layers]
ehat.GroupedSpace.to_dict: []
ehat.InputError: []
ehat.Limits: ['* latency_ms=None', '* max_parameters=None', '* max_flops=None']
ehat.RunOptions: ['* data_dir=None', '* train_file=()', '* validation_file=None', '* text_columns=()',
  '* label_column=''label''', '* label_columns=()', '* labels=()', '* skip_labels=()', '* problem_type=''auto''',
  '* assin_target=''both''', '* doc_stride=128', '* query_prompt=None', '* document_prompt=None',
  '* prompt_name=None', '* source_model=None', '* negatives=3', '* candidates=10', '* source_lang=None',
  '* target_lang=None', '* vocab_size=8000', '* split=''validation''', '* task=None', '* space=None',
  '* tokenizer_name=None', '* max_seq_length=128', '* mlm_probability=0.15', '* per_gpu_eval_batch_size=64',
  '* mixed_precision=None', '* cpu=False']
ehat.SearchSettings: ['* strategy=''evolution''', '* fitness=''loss''', '* evo_iter=30', '*
    population_size=125', '* parent_size=25', '* mutation_size=50', '* crossover_size=50', '*
    mutation_prob=0.3', '* seed=42']
ehat.SearchSpace: [hidden_sizes, num_heads, ffn_sizes, num_layers, head_size=None, layer_order=None]
ehat.SearchSpace.largest: []
ehat.SearchSpace.load: [name_or_path, supernet=None]
ehat.SearchSpace.of: [subnets]
ehat.SearchSpace.sample: [rng]
ehat.SearchSpace.sample_distinct: [count, seed]
ehat.SearchSpace.save: [path]
ehat.SearchSpace.size: []
ehat.SearchSpace.smallest: []
ehat.SearchSpace.to_dict: []
ehat.Subnet: [hidden_size, num_heads, ffn_sizes, head_sizes=None, layers=None, key_heads=None]
ehat.Subnet.save: [path]
ehat.Subnet.to_dict: []
ehat.SubnetError: []
ehat.SupernetForCausalLM: [config]
ehat.SupernetForCausalLM.count_flops: [subnet=None, length=30, output_layer=False]
ehat.SupernetForCausalLM.count_parameters: [subnet=None, embeddings=True]
ehat.SupernetForCausalLM.forward: [input_ids=None, attention_mask=None, token_type_ids=None,
  '* position_ids=None', '* inputs_embeds=None', '* labels=None', '* subnet=None', '* output_logits=None',
  '* output_hidden_states=None', '* return_dict=None']
ehat.SupernetForCausalLM.from_pretrained: [pretrained_model_name_or_path, '**kwargs']
ehat.SupernetForCausalLM.full_subnet: []
ehat.SupernetForCausalLM.generate: [input_ids, attention_mask=None, '* subnet=None', '* eos_token_id=None',
  '* pad_token_id=None', '* return_dict_in_generate=False', '**settings']
ehat.SupernetForCausalLM.get_active_subnet: [subnet=None]
ehat.SupernetForCausalLM.load_space: [name_or_path='default']
ehat.SupernetForCausalLM.save_pretrained: [save_directory, '**kwargs']
ehat.SupernetForCausalLM.set_sample_config: [subnet]
ehat.SupernetForClassificationAndRegression: [config]
ehat.SupernetForClassificationAndRegression.count_flops: [subnet=None, length=30, output_layer=False]
ehat.SupernetForClassificationAndRegression.count_parameters: [subnet=None, embeddings=True]
ehat.SupernetForClassificationAndRegression.forward: [input_ids=None, attention_mask=None, token_type_ids=None,
  '* position_ids=None', '* inputs_embeds=None', '* labels=None', '* subnet=None', '* output_hidden_states=None',
  '* return_dict=None']
ehat.SupernetForClassificationAndRegression.from_pretrained: [pretrained_model_name_or_path,
  '**kwargs']
ehat.SupernetForClassificationAndRegression.full_subnet: []
ehat.SupernetForClassificationAndRegression.get_active_subnet: [subnet=None]
ehat.SupernetForClassificationAndRegression.load_space: [name_or_path='default']
ehat.SupernetForClassificationAndRegression.save_pretrained: [save_directory, '**kwargs']
ehat.SupernetForClassificationAndRegression.set_sample_config: [subnet]
ehat.SupernetForEmbedding: [config]
ehat.SupernetForEmbedding.count_flops: [subnet=None, length=30, output_layer=False]
ehat.SupernetForEmbedding.count_parameters: [subnet=None, embeddings=True]
ehat.SupernetForEmbedding.encode: [texts, tokenizer, '* subnet=None', '* prompt_name=None',
  '* batch_tokens=4096']
ehat.SupernetForEmbedding.forward: [input_ids=None, attention_mask=None, token_type_ids=None,
  '* position_ids=None', '* inputs_embeds=None', '* pair_input_ids=None', '* pair_attention_mask=None',
  '* labels=None', '* subnet=None', '* output_hidden_states=None', '* return_dict=None']
ehat.SupernetForEmbedding.from_pretrained: [pretrained_model_name_or_path, '**kwargs']
ehat.SupernetForEmbedding.full_subnet: []
ehat.SupernetForEmbedding.get_active_subnet: [subnet=None]
ehat.SupernetForEmbedding.load_space: [name_or_path='default']
ehat.SupernetForEmbedding.save_pretrained: [save_directory, '**kwargs']
ehat.SupernetForEmbedding.set_sample_config: [subnet]
ehat.SupernetForMaskedLM: [config]
ehat.SupernetForMaskedLM.count_flops: [subnet=None, length=30, output_layer=False]
ehat.SupernetForMaskedLM.count_parameters: [subnet=None, embeddings=True]
ehat.SupernetForMaskedLM.forward: [input_ids=None, attention_mask=None, token_type_ids=None,
  '* position_ids=None', '* inputs_embeds=None', '* labels=None', '* subnet=None', '* output_logits=None',
  '* output_hidden_states=None', '* return_dict=None']
ehat.SupernetForMaskedLM.from_pretrained: [pretrained_model_name_or_path, '**kwargs']
ehat.SupernetForMaskedLM.full_subnet: []
ehat.SupernetForMaskedLM.get_active_subnet: [subnet=None]
ehat.SupernetForMaskedLM.load_space: [name_or_path='default']
ehat.SupernetForMaskedLM.save_pretrained: [save_directory, '**kwargs']
ehat.SupernetForMaskedLM.set_sample_config: [subnet]
ehat.SupernetForQuestionAnswering: [config]
ehat.SupernetForQuestionAnswering.count_flops: [subnet=None, length=30, output_layer=False]
ehat.SupernetForQuestionAnswering.count_parameters: [subnet=None, embeddings=True]
ehat.SupernetForQuestionAnswering.forward: [input_ids=None, attention_mask=None, token_type_ids=None,
  '* position_ids=None', '* inputs_embeds=None', '* start_positions=None', '* end_positions=None',
  '* subnet=None', '* output_hidden_states=None', '* return_dict=None']
ehat.SupernetForQuestionAnswering.from_pretrained: [pretrained_model_name_or_path, '**kwargs']
ehat.SupernetForQuestionAnswering.full_subnet: []
ehat.SupernetForQuestionAnswering.get_active_subnet: [subnet=None]
ehat.SupernetForQuestionAnswering.load_space: [name_or_path='default']
ehat.SupernetForQuestionAnswering.save_pretrained: [save_directory, '**kwargs']
ehat.SupernetForQuestionAnswering.set_sample_config: [subnet]
ehat.SupernetForSequenceClassification: [config]
ehat.SupernetForSequenceClassification.count_flops: [subnet=None, length=30, output_layer=False]
ehat.SupernetForSequenceClassification.count_parameters: [subnet=None, embeddings=True]
ehat.SupernetForSequenceClassification.forward: [input_ids=None, attention_mask=None, token_type_ids=None,
  '* position_ids=None', '* inputs_embeds=None', '* labels=None', '* subnet=None', '* output_hidden_states=None',
  '* return_dict=None']
ehat.SupernetForSequenceClassification.from_pretrained: [pretrained_model_name_or_path, '**kwargs']
ehat.SupernetForSequenceClassification.full_subnet: []
ehat.SupernetForSequenceClassification.get_active_subnet: [subnet=None]
ehat.SupernetForSequenceClassification.load_space: [name_or_path='default']
ehat.SupernetForSequenceClassification.save_pretrained: [save_directory, '**kwargs']
ehat.SupernetForSequenceClassification.set_sample_config: [subnet]
ehat.SupernetForTokenClassification: [config]
ehat.SupernetForTokenClassification.count_flops: [subnet=None, length=30, output_layer=False]
ehat.SupernetForTokenClassification.count_parameters: [subnet=None, embeddings=True]
ehat.SupernetForTokenClassification.forward: [input_ids=None, attention_mask=None, token_type_ids=None,
  '* position_ids=None', '* inputs_embeds=None', '* labels=None', '* subnet=None', '* output_logits=None',
  '* output_hidden_states=None', '* return_dict=None']
ehat.SupernetForTokenClassification.from_pretrained: [pretrained_model_name_or_path, '**kwargs']
ehat.SupernetForTokenClassification.full_subnet: []
ehat.SupernetForTokenClassification.get_active_subnet: [subnet=None]
ehat.SupernetForTokenClassification.load_space: [name_or_path='default']
ehat.SupernetForTokenClassification.save_pretrained: [save_directory, '**kwargs']
ehat.SupernetForTokenClassification.set_sample_config: [subnet]
ehat.SupernetForTranslation: [config]
ehat.SupernetForTranslation.count_flops: [subnet=None, length=30, output_layer=False]
ehat.SupernetForTranslation.count_parameters: [subnet=None, embeddings=True]
ehat.SupernetForTranslation.forward: [input_ids, attention_mask=None, decoder_input_ids=None,
  decoder_attention_mask=None, '* labels=None', '* subnet=None', '* output_logits=None', '*
    output_hidden_states=None', '* return_dict=None']
ehat.SupernetForTranslation.from_hat_checkpoint: [path]
ehat.SupernetForTranslation.from_hat_config: [path, '* vocab_size', '* source_vocab_size=None']
ehat.SupernetForTranslation.from_pretrained: [pretrained_model_name_or_path, '**kwargs']
ehat.SupernetForTranslation.full_subnet: []
ehat.SupernetForTranslation.generate: [input_ids, attention_mask=None, '* subnet=None', '* eos_token_id=None',
  '* pad_token_id=None', '* return_dict_in_generate=False', '**settings']
ehat.SupernetForTranslation.get_active_subnet: [subnet=None]
ehat.SupernetForTranslation.load_space: [name_or_path='default']
ehat.SupernetForTranslation.save_pretrained: [save_directory, '**kwargs']
ehat.SupernetForTranslation.set_sample_config: [subnet]
ehat.SupernetModel: [config]
ehat.SupernetModel.count_flops: [subnet=None, length=30, output_layer=False]
ehat.SupernetModel.count_parameters: [subnet=None, embeddings=True]
ehat.SupernetModel.forward: [input_ids=None, attention_mask=None, token_type_ids=None, '* position_ids=None',
  '* inputs_embeds=None', '* subnet=None', '* output_hidden_states=None', '* return_dict=None']
ehat.SupernetModel.from_pretrained: [pretrained_model_name_or_path, '**kwargs']
ehat.SupernetModel.full_subnet: []
ehat.SupernetModel.get_active_subnet: [subnet=None]
ehat.SupernetModel.load_space: [name_or_path='default']
ehat.SupernetModel.save_pretrained: [save_directory, '**kwargs']
ehat.SupernetModel.set_sample_config: [subnet]
ehat.Target: ['* speedup=None', '* latency_ms=None', '* max_drop=None', '* runtime=None', '*
    quantize=None', '* batch_size=1', '* length=None', '* any_shape=None', '* size_mb=None',
  '* trim_vocabulary=False', '* serve_on=None']
ehat.TextBlocks: [path, tokenizer, length, column=None]
ehat.TimingOptions: ['* runtime=''torch''', '* batch_size=1', '* length=None', '* new_tokens=None',
  '* num_beams=None', '* dtype=''fp32''', '* threads=None', '* samples=100', '* repeats=21']
ehat.TrainStep: [model, optimizer, space='default', '* autocast=None', '* max_grad_norm=0.0',
  '* accumulation_steps=1', '* cuda_graphs=True', '* accelerator=None']
ehat.TrainStep.has_updated: []
ehat.Trainer: [model, config, train_data, eval_data, '* space=''default''', '* metrics=None',
  '* tokenizer=None', '* teacher=None', '* on_save=None', '* notes=None']
ehat.Trainer.compare_subnets: [subnets, '* finetune=True', '* untrained=None', '* epochs=None']
ehat.Trainer.evaluate: [subnet=None]
ehat.Trainer.is_main_process: []
ehat.Trainer.train: []
ehat.TrainingConfig: ['* output_dir=''checkpoints''', '* overwrite=False', '* resume=None',
  '* seed=42', '* num_epochs=5.0', '* max_steps=0', '* learning_rate=2e-05', '* lr_scheduler_type=''linear''',
  '* warmup_steps=100', '* warmup_ratio=None', '* warmup_init_lr=0.0', '* final_learning_rate=0.0',
  '* stop_min_lr=0.0', '* num_cycles=2', '* weight_decay=0.0', '* adam_beta1=0.9', '* adam_beta2=0.999',
  '* adam_epsilon=1e-06', '* max_grad_norm=0.0', '* max_seq_length=128', '* per_gpu_train_batch_size=32',
  '* per_gpu_eval_batch_size=64', '* max_tokens=0', '* gradient_accumulation_steps=1', '* corpus_weights=()',
  '* corpus_order=''mixed''', '* mlm_probability=0.15', '* sampling=''uniform''', '* random_subnets=1',
  '* full_size_steps=0', '* importance_examples=0', '* distill=False', '* distill_weight=0.5',
  '* distill_hidden_weight=1.0', '* distill_temperature=1.0', '* eval_epochs=1', '* eval_steps=0',
  '* eval_smallest=False', '* eval_random_subtransformers=False', '* best_metrics=()', '* early_stopping_patience=5',
  '* save_steps=0', '* save_total_limit=0', '* logging_steps=10', '* report_to=()', '* gradient_checkpointing=False',
  '* mixed_precision=''auto''', '* fp16=True', '* cpu=False', '* cuda_graphs=True']
ehat.TranslationSpace: ['* encoder_widths', '* encoder_layers', '* encoder_heads', '* encoder_ffn_sizes',
  '* decoder_widths', '* decoder_layers', '* decoder_heads', '* decoder_ffn_sizes', '* cross_heads',
  '* attended_layers']
ehat.TranslationSpace.largest: []
ehat.TranslationSpace.sample: [rng]
ehat.TranslationSpace.sample_distinct: [count, seed]
ehat.TranslationSpace.save: [path]
ehat.TranslationSpace.size: []
ehat.TranslationSpace.smallest: []
ehat.TranslationSpace.to_dict: []
ehat.TranslationSubnet: ['* encoder_width', '* encoder_heads', '* encoder_ffn_sizes', '* decoder_width',
  '* decoder_heads', '* decoder_ffn_sizes', '* cross_heads', '* attended_layers']
ehat.TranslationSubnet.save: [path]
ehat.TranslationSubnet.to_dict: []
ehat.compress: [source, data, output_dir, target=None, options=None, '* minutes=20.0', '* seed=42',
  '* overwrite=False']
ehat.evaluate: [source, options=None, '* subnets=(''largest'',)', '* decoding=None', '* flops_length=None']
ehat.export: [source, output_dir, options=None, '* subnet=''largest''', '* onnx=False', '* overwrite=False',
  '* gguf=None', '* refit=0', '* quantize=None']
ehat.load_subnet: [path]
ehat.predict: [source, rows, options=None, '* subnet=''largest''']
ehat.profile: [source, output, options=None, timing=None, '* subnets=()', '* seed=42', '* overwrite=False']
ehat.search: [source, output_dir, options=None, limits=None, settings=None, timing=None, '*
    profile=None', '* resume=False', '* overwrite=False', '* write_config_path=None']
ehat.sort: [source, output_dir, options, '* sequences=256', '* untie_head=False', '* overwrite=False']
ehat.train: [source, options, config=None, '* teacher=None', '* pretrained=None', '* architecture=None',
  '* comparison=None', '* on_save=None']
ehat_kernels.AddNorm: [weight, bias, eps=1e-05, dropout=0.0]
ehat_kernels.BackendError: []
ehat_kernels.Offsets: [lengths, device]
ehat_kernels.PreNorm: [weight, eps=1e-06, is_rms=True, full_width=None]
ehat_kernels.Size: [value, capacity, multiple=1]
ehat_kernels.SlicedAdamW: [params, lr=0.001, 'betas=(0.9, 0.999)', eps=1e-08, weight_decay=0.01,
  '* active_only=False']
ehat_kernels.SlicedEmbedding: ['*args', '**kwargs']
ehat_kernels.SlicedEmbedding.forward: [input, width=None, '**options']
ehat_kernels.SlicedLayerNorm: ['*args', '**kwargs']
ehat_kernels.SlicedLayerNorm.forward: [input, '* dropout=0.0', '**options']
ehat_kernels.SlicedLinear: [in_features, out_features, bias=True, device=None, dtype=None]
ehat_kernels.SlicedLinear.forward: [input, out_features=None, '**options']
ehat_kernels.SlicedMultiheadAttention: ['*args', '**kwargs']
ehat_kernels.SlicedMultiheadAttention.forward: [query, key=None, value=None, key_padding_mask=None,
  need_weights=False, attn_mask=None, average_attn_weights=True, is_causal=False, '* num_heads=None',
  '* head_size=None']
ehat_kernels.SlicedRMSNorm: ['*args', '**kwargs']
ehat_kernels.SlicedRMSNorm.forward: [x, '**options']
ehat_kernels.Teacher: [x, weight, bias=None, in_features=None, share=1.0, temperature=1.0]
ehat_kernels.active_backend: [device, '* resolve=True']
ehat_kernels.attention: [q, k, v, num_heads, '* head_size=None', '* width=None', '* offsets=None',
  '* key_offsets=None', '* key_length=None', '* key_mask=None', '* causal=False', '* window=None',
  '* scale=None', '* dropout=0.0', '* rows=None', '* bias=None', '* relative_bias=None', '*
    num_key_heads=None']
ehat_kernels.dropout: [x, rate]
ehat_kernels.rotary: [x, turns, '* width=None', '* rows=None']
ehat_kernels.sliced_cross_entropy: [x, weight, bias, labels, '* label_smoothing=0.0', '* reduction=''mean''',
  '* in_features=None', '* rows=None', '* teacher=None']
ehat_kernels.sliced_embedding: [ids, weight, width=None, '* padding_idx=None', '* rows=None']
ehat_kernels.sliced_feed_forward: [x, weights, biases=None, ffn_size=None, '* activation=''gelu''',
  '* add_norm=None', '* width=None', '* rows=None']
ehat_kernels.sliced_gated_feed_forward: [x, weights, biases=None, ffn_size=None, '* activation=''silu''',
  '* pre_norm=None', '* width=None', '* rows=None']
ehat_kernels.sliced_layer_norm: [x, weight=None, bias=None, eps=1e-05, '* residual=None', '*
    dropout=0.0', '* width=None', '* rows=None']
ehat_kernels.sliced_linear: [x, weight, bias=None, out_features=None, '* activation=None', '*
    in_features=None', '* rows=None']
ehat_kernels.sliced_multi_head_attention: [x, weights, biases, num_heads, '* memory=None', '*
    head_size=None', '* attention_width=None', '* offsets=None', '* key_offsets=None', '* key_mask=None',
  '* causal=False', '* window=None', '* scale=None', '* dropout=0.0', '* add_norm=None', '*
    width=None', '* rows=None', '* memory_width=None', '* memory_rows=None']
ehat_kernels.sliced_qkv: [x, weights, biases=None, out_features=None, '* in_features=None',
  '* rows=None']
ehat_kernels.sliced_rms_norm: [x, weight=None, eps=1e-06, '* full_width=None', '* width=None',
  '* rows=None']
ehat_kernels.sliced_rotary_attention: [x, weights, biases, num_heads, num_key_heads, '* turns',
  '* offsets', '* key_mask=None', '* causal=False', '* window=None', '* dropout=0.0', '* pre_norm=None',
  '* width=None', '* rows=None']
ehat_kernels.to_plain: [model, '*args', '**kwargs']
ehat_kernels.use_backend: [name]
