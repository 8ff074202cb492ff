"""Faster inference on a CPU for BERT's kind of layer. It needs only transformers.

On one short text, transformers' layer spends up to a third of its time in calls of modules. A lean
layer computes the same from the same weights, with fewer calls.
"""

from __future__ import annotations  # transformers 4 spells PreTrainedConfig otherwise

import functools
import math
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from transformers.activations import ACT2FN

MODEL_TYPES = "bert", "camembert", "distilbert", "electra", "roberta", "xlm-roberta"
# On AMD, MKL copies a large matrix for each product, which costs more than multiplying a few rows.
# It does not copy narrow panels. Its code for Intel has no such cost, and is slower on panels.
_IS_AMD = hasattr(torch.cpu, "get_capabilities") and torch.cpu.get_capabilities().get("sse4a")
PANEL_ROWS = 128 if _IS_AMD and torch.backends.mkl.is_available() else 0
_PANEL_WIDTH, _LEAST_PANEL_WIDTH = 64, 16
# Nor does MKL use AMD's AVX-512. oneDNN does, which is twice as fast on a Zen 5.
_HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
USES_ONEDNN = bool(PANEL_ROWS) and _HAS_AVX512 and torch.backends.mkldnn.is_available()
_PACKED_FOR_ROWS = 16  # a hint, whose layout suits all other counts too
_MARKING = threading.Lock()

Forward = Callable[[Tensor, Tensor | None], Tensor]


class _Projection:
    """A linear layer, whose outputs may be computed in panels. It only views the weights."""

    def __init__(self, linear: nn.Linear, panel_width: int = 0) -> None:
        self._weight, self._bias = linear.weight.detach(), linear.bias.detach()
        width = panel_width or math.gcd(len(self._weight), _PANEL_WIDTH)
        self._weights = self._weight.unflatten(0, (-1, width)).mT
        self._biases, self._panels = self._bias.view(-1, 1, width), len(self._weights)
        self._most_rows = PANEL_ROWS if width >= _LEAST_PANEL_WIDTH else 0

    def __call__(self, x: Tensor) -> Tensor:
        if x.shape[0] > self._most_rows:
            return F.linear(x, self._weight, self._bias)
        return self._by_panel(x).transpose(0, 1).flatten(1)

    def heads(self, x: Tensor, batch: int, length: int) -> Tensor:
        """The outputs as [batch, panels, length, panel width]."""
        if x.shape[0] > self._most_rows:
            return self(x).view(batch, length, self._panels, -1).transpose(1, 2)
        return self._by_panel(x).view(self._panels, batch, length, -1).transpose(0, 1)

    def _by_panel(self, x: Tensor) -> Tensor:
        return torch.baddbmm(self._biases, x.expand(self._panels, -1, -1), self._weights)


class _OneDnnProjection(_Projection):
    """The same in oneDNN, on rows from `_padded`. oneDNN would pack the matrix for each product,
    which takes a third of a short text's time, so a packed copy is kept if changes can be seen."""

    def __init__(self, linear: nn.Linear, panel_width: int = 0) -> None:
        super().__init__(linear, panel_width)
        self._linear = torch.ops.mkldnn._linear_pointwise.default
        if _revision(self._weight):
            copied = self._weight.clone()  # since oneDNN's reading counts as a write
            self._weight = torch.ops.mkldnn._reorder_linear_weight(copied, _PACKED_FOR_ROWS)

    def __call__(self, x: Tensor) -> Tensor:
        return self._linear(x, self._weight, self._bias, "none", [], "")

    def heads(self, x: Tensor, batch: int, length: int) -> Tensor:
        return self(x)[: batch * length].view(batch, length, self._panels, -1).transpose(1, 2)


def _revision(matrix: Tensor) -> object | None:
    """An object that stays the same until the matrix is written to, or None if torch would not see
    every write, as by NumPy or another process. A tensor's version misses those through `.data`.
    So the memory is marked as copy-on-write, which any write undoes, and with no copy to make."""
    storage = matrix.untyped_storage()
    if matrix.numel() and storage.resizable() and not storage.is_shared():
        with _MARKING, suppress(AttributeError, RuntimeError):  # in another torch, or if pinned
            if not torch._C._is_cow_tensor(matrix):  # type: ignore[attr-defined]
                torch._lazy_clone(matrix)
                vars(storage)["lean_revision"] = object()
            return vars(storage).get("lean_revision")
    return None


def _padded(x: Tensor) -> Tensor:
    """Rounds the rows up to one of few counts. oneDNN compiles code for each shape, and keeps that
    of 1,024 shapes, which texts of every length would exceed."""
    extra = -x.shape[0] % max(4, 1 << x.shape[0].bit_length() >> 3)
    return torch.constant_pad_nd(x, (0, 0, 0, extra)) if extra else x


def _lean_forward(parts: Sequence[Any], head_size: int, activation: nn.Module) -> Forward:
    """A post-norm layer, either of whose sublayers may have no width."""
    *readers, out, up, down, attention_norm, ffn_norm = parts
    has_attention, has_ffn = out.in_features > 0, down.in_features > 0
    projection, padded = (_OneDnnProjection, _padded) if USES_ONEDNN else (_Projection, lambda x: x)
    if has_attention:
        readers, out = [projection(linear, head_size) for linear in readers], projection(out)
    if has_ffn:
        up, down = projection(up), projection(down)
    attention_norm, ffn_norm = (
        (norm.normalized_shape, norm.weight.detach(), norm.bias.detach(), norm.eps)
        for norm in (attention_norm, ffn_norm)
    )

    def forward(states: Tensor, mask: Tensor | None) -> Tensor:
        batch, length, width = states.shape
        x = padded(states.reshape(-1, width))
        if has_attention:
            query, key, value = (reader.heads(x, batch, length) for reader in readers)
            attended = F.scaled_dot_product_attention(query, key, value, mask)
            attended = padded(attended.transpose(1, 2).reshape(batch * length, -1))
            x = torch.layer_norm(out(attended).add_(x), *attention_norm)
        if has_ffn:
            x = torch.layer_norm(down(activation.forward(up(x))).add_(x), *ffn_norm)
        return x[: batch * length].view(batch, length, width)

    return forward


class _LeanLayer(nn.Module):
    """Goes before a stock layer, which still does all else: training, other devices and dtypes,
    tracing, and any layer whose modules have been replaced or hooked."""

    _tables: list[dict[Any, Any]]  # of modules and hooks, which adapters and quantisers change
    # The weights that it views, the revisions of those that it has packed, and the pass.
    _bound: tuple[list[Tensor], list[object], Forward] | None = None

    def remember(self, paths: Sequence[str], activation: str) -> None:
        self._parts = [*map(self.get_submodule, paths)]
        attends: Any = self.get_submodule(paths[0].rpartition(".")[0])
        self._head_size: int = attends.attention_head_size
        self._activation, self._inner = activation, [*self.modules()][1:]
        self._tables = [self._modules]
        for module in self._inner:
            self._tables += module._modules, module._forward_hooks, module._forward_pre_hooks
        self._weight_tables = [part._parameters for part in self._parts]
        self._as_built = [*map(dict, self._tables)], self._behaviour()

    def forward(
        self, hidden_states: Tensor, attention_mask: Any = None, *args: Any, **options: Any
    ) -> Any:
        is_plain = not (self.training or torch.is_grad_enabled() or torch.compiler.is_compiling())
        is_plain = is_plain and not (torch.jit.is_tracing() or torch.is_autocast_enabled("cpu"))
        is_plain = is_plain and (attention_mask is None or type(attention_mask) is Tensor)
        is_plain = is_plain and _is_cpu_fp32(hidden_states) and not options.get("is_causal")
        if is_plain and (lean := self._lean()):
            return lean(hidden_states, attention_mask)
        return super().forward(hidden_states, attention_mask, *args, **options)

    def _lean(self) -> Forward | None:
        """Views follow changes in place, so the pass is made anew only if a weight has moved, or a
        packed one has changed."""
        if (self._tables, self._behaviour()) != self._as_built:
            return None
        weights: list[Any] = [x for table in self._weight_tables for x in table.values()]
        if {*map(type, weights)} != {nn.Parameter}:
            return None
        bound = self._bound
        is_in_place = bound and all(map(Tensor.is_set_to, weights, bound[0]))
        if bound and is_in_place and bound[1] == _revisions(weights):
            return bound[2]
        if not all(map(_is_cpu_fp32, viewed := [x.detach() for x in weights])):
            return None
        revisions = _revisions(weights)
        lean = _lean_forward(self._parts, self._head_size, ACT2FN[self._activation])
        self._bound = viewed, revisions, lean
        return lean

    def _behaviour(self) -> list[object]:
        """A user may turn dropout on, or patch a module."""
        return [x.__dict__["training"] or x.__dict__.get("forward") for x in self._inner]

    def __reduce_ex__(self, _: Any) -> tuple[Any, ...]:
        """Pickle would not find the class by its name."""
        state = {key: x for key, x in vars(self).items() if key != "_bound"}
        return _new_layer, (type(self).__bases__[1],), state


def _revisions(weights: Sequence[Tensor]) -> list[object]:
    return [_revision(x) for x in weights if x.dim() == 2] if USES_ONEDNN else []


def _is_cpu_fp32(x: object) -> bool:
    return type(x) is Tensor and x.is_cpu and x.dtype is torch.float32


@functools.cache
def _lean_class(stock: Any) -> type[_LeanLayer]:
    return type(stock.__name__, (_LeanLayer, stock), {})  # by which name it is kept on one device


def _new_layer(stock: Any) -> _LeanLayer:
    return object.__new__(_lean_class(stock))


class Lean(transformers.PreTrainedModel):
    """A mixin that makes the layers lean. It goes before the stock class and what resizes that."""

    layout: tuple[str, dict[str, tuple[str, int, str]], list[str]]  # as in modeling_subnet.py

    def __init__(self, config: transformers.PreTrainedConfig, **options: Any) -> None:
        super().__init__(config, **options)
        # The layers of transformers 4 take and give other things.
        if transformers.__version__.startswith("4.") or getattr(config, "is_decoder", False):
            return
        path, linears, norms = self.layout
        activation = config.activation if config.model_type == "distilbert" else config.hidden_act
        for layer in self.base_model.get_submodule(path).children():
            stock: Any = type(layer)
            layer.__class__ = _lean_class(stock)
            assert isinstance(layer, _LeanLayer)
            layer.eval().remember([*linears, *norms], activation)
            layer.train()

    @classmethod
    def from_pretrained(cls, *args: Any, **options: Any) -> Any:
        """Moves the layers' weights out of their mapped file, where no write to them is seen."""
        loaded: Any = super().from_pretrained(*args, **options)
        model = loaded[0] if isinstance(loaded, tuple) else loaded
        for layer in model.modules() if USES_ONEDNN else ():
            for weight in layer.parameters() if isinstance(layer, _LeanLayer) else ():
                if _is_cpu_fp32(weight.data) and not weight.untyped_storage().resizable():
                    weight.data = weight.data.clone()
        return loaded

    @classmethod
    def is_custom_code(cls) -> bool:
        """No, so that transformers renames the stored weights as it does for the stock class."""
        return False
