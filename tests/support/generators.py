"""Tiny models that generate text."""

import torch
import transformers

import ehat
from ehat.models.hat.config import hat_config

GPT_SUBNETS = [
    ehat.Subnet(24, [4] * 3, [40] * 3),
    ehat.Subnet(18, [3, 2], [7, 40]),
    ehat.Subnet(24, [1, 3], [20, 9], head_sizes=[6, 6], layers=[1, 2]),
]
HAT_SETTINGS = {"qkv-dim": 16, "dropout": 0.0}
for _side in "encoder", "decoder":
    HAT_SETTINGS |= {f"{_side}-embed-dim": 24, f"{_side}-ffn-embed-dim": 40, f"{_side}-layers": 2}
    HAT_SETTINGS |= {f"{_side}-attention-heads": 4, f"{_side}-self-attention-heads-choice": [4, 2]}
    HAT_SETTINGS |= {f"{_side}-embed-choice": [24, 12], f"{_side}-ffn-embed-dim-choice": [40, 8]}
HAT_SETTINGS |= {"encoder-layer-num-choice": [2], "decoder-layer-num-choice": [2, 1]}
HAT_SETTINGS |= {"decoder-ende-attention-heads-choice": [4, 1]}
HAT_SETTINGS |= {"decoder-arbitrary-ende-attn-choice": [-1, 1]}
PRE_NORM = {"encoder_normalize_before": True, "decoder_normalize_before": True}


def randomised(model):
    """Every parameter is random, so that a lost norm or bias shows."""
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        is_gain = parameter.dim() == 1 and name.endswith("weight")
        is_gain &= model.config.model_type != "gemma3_text"  # whose gains count from 1
        torch.nn.init.normal_(parameter, float(is_gain), 0.2)
    return model.eval()


def tiny_gpt(family="gpt2", kind=ehat.SupernetForCausalLM, **changes):
    """GPT-Neo's second layer sees 4 tokens."""
    sizes = {"vocab_size": 30, "bos_token_id": 0, "eos_token_id": 0}
    if family == "gpt2":
        sizes |= {"n_embd": 24, "n_layer": 3, "n_head": 4, "n_inner": 40, "n_positions": 16}
        sizes |= {"embd_pdrop": 0.0, "resid_pdrop": 0.0, "attn_pdrop": 0.0}
    else:
        sizes |= {"hidden_size": 24, "num_layers": 3, "num_heads": 4, "intermediate_size": 40}
        sizes |= {"attention_types": [[["global", "local", "global"], 1]], "window_size": 4}
        sizes |= {"max_position_embeddings": 16}
    return randomised(kind(transformers.AutoConfig.for_model(family, **sizes | changes)))


def tiny_gpt_tokenizer():
    """Its tokens are the letters a to z, a space, a line feed and a full stop."""
    tokens = ["<|endoftext|>", *"abcdefghijklmnopqrstuvwxyzĠĊ."]
    return transformers.GPT2Tokenizer(vocab={token: i for i, token in enumerate(tokens)}, merges=[])


def tiny_translator(**changes):
    config = hat_config(HAT_SETTINGS | changes, 30, None, "the test")
    return randomised(ehat.SupernetForTranslation(config))


GENERATORS = {
    "gpt2": tiny_gpt,
    "gpt_neo": lambda: tiny_gpt("gpt_neo"),
    "post-norm": tiny_translator,
    "pre-norm": lambda: tiny_translator(**PRE_NORM),
}


def padded(rows, pad, side="right", device="cpu"):
    """Ids and their mask."""
    rows = [torch.as_tensor(row) for row in rows]
    parts = (rows, pad), ([torch.ones_like(row) for row in rows], 0)
    pad_all = torch.nn.utils.rnn.pad_sequence
    return [pad_all(part, True, fill, side).to(device) for part, fill in parts]


def sentences(lengths, seed=0):
    """Each ends with a translator's end token."""
    generator = torch.Generator().manual_seed(seed)
    return [[*torch.randint(4, 30, [n - 1], generator=generator).tolist(), 2] for n in lengths]
