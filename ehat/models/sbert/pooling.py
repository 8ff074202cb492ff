"""From tokens' vectors to a text's, as sentence-transformers' modules do it."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..labels import at_least_fp32
from ..layers.packing import Rows

# In the order that they are joined in, by their keys in the older config files.
MODES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "Identity": lambda x: x,
    "Tanh": torch.tanh,
    "Sigmoid": torch.sigmoid,
    "ReLU": F.relu,
    "GELU": F.gelu,
    "SiLU": F.silu,
}
SIMILARITIES = ("cosine", "dot", "euclidean", "manhattan")


class Dense(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    activation: str = "Identity"


Step = Dense | None
"""What follows the pooling. None normalises."""


def token_weights(mode: str, real: Tensor) -> Tensor:
    """Each token's share in its text's vector, for a mask of [batch, length]."""
    place = real.cumsum(1) * real
    count = place.amax(1, keepdim=True).clamp(min=1)
    if mode in ("cls", "lasttoken"):
        return (place == (1 if mode == "cls" else count)).float()
    if mode == "weightedmean":
        return 2 * place / (count * (count + 1))
    return real / (count.sqrt() if mode == "mean_sqrt_len_tokens" else count)


def pool_packed(rows: Rows, real: Tensor, mode: str) -> Tensor:
    """Each text's vector. Rows that do not count, which in a graph hold anything, go to a spare."""
    x, weights, texts = at_least_fp32(rows.x), rows.take(token_weights(mode, real)), len(real)
    owners = rows.take(torch.arange(texts, device=real.device)[:, None].expand_as(real))
    owners, pooled = owners.where(weights > 0, texts), x.new_zeros(texts + 1, x.size(1))
    if mode == "max":
        x, index = x.where(weights[:, None] > 0, 0), owners[:, None].expand_as(x)
        return pooled.scatter_reduce(0, index, x, "amax", include_self=False)[:-1]
    return pooled.index_add(0, owners, x * weights[:, None])[:-1]


def pool_padded(x: Tensor, real: Tensor, mode: str) -> Tensor:
    if mode == "max":
        return x.where(real[..., None], -torch.inf).amax(1)
    return (token_weights(mode, real).to(x.dtype)[:, None] @ x)[:, 0]


class HfEmbedder(nn.Module):
    """transformers' base model under the modules, to check, time and write as ONNX."""

    def __init__(
        self, backbone: nn.Module, modes: Sequence[str], steps: Sequence[Step], size: int | None
    ) -> None:
        super().__init__()
        self.backbone, self.config = backbone, backbone.config
        self._modes, self._steps, self._size = modes, steps, size

    def forward(self, attention_mask: Tensor, **inputs: object) -> Mapping[str, Tensor]:
        states = self.backbone(attention_mask=attention_mask, **inputs)[0]
        real = attention_mask != 0
        x = torch.cat([pool_padded(states, real, mode) for mode in self._modes], 1)
        for step in self._steps:
            if step is None:
                x = F.normalize(x, dim=1)
            else:
                x = ACTIVATIONS[step.activation](F.linear(x, step.weight, step.bias))
        return {"sentence_embedding": x[:, : self._size], "last_hidden_state": states}


def similarities(a: Tensor, b: Tensor, kind: str) -> Tensor:
    """The similarity of each row of `a` with each of `b`. Both may be batches of matrices."""
    if kind in ("euclidean", "manhattan"):
        return -torch.cdist(a, b, 2 if kind == "euclidean" else 1)
    a, b = (F.normalize(x, dim=-1) if kind == "cosine" else x for x in (a, b))
    return a @ b.mT


def paired_similarities(a: Tensor, b: Tensor, kind: str) -> Tensor:
    return similarities(a[:, None], b[:, None], kind).flatten()
