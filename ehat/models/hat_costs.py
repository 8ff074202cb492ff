"""A translation subnet's parameters and multiply-adds, as HAT counts them."""

from typing import Any

from ..spaces import TranslationSubnet
from ..spaces.subnet import LayerShape
from .hat_config import attention_width
from .layer import block_macs, block_parameters


def count_parameters(config: Any, subnet: TranslationSubnet, embeddings: bool) -> int:
    e, d = subnet.encoder_width, subnet.decoder_width
    count = sum(block_parameters(e, shape) for shape in _layers(config, subnet, "encoder"))
    for shape in _layers(config, subnet, "decoder"):
        cross = shape.attention_width * (2 * d + 2 * e + 3) + 3 * d
        count += block_parameters(d, shape) + cross
    count += 2 * e * config.encoder_normalize_before + 2 * d * config.decoder_normalize_before
    if not embeddings:
        return count
    if config.share_all_embeddings:
        return count + config.vocab_size * max(e, d)
    target_tables = 1 if config.share_decoder_input_output_embed else 2
    return count + config.source_vocab_size * e + target_tables * config.vocab_size * d


def count_macs(config: Any, subnet: TranslationSubnet, length: int, output_layer: bool) -> int:
    n, e, d = length, subnet.encoder_width, subnet.decoder_width
    macs = n * (e + d) + sum(block_macs(e, s, n) for s in _layers(config, subnet, "encoder"))
    for shape, k in zip(_layers(config, subnet, "decoder"), subnet.attended_layers, strict=True):
        inner = shape.attention_width
        macs += block_macs(d, shape, n) + 2 * n * inner * (d + k * e + k * n) + n * (d + inner)
    return macs + output_layer * n * d * config.vocab_size


def _layers(config: Any, subnet: TranslationSubnet, side: str) -> list[LayerShape]:
    inner = attention_width(config, side)
    return [LayerShape(0, 0, inner, size) for size in getattr(subnet, f"{side}_ffn_sizes")]
