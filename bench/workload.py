"""The training step that the benchmarks time, on generated batches with MRPC's lengths."""

import random
from contextlib import nullcontext

import numpy as np
import torch
import transformers
from torch.nn.attention import sdpa_kernel

import ehat
import ehat_kernels as ek

from . import baseline

# Percentiles of the token counts of MRPC's training pairs, under bert-base-uncased's tokenizer.
MRPC_LENGTHS = {0: 19, 1: 27, 5: 32, 10: 36, 20: 41, 30: 45, 40: 50, 50: 53, 60: 57, 70: 61}
MRPC_LENGTHS |= {80: 64, 90: 70, 95: 74, 99: 83, 100: 103}


def draw_lengths(rng, count=32):
    percentiles = [100 * rng.random() for _ in range(count)]
    lengths = np.interp(percentiles, list(MRPC_LENGTHS), list(MRPC_LENGTHS.values()))
    return torch.from_numpy(lengths.round()).long()


def padding_mask(lengths):
    return torch.arange(lengths.max()) < lengths[:, None]


def stream(space, steps, vocab_size=30522, seed=0, sequences=32, length=None):
    """A seeded list of (subnet, batch on the CPU). The subnets depend on the seed alone."""
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    items = []
    for _ in range(steps):
        lengths = draw_lengths(rng)
        if sequences != len(lengths):
            lengths = draw_lengths(random.Random(len(items)), sequences)
        lengths = lengths if length is None else torch.full_like(lengths, length)
        mask = padding_mask(lengths).long()
        batch = {
            "input_ids": torch.randint(1, vocab_size, mask.shape, generator=generator) * mask,
            "attention_mask": mask,
            "token_type_ids": (mask.cumsum(1) > lengths[:, None] // 2) * mask,
            "labels": torch.randint(2, lengths.shape, generator=generator),
        }
        items.append((space.sample(rng), batch))
    return items


def examples_of(items):
    return [
        {key: batch[key][row, :length].tolist() for key in ("input_ids", "token_type_ids")}
        | {"labels": int(batch["labels"][row])}
        for _, batch in items
        for row, length in enumerate(batch["attention_mask"].sum(1))
    ]


def useful_flops(subnet, batch):
    """Forward and backward of every layer on every real token, whoever computes them."""
    lengths, hidden = batch["attention_mask"].sum(1), subnet.hidden_size
    tokens, pairs = int(lengths.sum()), int(lengths.square().sum())
    return sum(
        6 * (4 * hidden**2 + 2 * hidden * ffn_size) * tokens + 12 * hidden * pairs
        for ffn_size in subnet.ffn_sizes
    )


class Loop:
    """A plain training loop: the model call, `backward`, the optimizer's step, `zero_grad`."""

    def __init__(self, model, optimizer, dtype):
        self.model, self.optimizer, self.dtype = model.train(), optimizer, dtype
        self.device = next(model.parameters()).device
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=dtype == torch.float16)

    def forward(self, subnet, batch):
        batch = {key: value.to(self.device, non_blocking=True) for key, value in batch.items()}
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            return self.loss(subnet, batch)

    def step(self, subnet, batch):
        self.scaler.scale(self.forward(subnet, batch)).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()


class BaselineLoop(Loop):
    def __init__(self, config, device, dtype, run_layer=baseline.bert_layer):
        model = transformers.BertForSequenceClassification(config).to(device)
        super().__init__(model, torch.optim.AdamW(model.parameters(), 2e-5, fused=True), dtype)
        self.sdpa_order, self.run_layer = None, run_layer

    def loss(self, subnet, batch):
        order = self.sdpa_order
        with sdpa_kernel(order, set_priority=True) if order else nullcontext():
            return baseline.bert_loss(self.model, subnet, **batch, run_layer=self.run_layer)


class EhatLoop(Loop):
    """The `torch` back end keeps the baseline's optimizer, to show the gain of packing alone."""

    def __init__(self, config, device, dtype, backend="auto"):
        model = ehat.SupernetForSequenceClassification(config).to(device)
        if backend == "torch":
            optimizer = torch.optim.AdamW(model.parameters(), 2e-5, fused=True)
        else:
            optimizer = ek.SlicedAdamW(model.parameters(), 2e-5)
        super().__init__(model, optimizer, dtype)
        self.backend = backend

    def loss(self, subnet, batch):
        with ek.use_backend(self.backend):
            return self.model(**batch, subnet=subnet).loss
