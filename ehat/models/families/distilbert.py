"""DistilBERT (Sanh et al., 2019): BERT without token types, and with no dropout after attention."""

import torch

from ..family import Classifier, Family, MaskedLmHead
from ..layers.parts import LayerTable

FAMILY = Family(
    model_types=("distilbert",),
    prefix="distilbert",
    backbone={
        "tokens": "embeddings.word_embeddings",
        "positions": "embeddings.position_embeddings",
        "embedding_norm": "embeddings.LayerNorm",
        "layers": "transformer.layer",
    },
    layer=LayerTable(
        query="attention.q_lin",
        key="attention.k_lin",
        value="attention.v_lin",
        out="attention.out_lin",
        attention_norm="sa_layer_norm",
        up="ffn.lin1",
        down="ffn.lin2",
        ffn_norm="output_layer_norm",
    ),
    classifier=Classifier("classifier", pooler="pre_classifier", activation=torch.relu),
    masked_lm_head=MaskedLmHead(
        bias="vocab_projector",
        dense="vocab_transform",
        norm="vocab_layer_norm",
        tied="vocab_projector",
    ),
    ffn_size="hidden_dim",
    activation="activation",
    norm_eps=1e-12,
    dropout={
        **dict.fromkeys(("embedding", "ffn", "TokenClassification"), "dropout"),
        "attention": "attention_dropout",
        "SequenceClassification": "seq_classif_dropout",
        "QuestionAnswering": "qa_dropout",
    },
)
