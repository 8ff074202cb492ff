"""Drop-in replacements for `torch.nn` modules. Each takes its active sizes with every call."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .ops.attention import attention
from .ops.embedding import sliced_embedding
from .ops.layer_norm import sliced_layer_norm, sliced_rms_norm
from .ops.linear import sliced_linear
from .ops.multi_head_attention import sliced_multi_head_attention
from .size import SizeLike


class SlicedLinear(nn.Linear):
    """`nn.Linear` on the input's width. Keywords go to `sliced_linear`."""

    def forward(
        self, input: Tensor, out_features: SizeLike | None = None, **options: Any
    ) -> Tensor:
        if input.is_nested:
            return _on_rows(partial(self.forward, out_features=out_features, **options), input)
        return sliced_linear(input, self.weight, self.bias, out_features, **options)


class SlicedLayerNorm(nn.LayerNorm):
    """`nn.LayerNorm` over the input's last dimension. Keywords go to `sliced_layer_norm`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if len(self.normalized_shape) != 1:
            raise ValueError(f"normalized_shape must be 1 dimension, not {self.normalized_shape}")

    def forward(self, input: Tensor, *, dropout: float | Tensor = 0.0, **options: Any) -> Tensor:
        if input.is_nested:
            return _on_rows(partial(self.forward, dropout=dropout, **options), input)
        dropout = dropout if self.training else 0.0
        return sliced_layer_norm(
            input, self.weight, self.bias, self.eps, dropout=dropout, **options
        )


class SlicedRMSNorm(nn.RMSNorm):
    """`nn.RMSNorm` over the input's last dimension. Keywords go to `sliced_rms_norm`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if len(self.normalized_shape) != 1:
            raise ValueError(f"normalized_shape must be 1 dimension, not {self.normalized_shape}")

    def forward(self, x: Tensor, **options: Any) -> Tensor:
        if x.is_nested:
            return _on_rows(partial(self.forward, **options), x)
        precise = torch.promote_types(x.dtype, torch.float32)
        eps = torch.finfo(precise).eps if self.eps is None else self.eps
        return sliced_rms_norm(x, self.weight, eps, **options)


class SlicedEmbedding(nn.Embedding):
    """`nn.Embedding` cut to `width` columns. Keywords go to `sliced_embedding`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.max_norm is not None or self.scale_grad_by_freq or self.sparse:
            raise ValueError("SlicedEmbedding has no max_norm, scale_grad_by_freq or sparse")

    def forward(self, input: Tensor, width: SizeLike | None = None, **options: Any) -> Tensor:
        return sliced_embedding(input, self.weight, width, padding_idx=self.padding_idx, **options)


class SlicedMultiheadAttention(nn.MultiheadAttention):
    """`nn.MultiheadAttention` on the query's width, regrouped into `num_heads` heads.

    With `head_size` it keeps that many heads of that size instead. It never forms the attention
    weights, so it returns None for them. Beside `is_causal`, `attn_mask` is taken to be that mask.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.bias_k is not None or self.add_zero_attn:
            raise ValueError("SlicedMultiheadAttention has no add_bias_kv or add_zero_attn")

    def _reset_parameters(self) -> None:
        self._qkv_same_embed_dim = self.in_proj_weight is not None
        super()._reset_parameters()
        # Otherwise `nn.TransformerEncoderLayer` would evaluate without calling this module.
        self._qkv_same_embed_dim = False

    def forward(
        self,
        query: Tensor,
        key: Tensor | None = None,
        value: Tensor | None = None,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = False,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
        *,
        num_heads: int | None = None,
        head_size: int | None = None,
    ) -> tuple[Tensor, None]:
        if need_weights:
            raise ValueError("need_weights must be False: the attention weights are never formed")
        if query.is_nested:
            if any(
                x is not None and x is not query for x in (key, value, key_padding_mask, attn_mask)
            ):
                raise ValueError("a nested tensor may only attend to itself, without a mask")
            forward = partial(
                self.forward, is_causal=is_causal, num_heads=num_heads, head_size=head_size
            )
            return self._on_nested(query, forward), None
        key = query if key is None else key
        value = key if value is None else value
        x, keys, values = (self._batch_first(t) for t in (query, key, value))
        if is_causal and x.size(1) != keys.size(1):
            # torch would align the first query with the first key; the kernels align the last.
            raise ValueError(f"is_causal needs equal lengths, not {x.size(1)} and {keys.size(1)}")

        weights, biases = self.projections()
        heads = self.num_heads if num_heads is None else num_heads
        options: dict[str, Any] = {
            "key_mask": None if key_padding_mask is None else real_keys(key_padding_mask),
            "causal": is_causal,
            "dropout": self.dropout if self.training else 0.0,
        }
        if attn_mask is not None and not is_causal:
            options["bias"] = as_bias(attn_mask, x.size(0), (heads, self.num_heads))
        if key is value and "bias" not in options:
            memory = None if key is query else keys
            out = sliced_multi_head_attention(
                x, weights, biases, heads, memory=memory, head_size=head_size, **options
            )
        else:
            inner = x.size(-1) if head_size is None else heads * head_size
            q, k, v = map(sliced_linear, (x, keys, values), weights, biases, [inner] * 3)
            mixed = attention(q, k, v, heads, **options)
            out = sliced_linear(mixed, weights[3], biases[3], x.size(-1))
        if query.dim() == 2:
            return out.squeeze(0), None
        return (out if self.batch_first else out.transpose(0, 1).contiguous()), None

    def _on_nested(self, nested: Tensor, forward: Callable[..., tuple[Tensor, None]]) -> Tensor:
        """`nn.TransformerEncoder` passes one when it evaluates a padded batch."""
        x, lengths = nested.to_padded_tensor(0.0), [len(row) for row in nested.unbind()]
        padding = torch.arange(x.size(1)) >= torch.tensor(lengths)[:, None]
        # Where the batch is not first, this puts it second and then first again.
        out, _ = forward(self._batch_first(x), key_padding_mask=padding.to(x.device))
        rows = zip(self._batch_first(out), lengths, strict=True)
        return torch.nested.as_nested_tensor([row[:length] for row, length in rows])

    def _batch_first(self, x: Tensor) -> Tensor:
        if x.dim() == 2:
            return x[None]
        return x if self.batch_first else x.transpose(0, 1)

    def projections(self) -> tuple[list[Tensor], list[Tensor | None]]:
        out = self.out_proj
        if type(out).forward is not nn.Linear.forward or out._forward_hooks:
            raise RuntimeError("out_proj is never called, so its adapter or hook would do nothing")
        if self.in_proj_weight is None:
            weights = [self.q_proj_weight, self.k_proj_weight, self.v_proj_weight]
        else:
            weights = list(self.in_proj_weight.chunk(3))
        biases = [None] * 3 if self.in_proj_bias is None else self.in_proj_bias.chunk(3)
        return [*weights, out.weight], [*biases, out.bias]


def _on_rows(function: Callable[[Tensor], Tensor], nested: Tensor) -> Tensor:
    rows = nested.unbind()
    out = function(torch.cat(rows)).split([len(row) for row in rows])
    return torch.nested.as_nested_tensor([*out], layout=nested.layout)


def _check_mask(name: str, mask: Tensor) -> None:
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise TypeError(
            f"{name} must be bool or floating, not {mask.dtype}. True hides a key, so for a "
            f"tokenizer's mask pass attention_mask == 0"
        )


def as_bias(mask: Tensor, batch: int, heads: tuple[int, int]) -> Tensor:
    """A mask of [batch * heads, queries, keys] may be for the heads in use, or for all."""
    _check_mask("attn_mask", mask)
    if mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=torch.float32).masked_fill_(mask, -torch.inf)
    if mask.dim() == 2:
        return mask
    if mask.dim() != 3 or mask.size(0) not in (batch * count for count in heads):
        raise ValueError(
            f"attn_mask is {list(mask.shape)}, but must be [queries, keys] or "
            f"[{batch * heads[0]}, queries, keys]"
        )
    return mask.unflatten(0, (batch, -1))


def real_keys(padding: Tensor) -> Tensor:
    _check_mask("key_padding_mask", padding)
    if padding.is_floating_point():  # as torch's transformer layers pass on a boolean mask
        hidden = padding <= -1e4
        is_plain = (hidden | (padding == 0)).all()
        torch._assert_async(is_plain, "a float key_padding_mask may hold only 0 and -inf")
        padding = hidden
    return torch.atleast_2d(padding == 0)
