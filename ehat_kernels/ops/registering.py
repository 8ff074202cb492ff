"""Gives the kernels to `torch.compile` and `torch.export`, as operators of `torch.library`.

Eager calls never come here, since the dispatcher would double their cost. A traced op takes the
path of its reference, in which an `Operator` stands for each part.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import backends
from ..backends.interface import Kernels
from .spec_fields import FIELDS

Tensors = Sequence[Any]  # None stands for one that was left out


class Operator:
    """Defines `torch.ops.ehat.NAME` and `NAME_backward`. They take the `inputs`, which of those
    want a gradient, the back end's name, and the fields of the spec. The first gives the result and
    then what it keeps for the second, which gives the wanted gradients."""

    keeps_result = False

    def __init__(self, name: str, inputs: str, spec: Any) -> None:
        self._count, self._spec = inputs.count(",") + 1, spec
        self._fields = [FIELDS[kind] for kind in spec.__annotations__.values()]
        fields = (own.schema(key) for own, key in zip(self._fields, spec._fields, strict=True))
        arguments = ", ".join([inputs, "bool[] wanted", "str backend", *filter(None, fields)])
        forward, backward = (
            torch.library.custom_op(
                f"ehat::{own}", run, mutates_args=(), schema=f"({x}) -> Tensor[]"
            )
            for own, run, x in (
                (name, self._run, arguments),
                (
                    f"{name}_backward",
                    self._run_backward,
                    f"Tensor grad, Tensor[] kept, {arguments}",
                ),
            )
        )
        forward.register_fake(self._fake)
        backward.register_fake(self._fake_backward)
        forward.register_autograd(self._differentiate, setup_context=self._save)
        self._op = getattr(torch.ops.ehat, name).default
        self._backward_op = getattr(torch.ops.ehat, f"{name}_backward").default

    def reference(self, spec: Any, *inputs: Any) -> Tensor:
        raise NotImplementedError

    def forward(self, kernels: Kernels, spec: Any, wanted: Sequence[bool], *inputs: Any) -> Tensors:
        raise NotImplementedError

    def fake(self, spec: Any, wanted: Sequence[bool], *inputs: Any) -> Tensors:
        """What `forward` gives, without the values. By default a result like the first input."""
        return [inputs[0].new_empty(inputs[0].shape)]

    def backward(
        self, kernels: Kernels, spec: Any, grad: Tensor, kept: Tensors, *inputs: Any
    ) -> Tensors:
        """A gradient for each leading input. Those that are wanted require one."""
        raise NotImplementedError

    def __call__(self, spec: Any, *inputs: Tensor | None) -> Tensor:
        first: Any = inputs[0]
        is_traced = torch.compiler.is_compiling() and first.dtype != torch.float64
        if not is_traced or not (backend := backends.for_compiler(first.device)):
            return self.reference(spec, *inputs)
        wanted = [torch.is_grad_enabled() and x is not None and x.requires_grad for x in inputs]
        flat = [x for own, value in zip(self._fields, spec, strict=True) for x in own.flat(value)]
        return self._op(*inputs, wanted, backend, *flat)[0]

    def _read(self, arguments: Sequence[Any]) -> tuple[Tensors, Sequence[bool], str, Any]:
        inputs, (wanted, backend, *flat) = arguments[: self._count], arguments[self._count :]
        rest: Iterator[Any] = iter(flat)
        return inputs, wanted, backend, self._spec(*(own.whole(rest) for own in self._fields))

    def _run(self, *arguments: Any) -> list[Tensor]:
        inputs, wanted, backend, spec = self._read(arguments)
        kernels = backends.named(backend, inputs[0].device)
        return [x for x in self.forward(kernels, spec, wanted, *inputs) if x is not None]

    def _fake(self, *arguments: Any) -> list[Tensor]:
        inputs, wanted, _, spec = self._read(arguments)
        return [x for x in self.fake(spec, wanted, *inputs) if x is not None]

    def _run_backward(self, grad: Tensor, kept: Tensors, *arguments: Any) -> list[Tensor]:
        inputs, wanted, backend, spec = self._read(arguments)
        inputs = [
            x if x is None else x.detach().requires_grad_(want)
            for x, want in zip(inputs, wanted, strict=True)
        ]
        with torch.no_grad():
            grads = self.backward(backends.named(backend, grad.device), spec, grad, kept, *inputs)
        found = zip(grads, inputs, wanted, strict=False)
        return [own.to(x.dtype).contiguous() for own, x, want in found if want]

    def _fake_backward(self, grad: Tensor, kept: Tensors, *arguments: Any) -> list[Tensor]:
        inputs, wanted, _, _ = self._read(arguments)
        return [x.new_empty(x.shape) for x, want in zip(inputs, wanted, strict=True) if want]

    def _kept(self, output: list[Tensor]) -> list[Tensor]:
        return output if self.keeps_result else output[1:]

    def _save(self, ctx: Any, inputs: Sequence[Any], output: list[Tensor]) -> None:
        ctx.others = {place: x for place, x in enumerate(inputs) if not isinstance(x, Tensor)}
        tensors = (x if isinstance(x, Tensor) else None for x in inputs)
        ctx.save_for_backward(*tensors, *self._kept(output))
        ctx.mark_non_differentiable(*output[1:])
        ctx.set_materialize_grads(False)

    def _differentiate(self, ctx: Any, grads: Tensors) -> tuple[Tensor | None, ...]:
        needs, saved = ctx.needs_input_grad, ctx.saved_tensors
        if grads[0] is None:
            return (None,) * len(needs)
        arguments = [ctx.others.get(place, x) for place, x in enumerate(saved[: len(needs)])]
        kept, wanted = saved[len(needs) :], [*needs[: self._count]]
        if wanted != [*arguments[self._count]]:  # as in a program that was exported to be served
            arguments[self._count] = wanted
            with torch.no_grad():
                kept = self._kept(self._op(*arguments))
        found = iter(self._backward_op(grads[0], [*kept], *arguments))
        return tuple(next(found) if need else None for need in needs)
