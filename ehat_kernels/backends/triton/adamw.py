"""AdamW for many tensors in one launch, from a table of their addresses."""

import math
from array import array
from functools import lru_cache
from itertools import accumulate, chain

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...offsets import uploaded
from ..interface import AdamWSpec, AdamWTensors
from .common import load, scalar, store
from .launch import DTYPES, Kernel, address, ceil_div, scalar_args

_TENSORS = 256  # per launch
_BLOCK = 4096

_in_graphs: list[Tensor] = []  # a graph reads its tables for as long as it is replayed


@triton.jit
def _update(
    tensors: tl.tuple,
    offsets: tl.tensor,
    inside: tl.tensor,
    rule: tl.tuple,
    ACTIVE_ONLY: tl.constexpr,
    ZERO_GRADS: tl.constexpr,
) -> None:
    params, grads, avgs, avg_sqs = tensors
    unscale, gain1, beta2, gain2, decay, step_size, correction2, eps = rule
    grad = load(grads + offsets, inside) * unscale
    if ZERO_GRADS:
        store(grads + offsets, tl.zeros_like(grad), inside)
    if ACTIVE_ONLY:
        inside &= grad != 0
    avg = load(avgs + offsets, inside)
    avg += (grad - avg) * gain1
    avg_sq = load(avg_sqs + offsets, inside) * beta2 + grad * grad * gain2
    change = step_size * avg / (tl.sqrt_rn(avg_sq) * correction2 + eps)
    store(params + offsets, load(params + offsets, inside) * decay - change, inside)
    store(avgs + offsets, avg, inside)
    store(avg_sqs + offsets, avg_sq, inside)


@triton.jit
def _pointer(entry: tl.tensor, DTYPE: tl.constexpr, ALIGNED: tl.constexpr) -> tl.tensor:
    pointer = tl.load(entry).to(tl.pointer_type(DTYPE))
    if ALIGNED:
        pointer = tl.multiple_of(pointer, 16)
    return pointer


@Kernel
def adamw_kernel(
    table: tl.tensor,
    count: tl.int32,
    lr: tl.float32,
    lr_at: tl.int64,
    gain1: tl.float32,
    log_beta1: tl.float32,
    beta2: tl.float32,
    gain2: tl.float32,
    log_beta2: tl.float32,
    eps: tl.float32,
    weight_decay: tl.float32,
    grad_scale_at: tl.int64,
    found_inf_at: tl.int64,
    ACTIVE_ONLY: tl.constexpr,
    ZERO_GRADS: tl.constexpr,
    ALIGNED: tl.constexpr,
    DTYPE: tl.constexpr,
    TENSORS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The table's rows hold each tensor's first program, its length and its five addresses."""
    numbers, program = tl.arange(0, TENSORS), tl.program_id(0)
    firsts = tl.load(table + numbers, numbers < count, other=2**31)
    entry = table + tl.sum((firsts <= program).to(tl.int32)) - 1
    start, length = (program - tl.load(entry)) * BLOCK, tl.load(entry + count)
    tensors = (
        _pointer(entry + 2 * count, DTYPE, ALIGNED),
        _pointer(entry + 3 * count, DTYPE, ALIGNED),
        _pointer(entry + 4 * count, DTYPE, ALIGNED),
        _pointer(entry + 5 * count, DTYPE, ALIGNED),
    )
    offsets = start + tl.arange(0, BLOCK)
    if scalar(0.0, found_inf_at) != 0:
        if ZERO_GRADS:
            store(tensors[1] + offsets, tl.zeros((BLOCK,), tl.float32), offsets < length)
        return
    # In fp32, 1 - beta^step would lose half of its digits in the first steps.
    step = tl.load(_pointer(entry + 6 * count, tl.float32, False)).to(tl.float64)
    bias1 = (1 - tl.exp(step * log_beta1)).to(tl.float32)
    bias2 = (1 - tl.exp(step * log_beta2)).to(tl.float32)
    lr = scalar(lr, lr_at)
    unscale, decay = 1 / scalar(1.0, grad_scale_at), 1 - lr * weight_decay
    rule = (unscale, gain1, beta2, gain2, decay, lr / bias1, 1 / tl.sqrt_rn(bias2), eps)
    if start + BLOCK <= length:  # a mask of unknown alignment would rule out vector loads
        _update(tensors, offsets, tl.full((BLOCK,), True, tl.int1), rule, ACTIVE_ONLY, ZERO_GRADS)
    else:
        _update(tensors, offsets, offsets < length, rule, ACTIVE_ONLY, ZERO_GRADS)


@Kernel
def adamw_count_kernel(
    table: tl.tensor, count: tl.int32, found_inf_at: tl.int64, TENSORS: tl.constexpr
) -> None:
    if scalar(0.0, found_inf_at) != 0:
        return
    numbers = tl.arange(0, TENSORS)
    counts = numbers < count
    steps = tl.load(table + 6 * count + numbers, counts, other=0).to(tl.pointer_type(tl.float32))
    tl.store(steps, tl.load(steps, counts, other=0.0) + 1, counts)


def _is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


@lru_cache(maxsize=64)
def _table(
    lengths: tuple[int, ...], addresses: tuple[int, ...], device: torch.device
) -> tuple[Tensor, int, bool]:
    """The table, the number of programs, and whether all tensors start on 16 bytes.

    The key is the tensors' present addresses, so storage that was swapped gets a new table.
    """
    if _is_capturing(device):
        raise RuntimeError(
            "before capturing SlicedAdamW.step, run it once with the same gradient tensors: "
            "use zero_grad(set_to_none=False)"
        )
    *firsts, programs = accumulate([ceil_div(n, _BLOCK) for n in lengths], initial=0)
    table = torch.frombuffer(array("q", [*firsts, *lengths, *addresses]), dtype=torch.int64)
    is_aligned = math.gcd(*addresses[: 4 * len(lengths)]) % 16 == 0
    return uploaded(table, device), programs, is_aligned


def adamw(spec: AdamWSpec, tensors: AdamWTensors) -> None:
    param, (beta1, beta2) = tensors.params[0], spec.betas
    log_beta1, log_beta2 = (math.log(beta) if beta else -1e30 for beta in spec.betas)
    for first in range(0, len(tensors.params), _TENSORS):
        batch = [column[first : first + _TENSORS] for column in tensors]
        lengths, addresses = map(Tensor.numel, batch[0]), map(Tensor.data_ptr, chain(*batch))
        table, programs, is_aligned = _table(tuple(lengths), tuple(addresses), param.device)
        if _is_capturing(param.device):
            _in_graphs.append(table)
        count, found_inf = len(batch[0]), address(spec.found_inf)
        adamw_count_kernel(1, param.device, table, count, found_inf, TENSORS=_TENSORS)
        adamw_kernel(
            programs,
            param.device,
            *(table, count, *scalar_args(spec.lr)),
            *(1 - beta1, log_beta1, beta2, 1 - beta2, log_beta2, spec.eps, spec.weight_decay),
            *(address(spec.grad_scale), found_inf),
            ACTIVE_ONLY=spec.active_only,
            ZERO_GRADS=spec.zero_grads,
            ALIGNED=is_aligned,
            DTYPE=DTYPES[param.dtype],
            TENSORS=_TENSORS,
            BLOCK=_BLOCK,
            num_warps=8,
        )
