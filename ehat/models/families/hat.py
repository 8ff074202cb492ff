"""HAT's encoder and decoder, under the parameter names of its checkpoints."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import initialization

import ehat_kernels as ek

from ...spaces import TranslationSubnet
from ..hat_config import PAD, attention_width
from ..layer import Block, Memory
from ..packing import Packing, Selection
from ..parts import Projection, Sublayer
from ..sizes import SizeLike, Sizes


class XavierLinear(nn.Linear):
    def initialise(self) -> None:
        initialization.xavier_uniform_(self.weight)
        initialization.zeros_(self.bias)


class WordTable(ek.SlicedEmbedding):
    def initialise(self) -> None:
        is_loaded = getattr(self.weight, "_is_hf_initialized", False)
        initialization.normal_(self.weight, std=self.embedding_dim**-0.5)
        if not is_loaded:
            self.weight[PAD] = 0


class Attention(nn.Module):
    """Query, key and value are one stacked matrix, unless their inputs differ in width."""

    def __init__(self, width: int, key_width: int, inner: int) -> None:
        super().__init__()
        shapes = {"in": (3 * inner, width)}
        if key_width != width:
            shapes = {"q": (inner, width), "k": (inner, key_width), "v": (inner, key_width)}
        self._names = [f"{part}_proj_weight" for part in shapes]
        for name, shape in zip(self._names, shapes.values(), strict=True):
            self.register_parameter(name, nn.Parameter(torch.empty(shape)))
        self.in_proj_bias = nn.Parameter(torch.empty(3 * inner))
        self.out_proj = XavierLinear(inner, width)

    def initialise(self) -> None:
        for name in self._names:
            initialization.xavier_uniform_(getattr(self, name))
        initialization.zeros_(self.in_proj_bias)

    def projections(self) -> list[Projection]:
        weights = [getattr(self, name) for name in self._names]
        if len(weights) == 1:
            inputs = [Projection(weights[0], self.in_proj_bias, parts=3)]
        else:
            inputs = list(map(Projection, weights, self.in_proj_bias.chunk(3)))
        return [*inputs, Projection.of(self.out_proj)]


class HatLayer(Block):
    def __init__(self, config: Any, shape: TranslationSubnet, side: str, number: int) -> None:
        super().__init__()
        width, inner = getattr(shape, f"{side}_width"), attention_width(config, side)
        heads, ffn_size = (
            getattr(shape, f"{side}_{name}")[number] for name in ("heads", "ffn_sizes")
        )
        self.activation, self.causal = config.activation_fn, side == "decoder"
        self.pre_norm = getattr(config, f"{side}_normalize_before")
        self._heads = {"self_attn": heads}
        self.self_attn = Attention(width, width, inner)
        self.self_attn_layer_norm = nn.LayerNorm(width)
        if side == "decoder":
            self._heads["encoder_attn"] = shape.cross_heads[number]
            self.encoder_attn = Attention(width, shape.encoder_width, inner)
            self.encoder_attn_layer_norm = nn.LayerNorm(width)
        self.fc1, self.fc2 = XavierLinear(width, ffn_size), XavierLinear(ffn_size, width)
        self.final_layer_norm = nn.LayerNorm(width)

    def sublayers(self) -> Sequence[Sublayer]:
        attention = [
            Sublayer(getattr(self, name).projections(), getattr(self, f"{name}_layer_norm"), heads)
            for name, heads in self._heads.items()
        ]
        ffn = [Projection.of(self.fc1), Projection.of(self.fc2)]
        return *attention, Sublayer(ffn, self.final_layer_norm, self.fc1.out_features)


class HatStack(nn.Module):
    """The encoder or the decoder. A table that they share belongs to the encoder."""

    def __init__(self, config: Any, shape: TranslationSubnet, side: str) -> None:
        super().__init__()
        width, is_decoder = getattr(shape, f"{side}_width"), side == "decoder"
        # The supernet's, which an extracted subnet keeps.
        self.sinusoid_width = getattr(config, f"{side}_embed_dim")
        self.max_length = config.max_target_positions if is_decoder else config.max_source_positions
        if config.share_all_embeddings and not is_decoder:
            self.embed_tokens = WordTable(config.vocab_size, max(width, shape.decoder_width), PAD)
        elif not config.share_all_embeddings:
            words = config.vocab_size if is_decoder else config.source_vocab_size
            self.embed_tokens = WordTable(words, width, PAD)
            if is_decoder and not config.share_decoder_input_output_embed:
                self.embed_out = nn.Parameter(torch.empty(words, width))
        depth = len(getattr(shape, f"{side}_heads"))
        self.layers: Any = nn.ModuleList(HatLayer(config, shape, side, n) for n in range(depth))
        is_pre_norm = getattr(config, f"{side}_normalize_before")
        self.layer_norm = ek.SlicedLayerNorm(width) if is_pre_norm else None

    def initialise(self) -> None:
        if hasattr(self, "embed_out"):
            initialization.normal_(self.embed_out, std=self.embed_out.size(1) ** -0.5)

    def embed(
        self,
        table: WordTable,
        ids: Tensor,
        positions: Tensor,
        sizes: Sizes,
        rows: SizeLike | None = None,
    ) -> Tensor:
        waves = _sinusoids(self.max_length, self.sinusoid_width, table.weight.dtype, ids.device)
        x = table(ids, sizes.hidden_size, rows=rows) * sizes.embedding_scale
        x = x + ek.sliced_embedding(positions, waves, sizes.hidden_size, rows=rows)
        return ek.dropout(x, sizes.embedding_dropout)

    def finish(self, x: Tensor, **block: Any) -> Tensor:
        return x if self.layer_norm is None else self.layer_norm(x, **block)


@cache
def _sinusoids(length: int, width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Row 0 is the first token's, which HAT puts at position 2."""
    with torch.inference_mode(False):
        half = width // 2
        frequencies = torch.exp(torch.arange(half).float() * -(math.log(10000) / max(half - 1, 1)))
        angles = torch.arange(2, length + 2).float()[:, None] * frequencies
        return F.pad(torch.cat([angles.sin(), angles.cos()], 1), (0, width % 2)).to(device, dtype)


def joined_outputs(
    outputs: list[Tensor], packing: Packing, width: SizeLike, count: SizeLike
) -> Memory:
    """The encoder's last `count` outputs as one memory. A token's rows stay together, so that
    sequences do; the order of keys makes no difference to attention."""
    most = count if isinstance(count, int) else count.capacity
    if most == 1:
        return Memory(outputs[-1], packing, width)
    stacked, key_mask = torch.stack(outputs[: -most - 1 : -1], 1).flatten(0, 1), packing.key_mask
    factor = count if isinstance(count, int) else count.value
    if isinstance(packing.offsets, ek.Offsets):
        longer = ek.Offsets([length * most for length in packing.offsets.lengths], stacked.device)
        key_mask = None if key_mask is None else key_mask[:, None].expand(-1, most).flatten()
        return Memory(stacked, Packing(longer, len(stacked), key_mask), width)
    assert key_mask is not None
    offsets = packing.offsets * factor
    numbers = torch.arange(len(stacked), device=stacked.device)
    tokens = (numbers // factor).clamp(max=len(key_mask) - 1)
    chosen = Selection(tokens * most + numbers % factor, packing, numbers < offsets[-1])
    joined = Packing(offsets, ek.Size(offsets[-1], len(stacked)), key_mask.take(tokens))
    return Memory(chosen.take(stacked), joined, width)
