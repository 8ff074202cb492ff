"""HAT's encoder and decoder, under the parameter names of its checkpoints."""

import math
from collections.abc import Sequence
from functools import cache
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import initialization

import ehat_kernels as ek

from ...spaces import TranslationSubnet
from ...types import Config
from ..layers.layer import Layer
from ..layers.layer_stack import LayerStack
from ..layers.packing import Memory, PackedBatch, Packing, Selection, Tokens
from ..layers.parts import Dims, LayerTable, Linear, Projection
from ..layers.sizes import ModelCounts, SizeLike, Sizes
from ..layers.sublayers import AttentionOptions, LayerConfig, dropped
from .config import PAD, attention_width

_NORM_EPS = 1e-5


class XavierLinear(nn.Linear):
    def initialise(self) -> None:
        initialization.xavier_uniform_(self.weight)
        initialization.zeros_(self.bias)


class TokenEmbedding(ek.SlicedEmbedding):
    def initialise(self) -> None:
        is_loaded = getattr(self.weight, "_is_hf_initialized", False)
        initialization.normal_(self.weight, std=self.embedding_dim**-0.5)
        if not is_loaded:
            self.weight[PAD] = 0


class InputProjections(nn.Module):
    """Query, key and value are one stacked matrix, unless their inputs differ in width."""

    def __init__(self, widths: Sequence[int], inner: int) -> None:
        super().__init__()
        shapes = {"in": (3 * inner, widths[0])}
        if len(set(widths)) > 1:
            shapes = {part: (inner, width) for part, width in zip("qkv", widths, strict=True)}
        self.names = [f"{part}_proj_weight" for part in shapes]
        for name, shape in zip(self.names, shapes.values(), strict=True):
            self.register_parameter(name, nn.Parameter(torch.empty(shape)))
        self.in_proj_bias = nn.Parameter(torch.empty(3 * inner))

    def initialise(self) -> None:
        for name in self.names:
            initialization.xavier_uniform_(getattr(self, name))
        initialization.zeros_(self.in_proj_bias)


class Xavier(Linear):
    def build(self, config: Config, inputs: Sequence[int], outputs: int) -> nn.Module:
        return XavierLinear(inputs[0], outputs)


class QueryKeyValue(Linear):
    """An attention's query, key and value, stored as `InputProjections`."""

    def build(self, config: Config, inputs: Sequence[int], outputs: int) -> nn.Module:
        return InputProjections(inputs, outputs)

    def read(self, module: nn.Module, parts: int, heads: int) -> list[Projection]:
        assert isinstance(module, InputProjections)
        weights = [getattr(module, name) for name in module.names]
        if len(weights) == 1:
            return [Projection(weights[0], module.in_proj_bias, parts)]
        return list(map(Projection, weights, module.in_proj_bias.chunk(parts)))


def _layer_table(**cross: str | Linear) -> LayerTable:
    return LayerTable(
        qkv=QueryKeyValue("self_attn"),
        out=Xavier("self_attn.out_proj"),
        attention_norm="self_attn_layer_norm",
        **cross,
        up=Xavier("fc1"),
        down=Xavier("fc2"),
        ffn_norm="final_layer_norm",
    )


LAYERS = {
    "encoder": _layer_table(),
    "decoder": _layer_table(
        cross_qkv=QueryKeyValue("encoder_attn"),
        cross_out=Xavier("encoder_attn.out_proj"),
        cross_norm="encoder_attn_layer_norm",
    ),
}


def _dims(config: Config, subnet: TranslationSubnet, side: str) -> list[Dims]:
    width, inner = getattr(subnet, f"{side}_width"), attention_width(config, side)
    ffn_sizes = getattr(subnet, f"{side}_ffn_sizes")
    return [Dims(width, inner, size, subnet.encoder_width) for size in ffn_sizes]


def costs_of(config: Config, subnet: TranslationSubnet, length: int) -> ModelCounts:
    e, d, parameters, macs = subnet.encoder_width, subnet.decoder_width, 0, 0
    for side, table in LAYERS.items():
        for number, dims in enumerate(_dims(config, subnet, side)):
            attended = subnet.attended_layers[number] if side == "decoder" else 0
            parameters += table.count_parameters(dims)
            macs += table.count_macs(dims, length, attended)
        if getattr(config, f"{side}_normalize_before"):  # it ends in a norm
            parameters += 2 * getattr(subnet, f"{side}_width")
    vocab_size, targets = config.vocab_size, 1 if config.share_decoder_input_output_embed else 2
    tables = config.source_vocab_size * e + targets * vocab_size * d
    tables = vocab_size * max(e, d) if config.share_all_embeddings else tables
    return ModelCounts(parameters, tables, macs + length * (e + d), length * d * vocab_size)


class HatStack(LayerStack):
    """The encoder or the decoder. A table that they share belongs to the encoder."""

    def __init__(self, config: Config, shape: TranslationSubnet, side: str) -> None:
        super().__init__()
        width, is_decoder = getattr(shape, f"{side}_width"), side == "decoder"
        # The supernet's, which an extracted subnet keeps.
        self.sinusoid_width = getattr(config, f"{side}_embed_dim")
        self.max_length = config.max_target_positions if is_decoder else config.max_source_positions
        if config.share_all_embeddings and not is_decoder:
            shared_width = max(width, shape.decoder_width)
            self.embed_tokens = TokenEmbedding(config.vocab_size, shared_width, PAD)
        elif not config.share_all_embeddings:
            vocab_size = config.vocab_size if is_decoder else config.source_vocab_size
            self.embed_tokens = TokenEmbedding(vocab_size, width, PAD)
            if is_decoder and not config.share_decoder_input_output_embed:
                self.embed_out = nn.Parameter(torch.empty(vocab_size, width))
        pre_norm = getattr(config, f"{side}_normalize_before")
        options = AttentionOptions(causal=is_decoder)
        layer_config = LayerConfig(config.activation_fn, _NORM_EPS, pre_norm, options)
        heads = [shape.decoder_heads, shape.cross_heads] if is_decoder else [shape.encoder_heads]
        self.layers = nn.ModuleList(
            Layer(config, LAYERS[side], layer_config, dims, [*counts, dims.ffn])
            for dims, *counts in zip(_dims(config, shape, side), *heads, strict=True)
        )
        self.layer_norm = ek.SlicedLayerNorm(width) if pre_norm else None

    @property
    def blocks(self) -> Sequence[Layer]:
        return cast(Sequence[Layer], self.layers)

    def initialise(self) -> None:
        if hasattr(self, "embed_out"):
            initialization.normal_(self.embed_out, std=self.embed_out.size(1) ** -0.5)

    def embed(
        self,
        table: TokenEmbedding,
        ids: Tensor,
        positions: Tensor,
        sizes: Sizes,
        rows: SizeLike | None = None,
    ) -> Tensor:
        waves = _sinusoids(self.max_length, self.sinusoid_width, table.weight.dtype, ids.device)
        x = table(ids, sizes.hidden_size, rows=rows) * sizes.embedding_scale
        x = x + ek.sliced_embedding(positions, waves, sizes.hidden_size, rows=rows)
        return dropped(x, sizes.embedding_dropout)

    def pack(
        self, table: TokenEmbedding, ids: Tensor, mask: Tensor, sizes: Sizes
    ) -> tuple[Tensor, PackedBatch]:
        """The first layer's input without padding, and its packing."""
        batch = PackedBatch(mask, "all", sizes.hidden_size, self.max_length, table.weight.device)
        x = self.embed(table, batch.take(ids), batch.positions(), sizes, batch.packing.rows)
        return x, batch

    def finish(self, x: Tensor, width: SizeLike, rows: SizeLike | None = None) -> Tensor:
        return x if self.layer_norm is None else self.layer_norm(x, width=width, rows=rows)


@cache
def _sinusoids(length: int, width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """The position embeddings. Row 0 is the first token's, which HAT puts at position 2."""
    with torch.inference_mode(False):
        half = width // 2
        frequencies = torch.exp(torch.arange(half).float() * -(math.log(10000) / max(half - 1, 1)))
        angles = torch.arange(2, length + 2).float()[:, None] * frequencies
        return F.pad(torch.cat([angles.sin(), angles.cos()], 1), (0, width % 2)).to(device, dtype)


def joined_outputs(
    outputs: Sequence[Tensor], packing: Packing, width: SizeLike, count: SizeLike
) -> Memory:
    """The encoder's last `count` outputs as one memory. A token's rows stay together, so that
    sequences do; the order of keys makes no difference to attention."""
    most = count if isinstance(count, int) else count.capacity
    if most == 1:
        return Memory(outputs[-1], Tokens(width, *packing))
    stacked, key_mask = torch.stack([*outputs[: -most - 1 : -1]], 1).flatten(0, 1), packing.key_mask
    factor = count if isinstance(count, int) else count.value
    if isinstance(packing.offsets, ek.Offsets):
        longer = ek.Offsets([length * most for length in packing.offsets.lengths], stacked.device)
        key_mask = None if key_mask is None else key_mask[:, None].expand(-1, most).flatten()
        return Memory(stacked, Tokens(width, longer, len(stacked), key_mask))
    assert key_mask is not None
    offsets = packing.offsets * factor
    numbers = torch.arange(len(stacked), device=stacked.device)
    tokens = (numbers // factor).clamp(max=len(key_mask) - 1)
    chosen = Selection(tokens * most + numbers % factor, packing, numbers < offsets[-1])
    joined = Tokens(width, offsets, ek.Size(offsets[-1], len(stacked)), key_mask.take(tokens))
    return Memory(chosen.take(stacked), joined)
