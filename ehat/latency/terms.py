"""The terms that a subnet's latency is close to a sum of, each with a cost of at least 0."""

from collections.abc import Sequence
from statistics import fmean
from typing import cast

from ..spaces import Architecture, Subnet, TranslationSubnet

HAT_COLUMNS = (
    *("encoder_embed_dim", "encoder_layer_num"),
    *("encoder_ffn_embed_dim_avg", "encoder_self_attention_heads_avg"),
    *("decoder_embed_dim", "decoder_layer_num"),
    *("decoder_ffn_embed_dim_avg", "decoder_self_attention_heads_avg"),
    *("decoder_ende_attention_heads_avg", "decoder_arbitrary_ende_attn_avg"),
)


def terms_of(subnet: Architecture) -> list[float]:
    if isinstance(subnet, Subnet):
        return _stack_terms(subnet)
    return translation_terms(hat_averages(cast(TranslationSubnet, subnet)))


def hat_averages(subnet: TranslationSubnet) -> list[float]:
    encoder = subnet.encoder_ffn_sizes, subnet.encoder_heads
    decoder = subnet.decoder_ffn_sizes, subnet.decoder_heads, subnet.cross_heads
    return [
        *(subnet.encoder_width, len(subnet.encoder_heads), *map(fmean, encoder)),
        *(subnet.decoder_width, len(subnet.decoder_heads), *map(fmean, decoder)),
        fmean(subnet.attended_layers),
    ]


def translation_terms(averages: Sequence[float]) -> list[float]:
    """From `HAT_COLUMNS`. An average times the depth is the sum over the layers."""
    e, encoder_depth, encoder_ffn, encoder_heads, d, depth, ffn, heads, cross_heads, seen = averages
    encoder = 1, e, e * encoder_ffn, encoder_heads
    decoder = 1, d, d * ffn, heads, cross_heads, seen, seen * e
    return [1, d, *(encoder_depth * x for x in encoder), *(depth * x for x in decoder)]


def _stack_terms(subnet: Subnet) -> list[float]:
    """The last layer stands apart, since a classifier may compute only one of its rows."""
    hidden, (*shapes, last) = subnet.hidden_size, subnet.layer_shapes()
    # The attention's four projections, of which those of grouped keys and values are narrower.
    pairs = zip(subnet.layer_shapes(), subnet.group_sizes(), strict=True)
    *areas, last_area = (
        hidden * (s.attention_width + s.attention_width // n) / 2 for s, n in pairs
    )
    rows = zip(areas, shapes, strict=True)
    layers = [(1, hidden, area, hidden * f, w, f, heads) for area, (_, heads, w, f) in rows]
    sums = map(sum, zip([0] * 7, *layers, strict=True))
    return [1, hidden, last_area, hidden * last.ffn_size, *sums]
