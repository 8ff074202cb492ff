"""DeBERTa-v2 and v3 (He et al., 2021): BERT's layers, whose attention reads tokens' distances."""

from dataclasses import replace

import torch.nn.functional as F

from ...errors import InputError
from ...types import Config
from ..family import Classifier
from ..layers.parts import LayerTable
from . import bert

# The released models' values. transformers' defaults, also for a key that is missing, are others.
_NEEDED = {"relative_attention": True, "share_att_key": True, "norm_rel_ebd": "layer_norm"}


def _check(config: Config) -> None:
    stated = {key: getattr(config, key, None) for key in _NEEDED}
    stated["pos_att_type"] = sorted(config.pos_att_type or ())
    for key, value in (_NEEDED | {"pos_att_type": ["c2p", "p2c"]}).items():
        if stated[key] != value:
            raise InputError(f"the model's {key} is {stated[key]!r}, not {value!r}")
    for key in "pooler_hidden_size", "embedding_size":
        if getattr(config, key, config.hidden_size) != config.hidden_size:
            raise InputError(f"the model's {key} differs from its hidden_size")
    size = getattr(config, "attention_head_size", None)
    if size and size * config.num_attention_heads != config.hidden_size:
        raise InputError("the model's heads of its attention_head_size do not fill its hidden_size")


def _keep_width(config: Config) -> None:
    config.pooler_hidden_size = config.hidden_size
    for key in "embedding_size", "attention_head_size":  # which follow from the others
        config.__dict__.pop(key, None)


FAMILY = replace(
    bert.FAMILY,
    model_types=("deberta-v2",),
    prefix="deberta",
    backbone={
        "tokens": "embeddings.word_embeddings",
        "embedding_norm": "embeddings.LayerNorm",
        "layers": "encoder.layer",
        "distances": "encoder.rel_embeddings",
        "distance_norm": "encoder.LayerNorm",
        "convolution": "encoder.conv.conv",
        "convolution_norm": "encoder.conv.LayerNorm",
    },
    layer=LayerTable(
        query="attention.self.query_proj",
        key="attention.self.key_proj",
        value="attention.self.value_proj",
        out="attention.output.dense",
        attention_norm="attention.output.LayerNorm",
        up="intermediate.dense",
        down="output.dense",
        ffn_norm="output.LayerNorm",
    ),
    classifier=Classifier("classifier", pooler="pooler.dense", activation=F.gelu),
    pooler=None,
    keep_width=_keep_width,
    dropout={
        **bert.FAMILY.dropout,
        "SequenceClassification": ("cls_dropout", "hidden_dropout_prob"),
        "TokenClassification": "hidden_dropout_prob",
    },
    supported={
        "position_biased_input": [False],
        "type_vocab_size": [0],
        "pooler_hidden_act": ["gelu"],
        "legacy": [True],
        "conv_groups": [1],
        "conv_act": ["tanh", "gelu"],
        "conv_kernel_size": [0, 1, 3, 5, 7],
    },
    check=_check,
    other_keys=(*_NEEDED, "position_buckets", "attention_head_size"),
)
