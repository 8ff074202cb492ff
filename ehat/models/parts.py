"""Where a sublayer's parameters live, however a family names, stacks or transposes them."""

from typing import Any, NamedTuple

from torch import Tensor, nn

import ehat_kernels as ek


class Projection(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    parts: int = 1  # stacked along the outputs, as query, key and value may be
    transposed: bool = False  # stored as [in, out]

    @classmethod
    def of(cls, module: Any) -> "Projection":
        return cls(module.weight, module.bias)

    def matrices(self) -> tuple[Tensor, ...]:
        weight = self.weight.T if self.transposed else self.weight
        return (weight,) if self.parts == 1 else weight.chunk(self.parts)

    def biases(self) -> tuple[Tensor | None, ...]:
        if self.bias is None or self.parts == 1:
            return (self.bias,) * self.parts
        return self.bias.chunk(self.parts)


class Sublayer(NamedTuple):
    projections: list[Projection]  # the last one leads back to the hidden size
    norm: nn.LayerNorm
    units: int  # heads or neurons

    def arguments(self) -> tuple[list[Tensor], list[Tensor | None]]:
        """The weights as [out, in] views, and their biases."""
        weights = [weight for one in self.projections for weight in one.matrices()]
        return weights, [bias for one in self.projections for bias in one.biases()]

    def tensors(self) -> list[Tensor]:
        weights, biases = self.arguments()
        return [*weights, *(bias for bias in biases if bias is not None), *self.norm.parameters()]

    def add_norm(self, dropout: float | Tensor) -> ek.AddNorm:
        return ek.AddNorm(self.norm.weight, self.norm.bias, self.norm.eps, dropout)

    def normalise(self, x: Tensor, **options: Any) -> Tensor:
        return ek.sliced_layer_norm(x, self.norm.weight, self.norm.bias, self.norm.eps, **options)


def group(**modules: nn.Module) -> Any:
    """A level of a checkpoint's names that has no behaviour of its own."""
    return nn.ModuleDict(modules)


def owner(x: Tensor) -> Tensor:
    """The parameter that a tensor is, or is a view of."""
    return x if isinstance(x, nn.Parameter) or x._base is None else x._base
