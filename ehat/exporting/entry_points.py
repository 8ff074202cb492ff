"""A plain model as functions from tensors to tensors, which is what an ONNX file holds."""

import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.cache_utils import DynamicLayer

from ..models.decoding.generation import Caches, GenerativeSupernet, Shapes
from ..models.families import DECODERS, FAMILIES, SEQ2SEQ_MODELS
from ..models.supernet import Supernet
from ..types import Batch
from .calls import Calls, EntryPoint, cache_keyword, filled_cache
from .seq2seq_graphs import GRAPHS, seq2seq_points


def caches_of(model: Supernet) -> Caches:
    return model.caches() if isinstance(model, GenerativeSupernet) else Caches({}, {})


def entry_points(plain: nn.Module, subnet_model: Supernet) -> dict[str, EntryPoint]:
    """Returns the forward pass as `model`, and what decodes with a cache: `decoder` and any
    `encoder`, or Optimum's three graphs for an encoder-decoder that transformers has."""
    (past, memory), tokens = caches_of(subnet_model), {0: "batch", 1: "length"}
    inputs = {"input_ids": tokens, "attention_mask": tokens}
    varying = {0: "batch"} if subnet_model.reads_images else tokens
    axes = dict.fromkeys(subnet_model.example_inputs(1, 1), varying)
    axes |= {"decoder_input_ids": {0: "batch", 1: "target_length"}} if memory else {}
    outputs = subnet_model.output_names
    points = {"model": EntryPoint(plain, functools.partial(_outputs, outputs), axes, outputs)}
    if memory and subnet_model.config.model_type in SEQ2SEQ_MODELS:
        return points | seq2seq_points(plain, layers=len(past) // 2)
    if memory:
        points["encoder"] = EntryPoint(plain, _encode, inputs, list(memory))
    if past:
        axes = {"input_ids": {0: "batch", 1: "new_length"}, "attention_mask": tokens}
        axes |= {name: {0: "batch", 2: f"keys_{name.split('.')[1]}"} for name in memory}
        axes |= {name: {0: "batch", 2: "past_length"} for name in past}
        outputs = ["logits", *(name.replace("past", "present") for name in past)]
        points["decoder"] = EntryPoint(plain, _translate if memory else _continue, axes, outputs)
    return points


def onnx_graphs(
    points: Mapping[str, EntryPoint], names: Collection[str], subnet_model: Supernet
) -> dict[str, EntryPoint]:
    """Returns the graphs by their files' names, as Optimum reads them. A GPT has one for all its
    entry points, and an embedder gives its tokens' vectors too."""
    plain, axes = points["model"].model, points["model"].axes
    if subnet_model.extra_onnx_outputs:
        outputs = [*subnet_model.output_names, *subnet_model.extra_onnx_outputs]
        return {"model": EntryPoint(plain, functools.partial(_outputs, outputs), axes, outputs)}
    if GRAPHS[0] in points:
        return {name: points[name] for name in GRAPHS}
    if "decoder" not in points or "encoder" in points:
        return {name: points[name] for name in names}
    ids, mask, *past = points["decoder"].axes.items()
    axes = dict([ids, mask, ("position_ids", ids[1]), *past])
    return {"model": EntryPoint(plain, _continue, axes, points["decoder"].outputs)}


def decoding_steps(
    calls: Calls, past: Shapes, batch: Batch, tokens: Tensor, *, beams: int, dtype: torch.dtype
) -> Iterator[Batch]:
    """Reads the source or the prompt, and then feeds the columns of `tokens`, which has a row for
    each beam. After the reading and each step, yields the next inputs and the latest `logits`."""

    def step() -> Batch:
        logits, *present = calls["decoder"](inputs)
        return inputs | dict(zip(past, present, strict=True)) | {"logits": logits}

    ids, translates = batch["input_ids"], "encoder" in calls
    inputs = {"input_ids": ids, "attention_mask": batch["attention_mask"]}
    inputs |= {
        name: ids.new_zeros(len(ids), heads, 0, size, dtype=dtype)
        for name, (heads, size) in past.items()
    }
    if translates:
        names = (name.replace("past", "memory") for name in past)
        inputs |= zip(names, calls["encoder"](inputs), strict=True)
    else:
        inputs = step()
    if beams > 1:
        inputs = {name: x.repeat_interleave(beams, 0) for name, x in inputs.items()}
    yield inputs
    for column in tokens.split(1, 1) if tokens.size(1) else ():
        inputs["input_ids"] = column
        if not translates:
            inputs["attention_mask"] = nn.functional.pad(inputs["attention_mask"], (0, 1), value=1)
        yield (inputs := step())
    yield inputs  # so that decoding is a part, even without a step


def _outputs(names: Sequence[str], model: PreTrainedModel, inputs: Batch) -> Sequence[Tensor]:
    options: dict[str, object] = {"return_dict": True}
    kind = model.config.model_type
    # ONNX's fused rotation needs positions for each row, where transformers would make one row.
    is_rotary = kind in FAMILIES and FAMILIES[kind].rotary is not None
    if is_rotary or (kind in DECODERS and not hasattr(model, "score")):
        options |= {"position_ids": positions_of(inputs["attention_mask"])}
        options |= {"use_cache": False} if hasattr(model, "lm_head") else {}
    options |= {"use_cache": False} if kind in SEQ2SEQ_MODELS else {}
    out = model(**inputs, **options)
    return [out[name] for name in names]


def _encode(model: Any, inputs: Batch) -> Sequence[Tensor]:
    return model.encode(**inputs)


def _translate(model: Any, inputs: Batch) -> Sequence[Tensor]:
    ids, mask, *cached = inputs.values()
    half = len(cached) // 2
    logits, present = model.decode(ids, mask, cached[:half], cached[half:])
    return [logits[:, -1], *present]


def _continue(model: PreTrainedModel, inputs: Batch) -> Sequence[Tensor]:
    """Runs a GPT on new tokens after its cache. It returns the last token's logits, or if it is
    given `position_ids`, as by Optimum, those of every token."""
    past = [x for name, x in inputs.items() if name.startswith("past")]
    ids, mask, positions = inputs["input_ids"], inputs["attention_mask"], inputs.get("position_ids")
    if positions is None:
        positions = positions_of(mask)[:, past[0].size(2) :]
    cache = filled_cache(past[::2], past[1::2])
    layers = cast(list[DynamicLayer], cache.layers)
    options = {cache_keyword(cast(type, type(model.base_model))): cache, "use_cache": True}
    x = model.base_model(ids, attention_mask=mask, position_ids=positions, **options)[0]
    present = [cast(Tensor, part) for layer in layers for part in (layer.keys, layer.values)]
    return [model.get_output_embeddings()(x if "position_ids" in inputs else x[:, -1]), *present]


def positions_of(mask: Tensor) -> Tensor:
    return (mask.cumsum(1) - 1).clamp(min=0)
