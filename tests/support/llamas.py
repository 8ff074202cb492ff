"""Small Llama-style checkpoints of transformers' making, and subnets that cut each size."""

import torch

import ehat

from .stock import save_stock

LLAMAS = ["llama", "mistral", "qwen2", "qwen3", "gemma3_text", "phi3"]
SIZES = {"hidden_size": 48, "num_hidden_layers": 4, "num_attention_heads": 6}
SIZES |= {"num_key_value_heads": 2, "head_dim": 8, "intermediate_size": 40}
WINDOWS = {
    **{family: {"sliding_window": 3} for family in ("mistral", "phi3")},
    **{
        family: {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 2}
        for family in ("qwen2", "qwen3")
    },
}
UNIFORM = ehat.Subnet(32, [4] * 3, [24] * 3, [8] * 3, [0, 2, 3], [2] * 3)
UNEVEN = ehat.Subnet(35, [2, 3, 6], [7, 40, 16], [8] * 3, [1, 2, 3], [2, 1, 2])
IDS = torch.tensor([[5, 60, 9, 100, 7, 7, 31, 200], [1, 1, 1, 8, 90, 17, 4, 44]])
TEMPLATE = (
    "{% for m in messages %}{{ m.role + ':' + m.content + '<|endoftext|>' }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def save_llama(family="llama", folder="model", **changes):
    """As transformers and as eHAT load it."""
    stock, _ = save_stock(folder, family, "CausalLM", **SIZES | WINDOWS.get(family, {}) | changes)
    return stock, ehat.SupernetForCausalLM.from_pretrained(folder)
