"""Checkpoints that transformers itself has made and saved."""

import string

import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

from ehat.models.families import DECODERS, FAMILIES

from .generators import randomised
from .models import OWN_KEYS

TEXTS = ["a fine film", "dull", "the ship sailed on, and on", "not good at all " * 4]


def stock_tokenizer(family):
    if family not in DECODERS and FAMILIES[family].positions == "column":
        tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ",", *string.ascii_lowercase]
        tokens += [f"##{letter}" for letter in string.ascii_lowercase]
        like = {"modernbert": "distilbert", "deberta-v2": "bert"}.get(family, family)
        return transformers.TOKENIZER_MAPPING[transformers.CONFIG_MAPPING[like]](
            vocab={token: i for i, token in enumerate(tokens)}
        )
    is_gpt = family in DECODERS
    specials = ["<|endoftext|>", "<pad>"] if is_gpt else ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    vocabulary = {token: i for i, token in enumerate([*specials, *sorted(ByteLevel.alphabet())])}
    kind = transformers.GPT2Tokenizer if is_gpt else transformers.RobertaTokenizer
    return kind(vocab=vocabulary, merges=[])


def stock_config(family, **changes):
    sizes = {"vocab_size": len(stock_tokenizer(family)), "hidden_size": 16, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "max_position_embeddings": 200}
    sizes |= {"bos_token_id": 0, "eos_token_id": 0} if family in DECODERS else {}
    sizes |= {} if family in ("gpt2", "bloom") else {FAMILIES[family].ffn_size: 24}
    sizes |= (
        {"num_key_value_heads": 1, "head_dim": 8} if FAMILIES[family].has_grouped_queries else {}
    )
    if family == "modernbert":
        sizes |= {"local_attention": 4, "pad_token_id": 0, "cls_token_id": 2, "sep_token_id": 3}
        sizes |= {"bos_token_id": 2, "eos_token_id": 3}
    if family == "gpt_neo":
        sizes |= {"num_layers": sizes.pop("num_hidden_layers"), "window_size": 4}
        sizes |= {"attention_types": [[["global", "local"], 1]]}
    sizes |= OWN_KEYS.get(family, {})
    aliases = transformers.CONFIG_MAPPING[family].attribute_map
    sizes = {aliases.get(key, key): value for key, value in sizes.items()}
    return transformers.AutoConfig.for_model(family, **sizes | changes)


def save_stock(folder, family, head, **changes):
    """Returns the model and its tokenizer, as transformers loads them again."""
    loader = getattr(transformers, f"AutoModelFor{head}" if head else "AutoModel")
    randomised(loader.from_config(stock_config(family, **changes))).save_pretrained(folder)
    stock_tokenizer(family).save_pretrained(folder)
    model = loader.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
    return model, transformers.AutoTokenizer.from_pretrained(folder)
