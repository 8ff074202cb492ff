# Teaches a reranker's subnets its own scores. docs/guides/encoders.md explains it.
task: rerank
model_name_or_path: cross-encoder/ms-marco-MiniLM-L6-v2
teacher: cross-encoder/ms-marco-MiniLM-L6-v2
space: stock

max_steps: 220
per_gpu_train_batch_size: 8
learning_rate: 1.0e-4
warmup_steps: 10
max_grad_norm: 1.0

importance_examples: 64
sampling: sandwich
distill_weight: 1.0
