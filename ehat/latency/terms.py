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
        return _stack_terms(subnet) if subnet.resolution is None else _image_terms(subnet)
    return translation_terms(stack_averages(cast(TranslationSubnet, subnet)))


def stack_averages(subnet: TranslationSubnet) -> list[float]:
    encoder = subnet.encoder_ffn_sizes, subnet.encoder_heads
    decoder = subnet.decoder_ffn_sizes, subnet.decoder_heads, subnet.cross_heads
    return [
        *(subnet.encoder_width, len(subnet.encoder_heads), *map(fmean, encoder)),
        *(subnet.decoder_width, len(subnet.decoder_heads), *map(fmean, decoder)),
        fmean(subnet.attended_layers),
    ]


def translation_terms(averages: Sequence[float]) -> list[float]:
    """Makes the terms from `HAT_COLUMNS`. An average times the depth is a sum over the layers."""
    encoder_width, encoder_depth, encoder_ffn, encoder_heads = averages[:4]
    width, depth, ffn, heads, cross_heads, attended = averages[4:]
    encoder = 1, encoder_width, encoder_width * encoder_ffn, encoder_heads
    decoder = 1, width, width * ffn, heads, cross_heads, attended, attended * encoder_width
    return [1, width, *(encoder_depth * x for x in encoder), *(depth * x for x in decoder)]


def _image_terms(subnet: Subnet) -> list[float]:
    """Each term may grow with the number of patches, and attention does so with its square."""
    area, terms = (cast(int, subnet.resolution) / 100) ** 2, _stack_terms(subnet)
    attention = sum(shape.attention_width for shape in subnet.layer_shapes())
    return [*terms, *(area * term for term in terms), area**2 * attention]


def _stack_terms(subnet: Subnet) -> list[float]:
    """Sums the layers' terms, but for the last: a classifier may compute only one of its rows."""
    hidden, layers = subnet.hidden_size, []
    for shape, group in zip(subnet.layer_shapes(), subnet.group_sizes(), strict=True):
        _, heads, width, ffn = shape
        # The attention's four projections, of which those of grouped keys and values are narrower.
        projections = hidden * (width + width // group) / 2
        layers.append((1, hidden, projections, hidden * ffn, width, ffn, heads))
    sums = map(sum, zip([0] * 7, *layers[:-1], strict=True))
    return [*layers[-1][:4], *sums]
