# A small translation supernet for Multi30k, German to English. docs/reference/results.md has its scores.
task: translation
source-lang: de
target-lang: en
vocab_size: 6000

encoder-embed-dim: 256
decoder-embed-dim: 256
encoder-ffn-embed-dim: 768
decoder-ffn-embed-dim: 768
encoder-layers: 3
decoder-layers: 3
encoder-attention-heads: 4
decoder-attention-heads: 4
encoder-normalize-before: true
decoder-normalize-before: true
share-all-embeddings: true
dropout: 0.15

encoder-embed-choice: [256, 192]
decoder-embed-choice: [256, 192]
encoder-ffn-embed-dim-choice: [768, 512, 256]
decoder-ffn-embed-dim-choice: [768, 512, 256]
encoder-layer-num-choice: [3]
decoder-layer-num-choice: [3, 2, 1]
encoder-self-attention-heads-choice: [4, 2]
decoder-self-attention-heads-choice: [4, 2]
decoder-ende-attention-heads-choice: [4, 2]
decoder-arbitrary-ende-attn-choice: [-1, 1]

num_epochs: 12
max_tokens: 2048
learning_rate: 2.0e-3
lr_scheduler_type: linear
warmup_steps: 300
weight_decay: 0.01
max_grad_norm: 1.0
mixed_precision: bf16 # on a processor without bf16, pass --mixed_precision no
