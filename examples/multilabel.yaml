# Teaches an encoder several labels for each text. docs/guides/encoders.md explains it.
task: multilabel
model_name_or_path: sentence-transformers/all-MiniLM-L6-v2
space: dynabert

max_steps: 500
learning_rate: 2.0e-4
warmup_steps: 20
max_grad_norm: 1.0

full_size_steps: 250
importance_examples: 512
sampling: sandwich
distill: true
