# One set of weights for the twelve subnets of the space dynabert. docs/guides/training.md explains it.
task: mrpc
model_name_or_path: bert-base-uncased
space: dynabert

num_epochs: 4
learning_rate: 5.0e-5
warmup_steps: 30
weight_decay: 0.01
max_grad_norm: 1.0
mixed_precision: bf16 # on a processor without bf16, pass --mixed_precision no

# Learn the task at full size, then move the heads and neurons that matter to the front.
full_size_steps: 150
importance_examples: 512

# From there on, the largest subnet teaches the smallest and a random one at each update.
sampling: sandwich
distill: true

eval_smallest: true
