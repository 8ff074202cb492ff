"""The training step that the benchmarks time, on generated batches with MRPC's lengths."""

import random
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

import ehat
import ehat_kernels as ek
from ehat import graphs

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
        self.sdpa_order = None
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=dtype == torch.float16)

    def to_device(self, batch):
        return {key: value.to(self.device, non_blocking=True) for key, value in batch.items()}

    def forward(self, subnet, batch):
        batch = self.to_device(batch)
        order, is_mixed = self.sdpa_order, self.dtype != torch.float32
        with (
            torch.autocast(self.device.type, self.dtype, is_mixed),
            sdpa_kernel(order, set_priority=True) if order else nullcontext(),
        ):
            return self.loss(subnet, batch)

    def step(self, subnet, batch):
        self.scaler.scale(loss := self.forward(subnet, batch)).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        return loss.detach()


def choose_sdpa(loop, seconds, with_math=True):
    """Gives a baseline whichever order of SDPA's back ends is fastest on its very steps. On long
    sequences, the scores of the unfused one would not fit."""
    fused = [SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.FLASH_ATTENTION]
    orders = [[*fused[first:], *fused[:first], SDPBackend.MATH] for first in range(3)]

    def time(order):
        loop.sdpa_order = order
        return min(seconds() for _ in range(2))

    if with_math:
        orders.append([SDPBackend.MATH])
    loop.sdpa_order = min(orders, key=time)


class BaselineLoop(Loop):
    def __init__(self, config, device, dtype, run_layer=baseline.bert_layer):
        model = transformers.BertForSequenceClassification(config).to(device)
        super().__init__(model, torch.optim.AdamW(model.parameters(), 2e-5, fused=True), dtype)
        self.run_layer = run_layer

    def loss(self, subnet, batch):
        return baseline.bert_loss(self.model, subnet, **batch, run_layer=self.run_layer)


class OwnLoop(Loop):
    def to_device(self, batch):
        """eHAT's models take a batch where it is, on the CPU."""
        return batch


class EhatLoop(OwnLoop):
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


def recorder():
    """Without a GPU, one whose graphs merely run the work again, for a rehearsal."""
    if torch.cuda.is_available():
        return graphs.Recorder(torch.device("cuda", torch.cuda.current_device()))
    return SimpleNamespace(
        warm_up=lambda work: work(), capture=lambda work: work, is_crowded=bool, start_anew=bool
    )


def replayed_step(model, space, dtype, optimizer=None):
    """`ehat.TrainStep` on the replay tier, without a trial. It is on the GPU if there is one."""
    model = model.train().to("cuda" if torch.cuda.is_available() else "cpu")
    optimizer = optimizer or ek.SlicedAdamW(model.parameters(), 2e-5)
    step = ehat.TrainStep(
        model, optimizer, space, autocast=None if dtype == torch.float32 else dtype
    )
    with (
        mock.patch.multiple(graphs, has_graphs=lambda _: True, recorder_on=lambda _: recorder()),
        ek.use_backend(ek.active_backend(model.device)),
    ):
        assert step.take_known_tier().name == "replay"
    return step
