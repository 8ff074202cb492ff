"""Turns a model with sliced modules into one of a single size, in torch's own modules."""

import copy
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .nn import (
    SlicedEmbedding,
    SlicedLayerNorm,
    SlicedLinear,
    SlicedMultiheadAttention,
    SlicedRMSNorm,
    as_bias,
    real_keys,
)
from .size import read

Model = TypeVar("Model", bound=nn.Module)
_ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    "relu": F.relu,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
}


def to_plain(model: Model, *args: object, **kwargs: object) -> Model:
    """A copy with only the weights that `model(*args, **kwargs)` reads, and none of eHAT's ops.

    It is called in the same way, and its modules ignore the sizes that they are then given. Each
    sliced module becomes a thin holder of torch's, which ONNX and the quantisers know.
    """
    sizes: dict[nn.Module, tuple[int, ...]] = {}
    plain = copy.deepcopy(model)
    names = {module: name for name, module in plain.named_modules() if _plain_kind(module)}

    def note(
        module: nn.Module, inputs: tuple[Tensor, ...], options: dict[str, object], out: Tensor
    ) -> None:
        if options.get("rows") is not None:
            raise ValueError(f"{names[module]} is given rows, which no plain module takes")
        found = _plain_kind(module).sizes_of(_Call(module, inputs, options, out))
        if sizes.setdefault(module, found) != found:
            raise ValueError(f"{names[module]} runs at the sizes {sizes[module]} and {found}")

    with ExitStack() as hooks, torch.no_grad():
        for module in names:
            hooks.enter_context(module.register_forward_hook(note, with_kwargs=True))
        modes = {module: module.training for module in plain.modules()}
        plain.eval()(*args, **kwargs)
        for module, is_training in modes.items():
            module.training = is_training
        replacements: dict[nn.Module, Any] = {
            module: _plain_kind(module)(module, *sizes[module])
            if module in sizes
            else _Unused(name)
            for module, name in names.items()
        }
    for name, module in [*plain.named_modules(remove_duplicate=False)]:
        if module in replacements:
            replacement = replacements[module].train(module.training)
            if not name:
                return replacement
            plain.set_submodule(name, replacement)
        elif isinstance(module, nn.TransformerEncoder):  # whose shortcut reads the weights itself
            module.use_nested_tensor = False
        elif isinstance(module, nn.TransformerEncoderLayer):
            module.activation_relu_or_gelu = 0
    return plain


def _block(whole: Tensor | None, *shape: int) -> Any:
    if whole is None:
        return None
    return nn.Parameter(whole[tuple(map(slice, shape))].clone(), whole.requires_grad)


def _linear(weight: Tensor, bias: Tensor | None, inputs: int, outputs: int) -> nn.Linear:
    linear = nn.Linear(inputs, outputs, bias is not None, device="meta")
    linear.weight, linear.bias = _block(weight, outputs, inputs), _block(bias, outputs)
    return linear


class _Call(NamedTuple):
    """One call of a sliced module, as a forward hook sees it."""

    module: nn.Module
    inputs: tuple[Tensor, ...]
    options: dict[str, Any]
    out: Tensor

    @property
    def first_input(self) -> Tensor:
        names = (name for name in ("input", "x", "query") if name in self.options)
        return self.inputs[0] if self.inputs else self.options[next(names)]


class _Unused(nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self._name = name

    def forward(self, *_: object, **__: object) -> Tensor:
        raise RuntimeError(f"{self._name} did not run in the call that to_plain was given")


class _Holder(nn.Module):
    """A wrapper of one of torch's modules, through which a model may read that one's weights."""

    @property
    def weight(self) -> Tensor | nn.Module:
        return next(self.children()).weight

    @property
    def bias(self) -> Tensor | nn.Module:
        return next(self.children()).bias


class _Linear(_Holder):
    def __init__(self, sliced: SlicedLinear, inputs: int, outputs: int) -> None:
        super().__init__()
        self.inputs, self.linear = inputs, _linear(sliced.weight, sliced.bias, inputs, outputs)

    @staticmethod
    def sizes_of(call: _Call) -> tuple[int, ...]:
        return read(call.options.get("in_features") or call.first_input.size(-1)), call.out.size(-1)

    def forward(
        self, input: Tensor, *_: object, activation: str | None = None, **__: object
    ) -> Tensor:
        return _ACTIVATIONS[activation](self.linear(input[..., : self.inputs]))


class _LayerNorm(_Holder):
    def __init__(self, sliced: SlicedLayerNorm, width: int) -> None:
        super().__init__()
        self.width, self.norm = width, nn.LayerNorm(width, sliced.eps)
        self.norm.weight, self.norm.bias = _block(sliced.weight, width), _block(sliced.bias, width)

    @staticmethod
    def sizes_of(call: _Call) -> tuple[int, ...]:
        return (call.out.size(-1),)

    def forward(
        self, input: Tensor, *, residual: Tensor | None = None, dropout: float = 0.0, **_: object
    ) -> Tensor:
        x = F.dropout(input, dropout, self.training)
        return self.norm((x if residual is None else x + residual)[..., : self.width])


class _RMSNorm(_Holder):
    def __init__(self, sliced: SlicedRMSNorm, width: int, full_width: int) -> None:
        super().__init__()
        # The wide norm divides by more channels, of which those that were cut are zero.
        self.width, self.scale = width, (full_width / width) ** 0.5
        self.norm = nn.RMSNorm(width, sliced.eps)
        self.norm.weight = _block(sliced.weight, width)

    @staticmethod
    def sizes_of(call: _Call) -> tuple[int, ...]:
        return call.out.size(-1), call.options.get("full_width") or call.out.size(-1)

    def forward(self, x: Tensor, **_: object) -> Tensor:
        normed = self.norm(x[..., : self.width])
        return normed if self.scale == 1 else normed * self.scale


class _Embedding(_Holder):
    def __init__(self, sliced: SlicedEmbedding, width: int) -> None:
        super().__init__()
        rows = sliced.num_embeddings
        self.embedding = nn.Embedding(rows, width, sliced.padding_idx, device="meta")
        self.embedding.weight = _block(sliced.weight, rows, width)

    sizes_of = staticmethod(_LayerNorm.sizes_of)

    def forward(self, input: Tensor, *_: object, **__: object) -> Tensor:
        return self.embedding(input)


class _Attention(nn.Module):
    """Plain attention. `nn.MultiheadAttention` would not do, since its heads must fill it."""

    _qkv_same_embed_dim, in_proj_bias = False, None  # which torch's transformer layers ask for

    def __init__(
        self, sliced: SlicedMultiheadAttention, heads: int, inner: int, *widths: int
    ) -> None:
        super().__init__()
        self.num_heads, self.all_heads = heads, sliced.num_heads
        self.batch_first, self.dropout = sliced.batch_first, sliced.dropout
        weights, biases = sliced.projections()
        self.query, self.key, self.value = map(_linear, weights, biases, widths, [inner] * 3)
        self.out_proj = _linear(weights[3], biases[3], inner, widths[0])

    @staticmethod
    def sizes_of(call: _Call) -> tuple[int, ...]:
        _, inputs, options, _ = call
        given = dict(zip(("query", "key", "value"), inputs, strict=False)) | options
        widths = [given["query"].size(-1)]
        for name in "key", "value":
            widths.append(widths[-1] if given.get(name) is None else given[name].size(-1))
        assert isinstance(call.module, SlicedMultiheadAttention)
        heads, size = options.get("num_heads") or call.module.num_heads, options.get("head_size")
        return heads, heads * size if size else widths[0], *widths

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
        **_: object,
    ) -> tuple[Tensor, None]:
        key = query if key is None else key
        parts = self.query(query), self.key(key), self.value(key if value is None else value)
        q, k, v = (self._by_head(x) for x in parts)
        bias = q.new_zeros(q.size(2), k.size(2))
        if is_causal:
            bias = torch.full_like(bias, -torch.inf).triu(1)
        elif attn_mask is not None:
            bias = as_bias(attn_mask, q.size(0), (self.num_heads, self.all_heads)).to(q.dtype)
            bias = bias if bias.dim() == 2 else bias[:, : self.num_heads]
        if key_padding_mask is not None:
            bias = bias.where(real_keys(key_padding_mask)[:, None, None], -torch.inf)
        rate = self.dropout if self.training else 0.0
        mixed = F.scaled_dot_product_attention(q, k, v, bias, rate)
        out = self.out_proj(mixed.transpose(1, 2).flatten(2))
        if query.dim() == 2:
            return out[0], None
        return (out if self.batch_first else out.transpose(0, 1)), None

    def _by_head(self, x: Tensor) -> Tensor:
        x = x[None] if x.dim() == 2 else x if self.batch_first else x.transpose(0, 1)
        return x.unflatten(2, (self.num_heads, -1)).transpose(1, 2)


_PLAIN_KINDS: dict[type[nn.Module], type[nn.Module]] = {
    SlicedLinear: _Linear,
    SlicedLayerNorm: _LayerNorm,
    SlicedRMSNorm: _RMSNorm,
    SlicedEmbedding: _Embedding,
    SlicedMultiheadAttention: _Attention,
}


def _plain_kind(module: nn.Module) -> Any:
    for sliced, kind in _PLAIN_KINDS.items():
        if isinstance(module, sliced):
            if type(module).forward is not sliced.forward:
                raise TypeError(f"{type(module).__name__} has a forward of its own")
            return kind
    return None
