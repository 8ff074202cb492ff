"""Tiny folders that sentence-transformers itself has saved."""

import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from .stock import save_stock


def save_embedder(folder, family="bert", pooling="mean", steps=("normalize",), **options):
    """Returns the model. A step is a dense module's keywords, or normalises."""
    save_stock(plain := f"{folder}-plain", family, "", pad_token_id=1)
    body = modules.Transformer(plain, max_seq_length=options.pop("max_seq_length", 40))
    body.tokenizer.pad_token = body.tokenizer.pad_token or "<pad>"
    torch.manual_seed(1)
    later = [modules.Normalize() if x == "normalize" else modules.Dense(**x) for x in steps]
    model = SentenceTransformer(
        modules=[body, modules.Pooling(16, pooling), *later], device="cpu", **options
    )
    model.save(str(folder), create_model_card=False)
    return model
