"""Subnets and search spaces of encoder-decoders."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, fields, replace

from ..errors import SubnetError
from ..types import Record
from .architecture import (
    Architecture,
    StackUnits,
    brief,
    check_within,
    kept_layers,
    per_layer,
    whole_number,
    whole_numbers,
)
from .space import Pick, Space

ENCODER_LISTS = ("encoder_heads", "encoder_ffn_sizes")
DECODER_LISTS = ("decoder_heads", "decoder_ffn_sizes", "cross_heads", "attended_layers")
_LISTS = {"kept_encoder_layers": ENCODER_LISTS, "kept_decoder_layers": DECODER_LISTS}


@dataclass(frozen=True, kw_only=True)
class TranslationSubnet(Architecture):
    """Two widths, and lists with an entry for each layer of the encoder or of the decoder.

    `attended_layers` says to how many of the encoder's last layers a decoder layer attends, by
    default one. Each stack has the supernet's first layers, unless it names those that are kept.
    """

    encoder_width: int
    encoder_heads: Sequence[int]
    encoder_ffn_sizes: Sequence[int]
    decoder_width: int
    decoder_heads: Sequence[int]
    decoder_ffn_sizes: Sequence[int]
    cross_heads: Sequence[int]
    attended_layers: Sequence[int] = ()
    kept_encoder_layers: Sequence[int] | None = None
    kept_decoder_layers: Sequence[int] | None = None

    def __post_init__(self) -> None:
        for name in "encoder_width", "decoder_width":
            object.__setattr__(self, name, whole_number(name, getattr(self, name)))
        for kept, names in _LISTS.items():
            depth = len(whole_numbers(names[0], getattr(self, names[0])))
            for name in names:
                sizes = getattr(self, name)
                sizes = [1] * depth if name == "attended_layers" and sizes == () else sizes
                object.__setattr__(self, name, per_layer(name, sizes, depth))
            object.__setattr__(self, kept, kept_layers(kept, getattr(self, kept), depth))
        if (most := max(self.attended_layers)) > len(self.encoder_heads):
            raise SubnetError(
                f"a decoder layer attends to {most} encoder layers, but the subnet has only "
                f"{len(self.encoder_heads)}"
            )

    def stack_units(self) -> list[StackUnits]:
        encoder = zip(self.encoder_heads, self.encoder_ffn_sizes, strict=True)
        decoder = zip(self.decoder_heads, self.cross_heads, self.decoder_ffn_sizes, strict=True)
        return [
            dict(zip(self.kept_encoder_layers or itertools.count(), encoder, strict=False)),
            dict(zip(self.kept_decoder_layers or itertools.count(), decoder, strict=False)),
        ]

    def only_layers(self, encoder: Sequence[int], decoder: Sequence[int]) -> "TranslationSubnet":
        """The subnet, cut down to these of the supernet's layers."""
        sizes: Record = {}
        stacks = zip(_LISTS.items(), (encoder, decoder), self.stack_units(), strict=True)
        for (kept, names), wanted, present in stacks:
            if missing := [layer for layer in wanted if layer not in present]:
                raise SubnetError(f"{kept} has {missing[0]}, but there are only {[*present]}")
            places, sizes[kept] = [*map([*present].index, wanted)], [*wanted]
            sizes |= {name: [getattr(self, name)[place] for place in places] for name in names}
        return replace(self, **sizes)

    def extracted(self) -> "TranslationSubnet":
        """The shape of a model that has only this subnet's weights."""
        return self.within(self)

    def within(self, larger: "TranslationSubnet") -> "TranslationSubnet":
        pairs = zip(self.stack_units(), larger.stack_units(), strict=True)
        encoder, decoder = ([*map([*theirs].index, ours)] for ours, theirs in pairs)
        return replace(self, kept_encoder_layers=encoder, kept_decoder_layers=decoder)

    @property
    def approx_parameters(self) -> int:
        e, d = self.encoder_width, self.decoder_width
        encoder = sum(4 * e + 2 * size for size in self.encoder_ffn_sizes)
        return e * encoder + d * sum(8 * d + 2 * size for size in self.decoder_ffn_sizes)

    def check_fits(self, supernet: Architecture) -> None:
        if not isinstance(supernet, TranslationSubnet):
            raise SubnetError("the subnet has two stacks of layers, but the model has one")
        check_within("the encoder's width", self.encoder_width, supernet.encoder_width)
        check_within("the decoder's width", self.decoder_width, supernet.decoder_width)
        for (kept, names), layers in zip(_LISTS.items(), self.stack_units(), strict=True):
            depth = len(getattr(supernet, names[0]))
            check_within(f"the {kept.split('_')[1]}'s depth", max(layers) + 1, depth)
            for name in names[:3]:
                for layer, size in zip(layers, getattr(self, name), strict=True):
                    limit = getattr(supernet, name)[layer]
                    check_within(f"layer {layer}'s entry of {name}", size, limit)

    def __str__(self) -> str:
        def stack(width: int, heads: Sequence[int], ffn_sizes: Sequence[int]) -> str:
            shape = f"depth {len(heads)}, width {width}"
            return f"{shape}, heads {brief(heads)}, FFN {brief(ffn_sizes)}"

        encoder = stack(self.encoder_width, self.encoder_heads, self.encoder_ffn_sizes)
        decoder = stack(self.decoder_width, self.decoder_heads, self.decoder_ffn_sizes)
        cross = f"cross heads {brief(self.cross_heads)}"
        cross += f", attends {brief(self.attended_layers)}" * (max(self.attended_layers) > 1)
        return f"encoder {encoder}; decoder {decoder}, {cross}"


@dataclass(frozen=True, kw_only=True)
class TranslationSpace(Space):
    """The choices for each size of a `TranslationSubnet`, and for its two depths."""

    encoder_widths: Sequence[int]
    encoder_layers: Sequence[int]
    encoder_heads: Sequence[int]
    encoder_ffn_sizes: Sequence[int]
    decoder_widths: Sequence[int]
    decoder_layers: Sequence[int]
    decoder_heads: Sequence[int]
    decoder_ffn_sizes: Sequence[int]
    cross_heads: Sequence[int]
    attended_layers: Sequence[int]

    def __post_init__(self) -> None:
        self._sort_choices(field.name for field in fields(self))
        if self.attended_layers[-1] > self.encoder_layers[0]:
            raise SubnetError(
                f"a decoder layer may attend to {self.attended_layers[-1]} encoder layers, but "
                f"the encoder may have only {self.encoder_layers[0]}"
            )

    @property
    def size(self) -> int:
        def stacks(widths: Sequence[int], depths: Sequence[int], lists: Sequence[str]) -> int:
            options = math.prod(len(getattr(self, name)) for name in lists)
            return len(widths) * sum(options**depth for depth in depths)

        encoders = stacks(self.encoder_widths, self.encoder_layers, ENCODER_LISTS)
        return encoders * stacks(self.decoder_widths, self.decoder_layers, DECODER_LISTS)

    def __iter__(self) -> Iterator[TranslationSubnet]:
        for depths in itertools.product(self.encoder_layers, self.decoder_layers):
            genes = [self.encoder_widths, self.decoder_widths]
            for depth, names in zip(depths, (ENCODER_LISTS, DECODER_LISTS), strict=True):
                genes += [getattr(self, name) for name in names for _ in range(depth)]
            for picks in map(iter, itertools.product(*genes)):
                yield self._subnet(depths, lambda *_, picks=picks: next(picks))

    def assemble(self, pick: Pick) -> TranslationSubnet:
        encoder = pick(("encoder_heads", None), self.encoder_layers)
        return self._subnet((encoder, pick(("decoder_heads", None), self.decoder_layers)), pick)

    def extremes(self) -> list[Architecture]:
        depths = self.encoder_layers[-1], self.decoder_layers[-1]
        most = max(map(len, asdict(self).values()))
        return [self._nth(depths, number) for number in range(most)]

    def to_dict(self) -> Record:
        return {name: list(choices) for name, choices in asdict(self).items()}

    def _nth(self, depths: tuple[int, int], number: int) -> TranslationSubnet:
        return self._subnet(depths, lambda _, choices: choices[number % len(choices)])

    def _subnet(self, depths: tuple[int, int], pick: Pick) -> TranslationSubnet:
        widths = "encoder_width", "decoder_width"
        sizes: Record = {name: pick((name, None), getattr(self, f"{name}s")) for name in widths}
        for depth, names in zip(depths, (ENCODER_LISTS, DECODER_LISTS), strict=True):
            for name in names:
                sizes[name] = [pick((name, layer), getattr(self, name)) for layer in range(depth)]
        return TranslationSubnet(**sizes)
