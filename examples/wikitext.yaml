# Makes a supernet of a pretrained GPT. docs/reference/results.md has its perplexities.
task: clm
model_name_or_path: distilbert/distilgpt2
space: dynabert
importance_examples: 64

num_epochs: 1
per_gpu_train_batch_size: 8
per_gpu_eval_batch_size: 16
learning_rate: 3.0e-4
warmup_steps: 20
max_grad_norm: 1.0
mixed_precision: bf16 # on a processor without bf16, pass --mixed_precision no
eval_smallest: true
