"""HAT's table, with the modules that store and start its weights as fairseq does."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import initialization

import ehat_kernels as ek

from ...types import Config
from ..layers.parts import LayerTable, Linear, Projection
from ..two_stacks.family import SIDES, StackKeys, TwoStackFamily
from .config import PAD, HatConfig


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


_LAYERS = {
    "encoder": _layer_table(),
    "decoder": _layer_table(
        cross_qkv=QueryKeyValue("encoder_attn"),
        cross_out=Xavier("encoder_attn.out_proj"),
        cross_norm="encoder_attn_layer_norm",
    ),
}


def _sinusoids(length: int, width: int) -> Tensor:
    half = width // 2
    frequencies = torch.exp(torch.arange(half).float() * -(math.log(10000) / max(half - 1, 1)))
    angles = torch.arange(length).float()[:, None] * frequencies
    return F.pad(torch.cat([angles.sin(), angles.cos()], 1), (0, width % 2))


FAMILY = TwoStackFamily(
    model_type=HatConfig.model_type,
    stack={"layers": "layers", "final_norm": "layer_norm"},
    layer=lambda config, side: _LAYERS[side],
    scales_embeddings=lambda config: True,
    pre_norm=lambda config, side: getattr(config, f"{side}_normalize_before"),
    regrouped_width=lambda config, side: config.qkv_dim or getattr(config, f"{side}_embed_dim"),
    first_position=2,
    sinusoids=_sinusoids,
    skips_padding=True,
    keys={
        side: StackKeys(
            width=f"{side}_embed_dim",
            depth=f"{side}_layers",
            heads=f"{side}_attention_heads",
            ffn_size=f"{side}_ffn_embed_dim",
            max_length=f"max_{text}_positions",
        )
        for side, text in zip(SIDES, ("source", "target"), strict=True)
    },
    activation="activation_fn",
    dropout={
        **dict.fromkeys(("embedding", "output", "ffn"), "dropout"),
        "attention": "attention_dropout",
        "activation": "activation_dropout",
    },
)
