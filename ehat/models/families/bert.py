"""BERT (Devlin et al., 2019)."""

from ..family import Classifier, Family, MaskedLmHead
from ..layers.parts import LayerTable

FAMILY = Family(
    model_types=("bert",),
    prefix="bert",
    backbone={
        "tokens": "embeddings.word_embeddings",
        "positions": "embeddings.position_embeddings",
        "types": "embeddings.token_type_embeddings",
        "embedding_norm": "embeddings.LayerNorm",
        "layers": "encoder.layer",
    },
    layer=LayerTable(
        query="attention.self.query",
        key="attention.self.key",
        value="attention.self.value",
        out="attention.output.dense",
        attention_norm="attention.output.LayerNorm",
        up="intermediate.dense",
        down="output.dense",
        ffn_norm="output.LayerNorm",
    ),
    classifier=Classifier("classifier", pooler="bert.pooler.dense"),
    masked_lm_head=MaskedLmHead(
        bias="cls.predictions",
        dense="cls.predictions.transform.dense",
        norm="cls.predictions.transform.LayerNorm",
        tied="cls.predictions.decoder",
    ),
    pooler="bert.pooler.dense",
    dropout={
        **dict.fromkeys(("embedding", "output", "ffn"), "hidden_dropout_prob"),
        "attention": "attention_probs_dropout_prob",
        "SequenceClassification": ("classifier_dropout", "hidden_dropout_prob"),
        "TokenClassification": ("classifier_dropout", "hidden_dropout_prob"),
    },
    supported={"position_embedding_type": ["absolute"], "is_decoder": [False]},
)
