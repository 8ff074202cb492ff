# The original scripts' recipe. On MRPC it learns next to nothing: see docs/guides/migration.md.
task: mrpc
model_name_or_path: bert-base-uncased
space: ehat
sampling: uniform

num_epochs: 5
learning_rate: 2.0e-5
warmup_steps: 100
max_grad_norm: 0.0
per_gpu_train_batch_size: 32
max_seq_length: 128
fp16: true
