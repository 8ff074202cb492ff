ehat average: --last --output_dir --overwrite
ehat check: --backend
ehat compress: --data --output_dir --minutes --seed --overwrite --speedup --latency_ms --max_drop --runtime --quantize --batch_size --length --num_beams --any_shape --size_mb --trim_vocabulary --serve_on --validation_file --text_columns --label_column --label_columns --labels --skip_labels --problem_type --candidate_labels --hypothesis_template --prefix --source_lang --target_lang --task --tokenizer_name --max_seq_length --cpu --config --configs --sub_configs --backend
ehat eval: --subnet --config --configs --sub_configs --backend --data_dir --validation_file --text_columns --label_column --label_columns --labels --skip_labels --assin_target --doc_stride --query_prompt --document_prompt --prompt_name --source_model --candidates --prefix --source_lang --target_lang --split --task --space --tokenizer_name --max_seq_length --mlm_probability --per_gpu_eval_batch_size --mixed_precision --cpu --samples --output --flops_length --num_beams --max_new_tokens --min_new_tokens --length_penalty --do_sample --temperature --top_k --top_p --repetition_penalty --no_repeat_ngram_size
ehat export: --output_dir --onnx --quantize --gguf --refit --overwrite --subnet --config --configs --sub_configs --backend --data_dir --train_file --text_columns --label_column --labels --assin_target --doc_stride --query_prompt --document_prompt --prompt_name --prefix --source_lang --target_lang --task --space --tokenizer_name --max_seq_length
ehat generate: --input --output --json --chat --seed --subnet --config --configs --sub_configs --backend --data_dir --prefix --source_lang --target_lang --task --space --tokenizer_name --max_seq_length --per_gpu_eval_batch_size --mixed_precision --cpu --num_beams --max_new_tokens --min_new_tokens --length_penalty --do_sample --temperature --top_k --top_p --repetition_penalty --no_repeat_ngram_size
ehat predict: --subnet --config --configs --sub_configs --backend --data_dir --text_columns --labels --assin_target --doc_stride --query_prompt --document_prompt --prompt_name --prefix --source_lang --target_lang --task --space --tokenizer_name --max_seq_length --per_gpu_eval_batch_size --mixed_precision --cpu --input --output
ehat profile: --output --overwrite --subnet_files --seed --task --space --cpu --config --configs --sub_configs --backend --runtime --batch_size --length --new_tokens --num_beams --dtype --threads --samples --repeats --vocab_size --data_dir --prefix --source_lang --target_lang --arch --encoder_embed_dim --decoder_embed_dim --encoder_ffn_embed_dim --decoder_ffn_embed_dim --encoder_attention_heads --decoder_attention_heads --encoder_layers --decoder_layers --qkv_dim --encoder_normalize_before --decoder_normalize_before --share_all_embeddings --share_decoder_input_output_embed --activation_fn --max_source_positions --max_target_positions --dropout --attention_dropout --activation_dropout --label_smoothing --encoder_learned_pos --decoder_learned_pos --no_token_positional_embeddings --adaptive_softmax_cutoff --adaptive_input --vocab_original_scaling --encoder_self_attention_heads_choice --encoder_ffn_embed_dim_choice --decoder_self_attention_heads_choice --decoder_ffn_embed_dim_choice --decoder_ende_attention_heads_choice --decoder_arbitrary_ende_attn_choice --encoder_embed_choice --encoder_layer_num_choice --decoder_embed_choice --decoder_layer_num_choice
ehat search: --output_dir --profile --resume --overwrite --latency_ms --max_parameters --max_flops --strategy --fitness --evo_iter --population_size --parent_size --mutation_size --crossover_size --mutation_prob --seed --runtime --batch_size --length --new_tokens --num_beams --dtype --threads --samples --repeats --config --configs --sub_configs --backend --data_dir --validation_file --text_columns --label_column --label_columns --labels --skip_labels --assin_target --doc_stride --query_prompt --document_prompt --prompt_name --source_model --candidates --prefix --source_lang --target_lang --split --task --space --tokenizer_name --max_seq_length --mlm_probability --per_gpu_eval_batch_size --mixed_precision --cpu --encoder_self_attention_heads_choice --encoder_ffn_embed_dim_choice --decoder_self_attention_heads_choice --decoder_ffn_embed_dim_choice --decoder_ende_attention_heads_choice --decoder_arbitrary_ende_attn_choice --encoder_embed_choice --encoder_layer_num_choice --decoder_embed_choice --decoder_layer_num_choice --restore_file --write_config_path --ckpt_path
ehat sort: --output_dir --sequences --untie_head --overwrite --config --configs --sub_configs --backend --data_dir --train_file --text_columns --task --space --tokenizer_name --max_seq_length --cpu
ehat train: --config --configs --sub_configs --backend --task --data_dir --train_file --validation_file --text_columns --label_column --label_columns --labels --skip_labels --problem_type --assin_target --doc_stride --query_prompt --document_prompt --prompt_name --source_model --negatives --candidates --candidate_labels --hypothesis_template --prefix --source_lang --target_lang --vocab_size --split --model_name_or_path --space --tokenizer_name --use_pretrained_supertransformer --limit_subtransformer_choices --subnet --teacher --resume --output_dir --overwrite --seed --num_epochs --max_steps --learning_rate --lr_scheduler_type --warmup_steps --warmup_ratio --warmup_init_lr --final_learning_rate --stop_min_lr --num_cycles --weight_decay --adam_beta1 --adam_beta2 --adam_epsilon --max_grad_norm --max_seq_length --per_gpu_train_batch_size --per_gpu_eval_batch_size --max_tokens --gradient_accumulation_steps --corpus_weights --corpus_order --mlm_probability --sampling --random_subnets --full_size_steps --importance_examples --distill --distill_weight --distill_hidden_weight --distill_temperature --eval_epochs --eval_steps --eval_smallest --eval_random_subtransformers --best_metrics --early_stopping_patience --save_steps --save_total_limit --logging_steps --report_to --gradient_checkpointing --mixed_precision --fp16 --cpu --cuda_graphs --save_hook --finetune_subnets --subnet_files --train_subtransformers_from_scratch --finetune_epochs --arch --encoder_embed_dim --decoder_embed_dim --encoder_ffn_embed_dim --decoder_ffn_embed_dim --encoder_attention_heads --decoder_attention_heads --encoder_layers --decoder_layers --qkv_dim --encoder_normalize_before --decoder_normalize_before --share_all_embeddings --share_decoder_input_output_embed --activation_fn --max_source_positions --max_target_positions --dropout --attention_dropout --activation_dropout --label_smoothing --encoder_learned_pos --decoder_learned_pos --no_token_positional_embeddings --adaptive_softmax_cutoff --adaptive_input --vocab_original_scaling --encoder_self_attention_heads_choice --encoder_ffn_embed_dim_choice --decoder_self_attention_heads_choice --decoder_ffn_embed_dim_choice --decoder_ende_attention_heads_choice --decoder_arbitrary_ende_attn_choice --encoder_embed_choice --encoder_layer_num_choice --decoder_embed_choice --decoder_layer_num_choice --train_subtransformer --save_dir --max_sentences --update_freq --max_epoch --max_update --warmup_updates --lr_scheduler --min_lr --clip_norm --adam_betas --adam_eps --relu_dropout --keep_last_epochs --validate_interval --save_interval_updates --log_interval --optimizer --criterion --lr --max_lr --encoder_self_attention_heads_all_subtransformer --encoder_ffn_embed_dim_all_subtransformer --decoder_self_attention_heads_all_subtransformer --decoder_ffn_embed_dim_all_subtransformer --decoder_ende_attention_heads_all_subtransformer --decoder_arbitrary_ende_attn_all_subtransformer --encoder_embed_dim_subtransformer --encoder_layer_num_subtransformer --decoder_embed_dim_subtransformer --decoder_layer_num_subtransformer
ehat tune: --limit_s --output
ehat.Comparison: '*finetune_subnets *subnet_files *train_subtransformers_from_scratch *finetune_epochs'
ehat.GenerationSettings: '*max_new_tokens *min_new_tokens *num_beams *num_return_sequences *length_penalty *do_sample *temperature *top_k *top_p *repetition_penalty *no_repeat_ngram_size'
ehat.GroupedSpace: hidden_sizes key_heads group_sizes ffn_sizes num_layers head_size layer_order
ehat.GroupedSpace.largest: ''
ehat.GroupedSpace.sample: rng
ehat.GroupedSpace.sample_distinct: count seed
ehat.GroupedSpace.save: path
ehat.GroupedSpace.size: ''
ehat.GroupedSpace.smallest: ''
ehat.GroupedSpace.subnet: hidden layers
ehat.GroupedSpace.to_dict: ''
ehat.InputError: ''
ehat.Limits: '*latency_ms *max_parameters *max_flops'
ehat.RunOptions: '*data_dir *train_file *validation_file *text_columns *label_column *label_columns *labels *skip_labels *problem_type *assin_target *doc_stride *query_prompt *document_prompt *prompt_name *source_model *negatives *candidates *candidate_labels *hypothesis_template *prefix *source_lang *target_lang *vocab_size *split *task *space *tokenizer_name *max_seq_length *mlm_probability *per_gpu_eval_batch_size *mixed_precision *cpu'
ehat.SearchSettings: '*strategy *fitness *evo_iter *population_size *parent_size *mutation_size *crossover_size *mutation_prob *seed'
ehat.SearchSpace: hidden_sizes num_heads ffn_sizes num_layers head_size layer_order resolutions
ehat.SearchSpace.largest: ''
ehat.SearchSpace.load: name_or_path supernet
ehat.SearchSpace.of: subnets
ehat.SearchSpace.sample: rng
ehat.SearchSpace.sample_distinct: count seed
ehat.SearchSpace.save: path
ehat.SearchSpace.size: ''
ehat.SearchSpace.smallest: ''
ehat.SearchSpace.to_dict: ''
ehat.Subnet: hidden_size num_heads ffn_sizes head_sizes layers key_heads resolution
ehat.Subnet.only_layers: layers
ehat.Subnet.save: path
ehat.Subnet.to_dict: ''
ehat.SubnetError: ''
ehat.SupernetForCausalLM: config
ehat.SupernetForCausalLM.count_flops: subnet length output_layer
ehat.SupernetForCausalLM.count_parameters: subnet embeddings
ehat.SupernetForCausalLM.forward: input_ids attention_mask token_type_ids *position_ids *inputs_embeds *labels *subnet *output_logits *output_hidden_states *return_dict
ehat.SupernetForCausalLM.from_pretrained: pretrained_model_name_or_path *kwargs
ehat.SupernetForCausalLM.full_subnet: ''
ehat.SupernetForCausalLM.generate: input_ids attention_mask *subnet *eos_token_id *pad_token_id *return_dict_in_generate *settings
ehat.SupernetForCausalLM.get_active_subnet: subnet
ehat.SupernetForCausalLM.load_space: name_or_path
ehat.SupernetForCausalLM.save_pretrained: save_directory *kwargs
ehat.SupernetForCausalLM.set_sample_config: subnet
ehat.SupernetForClassificationAndRegression: config
ehat.SupernetForClassificationAndRegression.count_flops: subnet length output_layer
ehat.SupernetForClassificationAndRegression.count_parameters: subnet embeddings
ehat.SupernetForClassificationAndRegression.forward: input_ids attention_mask token_type_ids *position_ids *inputs_embeds *labels *subnet *output_hidden_states *return_dict
ehat.SupernetForClassificationAndRegression.from_pretrained: pretrained_model_name_or_path *kwargs
ehat.SupernetForClassificationAndRegression.full_subnet: ''
ehat.SupernetForClassificationAndRegression.get_active_subnet: subnet
ehat.SupernetForClassificationAndRegression.load_space: name_or_path
ehat.SupernetForClassificationAndRegression.save_pretrained: save_directory *kwargs
ehat.SupernetForClassificationAndRegression.set_sample_config: subnet
ehat.SupernetForEmbedding: config
ehat.SupernetForEmbedding.count_flops: subnet length output_layer
ehat.SupernetForEmbedding.count_parameters: subnet embeddings
ehat.SupernetForEmbedding.encode: texts tokenizer *subnet *prompt_name *batch_tokens
ehat.SupernetForEmbedding.forward: input_ids attention_mask token_type_ids *position_ids *inputs_embeds *pair_input_ids *pair_attention_mask *labels *subnet *output_hidden_states *return_dict
ehat.SupernetForEmbedding.from_pretrained: pretrained_model_name_or_path *kwargs
ehat.SupernetForEmbedding.full_subnet: ''
ehat.SupernetForEmbedding.get_active_subnet: subnet
ehat.SupernetForEmbedding.load_space: name_or_path
ehat.SupernetForEmbedding.save_pretrained: save_directory *kwargs
ehat.SupernetForEmbedding.set_sample_config: subnet
ehat.SupernetForImageClassification: config
ehat.SupernetForImageClassification.count_flops: subnet length output_layer
ehat.SupernetForImageClassification.count_parameters: subnet embeddings
ehat.SupernetForImageClassification.forward: pixel_values labels *subnet *output_hidden_states *return_dict
ehat.SupernetForImageClassification.from_pretrained: pretrained_model_name_or_path *kwargs
ehat.SupernetForImageClassification.full_subnet: ''
ehat.SupernetForImageClassification.get_active_subnet: subnet
ehat.SupernetForImageClassification.load_space: name_or_path
ehat.SupernetForImageClassification.save_pretrained: save_directory *kwargs
ehat.SupernetForImageClassification.set_sample_config: subnet
ehat.SupernetForImageEmbedding: config
ehat.SupernetForImageEmbedding.count_flops: subnet length output_layer
ehat.SupernetForImageEmbedding.count_parameters: subnet embeddings
ehat.SupernetForImageEmbedding.forward: pixel_values *subnet *output_hidden_states *return_dict
ehat.SupernetForImageEmbedding.from_pretrained: pretrained_model_name_or_path *kwargs
ehat.SupernetForImageEmbedding.full_subnet: ''
ehat.SupernetForImageEmbedding.get_active_subnet: subnet
ehat.SupernetForImageEmbedding.load_space: name_or_path
ehat.SupernetForImageEmbedding.save_pretrained: save_directory *kwargs
ehat.SupernetForImageEmbedding.set_sample_config: subnet
ehat.SupernetForMaskedLM: config
ehat.SupernetForMaskedLM.count_flops: subnet length output_layer
ehat.SupernetForMaskedLM.count_parameters: subnet embeddings
ehat.SupernetForMaskedLM.forward: input_ids attention_mask token_type_ids *position_ids *inputs_embeds *labels *subnet *output_logits *output_hidden_states *return_dict
ehat.SupernetForMaskedLM.from_pretrained: pretrained_model_name_or_path *kwargs
ehat.SupernetForMaskedLM.full_subnet: ''
ehat.SupernetForMaskedLM.get_active_subnet: subnet
ehat.SupernetForMaskedLM.load_space: name_or_path
ehat.SupernetForMaskedLM.save_pretrained: save_directory *kwargs
ehat.SupernetForMaskedLM.set_sample_config: subnet
ehat.SupernetForQuestionAnswering: config
ehat.SupernetForQuestionAnswering.count_flops: subnet length output_layer
ehat.SupernetForQuestionAnswering.count_parameters: subnet embeddings
ehat.SupernetForQuestionAnswering.forward: input_ids attention_mask token_type_ids *position_ids *inputs_embeds *start_positions *end_positions *subnet *output_hidden_states *return_dict
ehat.SupernetForQuestionAnswering.from_pretrained: pretrained_model_name_or_path *kwargs
ehat.SupernetForQuestionAnswering.full_subnet: ''
ehat.SupernetForQuestionAnswering.get_active_subnet: subnet
ehat.SupernetForQuestionAnswering.load_space: name_or_path
ehat.SupernetForQuestionAnswering.save_pretrained: save_directory *kwargs
ehat.SupernetForQuestionAnswering.set_sample_config: subnet
ehat.SupernetForSeq2SeqLM: config
ehat.SupernetForSeq2SeqLM.count_flops: subnet length output_layer
ehat.SupernetForSeq2SeqLM.count_parameters: subnet embeddings
ehat.SupernetForSeq2SeqLM.forward: input_ids attention_mask decoder_input_ids decoder_attention_mask *labels *subnet *output_logits *output_hidden_states *return_dict
ehat.SupernetForSeq2SeqLM.from_pretrained: pretrained_model_name_or_path *kwargs
ehat.SupernetForSeq2SeqLM.full_subnet: ''
ehat.SupernetForSeq2SeqLM.generate: input_ids attention_mask *subnet *eos_token_id *pad_token_id *return_dict_in_generate *settings
ehat.SupernetForSeq2SeqLM.get_active_subnet: subnet
ehat.SupernetForSeq2SeqLM.load_space: name_or_path
ehat.SupernetForSeq2SeqLM.save_pretrained: save_directory *kwargs
ehat.SupernetForSeq2SeqLM.set_sample_config: subnet
ehat.SupernetForSequenceClassification: config
ehat.SupernetForSequenceClassification.count_flops: subnet length output_layer
ehat.SupernetForSequenceClassification.count_parameters: subnet embeddings
ehat.SupernetForSequenceClassification.forward: input_ids attention_mask token_type_ids *position_ids *inputs_embeds *labels *subnet *output_hidden_states *return_dict
ehat.SupernetForSequenceClassification.from_pretrained: pretrained_model_name_or_path *kwargs
ehat.SupernetForSequenceClassification.full_subnet: ''
ehat.SupernetForSequenceClassification.get_active_subnet: subnet
ehat.SupernetForSequenceClassification.load_space: name_or_path
ehat.SupernetForSequenceClassification.save_pretrained: save_directory *kwargs
ehat.SupernetForSequenceClassification.set_sample_config: subnet
ehat.SupernetForTokenClassification: config
ehat.SupernetForTokenClassification.count_flops: subnet length output_layer
ehat.SupernetForTokenClassification.count_parameters: subnet embeddings
ehat.SupernetForTokenClassification.forward: input_ids attention_mask token_type_ids *position_ids *inputs_embeds *labels *subnet *output_logits *output_hidden_states *return_dict
ehat.SupernetForTokenClassification.from_pretrained: pretrained_model_name_or_path *kwargs
ehat.SupernetForTokenClassification.full_subnet: ''
ehat.SupernetForTokenClassification.get_active_subnet: subnet
ehat.SupernetForTokenClassification.load_space: name_or_path
ehat.SupernetForTokenClassification.save_pretrained: save_directory *kwargs
ehat.SupernetForTokenClassification.set_sample_config: subnet
ehat.SupernetForTranslation: config
ehat.SupernetForTranslation.count_flops: subnet length output_layer
ehat.SupernetForTranslation.count_parameters: subnet embeddings
ehat.SupernetForTranslation.forward: input_ids attention_mask decoder_input_ids decoder_attention_mask *labels *subnet *output_logits *output_hidden_states *return_dict
ehat.SupernetForTranslation.from_hat_checkpoint: path
ehat.SupernetForTranslation.from_hat_config: path *vocab_size *source_vocab_size
ehat.SupernetForTranslation.from_pretrained: pretrained_model_name_or_path *kwargs
ehat.SupernetForTranslation.full_subnet: ''
ehat.SupernetForTranslation.generate: input_ids attention_mask *subnet *eos_token_id *pad_token_id *return_dict_in_generate *settings
ehat.SupernetForTranslation.get_active_subnet: subnet
ehat.SupernetForTranslation.load_space: name_or_path
ehat.SupernetForTranslation.save_pretrained: save_directory *kwargs
ehat.SupernetForTranslation.set_sample_config: subnet
ehat.SupernetModel: config
ehat.SupernetModel.count_flops: subnet length output_layer
ehat.SupernetModel.count_parameters: subnet embeddings
ehat.SupernetModel.forward: input_ids attention_mask token_type_ids *position_ids *inputs_embeds *subnet *output_hidden_states *return_dict
ehat.SupernetModel.from_pretrained: pretrained_model_name_or_path *kwargs
ehat.SupernetModel.full_subnet: ''
ehat.SupernetModel.get_active_subnet: subnet
ehat.SupernetModel.load_space: name_or_path
ehat.SupernetModel.save_pretrained: save_directory *kwargs
ehat.SupernetModel.set_sample_config: subnet
ehat.Target: '*speedup *latency_ms *max_drop *runtime *quantize *batch_size *length *num_beams *any_shape *size_mb *trim_vocabulary *serve_on'
ehat.TextBlocks: path tokenizer length column
ehat.TimingOptions: '*runtime *batch_size *length *new_tokens *num_beams *dtype *threads *samples *repeats'
ehat.TrainStep: model optimizer space *autocast *max_grad_norm *accumulation_steps *cuda_graphs *accelerator
ehat.TrainStep.has_updated: ''
ehat.Trainer: model config train_data eval_data *space *metrics *tokenizer *teacher *on_save *notes
ehat.Trainer.compare_subnets: subnets *finetune *untrained *epochs
ehat.Trainer.evaluate: subnet
ehat.Trainer.is_main_process: ''
ehat.Trainer.train: ''
ehat.TrainingConfig: '*output_dir *overwrite *resume *seed *num_epochs *max_steps *learning_rate *lr_scheduler_type *warmup_steps *warmup_ratio *warmup_init_lr *final_learning_rate *stop_min_lr *num_cycles *weight_decay *adam_beta1 *adam_beta2 *adam_epsilon *max_grad_norm *max_seq_length *per_gpu_train_batch_size *per_gpu_eval_batch_size *max_tokens *gradient_accumulation_steps *corpus_weights *corpus_order *mlm_probability *sampling *random_subnets *full_size_steps *importance_examples *distill *distill_weight *distill_hidden_weight *distill_temperature *eval_epochs *eval_steps *eval_smallest *eval_random_subtransformers *best_metrics *early_stopping_patience *save_steps *save_total_limit *logging_steps *report_to *gradient_checkpointing *mixed_precision *fp16 *cpu *cuda_graphs'
ehat.TranslationSpace: '*encoder_widths *encoder_layers *encoder_heads *encoder_ffn_sizes *decoder_widths *decoder_layers *decoder_heads *decoder_ffn_sizes *cross_heads *attended_layers'
ehat.TranslationSpace.largest: ''
ehat.TranslationSpace.sample: rng
ehat.TranslationSpace.sample_distinct: count seed
ehat.TranslationSpace.save: path
ehat.TranslationSpace.size: ''
ehat.TranslationSpace.smallest: ''
ehat.TranslationSpace.to_dict: ''
ehat.TranslationSubnet: '*encoder_width *encoder_heads *encoder_ffn_sizes *decoder_width *decoder_heads *decoder_ffn_sizes *cross_heads *attended_layers *kept_encoder_layers *kept_decoder_layers'
ehat.TranslationSubnet.only_layers: encoder decoder
ehat.TranslationSubnet.save: path
ehat.TranslationSubnet.to_dict: ''
ehat.compress: source data output_dir target options *minutes *seed *overwrite
ehat.evaluate: source options *subnets *decoding *flops_length
ehat.export: source output_dir options *subnet *onnx *overwrite *gguf *refit *quantize
ehat.load_subnet: path
ehat.predict: source rows options *subnet
ehat.profile: source output options timing *subnets *seed *overwrite
ehat.search: source output_dir options limits settings timing *profile *resume *overwrite *write_config_path
ehat.sort: source output_dir options *sequences *untie_head *overwrite
ehat.train: source options config *teacher *pretrained *architecture *comparison *on_save
ehat_kernels.AddNorm: weight bias eps dropout
ehat_kernels.BackendError: ''
ehat_kernels.Offsets: lengths device
ehat_kernels.PreNorm: weight eps is_rms full_width
ehat_kernels.Size: value capacity multiple
ehat_kernels.SlicedAdamW: params lr betas eps weight_decay *active_only
ehat_kernels.SlicedEmbedding: '*args *kwargs'
ehat_kernels.SlicedEmbedding.forward: input width *options
ehat_kernels.SlicedLayerNorm: '*args *kwargs'
ehat_kernels.SlicedLayerNorm.forward: input *dropout *options
ehat_kernels.SlicedLinear: in_features out_features bias device dtype
ehat_kernels.SlicedLinear.forward: input out_features *options
ehat_kernels.SlicedMultiheadAttention: '*args *kwargs'
ehat_kernels.SlicedMultiheadAttention.forward: query key value key_padding_mask need_weights attn_mask average_attn_weights is_causal *num_heads *head_size
ehat_kernels.SlicedRMSNorm: '*args *kwargs'
ehat_kernels.SlicedRMSNorm.forward: x *options
ehat_kernels.Teacher: x weight bias in_features share temperature
ehat_kernels.active_backend: device *resolve
ehat_kernels.attention: q k v num_heads *head_size *width *offsets *key_offsets *key_length *key_mask *causal *window *scale *dropout *rows *bias *relative_bias *num_key_heads
ehat_kernels.dropout: x rate
ehat_kernels.rotary: x turns *width *rows
ehat_kernels.sliced_cross_entropy: x weight bias labels *label_smoothing *reduction *in_features *rows *teacher
ehat_kernels.sliced_embedding: ids weight width *padding_idx *rows
ehat_kernels.sliced_feed_forward: x weights biases ffn_size *activation *add_norm *width *rows
ehat_kernels.sliced_gated_feed_forward: x weights biases ffn_size *activation *pre_norm *width *rows
ehat_kernels.sliced_layer_norm: x weight bias eps *residual *dropout *width *rows
ehat_kernels.sliced_linear: x weight bias out_features *activation *in_features *rows
ehat_kernels.sliced_multi_head_attention: x weights biases num_heads *memory *head_size *attention_width *offsets *key_offsets *key_mask *causal *window *scale *dropout *add_norm *width *rows *memory_width *memory_rows
ehat_kernels.sliced_qkv: x weights biases out_features *in_features *rows
ehat_kernels.sliced_rms_norm: x weight eps *full_width *width *rows
ehat_kernels.sliced_rotary_attention: x weights biases num_heads num_key_heads *turns *offsets *key_mask *causal *window *dropout *pre_norm *width *rows
ehat_kernels.to_plain: model *args *kwargs
ehat_kernels.use_backend: name
