"""T5 (Raffel et al., 2020), and with a gated FFN and an output layer of its own, Flan-T5."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from torch import nn
from transformers import initialization

from ...types import Config
from ..layers.parts import LayerTable, Linear
from .family import DECODER, ENCODER, StackKeys, TwoStackFamily


class ScaledLinear(nn.Linear):
    deviation: float

    def initialise(self) -> None:
        initialization.normal_(self.weight, std=self.deviation)


@dataclass(frozen=True)
class Scaled(Linear):
    """Starts so that it keeps its input's size. The queries also take the scores' scale."""

    bias: bool = False
    is_query: bool = False

    def build(self, config: Config, inputs: Sequence[int], outputs: int) -> nn.Module:
        linear = ScaledLinear(inputs[0], outputs, bias=False)
        terms = inputs[0] * (config.d_kv if self.is_query else 1)
        linear.deviation = config.initializer_factor * terms**-0.5
        return linear


def _attention(path: str, kind: str = "") -> dict[str, Linear]:
    roles = {"query": "q", "key": "k", "value": "v", "out": "o"}
    return {kind + role: Scaled(f"{path}.{x}", is_query=x == "q") for role, x in roles.items()}


@cache
def _layer(is_decoder: bool, is_gated: bool) -> LayerTable:
    cross = {**_attention("layer.1.EncDecAttention", "cross_"), "cross_norm": "layer.1.layer_norm"}
    ffn = f"layer.{1 + is_decoder}"
    names = {"gate": "wi_0", "up": "wi_1", "down": "wo"} if is_gated else {"up": "wi", "down": "wo"}
    return LayerTable(
        "rms",
        **_attention("layer.0.SelfAttention"),
        attention_norm="layer.0.layer_norm",
        **cross if is_decoder else {},  # type: ignore[arg-type]
        **{role: Scaled(f"{ffn}.DenseReluDense.{name}") for role, name in names.items()},
        ffn_norm=f"{ffn}.layer_norm",
    )


FAMILY = TwoStackFamily(
    model_type="t5",
    stack={
        "layers": "block",
        "head_bias": "block.0.layer.0.SelfAttention.relative_attention_bias",
        "final_norm": "final_layer_norm",
    },
    layer=lambda config, side: _layer(side == DECODER, config.is_gated_act),
    has_padding_token=False,
    # transformers 5 reads a checkpoint's tie_word_embeddings into this key.
    is_tied=lambda config: config.scale_decoder_outputs,
    scales_output=lambda config: config.scale_decoder_outputs,
    pre_norm=lambda config, side: True,
    attention_scale=1.0,
    keys={
        ENCODER: StackKeys("d_model", "num_layers", "num_heads", "d_ff"),
        DECODER: StackKeys("d_model", "num_decoder_layers", "num_heads", "d_ff"),
    },
    # transformers sizes the cache by this key, and else by the encoder, which may be shallower.
    restate_depths=lambda config: config.update({"decoder_layers": config.num_decoder_layers}),
    head_size="d_kv",
    activation="dense_act_fn",
    norm_eps="layer_norm_epsilon",
    dropout=dict.fromkeys(
        ("embedding", "attention", "output", "ffn", "activation", "head"), "dropout_rate"
    ),
    supported={"is_encoder_decoder": [True]},
    other_keys=("n_positions", "decoder_layers"),
)
