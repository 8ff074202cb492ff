# Teaches a sorted Llama-style model's subnets. docs/guides/llama.md says how to use it.
task: clm
space: stock
distill: true
distill_weight: 1.0
distill_hidden_weight: 0.0 # a few huge activations would drown all others

num_epochs: 1
max_seq_length: 512
per_gpu_train_batch_size: 1
per_gpu_eval_batch_size: 4
learning_rate: 3.0e-4
warmup_ratio: 0.1
adam_epsilon: 1.0e-8
max_grad_norm: 1.0
eval_smallest: true
