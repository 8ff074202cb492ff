"""Dataclasses whose fields are checked, and are also flags of the command line."""

import math
import os
import typing
from collections.abc import Collection, Mapping
from dataclasses import Field, field, fields
from typing import Any, ClassVar, Self

from .errors import InputError
from .types import Record


def setting(
    default: object,
    help: str,
    least: float | None = None,
    most: float | None = None,
    choices: Collection[str] | None = None,
) -> Any:
    """A field of `Settings`, with its flag's help and the values that it allows."""
    metadata = {"help": help, "least": least, "most": most, "choices": choices}
    return field(default=default, metadata=metadata)


def value_type(spec: Field[object]) -> Any:
    """A field's type, or that of its items, or the one that is not None."""
    return next(iter(typing.get_args(spec.type)), spec.type)


def is_list(spec: Field[object]) -> bool:
    return typing.get_origin(spec.type) is not None and isinstance(spec.default, tuple)


class Settings:
    """Checked options that know which of them were passed, as a run or a task may set the rest."""

    __dataclass_fields__: ClassVar[dict[str, Field[Any]]]
    _given: list[str]

    def __new__(cls, **keywords: object) -> Self:
        object.__setattr__(settings := super().__new__(cls), "_given", list(keywords))
        return settings

    @classmethod
    def of(cls, values: Mapping[str, object], whole: bool = True) -> Self:
        """Settings from those of the values that have fields. Unless they are the `whole`, each is
        checked only by itself."""
        known = {key: value for key, value in values.items() if key in cls.__dataclass_fields__}
        if whole:
            return cls(**known)
        vars(part := cls.__new__(cls, **known)).update(known)
        Settings.__post_init__(part)
        return part

    def __post_init__(self) -> None:
        for spec in fields(self):
            value = getattr(self, spec.name)
            if is_list(spec):
                items = [value] if isinstance(value, str | os.PathLike) else value
                value = tuple(_checked(spec, item) for item in items)
            elif value is not None or spec.default is not None:
                value = _checked(spec, value)
            object.__setattr__(self, spec.name, value)


def given(*options: Settings | None) -> Record:
    """What the caller has set. A later value overrides an earlier one."""
    for group in options:
        if group is not None and not isinstance(group, Settings):
            raise InputError(f"options must be such as RunOptions(task='text'), not {group!r}")
    pairs = ((key, getattr(group, key)) for group in options if group for key in group._given)
    return {key: value for key, value in pairs if value is not None}


def _checked(spec: Field[object], value: object) -> object:
    name, kind = spec.name, value_type(spec)
    if isinstance(value, typing.get_args(spec.type)[1:]):  # an object in place of its name
        return value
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
