"""Records a description's steps, once for each structure of its operands.

The operands are nested tuples. A description may branch on their types and lengths, on flags, and
on which of them are None or 0. Everything else is a value that each launch brings anew.
"""

import inspect
from collections.abc import Callable, Hashable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple, cast

from torch import Tensor

from .steps import Steps

Description = Callable[[Steps, Tensor, Any], Tensor]
"""Takes the steps, an input and the operands."""

INPUT = 0
_OPTIONS = ("activation", "options", "is_recomputed")  # the arguments that a step keeps as they are
_NUMBERS = frozenset((int, float))


class Step(NamedTuple):
    """One recorded call of `Steps`. Each value stands as its place in a launch's list of values."""

    op: str
    arguments: SimpleNamespace
    outputs: tuple[int, ...]
    inputs: frozenset[int]


class Plan:
    """A description's recorded steps, of which the last gives the result.

    A launch's values are its input, what it is given, and then the `rest`: constants, and None for
    each step's result.
    """

    def __init__(self, steps: list[Step], given: list[type], rest: list[object]) -> None:
        self.steps, self.given, self.rest = steps, given, rest
        self.producers = {place: step for step in steps for place in step.outputs}

    def is_constant(self, place: int) -> bool:
        return place > len(self.given) and place not in self.producers

    def given_of(self, *kinds: type) -> list[int]:
        """The places of the given values of these types that some step reads."""
        read = frozenset().union(*(step.inputs for step in self.steps))
        places = enumerate(self.given, 1)
        return [place for place, kind in places if place in read and issubclass(kind, kinds)]


class Launch(NamedTuple):
    """A plan, with the operands of one call."""

    plan: Plan
    given: list[object]

    def values(self, x: Tensor | None) -> list[Any]:
        return [x, *self.given, *self.plan.rest]


_plans: dict[Hashable, Plan] = {}


def bind(description: Description, operands: Sequence[object]) -> Launch:
    """The description's plan for operands of this structure, with their values."""
    given: list[object] = []
    structure: list[object] = [description]
    _flatten(operands, given, structure)
    if (plan := _plans.get(key := tuple(structure))) is None:
        recorder = _Recorder(len(given))
        slots = _with_slots(operands, map(_Slot, range(1, len(given) + 1)))
        description(cast(Steps, recorder), cast(Tensor, _Slot(INPUT)), slots)
        plan = _plans[key] = Plan(recorder.steps, [*map(type, given)], recorder.rest)
    return Launch(plan, given)


def _flatten(tree: Sequence[Any], given: list[object], structure: list[object]) -> None:
    for item in tree:
        kind = type(item)
        if item is None or kind is bool or (kind in _NUMBERS and not item):
            structure.append(item)
        elif kind is list or issubclass(kind, tuple):
            structure += kind, len(item)
            _flatten(item, given, structure)
        else:
            structure.append(kind)
            given.append(item)


class _Slot:
    def __init__(self, place: int) -> None:
        self.place = place


def _with_slots(tree: Sequence[object], slots: Iterator[_Slot]) -> object:
    def replaced(leaf: object) -> object:
        _flatten([leaf], given := list[object](), [])
        return next(slots) if given else leaf

    return _mapped(replaced, tree)


def _mapped(function: Callable[[object], object], tree: object) -> Any:
    if type(tree) is not list and not isinstance(tree, tuple):
        return function(tree)
    items = [_mapped(function, item) for item in tree]
    return type(tree)(*items) if hasattr(tree, "_fields") else tuple(items)


class _Recorder:
    """A substitute for `Steps`, which records the calls of its methods."""

    def __init__(self, given: int) -> None:
        self.steps: list[Step] = []
        self.rest: list[object] = []
        self._given = given

    def __getattr__(self, op: str) -> Callable[..., _Slot | list[_Slot]]:
        signature = inspect.signature(getattr(Steps(), op))

        def record(*args: object, **keywords: object) -> _Slot | list[_Slot]:
            call, inputs = signature.bind(*args, **keywords), set()
            call.apply_defaults()

            def place_of(value: object) -> int:
                inputs.add(place := value.place if type(value) is _Slot else self._new(value))
                return place

            arguments = {
                name: value if name in _OPTIONS else _mapped(place_of, value)
                for name, value in call.arguments.items()
            }
            outputs = tuple(self._new(None) for _ in arguments.get("weights", [None]))
            self.steps.append(Step(op, SimpleNamespace(**arguments), outputs, frozenset(inputs)))
            return [*map(_Slot, outputs)] if op == "linear" else _Slot(outputs[0])

        return record

    def _new(self, value: object) -> int:
        self.rest.append(value)
        return self._given + len(self.rest)
