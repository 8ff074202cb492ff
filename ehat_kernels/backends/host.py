"""Reads device values on the host and checks them, for back ends that may wait for the device."""

from itertools import pairwise

import torch
from torch import Tensor

from ..offsets import Offsets
from ..size import read
from .interface import IGNORED_LABEL, AttentionSpec, Dropout, LinearSpec, NormSpec


def linear_sizes(spec: LinearSpec) -> tuple[int, int, int]:
    return read(spec.rows), read(spec.out_features), read(spec.in_features)


def block(x: Tensor, rows: int, cols: int) -> Tensor:
    return x if x.shape == (rows, cols) else x[:rows, :cols]


def zero_outside(grad: Tensor | None, *sizes: int) -> None:
    """Zeroes a parameter's gradient outside its leading block."""
    for dim, size in enumerate(sizes):
        if grad is not None and size < grad.size(dim):
            grad.narrow(dim, size, grad.size(dim) - size).zero_()
            grad = grad.narrow(dim, 0, size)


def must_repeat_exactly() -> bool:
    return torch.are_deterministic_algorithms_enabled()


def has_saved_tensor_hooks() -> bool:
    """As under activation checkpointing or offloading."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def bad_id_message(bad_id: int, table_rows: int) -> str:
    return f"id {bad_id} is out of range: the table has {table_rows} rows (0 to {table_rows - 1})"


def check_ids(ids: Tensor, table_rows: int) -> None:
    if ids.numel():
        for extreme in map(int, ids.aminmax()):
            if not 0 <= extreme < table_rows:
                raise IndexError(bad_id_message(extreme, table_rows))


def check_labels(labels: Tensor, classes: int) -> None:
    wrong = labels[(labels != IGNORED_LABEL) & ((labels < 0) | (labels >= classes))]
    if len(wrong):
        raise IndexError(f"the label {wrong[0]} is outside the classes 0 to {classes - 1}")


def read_offsets(offsets: Tensor, rows: int) -> list[int]:
    values: list[int] = offsets.tolist()
    if values[0] != 0:
        raise ValueError(f"offsets must start at 0, not {values[0]}")
    for earlier, later in pairwise(values):
        if later < earlier:
            raise ValueError(f"offsets must not decrease, but {later} follows {earlier}")
    if values[-1] > rows:
        raise ValueError(f"offsets end at {values[-1]}, but there are only {rows} rows")
    return values


def read_lengths(offsets: Tensor, rows: int) -> Offsets:
    ends = pairwise(read_offsets(offsets, rows))
    return Offsets((end - start for start, end in ends), offsets.device)


def check_heads(heads: int, width: int) -> None:
    if heads < 1 or width < heads or width % heads:
        raise ValueError(f"{heads} heads do not divide the width {width}")


def read_heads(spec: AttentionSpec) -> tuple[int, int, float]:
    """The number of heads, their joint width and the scores' scale."""
    heads, width = read(spec.heads), read(spec.width)
    check_heads(heads, width)
    return heads, width, (width // heads) ** -0.5 if spec.scale is None else float(spec.scale)


def read_group(spec: AttentionSpec) -> int:
    """How many query heads share their keys."""
    if spec.key_heads is None:
        return 1
    return check_group(read(spec.heads), read(spec.key_heads))


def check_group(heads: int, key_heads: int) -> int:
    if key_heads < 1 or heads % key_heads:
        raise ValueError(f"{key_heads} key heads do not divide the {heads} query heads")
    return heads // key_heads


def read_width_scale(spec: NormSpec) -> float:
    return (spec.full_width / max(read(spec.width), 1)) ** 0.5 if spec.full_width else 1.0


def check_whole_heads(width: int, head_size: int) -> None:
    if head_size < 1 or width % head_size:
        raise ValueError(f"heads of size {head_size} do not fill the width {width}")


def check_rate(rate: float) -> float:
    if not 0 <= rate <= 1:
        raise ValueError(f"a dropout rate must be between 0 and 1, not {rate}")
    return rate


def read_dropout(dropout: Dropout | None) -> tuple[float, int]:
    """The rate and the seed."""
    if dropout is None:
        return 0.0, 0
    counter = 0 if dropout.counter is None else int(dropout.counter)
    return check_rate(float(dropout.rate)), dropout.seed + counter
