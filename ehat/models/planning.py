"""`Layer.forward` as a launch plan, so that a CPU runs its kernels without Python between them.

It makes the same kernel calls, and tests/models/test_plans.py holds every family to the same bits.
"""

from collections.abc import Iterable
from functools import cache
from itertools import takewhile
from operator import attrgetter
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from ehat_kernels import Offsets, plans

from .additions import is_plain
from .kv_cache import Keys, KVCache
from .layer import Layer
from .packing import Memory, Tokens
from .parts import Weights, parameter
from .sizes import LayerSizes
from .sublayers import Style, drops

_rates = attrgetter("attention_dropout", "ffn_dropout", "output_dropout", "activation_dropout")


class Call(NamedTuple):
    """A layer, and its arguments beside the input."""

    layer: Layer
    size: LayerSizes
    tokens: Tokens
    source: Memory | Keys | None = None
    cache: KVCache | None = None
    weights: list[Weights] | None = None


class _Bound(NamedTuple):
    """Where a plan finds its tensors and sizes."""

    weights: list[Weights]
    size: LayerSizes
    tokens: Tokens
    source: Keys
    cache: KVCache


TrainingNode = plans.Node[_Bound]


class _Kind(NamedTuple):
    """All that a layer's steps depend on."""

    style: Style
    norms: tuple[tuple[float, bool] | None, ...]  # each sublayer's eps, and whether it is RMS
    head_norms: tuple[float, ...]  # their eps
    is_gated: bool
    has_turns: bool
    has_source: bool
    has_cache: bool
    selects: bool


def run_planned(x: Tensor, calls: list[Call]) -> Tensor | None:
    """All layers at once. None if they must go one by one, as for training or on a GPU."""
    if not (kernels := _for_inference(x)) or not _all_suit(calls):
        return None
    return plans.Chain(kernels, [*map(_launch, calls)])(x)


class PlannedStep:
    """The calls of a decoding step, which serve the next ones too, as a GPU's graph does."""

    def __init__(self, kernels: object, x: Tensor, calls: list[Call]) -> None:
        self._chain, self._shape = plans.Chain(kernels, [*map(_launch, calls)]), x.shape
        self._turns = calls[0].tokens.turns or {}
        self._slots = cast(KVCache, calls[0].cache).slots

    @classmethod
    def of(cls, x: Tensor, calls: Iterable[Call]) -> "PlannedStep | None":
        if not (kernels := _for_inference(x)) or not _all_suit(listed := [*calls]):
            return None
        return cls(kernels, x, listed)

    def __call__(self, x: Tensor, positions: Tensor, slots: Tensor) -> Tensor | None:
        """None if the calls no longer serve."""
        if x.shape != self._shape or _for_inference(x) is not self._chain.kernels:
            return None
        self._slots.copy_(slots)
        for rotary, turns in self._turns.items():
            turns.copy_(rotary.turns(positions))
        return self._chain(x)


def training_nodes(x: Tensor, calls: list[Call]) -> list[TrainingNode]:
    """A node of autograd for each layer, up to the first that must be called. A single one would
    hold every activation until the last gradient. All are bound before any runs, since a layer's
    work drives Python out of the caches."""
    if not torch.is_grad_enabled() or not (kernels := plans.kernels_for(x)):
        return []
    return [plans.Node(kernels, *_launch(call)) for call in takewhile(_suits_training, calls)]


def _suits_training(call: Call) -> bool:
    layer, size, tokens, source, cached, _ = call
    return (
        _suits(call)
        and not (layer.style.pre_norm or layer.gradient_checkpointing)
        and not drops(size.activation_dropout)
        and all(own is None for own in (source, cached, tokens.read, tokens.bias))
    )


def _for_inference(x: Tensor) -> object:
    return None if torch.is_grad_enabled() else plans.kernels_for(x)


def _all_suit(calls: list[Call]) -> bool:
    return all(_suits(call) and not any(map(drops, _rates(call.size))) for call in calls)


def _suits(call: Call) -> bool:
    layer, _, tokens, source, cached, _ = call
    return (
        is_plain(layer, Layer)
        and isinstance(tokens.width, int)
        and (cached is None or isinstance(cached.filled.length, int))
        and not isinstance(source, Memory)
    )


def _launch(call: Call) -> tuple[plans.Plan[_Bound], _Bound]:
    layer, size, tokens, source, cached, weights = call
    weights = weights or layer.weights(size.num_heads, size.group_size)
    kind = _Kind(
        layer.style,
        tuple(
            None if type(norm := own.norm) is nn.Identity else (norm.eps, type(norm) is nn.RMSNorm)
            for own in weights
        ),
        tuple(norm.eps for norm in weights[0].head_norms),
        len(weights[-1].matrices) == 3,
        bool(tokens.turns and layer.style.rotary),
        source is not None and len(weights) == 3,
        cached is not None,
        tokens.read is not None,
    )
    return _recorded(kind), _Bound(weights, size, tokens, source, cached)  # type: ignore[arg-type]


@cache
def _recorded(kind: _Kind) -> plans.Plan[_Bound]:
    plan = _LayerPlan(kind)
    x = plan.self_attention(plans.INPUT)
    plan.feed_forward(plan.cross_attention(x) if kind.has_source else x)
    return plan


_SELF, _CROSS, _FFN = 0, 1, -1  # among a layer's weights
_Operand = plans.Operand[_Bound]


class _LayerPlan(plans.Plan[_Bound]):
    def __init__(self, kind: _Kind) -> None:
        super().__init__()
        self._kind, self._style = kind, kind.style

    def self_attention(self, x: int) -> int:
        kind, rotary, seen = self._kind, self._style.rotary, self._before(_SELF, x)
        q = self._linear(_SELF, 0, self._read(seen), lambda c: c.size.attention_width)
        k, v = (
            self._linear(_SELF, part, seen, lambda c: c.size.key_width or c.size.attention_width)
            for part in (1, 2)
        )
        if kind.has_turns and rotary:
            turns: plans.Getter[_Bound] = lambda c: c.tokens.turns[rotary]  # type: ignore[index]  # noqa: E731
            q = self.step(
                "rotary", self._each_head(0, q), self._read(turns, lambda c: turns(c).size(-1))
            )
            k = self.step("rotary", self._each_head(1, k), turns)
        if kind.has_cache:
            k = self.step("put", lambda c: c.cache.filled.k, lambda c: c.cache.slots, k)
            v = self.step("put", lambda c: c.cache.filled.v, lambda c: c.cache.slots, v)
        mixed = self.step(
            "attention",
            q,
            k,
            v,
            lambda c: c.cache.filled.mask if c.cache else c.tokens.key_mask,
            lambda c: _starts(c.tokens.after_reading()),
            lambda c: _starts(c.tokens),
            _relative_bias,
            sizes=[lambda c: c.size.num_heads, lambda c: c.size.key_heads or c.size.num_heads],
            dropout=lambda c: c.size.attention_dropout,
            **self._style.mask._asdict(),
        )
        return self._after(_SELF, self._read(x), mixed)

    def cross_attention(self, x: int) -> int:
        q = self._linear(_CROSS, 0, self._before(_CROSS, x), lambda c: c.size.attention_width)
        source = lambda c: c.source.k, lambda c: c.source.v, lambda c: c.source.mask
        sizes = [lambda c: c.size.cross_heads] * 2
        mixed = self.step("attention", q, *source, *[_nothing] * 3, sizes=sizes)
        return self._after(_CROSS, x, mixed)

    def feed_forward(self, x: int) -> int:
        seen, activation = self._before(_FFN, x), self._style.activation
        if self._kind.is_gated:
            both = (self._linear(_FFN, part, seen, lambda c: c.size.ffn_size) for part in (0, 1))
            return self._after(_FFN, x, self.step("gate", *both, activation=activation))
        inner = self._linear(_FFN, 0, seen, lambda c: c.size.ffn_size, activation)
        return self._after(_FFN, x, inner)

    def _linear(
        self,
        place: int,
        part: int,
        x: _Operand,
        outputs: plans.Getter[_Bound],
        activation: str | None = None,
    ) -> int:
        own = lambda c: c.weights[place].matrices[part], lambda c: c.weights[place].biases[part]
        return self.step("linear", x, *own, sizes=[outputs], activation=activation)

    def _before(self, place: int, x: int) -> int:
        return self._normed(place, x, _nothing) if self._style.pre_norm else x

    def _after(self, place: int, x: _Operand, inner: int) -> int:
        change = self._linear(place, -1, inner, lambda c: c.tokens.width)
        if self._style.pre_norm:
            return self.step("add", x, change)
        rate = attrgetter("size.ffn_dropout" if place == _FFN else "size.output_dropout")
        return self._normed(place, change, x, dropout=rate)

    def _normed(self, place: int, x: int, residual: _Operand, **options: Any) -> int:
        if (norm := self._kind.norms[place]) is None:
            return x
        eps, is_rms = norm
        gain = lambda c: parameter(c.weights[place].norm, "weight")  # noqa: E731
        bias = _nothing if is_rms else lambda c: parameter(c.weights[place].norm, "bias")
        return self.step("norm", x, residual, gain, bias, eps=eps, is_rms=is_rms, **options)

    def _each_head(self, side: int, x: int) -> int:
        if not (eps := self._kind.head_norms):
            return x
        gain = lambda c: c.weights[_SELF].head_norms[side].weight  # noqa: E731
        return self.step("head_norm", x, gain, eps=eps[side], is_rms=True)

    def _read(
        self, x: _Operand, width: plans.Getter[_Bound] = attrgetter("tokens.width")
    ) -> _Operand:
        if not self._kind.selects:
            return x
        numbers: _Operand = lambda c: c.tokens.read and c.tokens.read.numbers  # noqa: E731
        return self.step("take", x, numbers, sizes=[width])


def _nothing(_: _Bound) -> None:
    return None


def _starts(tokens: Tokens) -> Tensor | None:
    return tokens.offsets.values if isinstance(tokens.offsets, Offsets) else tokens.offsets


def _relative_bias(call: _Bound) -> Tensor | None:
    if (make := call.tokens.bias) is None:
        return None
    keys = call.cache.filled.k.size(1) if call.cache else call.tokens.rows
    return make(call.size.num_heads, keys).float()
