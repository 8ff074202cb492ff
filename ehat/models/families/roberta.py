"""RoBERTa and XLM-RoBERTa: BERT's layers, with other positions and other names for the heads."""

from dataclasses import replace

from ..family import Classifier, MaskedLmHead
from . import bert

FAMILY = replace(
    bert.FAMILY,
    model_types=("roberta", "xlm-roberta"),
    prefix="roberta",
    pooler="roberta.pooler.dense",
    positions="after_padding",
    classifier=Classifier(
        "classifier.out_proj", pooler="classifier.dense", drops_before_pooler=True
    ),
    masked_lm_head=MaskedLmHead(
        bias="lm_head",
        dense="lm_head.dense",
        norm="lm_head.layer_norm",
        tied="lm_head.decoder",
        activation="gelu",
    ),
)
