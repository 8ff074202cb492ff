"""Dataclasses whose fields are checked, and are also flags of the command line."""

import math
import os
import typing
from dataclasses import Field, field, fields
from typing import Any

from .errors import InputError


def setting(
    default: Any,
    help: str,
    least: float | None = None,
    most: float | None = None,
    choices: Any = None,
) -> Any:
    metadata = {"help": help, "least": least, "most": most, "choices": choices}
    return field(default=default, metadata=metadata)


def value_type(spec: Field[Any]) -> Any:
    """A field's type, or that of its items, or the one that is not None."""
    return next(iter(typing.get_args(spec.type)), spec.type)


def is_list(spec: Field[Any]) -> bool:
    return typing.get_origin(spec.type) is not None and isinstance(spec.default, tuple)


class Settings:
    def __post_init__(self) -> None:
        spec: Field[Any]
        for spec in fields(typing.cast(Any, self)):
            value = getattr(self, spec.name)
            if is_list(spec):
                items = [value] if isinstance(value, str | os.PathLike) else value
                value = tuple(_checked(spec, item) for item in items)
            elif value is not None or spec.default is not None:
                value = _checked(spec, value)
            object.__setattr__(self, spec.name, value)


def _checked(spec: Field[Any], value: Any) -> Any:
    name, kind = spec.name, value_type(spec)
    least, most, choices = (spec.metadata[key] for key in ("least", "most", "choices"))
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    accepted = {float: (int, float), bool: (int,)}.get(kind, (kind,))
    if not isinstance(value, accepted):
        raise InputError(f"{name} takes {kind.__name__}, not {value!r}")
    number: Any = value
    if least is not None and not least <= number < math.inf:
        raise InputError(f"{name} must be finite and at least {least}, not {value}")
    if most is not None and number > most:
        raise InputError(f"{name} must be at most {most}, not {value}")
    if choices is not None and value not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
    return kind(value)
