"""ModernBERT (Warner et al., 2024): rotary positions, a gated FFN, and windows in most layers."""

from ...types import Config
from ..family import Classifier, Family, Transform, WordHead, is_sliding, keep_layer_types
from ..parts import LayerTable, Linear
from ..rotary import Rotary
from ..sublayers import Mask


def _mask(config: Config, layer: int) -> Mask:
    return Mask(window=config.local_attention // 2 + 1 if is_sliding(config, layer) else None)


def _rotary(config: Config, layer: int) -> Rotary:
    return Rotary.of(config, config.rope_parameters[config.layer_types[layer]])


FAMILY = Family(
    model_types=("modernbert",),
    prefix="model",
    body={
        "words": "embeddings.tok_embeddings",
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
    word_head=WordHead("decoder", "head.dense", "head.norm", tied="decoder", activation="gelu"),
    transform=Transform("head.dense", "head.norm"),
    span_output="classifier",
    pre_norm=True,
    has_first_norm=False,
    mask=_mask,
    rotary=_rotary,
    keep_layers=keep_layer_types,
    activation="hidden_activation",
    norm_eps="norm_eps",
    dropout={
        "embedding": "embedding_dropout",
        **dict.fromkeys(("attention", "output"), "attention_dropout"),
        "activation": "mlp_dropout",
        **dict.fromkeys(
            ("SequenceClassification", "TokenClassification", "QuestionAnswering"),
            "classifier_dropout",
        ),
    },
    supported={
        **{f"{part}_bias": [False] for part in ("norm", "attention", "mlp", "classifier")},
        "decoder_bias": [True],
        "classifier_activation": ["gelu"],
        "sparse_prediction": [False],
    },
)
