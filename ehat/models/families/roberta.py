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
        "lm_head", "lm_head.dense", "lm_head.layer_norm", "lm_head.decoder", "gelu"
    ),
)
