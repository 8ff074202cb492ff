# Distils an embedder into its subnets, on plain text. docs/guides/encoders.md explains it.
task: embed
model_name_or_path: sentence-transformers/all-MiniLM-L6-v2
space: stock

num_epochs: 4
learning_rate: 2.0e-4
warmup_steps: 30
max_grad_norm: 1.0

# The model knows its task, so it is sorted at once, and only its own outputs teach.
importance_examples: 512
sampling: sandwich
distill: true
distill_weight: 1.0
distill_hidden_weight: 0.1

eval_smallest: true
