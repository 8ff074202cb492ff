"""BART (Lewis et al., 2020): post-norm stacks with learned positions."""

from ..family import Classifier
from ..layers.parts import LayerTable
from .family import DECODER, ENCODER, SIDES, StackKeys, TwoStackFamily


def _attention(path: str, kind: str, norm: str) -> dict[str, str]:
    roles = {"key": "k_proj", "value": "v_proj", "query": "q_proj", "out": "out_proj"}
    linears = {kind + role: f"{path}.{name}" for role, name in roles.items()}
    return linears | {norm: f"{path}_layer_norm"}


_OWN = _attention("self_attn", "", "attention_norm")
_FFN = {"up": "fc1", "down": "fc2", "ffn_norm": "final_layer_norm"}
_LAYERS = {
    ENCODER: LayerTable("layer", **_OWN, **_FFN),
    DECODER: LayerTable(
        "layer", **_OWN, **_attention("encoder_attn", "cross_", "cross_norm"), **_FFN
    ),
}

FAMILY = TwoStackFamily(
    model_type="bart",
    prefix="model",
    stack={
        "positions": "embed_positions",
        "layers": "layers",
        "embedding_norm": "layernorm_embedding",
    },
    layer=lambda config, side: _LAYERS[side],
    classifier=Classifier("classification_head.out_proj", pooler="classification_head.dense"),
    has_output_bias=True,
    scales_embeddings=lambda config: config.scale_embedding,
    first_position=2,
    keys={
        side: StackKeys(
            width="d_model",
            depth=f"{side}_layers",
            heads=f"{side}_attention_heads",
            ffn_size=f"{side}_ffn_dim",
            max_length="max_position_embeddings",
        )
        for side in SIDES
    },
    activation="activation_function",
    dropout={
        **dict.fromkeys(("embedding", "output", "ffn"), "dropout"),
        "attention": "attention_dropout",
        "activation": "activation_dropout",
    },
    supported={"is_encoder_decoder": [True], "tie_word_embeddings": [True]},
    # transformers once had one class for BART's relatives, and now ignores its switches.
    other_keys=(
        *("add_bias_logits", "add_final_layer_norm", "normalize_before", "normalize_embedding"),
        *("static_position_embeddings", "extra_pos_embeddings", "force_bos_token_to_be_generated"),
    ),
)
