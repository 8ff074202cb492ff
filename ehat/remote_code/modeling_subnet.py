"""A stock model whose layers have sizes of their own. It needs only transformers, from 4.57 on."""

from __future__ import annotations  # transformers 4 spells PreTrainedConfig otherwise

import copy
import functools
import inspect
import warnings
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from transformers.modeling_outputs import SequenceClassifierOutput
from transformers.models.bloom.modeling_bloom import build_alibi_tensor
from transformers.pytorch_utils import Conv1D
from transformers.utils import can_return_tuple


def _first_heads(heads: int, _: nn.Module, args: tuple, options: dict) -> tuple[tuple, dict]:
    *others, bias = args
    return (*others, bias[:, :heads]), options


def _alibi_for_heads(heads: int, _: nn.Module, args: tuple, options: dict) -> tuple[tuple, dict]:
    """Gives the layer its heads' ALiBi. The model's is that of one head, with a slope of 1/256."""
    positions = options["alibi"] * 256
    slopes = build_alibi_tensor(positions.new_ones(1, 2).long(), heads, positions.dtype)[:, :, 1]
    return args, options | {"alibi": (positions * slopes).flatten(0, 1)[:, None]}


# Each layer gets the attention bias of its own heads.
_BIASES = {"mpnet": _first_heads, "bloom": _alibi_for_heads}


# The paths of a vision transformer's checkpoints, and of its modules in later transformers.
_RENAMED = {
    "encoder.layer": "layers",
    "attention.attention.query": "attention.q_proj",
    "attention.attention.key": "attention.k_proj",
    "attention.attention.value": "attention.v_proj",
    "attention.output.dense": "attention.o_proj",
    "intermediate.dense": "mlp.fc1",
    "output.dense": "mlp.fc2",
}


def _present(module: nn.Module, path: str) -> str:
    return path if path not in _RENAMED or path in dict(module.named_modules()) else _RENAMED[path]


def _zeros(like: nn.Module, count: int, *_: object, **__: object) -> Tensor:
    """Zeros that broadcast to whatever they are added to."""
    return next(like.parameters()).new_zeros(count)


def _no_attention(attends: nn.Module, *_: object, **__: object) -> tuple[Tensor, None]:
    return _zeros(attends, 1), None


class Reshaped(transformers.PreTrainedModel):
    """A mixin that resizes each layer of the stock class, which it goes before."""

    # The layers' path; within a layer each linear's inputs, stacked parts and outputs; and the
    # paths of its two norms. The first linear belongs to the module that attends.
    layout: tuple[str, dict[str, tuple[str, int, str]], list[str]]

    def __init__(self, config: transformers.PreTrainedConfig) -> None:
        if not hasattr(config, "ehat_shape"):
            super().__init__(config)
            return
        # The stored count is one that the stock class refuses, lest it load with the wrong heads.
        stored, config.num_attention_heads = config.num_attention_heads, 1
        super().__init__(config)
        config.num_attention_heads, shape = stored, config.ehat_shape
        if config.model_type == "mpnet":
            table = nn.Embedding(config.relative_attention_num_buckets, max(shape["num_heads"]))
            self.base_model.set_submodule("encoder.relative_attention_bias", table)
        backbone: Any = getattr(self, "model", self.base_model)  # transformers 4 misnames Gemma's
        layers = backbone.get_submodule(_present(backbone, self.layout[0]))
        for number, layer in enumerate(layers.children()):
            self._reshape(layer, number)

    @classmethod
    def is_custom_code(cls) -> bool:
        """No, so that transformers renames the stored weights as it does for the stock class."""
        return False

    def _reshape(self, layer: nn.Module, number: int) -> None:
        """Resizes one layer. A sublayer of no width adds zeros, and its norm does nothing."""
        config, shape, (_, linears, norms) = self.config, self.config.ehat_shape, self.layout
        linears = {_present(layer, path): sizes for path, sizes in linears.items()}
        heads, ffn_size = shape["num_heads"][number], shape["ffn_sizes"][number]
        key_heads = shape.get("key_heads", shape["num_heads"])[number]
        head_sizes = shape.get("head_sizes")
        head_size = head_sizes[number] if head_sizes else config.hidden_size // heads
        attention = next(iter(linears)).rpartition(".")[0]
        if heads:
            resized = copy.copy(config)
            resized.num_attention_heads, resized.num_key_value_heads = heads, key_heads
            resized.hidden_size = heads * head_size
            if config.model_type == "modernbert":  # transformers 4 does not read its layer_types
                is_global = config.layer_types[number] == "full_attention"
                resized.global_attn_every_n_layers = 1 if is_global else number + 1
            arguments = (resized, number)[: len(inspect.signature(type(layer)).parameters)]
            attends = type(layer)(*arguments).get_submodule(attention)
            # Phi-3's reads its number of heads there, to split its projection.
            attends.config = resized if config.model_type == "phi3" else config
            layer.set_submodule(attention, attends)
            if config.model_type in _BIASES:
                hook = functools.partial(_BIASES[config.model_type], heads)
                attends.register_forward_pre_hook(hook, with_kwargs=True)
        else:
            attends = layer.get_submodule(attention)
            attends.forward = functools.partial(_no_attention, attends)

        sizes = {"hidden": config.hidden_size, "ffn": ffn_size}
        sizes |= {"attention": heads * head_size, "keys": key_heads * head_size}
        sizes["qkv"] = sizes["attention"] + 2 * sizes["keys"]
        for path, (inputs, parts, outputs) in linears.items():
            old, ins, outs = layer.get_submodule(path), sizes[inputs], parts * sizes[outputs]
            with warnings.catch_warnings(action="ignore"):  # of empty weights
                new: nn.Module = nn.Linear(ins, outs, bias=old.bias is not None)
                new = Conv1D(outs, ins) if isinstance(old, Conv1D) else new
            if not ins or not outs:
                new.forward = functools.partial(_zeros, new, parts)
            layer.set_submodule(path, new)
        for path, width in zip(norms, (heads, ffn_size), strict=True):
            if not width:
                layer.get_submodule(path).forward = nn.Identity().forward


def _own_position_bias(attends: nn.Module, args: tuple, options: dict) -> tuple[tuple, dict]:
    """T5 hands one layer's bias to the next, which here may have other heads."""
    attends.has_relative_attention_bias = "compute_bias" in vars(attends)  # type: ignore[assignment]
    return args, options | {"position_bias": None}


def _bias_of_heads(first: Any, heads: int, *args: Any, **options: Any) -> Tensor:
    return type(first).compute_bias(first, *args, **options)[:, :heads]


class TwoStacks(transformers.PreTrainedModel):
    """A mixin that resizes each layer of an encoder-decoder's stock class, which it goes before."""

    # For each stack: its layers' path, and within a layer each linear's inputs, parts and outputs.
    layout: dict[str, tuple[str, dict[str, tuple[str, int, str]]]]

    def __init__(self, config: transformers.PreTrainedConfig) -> None:
        super().__init__(config)
        shape = getattr(config, "ehat_shape", {})
        for side, (path, linears) in self.layout.items() if shape else ():
            units = {"attention": shape[f"{side}_heads"], "cross": shape["cross_heads"]}
            units["ffn"] = shape[f"{side}_ffn_sizes"]
            layers = [*self.get_submodule(path).children()]
            for number, layer in enumerate(layers):
                for name, (inputs, _, outputs) in linears.items():
                    kind = (inputs if outputs == "hidden" else outputs).replace("keys", "attention")
                    self._resize(layer, name, units[kind][number], kind, is_last=kind == inputs)
            if config.model_type == "t5":
                self._share_position_bias(layers, units["attention"])

    def _resize(self, layer: nn.Module, path: str, units: int, kind: str, is_last: bool) -> None:
        old, owner = layer.get_submodule(path), layer.get_submodule(path.rpartition(".")[0])
        if kind != "ffn":
            size = getattr(owner, "head_dim", None) or self.config.d_kv
            vars(owner).update(num_heads=units, n_heads=units, inner_dim=(units := units * size))
        width = self.config.d_model
        ins, outs = (units, width) if is_last else (width, units)
        layer.set_submodule(path, nn.Linear(ins, outs, bias=old.bias is not None))

    def _share_position_bias(self, layers: list[Any], heads: list[int]) -> None:
        first, buckets = (
            layers[0].layer[0].SelfAttention,
            self.config.relative_attention_num_buckets,
        )
        first.relative_attention_bias = nn.Embedding(buckets, max(heads))
        for layer, count in zip(layers, heads, strict=True):
            own = layer.layer[0].SelfAttention
            own.compute_bias = functools.partial(_bias_of_heads, first, count)
            for attends in filter(lambda x: isinstance(x, type(own)), layer.modules()):
                attends.register_forward_pre_hook(_own_position_bias, with_kwargs=True)

    @classmethod
    def is_custom_code(cls) -> bool:
        return False


class WithValue(transformers.PreTrainedModel):
    """A second head on the classifier's features. Its value is the last column of the logits."""

    def __init__(self, config: transformers.PreTrainedConfig) -> None:
        super().__init__(config)
        self.regressor = nn.Linear(config.hidden_size, 1)
        head: Any = self.score if hasattr(self, "score") else self.classifier
        head = head.out_proj if hasattr(head, "out_proj") else head
        head.register_forward_hook(self._add_value)

    def _add_value(self, _: nn.Module, features: tuple[Tensor], logits: Tensor) -> Tensor:
        return torch.cat([logits, self.regressor(*features)], -1)

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        labels: Tensor | None = None,
        **options: Any,
    ) -> SequenceClassifierOutput:
        """A row of `labels` is a class and a value."""
        options |= {"attention_mask": attention_mask, "token_type_ids": token_type_ids}
        out, loss = super().forward(input_ids, return_dict=True, **options), None
        if labels is not None:
            classes, values = labels.view(-1, 2).unbind(1)
            loss = F.cross_entropy(out.logits[:, :-1], classes.long())
            loss = loss + F.mse_loss(out.logits[:, -1], values.to(out.logits.dtype))
        return SequenceClassifierOutput(loss, out.logits, out.hidden_states, out.attentions)


class PooledByMask(transformers.PreTrainedModel):
    """A GPT classifier that reads a text's end token, which the stock class takes for padding."""

    score: nn.Linear

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        **options: Any,
    ) -> SequenceClassifierOutput:
        tokens = options["inputs_embeds"][..., 0] if input_ids is None else input_ids
        mask = (torch.ones_like(tokens) if attention_mask is None else attention_mask).long()
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        options = {"position_ids": positions, "use_cache": False} | options
        out = self.base_model(input_ids, attention_mask=mask, return_dict=True, **options)
        last = (positions * mask + mask).argmax(1)[:, None, None]
        logits, loss = self.score(out[0].gather(1, last.expand(-1, 1, out[0].size(2)))[:, 0]), None
        if labels is not None:
            loss = self.loss_function(labels=labels, pooled_logits=logits, config=self.config)
        return SequenceClassifierOutput(loss, logits, out.hidden_states, out.attentions)


class TextPipeline(transformers.TextClassificationPipeline):
    """A pipeline that cuts texts as training did, and gives any second head's value too."""

    def preprocess(self, inputs: Any, **options: Any) -> Any:
        return super().preprocess(inputs, **{"truncation": True} | options)

    def postprocess(self, outputs: Any, **options: Any) -> Any:
        if not hasattr(self.model, "regressor"):
            return super().postprocess(outputs, **options)
        results = super().postprocess({"logits": outputs["logits"][:, :-1]}, **options)
        for result in results if isinstance(results, list) else [results]:
            result["value"] = float(outputs["logits"][0, -1])
        return results
