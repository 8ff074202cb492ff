"""The time and memory of a training step of Llama-3.2-1B's shape, with random weights, on the CPU.

Usage: python -m tools.large_step [--gradient_checkpointing]
"""

import resource
import sys
import time

import torch
import transformers

import ehat

SHAPE = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
SHAPE |= {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256}

model = ehat.SupernetForCausalLM(transformers.LlamaConfig(**SHAPE, tie_word_embeddings=True))
data = [{"input_ids": ids} for ids in torch.randint(SHAPE["vocab_size"], (2, 512)).tolist()]
config = ehat.TrainingConfig(
    max_seq_length=512,
    per_gpu_train_batch_size=2,
    gradient_checkpointing="--gradient_checkpointing" in sys.argv,
    cpu=True,
)
trainer = ehat.Trainer(model.train(), config, data, data, space="full")
for step in range(2):  # only the second has the moments beside its activations
    start = time.perf_counter()
    trainer._updates.make(step)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(
        f"{model.num_parameters():,} weights: {time.perf_counter() - start:.1f} s, {peak:.1f} GiB"
    )
