"""A layer's parts by role, however a checkpoint names, stacks or transposes them."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from transformers import initialization

import ehat_kernels as ek

from ...types import Config
from ..labels import at_least_fp32
from .sublayers import LayerConfig


class Dims(NamedTuple):
    """The widths of one layer. Exported modelling files use these fields' names."""

    hidden: int
    attention: int
    ffn: int
    source: int = 0  # the width of what a decoder attends to
    group: int = 1  # query heads for each key head
    head: int = 0  # a head's size, where a norm needs it
    cross: int = 0  # the width of a decoder's attention to the source

    @property
    def keys(self) -> int:
        return self.attention // self.group

    @property
    def qkv(self) -> int:
        return self.attention + 2 * self.keys


NormKind = Literal["layer", "gain", "rms", "offset_rms"]  # the second is a LayerNorm without a bias


class OffsetRMSNorm(nn.RMSNorm):
    """Gemma's RMSNorm, whose gain is 1 more than its weight."""

    def initialise(self) -> None:
        initialization.zeros_(self.weight)

    @property
    def gain(self) -> Tensor:
        return 1 + at_least_fp32(self.weight)

    def forward(self, x: Tensor, **options: Any) -> Tensor:
        return ek.sliced_rms_norm(x, self.gain, self.eps or 0, **options)


def make_norm(kind: NormKind, width: int, eps: float) -> nn.Module:
    if kind == "offset_rms":
        return OffsetRMSNorm(width, eps)
    if kind == "rms":
        return ek.SlicedRMSNorm(width, eps)
    return ek.SlicedLayerNorm(width, eps, bias=kind == "layer")


class LayerScale(nn.Module):
    """A gain for each channel of what a sublayer adds to the stream (Touvron et al., 2021)."""

    def __init__(self, width: int, start: float) -> None:
        super().__init__()
        self.lambda1, self.start = nn.Parameter(torch.empty(width)), start

    def initialise(self) -> None:
        initialization.constant_(self.lambda1, self.start)


class Role(NamedTuple):
    """A linear's place in a layer: its sublayer, and the widths that it maps between."""

    sublayer: str
    inputs: tuple[str, ...]  # a field of `Dims` for each of the parts that are stacked
    outputs: str

    def shape(self, dims: Dims) -> tuple[list[int], int]:
        return [getattr(dims, name) for name in self.inputs], getattr(dims, self.outputs)


# In the order that they run. Each sublayer also has a norm, as in `attention_norm`. It may end in
# another, as in `ffn_output_norm`, or in a `LayerScale`, as in `ffn_scale`.
LINEARS = {
    "query": Role("attention", ("hidden",), "attention"),
    **dict.fromkeys(("key", "value"), Role("attention", ("hidden",), "keys")),
    "qkv": Role("attention", ("hidden",) * 3, "attention"),
    "grouped_qkv": Role("attention", ("hidden",), "qkv"),
    "out": Role("attention", ("attention",), "hidden"),
    "cross_query": Role("cross", ("hidden",), "cross"),
    **dict.fromkeys(("cross_key", "cross_value"), Role("cross", ("source",), "cross")),
    "cross_qkv": Role("cross", ("hidden", "source", "source"), "cross"),
    "cross_out": Role("cross", ("cross",), "hidden"),
    **dict.fromkeys(("gate", "up"), Role("ffn", ("hidden",), "ffn")),
    "gate_up": Role("ffn", ("hidden",) * 2, "ffn"),
    "down": Role("ffn", ("ffn",), "hidden"),
}


HEAD_NORMS = "query_norm", "key_norm"


class Projection(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    parts: int = 1  # stacked along the outputs
    transposed: bool = False  # stored as [in, out]


class Weights(NamedTuple):
    """One sublayer's weights. The last projection leads back to the hidden size."""

    projections: list[Projection]
    norm: Any  # LayerNorm, RMSNorm or Identity
    matrices: list[Tensor]  # an [out, in] view of each part
    biases: list[Tensor | None]
    head_norms: Sequence[Any] = ()  # of each query head, and of each key head
    output_norm: Any = None  # of the last projection's result
    scale: Tensor | None = None  # of that result's channels

    @classmethod
    def of(cls, projections: list[Projection], norm: nn.Module, *others: Any) -> "Weights":
        matrices: list[Tensor] = []
        biases: list[Tensor | None] = []
        for weight, bias, parts, transposed in projections:
            weight = weight.T if transposed else weight
            matrices += weight.chunk(parts) if parts > 1 else (weight,)
            biases += (bias,) * parts if bias is None or parts == 1 else bias.chunk(parts)
        return cls(projections, norm, matrices, biases, *others)

    def with_projections(self, projections: list[Projection]) -> "Weights":
        return self.of(projections, self.norm, self.head_norms, self.output_norm, self.scale)

    def folded(self) -> "Weights":
        """The weights as the kernels take them, with any scale in a copy of the last projection."""
        if (scale := self.scale) is None:
            return self
        *firsts, (weight, bias, *_) = self.projections
        last = Projection(scale[:, None] * weight, None if bias is None else scale * bias)
        return self._replace(scale=None).with_projections([*firsts, last])

    def tensors(self) -> list[Tensor]:
        norms = filter(None, (self.norm, *self.head_norms, self.output_norm))
        gains = (x for norm in norms for x in norm.parameters())
        return [*self.matrices, *(x for x in (*self.biases, self.scale) if x is not None), *gains]


@dataclass(frozen=True)
class Linear:
    """A projection that is an `nn.Linear`. A family that stores its own otherwise subclasses it."""

    path: str
    bias: bool = True

    def build(self, config: Config, inputs: Sequence[int], outputs: int) -> nn.Module:
        return nn.Linear(inputs[0], len(inputs) * outputs, self.bias)

    def read(self, module: nn.Linear, parts: int, heads: int) -> list[Projection]:
        return [Projection(parameter(module, "weight"), parameter(module, "bias"), parts)]

    def write(self, module: nn.Linear, stacked: Projection, heads: int) -> None:
        """Stores what `read` gave, if that was a copy."""


class LayerTable:
    """A map from roles to paths within a layer. Stored searches depend on the order of the
    parameters, which is that of the keywords."""

    def __init__(self, norm: NormKind = "layer", /, **paths: str | Linear) -> None:
        self.norm, self._paths = norm, paths
        self.norm_tensors = 2 if norm == "layer" else 1
        self._head_norms = [str(paths[name]) for name in HEAD_NORMS if name in paths]
        self.linears = {
            name: Linear(path) if isinstance(path, str) else path
            for name in LINEARS
            if (path := paths.get(name))
        }
        kinds = dict.fromkeys(LINEARS[name].sublayer for name in self.linears)
        self._sublayers = {
            str(paths[f"{sublayer}_norm"]): [
                (linear, len(LINEARS[name].inputs))
                for name, linear in self.linears.items()
                if LINEARS[name].sublayer == sublayer
            ]
            for sublayer in kinds
        }
        self._output_norms, self._scales = (
            [str(paths[name]) for kind in kinds if (name := f"{kind}_{end}") in paths]
            for end in ("output_norm", "scale")
        )
        self.has_output_norms = bool(self._output_norms)

    def build(
        self, layer: nn.Module, config: Config, dims: Dims, layer_config: LayerConfig
    ) -> None:
        for name, path in self._paths.items():
            if linear := self.linears.get(name):
                with warnings.catch_warnings():  # a sublayer that is skipped has empty weights
                    warnings.filterwarnings("ignore", "Initializing zero-element")
                    place(layer, linear.path, linear.build(config, *LINEARS[name].shape(dims)))
            elif name == "attention_norm" and layer_config.input_is_normed:
                place(layer, str(path), nn.Identity())
            elif path in self._scales:
                place(layer, str(path), LayerScale(dims.hidden, config.layerscale_value))
            elif self.norm.endswith("rms"):
                width = dims.head if name in HEAD_NORMS else dims.hidden
                kind = nn.RMSNorm if self.norm == "rms" else OffsetRMSNorm
                place(layer, str(path), kind(width, layer_config.norm_eps))
            else:
                norm = nn.LayerNorm(dims.hidden, layer_config.norm_eps, bias=self.norm == "layer")
                place(layer, str(path), norm)

    def read(self, layer: nn.Module, heads: int) -> list[Weights]:
        """Each sublayer's weights, read anew since FSDP swaps parameters and users swap modules."""
        sublayers: list[Weights] = []
        for number, (norm, linears) in enumerate(self._sublayers.items()):
            projections = []
            for linear, parts in linears:
                projections += linear.read(find(layer, linear.path), parts, heads)
            head_norms = () if sublayers else [find(layer, path) for path in self._head_norms]
            output_norm = find(layer, self._output_norms[number]) if self._output_norms else None
            scale = find(layer, self._scales[number]).lambda1 if self._scales else None
            sublayers.append(
                Weights.of(projections, find(layer, norm), head_norms, output_norm, scale)
            )
        return sublayers

    def write(self, layer: nn.Module, weights: Sequence[Weights], heads: int) -> None:
        """Stores the `weights` that `read` gave, once they have been changed in place."""
        for linears, sublayer in zip(self._sublayers.values(), weights, strict=True):
            first = linears[0][0]
            first.write(find(layer, first.path), sublayer.projections[0], heads)

    def count_parameters(self, dims: Dims) -> int:
        count = self.norm_tensors * dims.hidden * len(self._sublayers)
        count += dims.head * len(self._head_norms)
        count += dims.hidden * (len(self._output_norms) + len(self._scales))
        for name, linear in self.linears.items():
            inputs, outputs = LINEARS[name].shape(dims)
            count += outputs * (sum(inputs) + linear.bias * len(inputs))
        return count

    def count_macs(self, dims: Dims, length: int, attended: int = 0) -> int:
        """The multiply-adds of the matmuls, the norms and the queries' scaling. A source has
        `attended` rows for each token."""
        each = dims.hidden * len(self._sublayers)
        each += dims.attention * (1 + 2 * length) + dims.cross * (1 + 2 * length * attended)
        for name in self.linears:
            inputs, outputs = LINEARS[name].shape(dims._replace(source=dims.source * attended))
            each += sum(inputs) * outputs
        return length * each

    def layout(self) -> tuple[dict[str, tuple[str, int, str]], list[str]]:
        """Each linear's inputs, parts and outputs by its path, and each sublayer's norm's path."""
        roles = {linear.path: LINEARS[name] for name, linear in self.linears.items()}
        linears = {path: (x.inputs[0], len(x.inputs), x.outputs) for path, x in roles.items()}
        return linears, [*self._sublayers]


def place(root: nn.Module, path: str, module: nn.Module) -> None:
    """Adds a module at a dotted path. Levels that are mere names become `ModuleDict`s."""
    *levels, name = path.split(".")
    for level in levels:
        if level not in root._modules:
            root.add_module(level, nn.ModuleDict())
        root = find(root, level)
    root.add_module(name, module)


def find(root: Any, path: str) -> Any:
    """`get_submodule`, ten times as fast."""
    for level in path.split("."):
        root = root._modules[level]
    return root


def parameter(module: nn.Module, name: str) -> Any:
    """`getattr`, five times as fast unless a parametrisation computes it."""
    stored = module._parameters
    return stored[name] if name in stored else getattr(module, name)


def owner(x: Tensor) -> Tensor:
    """The parameter that a tensor is, or is a view of."""
    return x if isinstance(x, nn.Parameter) or x._base is None else x._base
