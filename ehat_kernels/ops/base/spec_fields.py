"""Each kind of field that a spec has, as the plain arguments that `torch.library` takes."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...backends.interface import Bias, Dropout, Hint
from ...offsets import Offsets
from ...size import Size, SizeLike


class Field(NamedTuple):
    declaration: str  # with NAME for the field's
    flat: Callable[[Any], Sequence[object]] = lambda value: [value]
    whole: Callable[[Iterator[Any]], object] = next

    def schema(self, name: str) -> str:
        return self.declaration.replace("NAME", name)


def _flat_size(size: SizeLike | None) -> Sequence[object]:
    return (size.capacity, size.value, size.multiple) if isinstance(size, Size) else (size, None, 1)


def _whole_size(rest: Iterator[Any]) -> SizeLike | None:
    most, value, multiple = next(rest), next(rest), next(rest)
    return most if value is None else Size(value, most, multiple)


def _flat_scalar(x: float | Tensor | None) -> Sequence[object]:
    return (None, x) if isinstance(x, Tensor) else (x, None)


def _whole_scalar(rest: Iterator[Any]) -> Any:
    number, tensor = next(rest), next(rest)
    return number if tensor is None else tensor


def _flat_dropout(dropout: Dropout | None) -> Sequence[object]:
    return (None, None, 0, None) if dropout is None else (*_flat_scalar(dropout.rate), *dropout[1:])


def _whole_dropout(rest: Iterator[Any]) -> Dropout | None:
    dropout = Dropout(_whole_scalar(rest), next(rest), next(rest))
    return None if dropout.rate is None else dropout


def _whole_bias(rest: Iterator[Any]) -> Bias | None:
    """Its values get a gradient, so they are one of the operator's inputs."""
    return None if (is_relative := next(rest)) is None else Bias(None, is_relative)  # type: ignore[arg-type]


_SIZE = Field("SymInt? NAME, Tensor? NAME_value, int NAME_multiple", _flat_size, _whole_size)
_LEFT_OUT = Field("", lambda _: [], lambda _: None)
_SCALAR = "float? NAME, Tensor? NAME_value"
_DROPOUT = Field(f"{_SCALAR}, int seed, Tensor? counter", _flat_dropout, _whole_dropout)

FIELDS: dict[object, Field] = {
    int: Field("int NAME"),
    bool: Field("bool NAME"),
    float: Field("float NAME"),
    torch.dtype: Field("ScalarType NAME"),
    int | None: Field("int? NAME"),
    str | None: Field("str? NAME"),
    Tensor | None: Field("Tensor? NAME"),
    SizeLike: _SIZE,
    SizeLike | None: _SIZE,
    float | Tensor | None: Field(_SCALAR, _flat_scalar, _whole_scalar),
    Dropout: _DROPOUT,
    Dropout | None: _DROPOUT,
    Bias | None: Field(
        "bool? NAME_is_relative", lambda bias: [bias and bias.is_relative], _whole_bias
    ),
    tuple[Offsets, Offsets] | None: _LEFT_OUT,  # they only save waits
    Hint: _LEFT_OUT,
}
