"""The matmuls' rows: the variants on which a tile is checked, and the shapes that time it."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backends.interface import LinearSpec
from ..backends.reference import ACTIVATION_FUNCTIONS
from ..backends.triton import tiles
from ..backends.triton.matmul import launchers
from ..backends.triton.tables import Candidate
from .case import UNTOUCHED, Case, CaseMaker, Overrides, Row, leading

Sizes = tuple[int, int, int]  # tokens, output features, input features


class Shape(NamedTuple):
    capacity: Sizes
    active: Sizes


class Variant(NamedTuple):
    """A combination of the options for which Triton compiles a product anew."""

    dtype: torch.dtype = torch.bfloat16
    weights: int = 1
    layout: str = "contiguous"  # of the weights, or of their gradients
    is_odd: bool = False  # 4 does not divide the widths
    has_bias: bool = True
    is_mixed: bool = True  # biases and gradients are in fp32, as under autocast
    activation: str | None = None
    has_slope: bool = False
    adds: bool = False  # to an addend, or to the weights' gradients


_ODD = Variant(torch.float16, weights=2, is_odd=True, has_bias=False, is_mixed=False)
# Between them, a product's variants have each value of each option. All pairs would take hours.
VARIANTS = {
    "forward": {
        "plain": Variant(),
        "gelu": Variant(activation="gelu", has_slope=True),
        "three transposed": Variant(weights=3, layout="transposed"),
        "fp16 gelu_tanh": Variant(torch.float16, activation="gelu_tanh", has_slope=True),
        "stepped relu": Variant(layout="stepped", is_mixed=False, activation="relu"),
        "odd widths": _ODD,
    },
    "input gradient": {
        "plain": Variant(is_mixed=False),
        "transposed with a slope": Variant(layout="transposed", is_mixed=False, has_slope=True),
        "three with an addend": Variant(weights=3, adds=True),
        "stepped fp16": Variant(torch.float16, layout="stepped"),
        "odd widths": _ODD,
    },
    "weight gradient": {
        "plain": Variant(adds=True),
        "three filled": Variant(weights=3),
        "transposed fp16": Variant(torch.float16, layout="transposed", adds=True),
        "odd widths": _ODD,
    },
}
CHECKED = [
    Shape((4608, 1096, 552), (4501, 1084, 540)),  # more tiles than programs, and a split
    Shape((4608, 144, 96), (70, 136, 88)),  # the loop for multiples of 8, and empty parts
    Shape((8, 16, 16), (5, 4, 12)),
    Shape((8, 8, 8), (0, 4, 4)),
    Shape((8, 8, 8), (8, 8, 0)),
    Shape((8, 8, 8), (8, 0, 8)),
]


def _whole_and_cut(tokens: int, n: int, k: int) -> list[Shape]:
    """A super weight at its full size, and a subnet on a batch that does not fill its graph."""
    cut = {768: 540, 3072: 2048}
    return [
        Shape((tokens, n, k), (tokens, n, k)),
        Shape((tokens, n, k), (tokens * 2 // 3, cut.get(n, n), cut.get(k, k))),
    ]


TIMED = {
    "forward, large": _whole_and_cut(8192, 3072, 768) + _whole_and_cut(8192, 768, 3072),
    "forward, medium": _whole_and_cut(4096, 768, 768) + _whole_and_cut(2048, 768, 3072),
    "forward, small": _whole_and_cut(512, 768, 768) + _whole_and_cut(1024, 768, 3072),
    "input gradient, large": _whole_and_cut(8192, 768, 3072) + _whole_and_cut(8192, 3072, 768),
    "input gradient, medium": _whole_and_cut(4096, 768, 768) + _whole_and_cut(2048, 3072, 768),
    "input gradient, small": _whole_and_cut(512, 768, 768) + _whole_and_cut(1024, 3072, 768),
    "weight gradient, large": _whole_and_cut(4096, 3072, 2048),
    "weight gradient, medium": _whole_and_cut(2048, 3072, 768) + _whole_and_cut(8192, 768, 3072),
    "weight gradient, small": _whole_and_cut(2048, 768, 768),
    tiles.LONG: _whole_and_cut(4096, 768, 768) + _whole_and_cut(12288, 768, 768),
}


def _laid_out(matrix: Tensor, layout: str) -> Tensor:
    if layout == "transposed":
        return matrix.T.contiguous().T
    return matrix.repeat_interleave(2, dim=1)[:, ::2] if layout == "stepped" else matrix


class _Product(Case):
    def __init__(self, variant: Variant, shape: Shape, device: torch.device) -> None:
        super().__init__(variant.dtype, device)
        (m, n, k), (most_m, most_n, most_k), multiple = shape.active, shape.capacity, 4
        if variant.is_odd:
            n, k, multiple = max(n - 1, 0), max(k - 1, 0), 1
        sizes = self.size(m, most_m), self.size(k, most_k, multiple), self.size(n, most_n, multiple)
        self.variant, self.spec = variant, LinearSpec(*sizes, variant.dtype, variant.activation)
        self.parameter_dtype = torch.float32 if variant.is_mixed else variant.dtype
        self.m, self.n, self.k = m, n, k
        # Each pair is a matrix's whole shape and its active block.
        self.of_input, self.of_output = ((most_m, most_k), (m, k)), ((most_m, most_n), (m, n))
        self.of_weight, self.of_bias = ((most_n, most_k), (n, k)), ((most_n,), (n,))

    def make_weights(self, depth: int) -> list[Tensor]:
        weights = [self.input(*self.of_weight, max(depth, 1) ** -0.5) for _ in self.indices]
        return [_laid_out(weight, self.variant.layout) for weight in weights]

    @property
    def indices(self) -> range:
        return range(self.variant.weights)


class Forward(_Product):
    def __init__(self, variant: Variant, shape: Shape, device: torch.device) -> None:
        super().__init__(variant, shape, device)
        self.x, self.weights = self.input(*self.of_input), self.make_weights(self.k)
        self.biases = [
            self.input(*self.of_bias).to(self.parameter_dtype) if variant.has_bias else None
            for _ in self.indices
        ]
        self.outs = [self.output(f"output {i}", *self.of_output) for i in self.indices]
        self.slope = self.output("the slope", *self.of_output) if variant.has_slope else None
        bias = self.biases[0]
        self._narrow_bias = None if bias is None else bias[: self.n].to(self.dtype)

    def run(self) -> None:
        launchers.linear_forward(
            self.spec, self.x, self.weights, self.biases, self.outs, self.slope
        )

    def run_library(self) -> Tensor:
        weight = self.weights[0][: self.n, : self.k]
        return F.linear(self.x[: self.m, : self.k], weight, self._narrow_bias)

    def reference(self, dtype: torch.dtype) -> Sequence[Tensor]:
        x, outs = self.x[: self.m, : self.k].to(dtype), []
        for weight, bias in zip(self.weights, self.biases, strict=True):
            bias = None if bias is None else bias[: self.n].to(dtype)
            outs.append(F.linear(x, weight[: self.n, : self.k].to(dtype), bias))
        if self.spec.activation is None:
            return outs
        before = outs[0].requires_grad_()
        after = ACTIVATION_FUNCTIONS[self.spec.activation](before)
        slopes = () if self.slope is None else torch.autograd.grad(after.sum(), before)
        return after.detach(), *slopes


class InputGradient(_Product):
    def __init__(self, variant: Variant, shape: Shape, device: torch.device) -> None:
        super().__init__(variant, shape, device)
        self.grads = [self.input(*self.of_output) for _ in self.indices]
        self.weights = self.make_weights(self.n)
        self.slope = self.input(*self.of_input) if variant.has_slope else None
        self.addend = self.input(*self.of_input).to(self.parameter_dtype) if variant.adds else None
        self.x_grad = self.output("the input's gradient", *self.of_input, self.parameter_dtype)

    def run(self) -> None:
        tensors = self.grads, self.weights, self.x_grad, self.slope, self.addend
        launchers.linear_input_grad(self.spec, *tensors)

    def run_library(self) -> Tensor:
        return self.grads[0][: self.m, : self.n] @ self.weights[0][: self.n, : self.k]

    def reference(self, dtype: torch.dtype) -> Sequence[Tensor]:
        total = torch.zeros(self.m, self.k, dtype=dtype, device=self.device)
        for grad, weight in zip(self.grads, self.weights, strict=True):
            total += grad[: self.m, : self.n].to(dtype) @ weight[: self.n, : self.k].to(dtype)
        if self.slope is not None:
            total *= leading(self.slope, total.shape)
        return [total if self.addend is None else total + leading(self.addend, total.shape)]


class WeightGradient(_Product):
    def __init__(self, variant: Variant, shape: Shape, device: torch.device) -> None:
        super().__init__(variant, shape, device)
        self.x, scale = self.input(*self.of_input), max(self.m, 1) ** -0.5
        self.grads = [self.input(*self.of_output, scale) for _ in self.indices]
        self.weight_grads, dtype = [], self.parameter_dtype
        for i in self.indices:
            name, outside = f"weight {i}'s gradient", UNTOUCHED if variant.adds else 0.0
            buffer = _laid_out(self.output(name, *self.of_weight, dtype, outside), variant.layout)
            self.outputs[name] = self.outputs[name]._replace(buffer=buffer)
            self.weight_grads.append(buffer)
        self.bias_grads = [
            self.output(f"bias {i}'s gradient", *self.of_bias, dtype, outside=0.0)
            if variant.has_bias
            else None
            for i in self.indices
        ]

    def run(self) -> None:
        tensors = self.grads, self.x, self.weight_grads, self.bias_grads
        launchers.linear_parameter_grads(self.spec, *tensors, add_to_weights=self.variant.adds)

    def run_library(self) -> tuple[Tensor, Tensor]:
        grad = self.grads[0][: self.m, : self.n]
        return grad.T @ self.x[: self.m, : self.k], grad.sum(0)

    def reference(self, dtype: torch.dtype) -> Sequence[Tensor]:
        x, before = self.x[: self.m, : self.k].to(dtype), UNTOUCHED if self.variant.adds else 0.0
        grads = [grad[: self.m, : self.n].to(dtype) for grad in self.grads]
        of_biases = [grad.sum(0) for grad in grads if self.variant.has_bias]
        return [(grad.T @ x).double() + before for grad in grads] + of_biases


_CASES = {"forward": Forward, "input gradient": InputGradient, "weight gradient": WeightGradient}


def _overrides(names: Sequence[str], tile: Candidate | None) -> Overrides:
    return dict.fromkeys(names, tile)


def rows(product: str, device: torch.device) -> Iterator[Row]:
    """Those with pointers, and then those with descriptors if the card has them."""
    candidates, variants = tiles.candidates(device), VARIANTS[product]
    names = [name for name in TIMED if name.startswith(product)]

    def cases(variant: Variant, shapes: Sequence[Shape]) -> list[CaseMaker]:
        return [partial(_CASES[product], variant, shape, device) for shape in shapes]

    for suffix in "", tiles.DESCRIBED:
        checks = {}
        for label, variant in variants.items():
            if suffix and variant.layout == "stepped":  # which would go to the pointer kernel
                variant = variant._replace(layout="contiguous")
            checks[label] = cases(variant, CHECKED)
        siblings = [name + suffix for name in tiles.DEFAULTS if name.startswith(product)]
        for name in names:
            if name + suffix in candidates:
                yield Row(
                    name=name + suffix,
                    kernel=product + suffix,
                    candidates=candidates[name + suffix],
                    overrides=partial(_overrides, siblings),
                    checks=checks,
                    workloads=cases(variants["plain"], TIMED[name]),
                    baseline=name if suffix else None,
                )
