"""Attention's rows: the variants on which a block is checked, and the batches that time it."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backends import reference
from ..backends.interface import AttentionSpec, Bias, Dropout, reaches
from ..backends.triton.attention import blocks, launchers
from ..backends.triton.tables import Candidate
from ..check.masks import kernel_masks
from ..offsets import Offsets
from .case import Case, CaseMaker, Overrides, Row, leading

# A head size that reaches each kind of row, and one that the kernel pads or takes in chunks.
HEAD_SIZES = {
    "head 64": (64, 48),
    "head 128": (128, 96),
    "aligned": (96, 136),
    "any": (45, 135),
    "head 32": (32, 32),
}


class Batch(NamedTuple):
    lengths: Sequence[int]
    heads: int
    is_causal: bool = False


class Variant(NamedTuple):
    """A combination of the options for which Triton compiles attention anew."""

    dtype: torch.dtype = torch.bfloat16
    has_other_size: bool = False
    has_dropout: bool = False
    group: int = 1  # of query heads that share their keys
    window: int | None = None
    is_padded: bool = False  # with a key mask instead of offsets
    has_bias: bool = False


VARIANTS = {
    "plain": Variant(),
    "dropout": Variant(has_dropout=True),
    "grouped fp16 in a window": Variant(torch.float16, has_other_size=True, group=2, window=150),
    "padded": Variant(is_padded=True, has_dropout=True),
    "bias": Variant(has_bias=True),
}
CHECKED = [Batch([391, 0, 5, 128], heads=4), Batch([391, 1, 70], heads=2, is_causal=True)]
TIMED = [Batch([128] * 32, heads=12), Batch([1024] * 4, heads=8, is_causal=True)]
_SPARE_ROWS, _SPARE_HEADS = 9, 8


class Attention(Case):
    """A case of attention's forward pass, and with `is_backward` of the other two as well."""

    def __init__(
        self, kind: str, is_backward: bool, variant: Variant, batch: Batch, device: torch.device
    ) -> None:
        super().__init__(variant.dtype, device)
        size, heads, group = HEAD_SIZES[kind][variant.has_other_size], batch.heads, variant.group
        self.batch, self.is_backward = batch, is_backward
        most_heads, offsets, key_mask = heads + _SPARE_HEADS, None, None
        if variant.is_padded:
            sequences, rows = len(batch.lengths), max(batch.lengths)
            most_rows, lengths = rows, torch.tensor(batch.lengths, device=device)
            key_mask = torch.arange(rows, device=device) < lengths[:, None]
        else:
            sequences, rows = 1, sum(batch.lengths)
            most_rows, offsets = rows + _SPARE_ROWS, Offsets(batch.lengths, device).values
        # Each pair is a tensor's whole shape and its active block.
        of_queries, of_keys = (
            ((sequences, most_rows, most_heads // n * size), (sequences, rows, heads // n * size))
            for n in (1, group)
        )
        shapes = of_queries, of_keys, of_keys
        self.qkv, self.grad = [self.input(*shape) for shape in shapes], self.input(*of_queries)
        if key_mask is not None:
            for x in self.qkv[1:]:
                x[~key_mask] = torch.nan
            # As in a model. Otherwise a short sequence's keys would sum the rounding errors of
            # hundreds of padding's outputs, from which any fused backward pass starts.
            self.grad[~key_mask] = 0
        bias = self.input((1, most_heads, 1, 41), (1, most_heads)).float()
        back, ahead = reaches(batch.is_causal, variant.window)
        self.spec = AttentionSpec(
            heads=self.size(heads, most_heads),
            width=self.size(heads * size, most_heads * size),
            query_offsets=offsets,
            key_offsets=offsets,
            key_length=most_rows,
            key_mask=key_mask,
            reach_back=back,
            reach_ahead=ahead,
            scale=None,
            dropout=Dropout(0.1, 2**61, None) if variant.has_dropout else None,
            bias=Bias(bias, is_relative=True) if variant.has_bias else None,
            key_heads=self.size(heads // group, most_heads // group) if group > 1 else None,
            head_size=size if _is_fixed(kind) else None,
        )
        self.out = self.output("the output", *of_queries)
        self.stats = torch.zeros(most_heads, 2, sequences * most_rows, device=device)
        self.grads = [
            self.output(f"{name}'s gradient", *shape)
            for name, shape in zip("qkv", shapes, strict=True)
            if is_backward
        ]
        self._block = of_queries[1]

    def run(self) -> None:
        launchers.attention_forward(self.spec, self.qkv, self.out, self.stats)
        if self.is_backward:
            tensors = self.out, self.stats, self.grad, self.grads
            launchers.attention_backward(self.spec, self.qkv, *tensors, bias_grad=None)

    def run_library(self) -> object:
        lengths, heads, is_causal = self.batch

        def by_head(x: Tensor) -> Tensor:
            x = leading(x, self._block)[0].unflatten(0, (len(lengths), -1))
            return x.unflatten(2, (heads, -1)).transpose(1, 2)

        q, k, v = (by_head(x).requires_grad_(self.is_backward) for x in self.qkv)
        out = F.scaled_dot_product_attention(q, k, v, is_causal=is_causal)
        return torch.autograd.grad(out, (q, k, v), by_head(self.grad)) if self.is_backward else out

    def reference(self, dtype: torch.dtype) -> Sequence[Tensor]:
        qkv = [x.to(dtype, copy=True).requires_grad_() for x in self.qkv]
        with kernel_masks():
            out = leading(reference.attention(self.spec, *qkv), self._block)
        grad = leading(self.grad, self._block).to(dtype)
        grads = torch.autograd.grad(out, qkv, grad) if self.is_backward else ()
        pairs = zip((out.detach(), *grads), self.outputs.values(), strict=True)
        return [leading(x, output.block) for x, output in pairs]


def _is_fixed(kind: str) -> bool:
    return kind.startswith("head")


def _overrides(name: str, block: Candidate | None) -> Overrides:
    return {name: block}


def rows(kind: str, device: torch.device) -> Iterator[Row]:
    """One for each pass. The backward ones are timed with the other passes at their defaults."""

    def cases(which: str, variant: Variant, batches: Sequence[Batch]) -> list[CaseMaker]:
        is_backward = which != "forward"
        return [partial(Attention, kind, is_backward, variant, batch, device) for batch in batches]

    for which in blocks.PASSES:
        if (name := f"attention {which}, {kind}") in blocks.CANDIDATES:
            checks = {
                label: cases(which, variant, CHECKED)
                for label, variant in VARIANTS.items()
                if not (variant.has_bias and _is_fixed(kind))  # that goes to the general kernel
            }
            yield Row(
                name=name,
                kernel=name,
                candidates=blocks.CANDIDATES[name],
                overrides=partial(_overrides, name),
                checks=checks,
                workloads=cases(which, VARIANTS["plain"], TIMED),
            )
