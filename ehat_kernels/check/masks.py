"""Hands the kernels' dropout masks to the reference, and to torch's operators in the library."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from unittest import mock

import torch
from torch import Tensor

from ..backends import host, reference
from ..backends.interface import AttentionSpec, Dropout
from ..backends.library import attention, operators
from ..backends.library.abilities import Abilities

_WORD, _ODD = 2**32 - 1, 0x9E3779B9


def _mix(x: Tensor) -> Tensor:
    x = (x ^ x >> 16) * 0x7FEB352D & _WORD
    x = (x ^ x >> 15) * 0x846CA68B & _WORD
    return x ^ x >> 16


def _apply(spec: Dropout | None, x: Tensor, stream: Tensor | int, rows: Tensor) -> Tensor:
    if spec is None:
        return x
    rate, seed = host.read_dropout(spec)
    rate = torch.tensor(rate, dtype=torch.float32).item()
    row_keys = _mix(_mix(rows + (seed & _WORD) & _WORD) ^ ((seed >> 32) + stream * _ODD & _WORD))
    bits = _mix(row_keys ^ (torch.arange(x.size(-1), device=x.device) * _ODD & _WORD))
    return x * (bits >> 8 >= int(rate * 2**24)) * (1 / (1 - rate) if rate < 1 else 0)


def _dropout(spec: Dropout | None, x: Tensor) -> Tensor:
    return _apply(spec, x, 0, torch.arange(x.size(0), device=x.device)[:, None])


def _attention_dropout(spec: AttentionSpec, weights: Tensor) -> Tensor:
    batch, heads, queries = (torch.arange(n, device=weights.device) for n in weights.shape[:3])
    starts = batch * len(queries) if spec.query_offsets is None else spec.query_offsets[:-1].long()
    rows = (starts[:, None] + queries)[:, None, :, None]
    return _apply(spec.dropout, weights, heads[:, None, None], rows)


def _kept(seed: int, rate: float, x: Tensor) -> Tensor:
    return _dropout(Dropout(rate, seed, None), x.new_ones(x.shape)) != 0


@contextmanager
def kernel_masks() -> Iterator[None]:
    """Makes the reference and the library drop what the kernels drop. Fused attention takes no such
    mask, so the library's is spelled out here, and `cases.py` checks its own dropout."""
    fused, has_flash = attention.mix, attention.has_flash

    def mix(
        abilities: Abilities,
        spec: AttentionSpec,
        qkv: Sequence[Tensor],
        mask: Tensor | None,
        rate: float,
        causal: bool,
        scale: float,
    ) -> Tensor:
        if not rate:
            return fused(abilities, spec, qkv, mask, rate, causal, scale)
        q, k, v = qkv
        if mask is None:
            mask = q.new_ones(q.size(2), k.size(2), dtype=torch.bool)
        return reference.mix(spec, q, k, v, mask.tril() if causal else mask, scale)

    def flash_if_no_dropout(
        abilities: Abilities, spec: AttentionSpec, q: Tensor, size: int
    ) -> bool:
        return spec.dropout is None and has_flash(abilities, spec, q, size)

    with (
        mock.patch.multiple(reference, dropout=_dropout, attention_dropout=_attention_dropout),
        mock.patch.multiple(attention, mix=mix, has_flash=flash_if_no_dropout),
        mock.patch.object(operators, "kept", _kept),
    ):
        yield
