"""ViT (Dosovitskiy et al., 2021): pre-norm layers on an image's patches and a class token."""

from ...errors import InputError
from ...limits import MAX_RESOLUTION
from ...types import Config
from ..family import Classifier, Family, resolution_of
from ..layers.parts import LayerTable

ATTENTION = {
    **{role: f"attention.attention.{role}" for role in ("query", "key", "value")},
    "out": "attention.output.dense",
}


def _check(config: Config) -> None:
    """Refuses oblong images and patches, and heads that transformers 4 would misread."""
    sides = {"patch_size": config.patch_size, "image_size": config.image_size}
    for key, side in (sides | {"resolution": resolution_of(config)}).items():
        if not isinstance(side, int) or not 1 <= config.patch_size <= side <= MAX_RESOLUTION:
            raise InputError(
                f"the model's {key} is {side!r}, but eHAT takes one number, from the size of a "
                f"patch to {MAX_RESOLUTION}"
            )
    if getattr(config, "head_dim", None) and not hasattr(config, "ehat_shape"):
        raise InputError("the model has a head_dim, which eHAT does not read")


FAMILY = Family(
    model_types=("vit",),
    prefix="vit",
    # As checkpoints name them. Newer versions of transformers rename them as they load.
    backbone={"patches": "embeddings", "layers": "encoder.layer", "final_norm": "layernorm"},
    layer=LayerTable(
        **ATTENTION,
        up="intermediate.dense",
        down="output.dense",
        attention_norm="layernorm_before",
        ffn_norm="layernorm_after",
    ),
    classifier=Classifier("classifier"),
    pooler="vit.pooler.dense",
    pre_norm=True,
    dropout={
        **dict.fromkeys(("embedding", "output", "ffn"), "hidden_dropout_prob"),
        "attention": "attention_probs_dropout_prob",
    },
    supported={"qkv_bias": [True], "num_channels": [3, 1]},
    check=_check,
)
