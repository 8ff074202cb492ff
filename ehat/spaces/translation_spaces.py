"""The named spaces of a pretrained encoder-decoder, whose widths stay as they are."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

from ..errors import InputError
from .search_space import SearchSpace
from .space import Space
from .translation import TranslationSpace, TranslationSubnet

_SHARES = 1 / 2, 3 / 4, 1
_DEPTH_SHARES = {"encoder": (2 / 3, 5 / 6, 1), "decoder": (1 / 3, 1 / 2, 2 / 3, 1)}


def _choices(sizes: Sequence[int], shares: Sequence[float], step: int = 1) -> list[int]:
    if len(set(sizes)) > 1:
        raise InputError("this model's layers differ in size: choose the space full, or a file")
    parts = (max(round(share * sizes[0] / step), 1) * step for share in shares[:-1])
    return sorted({*(min(part, sizes[0]) for part in parts), sizes[0]})


def _default(full: TranslationSubnet) -> TranslationSpace:
    """Each layer has its own heads and FFN size. The decoder, which costs most, may lose most."""
    choices = {"cross_heads": _choices(full.cross_heads, _SHARES), "attended_layers": [1]}
    for side, depth_shares in _DEPTH_SHARES.items():
        heads, ffn_sizes = (getattr(full, f"{side}_{name}") for name in ("heads", "ffn_sizes"))
        choices[f"{side}_widths"] = [getattr(full, f"{side}_width")]
        choices[f"{side}_layers"] = _choices([len(heads)], depth_shares)
        choices[f"{side}_heads"] = _choices(heads, _SHARES)
        choices[f"{side}_ffn_sizes"] = _choices(ffn_sizes, _SHARES, step=8)
    return TranslationSpace(**choices)


def _stock(full: TranslationSubnet) -> Space:
    """What transformers' own classes hold: all heads, and both stacks' FFNs cut alike."""
    space, subnets = _default(full), []
    ffn_sizes = [*zip(space.encoder_ffn_sizes[::-1], space.decoder_ffn_sizes[::-1], strict=False)]
    for encoder, decoder, (encoder_ffn, decoder_ffn) in itertools.product(
        space.encoder_layers, space.decoder_layers, ffn_sizes
    ):
        shallow = full.only_layers(range(encoder), range(decoder))
        narrow = [encoder_ffn] * encoder, [decoder_ffn] * decoder
        subnets.append(replace(shallow, encoder_ffn_sizes=narrow[0], decoder_ffn_sizes=narrow[1]))
    return SearchSpace.of(subnets)


NAMED_SPACES: dict[str, Callable[[TranslationSubnet], Space]] = {
    "default": _default,
    "stock": _stock,
}
