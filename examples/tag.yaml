# Teaches a tagger new entity types, and then its subnets. docs/guides/encoders.md explains it.
task: tag
model_name_or_path: dslim/bert-base-NER
space: dynabert

max_steps: 200
per_gpu_train_batch_size: 16
learning_rate: 1.0e-4
warmup_steps: 10
max_grad_norm: 1.0

full_size_steps: 90
importance_examples: 128
sampling: sandwich
distill: true
