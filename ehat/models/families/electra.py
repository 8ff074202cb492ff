"""ELECTRA (Clark et al., 2020): BERT's layers, whose embeddings may be narrower than they are."""

from dataclasses import replace

import torch.nn.functional as F

from ..family import Classifier, MaskedLmHead
from . import bert

FAMILY = replace(
    bert.FAMILY,
    model_types=("electra",),
    prefix="electra",
    backbone={
        "tokens": "embeddings.word_embeddings",
        "positions": "embeddings.position_embeddings",
        "types": "embeddings.token_type_embeddings",
        "embedding_norm": "embeddings.LayerNorm",
        "embedding_projection": "embeddings_project",
        "layers": "encoder.layer",
    },
    embedding_size="embedding_size",
    pooler=None,
    classifier=Classifier(
        "classifier.out_proj",
        pooler="classifier.dense",
        activation=F.gelu,
        drops_before_pooler=True,
    ),
    masked_lm_head=MaskedLmHead(
        bias="generator_lm_head",
        dense="generator_predictions.dense",
        norm="generator_predictions.LayerNorm",
        tied="generator_lm_head",
        activation="gelu",
    ),
)
