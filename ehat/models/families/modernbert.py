"""ModernBERT (Warner et al., 2024): rotary positions, a gated FFN, and windows in most layers."""

from collections.abc import Sequence
from functools import partial

from ...types import Config
from ..family import Classifier, Family, MaskedLmHead, Transform
from ..layers.parts import LayerTable, Linear
from ..windows import global_period, is_sliding, keep_layer_types, periodic_layers, rotary_of


def _window(config: Config, layer: int) -> int | None:
    return config.local_attention // 2 + 1 if is_sliding(config, layer) else None


def _keep_layers(config: Config, layers: Sequence[int]) -> None:
    if period := global_period(config, layers, first=True):
        config.global_attn_every_n_layers = period
    keep_layer_types(config, layers)


FAMILY = Family(
    model_types=("modernbert",),
    prefix="model",
    backbone={
        "tokens": "embeddings.tok_embeddings",
        "embedding_norm": "embeddings.norm",
        "layers": "layers",
        "final_norm": "final_norm",
    },
    layer=LayerTable(
        "gain",
        attention_norm="attn_norm",
        qkv=Linear("attn.Wqkv", bias=False),
        out=Linear("attn.Wo", bias=False),
        ffn_norm="mlp_norm",
        gate_up=Linear("mlp.Wi", bias=False),
        down=Linear("mlp.Wo", bias=False),
    ),
    classifier=Classifier("classifier", pooling="classifier_pooling"),
    masked_lm_head=MaskedLmHead(
        bias="decoder", dense="head.dense", norm="head.norm", tied="decoder", activation="gelu"
    ),
    transform=Transform(dense="head.dense", norm="head.norm"),
    span_output="classifier",
    pre_norm=True,
    has_first_norm=False,
    window=_window,
    rotary=rotary_of,
    keep_layers=_keep_layers,
    served_layers=partial(periodic_layers, first=True),
    config_needs_pattern=True,
    activation="hidden_activation",
    norm_eps="norm_eps",
    dropout={
        "embedding": "embedding_dropout",
        **dict.fromkeys(("attention", "output"), "attention_dropout"),
        "activation": "mlp_dropout",
        "SequenceClassification": "classifier_dropout",
        "TokenClassification": "classifier_dropout",
        "QuestionAnswering": "classifier_dropout",
    },
    supported={
        **{f"{part}_bias": [False] for part in ("norm", "attention", "mlp", "classifier")},
        "decoder_bias": [True],
        "classifier_activation": ["gelu"],
        "sparse_prediction": [False],
    },
)
