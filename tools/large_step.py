"""The time and memory of a training step of a 1B model's shape, with random weights, on the CPU.

Usage: python -m tools.large_step [tinyllama | llama-3.2]
"""

import resource
import sys
import time

import torch
import transformers

import ehat

SHAPES = {
    "tinyllama": {"intermediate_size": 5632, "num_hidden_layers": 22, "num_key_value_heads": 4}
    | {"vocab_size": 32000, "tie_word_embeddings": False},
    "llama-3.2": {"intermediate_size": 8192, "num_hidden_layers": 16, "num_key_value_heads": 8}
    | {"vocab_size": 128256, "tie_word_embeddings": True},
}

shape = SHAPES[sys.argv[1] if sys.argv[1:] else "tinyllama"]
model = ehat.SupernetForCausalLM(
    transformers.LlamaConfig(hidden_size=2048, num_attention_heads=32, **shape)
)
data = [{"input_ids": ids} for ids in torch.randint(shape["vocab_size"], (2, 512)).tolist()]
config = ehat.TrainingConfig(max_seq_length=512, per_gpu_train_batch_size=2, cpu=True)
trainer = ehat.Trainer(model.train(), config, data, data, space="full")
for step in range(2):  # only the second has the moments beside its activations
    start = time.perf_counter()
    trainer._updates.make(step)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(
        f"{model.num_parameters():,} weights: {time.perf_counter() - start:.1f} s, {peak:.1f} GiB"
    )
