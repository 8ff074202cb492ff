"""BLOOM (BigScience, 2022). It has no positions: by ALiBi, a score falls with its distance."""

from functools import cache

import torch
from torch import Tensor, nn

from ..family import Classifier, Family
from ..layers.parts import LayerTable, Linear, Projection
from ..layers.sizes import SizeLike

_TRAINED_LENGTH = 2048


class Interleaved(Linear):
    """A projection in which each head's query, key and value rows lie together. No stride picks out
    one part, so the kernels get a copy in which the parts are stacked."""

    def read(self, module: nn.Linear, parts: int, heads: int) -> list[Projection]:
        weight, bias = (_regrouped(x, heads, parts) for x in (module.weight, module.bias))
        return [Projection(weight, bias, parts)]

    def write(self, module: nn.Linear, stacked: Projection, heads: int) -> None:
        for parameter, values in zip(module.parameters(), stacked[:2], strict=True):
            assert values is not None
            parameter.detach().copy_(_regrouped(values, stacked.parts, heads))


def _regrouped(x: Tensor, outer: int, inner: int) -> Tensor:
    return x.unflatten(0, (outer, inner, -1)).transpose(0, 1).flatten(0, 2)


@cache
def _slopes(most_heads: int, device: torch.device) -> Tensor:
    """ALiBi's slopes. Row A is an A-head BLOOM's, so that a subnet exports as a stock model."""
    with torch.inference_mode(False):
        table = torch.zeros(most_heads + 1, most_heads, device="cpu")
        for heads in range(1, most_heads + 1):
            power = 1 << (heads.bit_length() - 1)
            steps = [*range(2, 2 * power + 1, 2), *range(1, 2 * (heads - power), 2)]
            table[heads, :heads] = table.new_tensor([2 ** (-4 * step / power) for step in steps])
        return table.to(device)


def _alibi(like: Tensor, heads: SizeLike, keys: int) -> Tensor:
    if isinstance(heads, int):
        slopes = _slopes(heads, like.device)[heads:]
    else:
        slopes = _slopes(heads.capacity, like.device).index_select(0, heads.value.view(1))
    return slopes.T * torch.arange(-keys, keys + 1, device=like.device)


FAMILY = Family(
    model_types=("bloom",),
    prefix="transformer",
    backbone={
        "tokens": "word_embeddings",
        "embedding_norm": "word_embeddings_layernorm",
        "layers": "h",
        "final_norm": "ln_f",
    },
    layer=LayerTable(
        attention_norm="input_layernorm",
        qkv=Interleaved("self_attention.query_key_value"),
        out="self_attention.dense",
        ffn_norm="post_attention_layernorm",
        up="mlp.dense_h_to_4h",
        down="mlp.dense_4h_to_h",
    ),
    classifier=Classifier("score", bias=False),
    is_causal=True,
    pre_norm=True,
    has_padding_token=False,
    positions="real_tokens",
    relative_bias=_alibi,
    max_positions=lambda config: getattr(config, "seq_length", None) or _TRAINED_LENGTH,
    ffn_size=None,
    activation="gelu_new",
    norm_eps="layer_norm_epsilon",
    dropout={
        "attention": "attention_dropout",
        **dict.fromkeys(("output", "ffn"), "hidden_dropout"),
        "TokenClassification": ("classifier_dropout", "hidden_dropout"),
    },
    supported={"apply_residual_connection_post_layernorm": [False], "slow_but_exact": [False]},
)
