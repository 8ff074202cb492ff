"""Gives the kernels to `torch.compile` and `torch.export`, as operators of `torch.library`.

Eager calls never come here, since the dispatcher would double their cost. A traced op takes the
path of its reference, in which an `Operator` stands for each part.
"""

from collections.abc import Callable, Sequence
from typing import Any, Generic, Protocol, TypeVar

import torch
from torch import Tensor
from torch.library import CustomOpDef, custom_op

from ... import backends
from ...backends.interface import Kernels
from .autograd import Context
from .spec_fields import FIELDS

Tensors = Sequence[Tensor | None]  # None stands for one that was left out
Kept = Sequence[Tensor]  # what a forward pass leaves to its backward pass
Flags = Sequence[bool]  # one for each input
Spec = TypeVar("Spec", bound=tuple[object, ...])  # a NamedTuple
Inputs = TypeVar("Inputs", bound=tuple[Tensor | None, ...])


class _Context(Context, Protocol):
    others: dict[int, object]  # the arguments that are not tensors, by their places

    def mark_non_differentiable(self, *tensors: Tensor) -> None: ...
    def set_materialize_grads(self, value: bool) -> None: ...


def _define(name: str, run: Callable[..., list[Tensor]], arguments: str) -> CustomOpDef:
    return custom_op(f"ehat::{name}", run, mutates_args=(), schema=f"({arguments}) -> Tensor[]")


class Operator(Generic[Spec, Inputs]):
    """An op as two custom operators, `torch.ops.ehat.NAME` and `NAME_backward`.

    They take the `inputs`, which of those want a gradient, the back end's name and the spec's
    fields. The first gives the result and what it keeps, and the second the wanted gradients.
    """

    keeps_result = False

    def __init__(self, name: str, inputs: str, spec: type[Spec]) -> None:
        self._count = inputs.count(",") + 1
        self._spec: Callable[..., Spec] = spec
        self._fields = [FIELDS[kind] for kind in spec.__annotations__.values()]
        fields = (FIELDS[kind].schema(key) for key, kind in spec.__annotations__.items())
        arguments = ", ".join([inputs, "bool[] wanted", "str backend", *filter(None, fields)])
        forward = _define(name, self._run, arguments)
        arguments = f"Tensor grad, Tensor[] kept, {arguments}"
        backward = _define(f"{name}_backward", self._run_backward, arguments)
        forward.register_fake(self._fake)
        backward.register_fake(self._fake_backward)
        forward.register_autograd(self._differentiate, setup_context=self._save)
        self._op = getattr(torch.ops.ehat, name).default
        self._backward_op = getattr(torch.ops.ehat, f"{name}_backward").default

    def reference(self, spec: Spec, inputs: Inputs) -> Tensor:
        raise NotImplementedError

    def forward(self, kernels: Kernels, spec: Spec, wanted: Flags, inputs: Inputs) -> Tensors:
        raise NotImplementedError

    def fake(self, spec: Spec, wanted: Flags, inputs: Inputs) -> Tensors:
        """What `forward` gives, without the values. By default a result like the first input."""
        first = inputs[0]
        assert first is not None
        return [first.new_empty(first.shape)]

    def backward(
        self, kernels: Kernels, spec: Spec, grad: Tensor, kept: Kept, inputs: Inputs
    ) -> Tensors:
        """A gradient for each leading input. Those that are wanted require one."""
        raise NotImplementedError

    def __call__(self, spec: Spec, *inputs: Tensor | None) -> Tensor:
        given: Any = inputs
        first = given[0]
        is_traced = torch.compiler.is_compiling() and first.dtype != torch.float64
        if not is_traced or not (backend := backends.for_compiler(first.device)):
            return self.reference(spec, given)
        wanted = [torch.is_grad_enabled() and x is not None and x.requires_grad for x in inputs]
        pairs = zip(self._fields, spec, strict=True)
        flat = [part for field, value in pairs for part in field.flat(value)]
        return self._op(*inputs, wanted, backend, *flat)[0]

    def _read(self, arguments: Sequence[Any]) -> tuple[Any, Flags, str, Spec]:
        inputs, (wanted, backend, *flat) = arguments[: self._count], arguments[self._count :]
        rest = iter(flat)
        return inputs, wanted, backend, self._spec(*(field.whole(rest) for field in self._fields))

    def _run(self, *arguments: object) -> list[Tensor]:
        inputs, wanted, backend, spec = self._read(arguments)
        kernels = backends.named(backend, inputs[0].device)
        return [x for x in self.forward(kernels, spec, wanted, inputs) if x is not None]

    def _fake(self, *arguments: object) -> list[Tensor]:
        inputs, wanted, _, spec = self._read(arguments)
        return [x for x in self.fake(spec, wanted, inputs) if x is not None]

    def _run_backward(self, grad: Tensor, kept: Kept, *arguments: object) -> list[Tensor]:
        inputs, wanted, backend, spec = self._read(arguments)
        leaves: Any = tuple(
            x if x is None else x.detach().requires_grad_(want)
            for x, want in zip(inputs, wanted, strict=True)
        )
        with torch.no_grad():
            grads = self.backward(backends.named(backend, grad.device), spec, grad, kept, leaves)
        found = zip(grads, inputs, wanted, strict=False)
        return [g.to(x.dtype).contiguous() for g, x, want in found if want and g is not None]

    def _fake_backward(self, grad: Tensor, kept: Kept, *arguments: object) -> list[Tensor]:
        inputs, wanted, _, _ = self._read(arguments)
        return [x.new_empty(x.shape) for x, want in zip(inputs, wanted, strict=True) if want]

    def _kept(self, output: list[Tensor]) -> list[Tensor]:
        return output if self.keeps_result else output[1:]

    def _save(self, ctx: _Context, inputs: Sequence[object], output: list[Tensor]) -> None:
        ctx.others = {place: x for place, x in enumerate(inputs) if not isinstance(x, Tensor)}
        tensors = (x if isinstance(x, Tensor) else None for x in inputs)
        ctx.save_for_backward(*tensors, *self._kept(output))
        ctx.mark_non_differentiable(*output[1:])
        ctx.set_materialize_grads(False)

    def _differentiate(self, ctx: _Context, grads: Tensors) -> tuple[Tensor | None, ...]:
        needs, saved = ctx.needs_input_grad, ctx.saved_tensors
        if grads[0] is None:
            return (None,) * len(needs)
        places = enumerate(saved[: len(needs)])
        arguments: list[Any] = [ctx.others.get(place, x) for place, x in places]
        kept, wanted = [*saved[len(needs) :]], [*needs[: self._count]]
        if wanted != [*arguments[self._count]]:  # as in a program that was exported to be served
            arguments[self._count] = wanted
            with torch.no_grad():
                kept = self._kept(self._op(*arguments))
        found = iter(self._backward_op(grads[0], kept, *arguments))
        return tuple(next(found) if need else None for need in needs)
