"""Tiny models and batches."""

import torch
import transformers

import ehat
from ehat.models.families import FAMILIES

# Few buckets and a short window, so that short texts reach beyond them.
OWN_KEYS = {
    "deberta-v2": {
        **dict.fromkeys(("relative_attention", "share_att_key"), True),
        **{"position_biased_input": False, "norm_rel_ebd": "layer_norm", "position_buckets": 6},
        **{"pos_att_type": ["p2c", "c2p"], "conv_kernel_size": 3, "conv_act": "gelu"},
    },
    "gemma3_text": {"sliding_window": 3, "sliding_window_pattern": 2, "query_pre_attn_scalar": 5},
    "phi3": {"pad_token_id": None},
}


def tiny_config(family="bert", **changes):
    sizes = {
        "vocab_size": 30,
        "hidden_size": 24,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        FAMILIES[family].ffn_size or "unused": 40,
        "max_position_embeddings": 16,
    }
    return transformers.AutoConfig.for_model(family, **sizes | OWN_KEYS.get(family, {}) | changes)


NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def tiny_model(kind=ehat.SupernetForSequenceClassification, **changes):
    """Every parameter is random, so that a lost norm or bias shows."""
    torch.manual_seed(0)
    model = kind(tiny_config(**changes))
    for name, parameter in model.named_parameters():
        torch.nn.init.normal_(parameter, float("LayerNorm.weight" in name), 0.2)
    return model.eval()


def tiny_tokenizer():
    """Its tokens are the letters a to y."""
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefghijklmnopqrstuvwxy"]
    return transformers.BertTokenizer(vocab={token: i for i, token in enumerate(tokens)})


def tiny_batch(lengths=(7, 2, 5), device="cpu", seed=0):
    generator = torch.Generator().manual_seed(seed)
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    batch = {
        "input_ids": torch.randint(1, 30, mask.shape, generator=generator) * mask,
        "attention_mask": mask,
        "token_type_ids": torch.randint(2, mask.shape, generator=generator) * mask,
        "labels": torch.randint(2, [len(lengths)], generator=generator),
    }
    return {key: value.to(device) for key, value in batch.items()}


def tiny_examples(count, seed=0):
    """The label says whether token 1 occurs."""
    generator = torch.Generator().manual_seed(seed)
    examples = []
    for i in range(count):
        ids = torch.randint(2, 30, [3 + i % 5], generator=generator).tolist()
        examples.append({"input_ids": [*ids, 1] if i % 2 else ids, "labels": i % 2})
    return examples


HEADS = {
    "classes": ehat.SupernetForSequenceClassification,
    "both": ehat.SupernetForClassificationAndRegression,
    "spans": ehat.SupernetForQuestionAnswering,
    "mlm": ehat.SupernetForMaskedLM,
}


def examples_for(head, count, seed=0):
    def labels(example):
        label, last = example["labels"], len(example["input_ids"]) - 1
        return {
            "classes": {"labels": label},
            "both": {"labels": [label, last / 4]},
            "spans": {"start_positions": label, "end_positions": last},
            "mlm": {},
        }[head]

    return [{"input_ids": e["input_ids"], **labels(e)} for e in tiny_examples(count, seed)]
