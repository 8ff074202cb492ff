"""DINOv2 (Oquab et al., 2023): ViT with a gain on each sublayer's output."""

from collections.abc import Sequence
from dataclasses import replace

from ...types import Config
from ..family import Classifier
from ..layers.parts import LayerTable
from . import vit


def _keep_layers(config: Config, layers: Sequence[int]) -> None:
    """Restates the stages that `AutoBackbone` reads. A dropped one gives way to the one before."""
    depths = (stage % len(config.stage_names) for stage in config.out_indices)
    stages = sorted({sum(layer < depth for layer in layers) for depth in depths})
    config.stage_names = config.stage_names[: len(layers) + 1]
    config.set_output_features_output_indices(out_features=None, out_indices=stages)


FAMILY = replace(
    vit.FAMILY,
    model_types=("dinov2",),
    prefix="dinov2",
    layer=LayerTable(
        attention_norm="norm1",
        **vit.ATTENTION,
        attention_scale="layer_scale1",
        ffn_norm="norm2",
        up="mlp.fc1",
        down="mlp.fc2",
        ffn_scale="layer_scale2",
    ),
    classifier=Classifier("classifier", reads_patches=True),
    pooler=None,
    resampling="bicubic",
    learning_rate_share=0.1,  # at 0.3, dinov2-small learns no more than it forgets
    keep_layers=_keep_layers,
    ffn_size="mlp_ratio",
    ffn_size_is_ratio=True,
    dropout={"embedding": "hidden_dropout_prob", "attention": "attention_probs_dropout_prob"},
    supported={**vit.FAMILY.supported, "use_swiglu_ffn": [False]},
    other_keys=("out_features", "out_indices"),
)
