"""An encoder-decoder as the three graphs that Optimum loads, and decoding on those."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import EncoderDecoderCache, PreTrainedModel

from ..models.decoding.beam_search import Start
from ..models.heads.seq2seq import SupernetForSeq2SeqLM
from ..types import Batch
from .calls import Calls, EntryPoint, cache_keyword, filled_cache

GRAPHS = ENCODER, FIRST_STEP, LATER_STEP = (
    "encoder_model",
    "decoder_model",
    "decoder_with_past_model",
)
_SOURCE = {0: "batch", 1: "length"}


def cache_names(
    prefix: str, layers: int, sides: Sequence[str] = ("decoder", "encoder")
) -> list[str]:
    parts = [f"{side}.{part}" for side in sides for part in ("key", "value")]
    return [f"{prefix}.{layer}.{part}" for layer in range(layers) for part in parts]


def seq2seq_points(plain: torch.nn.Module, layers: int) -> dict[str, EntryPoint]:
    past = {
        name: {0: "batch", 2: "past_length" if ".decoder." in name else "length"}
        for name in cache_names("past_key_values", layers)
    }
    read = {"encoder_attention_mask": _SOURCE}
    first = read | {"input_ids": {0: "batch", 1: "target_length"}, "encoder_hidden_states": _SOURCE}
    source = {"input_ids": _SOURCE, "attention_mask": _SOURCE}
    present = partial(cache_names, "present", layers)
    return {
        ENCODER: EntryPoint(plain, _encode, source, ["last_hidden_state"]),
        FIRST_STEP: EntryPoint(plain, _decode, first, ["logits", *present()]),
        LATER_STEP: EntryPoint(
            plain,
            _decode,
            read | {"input_ids": {0: "batch"}} | past,
            ["logits", *present(["decoder"])],
        ),
    }


def _encode(model: PreTrainedModel, inputs: Batch) -> Sequence[Tensor]:
    return [model.get_encoder()(**inputs, return_dict=True).last_hidden_state]


def _decode(model: Any, inputs: Batch) -> Sequence[Tensor]:
    """The logits and the cache. The source's keys and values are left out once they are known."""
    mask, past = inputs["encoder_attention_mask"], [x for x in inputs.values() if x.dim() == 4]
    own, cross = (filled_cache(past[n::4], past[n + 1 :: 4]) for n in (0, 2))
    cache = EncoderDecoderCache(own, cross)
    # With a past, only the shape of the encoder's output is read.
    states = inputs.get("encoder_hidden_states", mask[..., None].float())
    options: dict[str, Any] = {cache_keyword(model.__class__): cache, "use_cache": True}
    logits = model(
        attention_mask=mask,
        decoder_input_ids=inputs["input_ids"],
        encoder_outputs=(states,),
        return_dict=True,
        **options,
    ).logits
    layers: Any = zip(own.layers, *([] if past else [cross.layers]), strict=True)
    return [logits, *(x for sides in layers for side in sides for x in (side.keys, side.values))]


def whole_pass(calls: Calls, batch: Mapping[str, Tensor]) -> Sequence[Tensor]:
    """The logits for all of the batch's `decoder_input_ids`, and then the cache."""
    (states,) = calls[ENCODER](batch)
    read = {"encoder_attention_mask": batch["attention_mask"], "encoder_hidden_states": states}
    return calls[FIRST_STEP](read | {"input_ids": batch["decoder_input_ids"]})


class GraphDecoder:
    """Decodes on the graphs, as `CachedDecoder` does on a supernet. It has read `batch`."""

    def __init__(self, calls: Calls, batch: Mapping[str, Tensor]) -> None:
        self.logits, *cache = whole_pass(calls, batch)
        self._call, self._layers = calls[LATER_STEP], len(cache) // 4
        self._state = dict(zip(cache_names("past_key_values", self._layers), cache, strict=True))
        self._state["encoder_attention_mask"] = batch["attention_mask"]

    def step(
        self, tokens: Sequence[int], parents: Sequence[int], sentences: Sequence[int]
    ) -> Tensor:
        state, rows = self._state, len(self._state["encoder_attention_mask"])
        if [*parents] != [*range(rows)]:
            # A sentence's beams read the same source, so that moves only as sentences end.
            moved = state if len(parents) != rows else [x for x in state if ".decoder." in x]
            state |= {name: state[name][[*parents]] for name in moved}
        logits, *present = self._call(state | {"input_ids": torch.tensor(tokens)[:, None]})
        state |= zip(
            cache_names("past_key_values", self._layers, ["decoder"]), present, strict=True
        )
        return logits[:, -1]

    def finish(self) -> None:
        pass


def generate_on(
    calls: Calls,
    model: SupernetForSeq2SeqLM,
    input_ids: Tensor,
    attention_mask: Tensor,
    **settings: Any,
) -> Any:
    """The model's `generate`, run on the graphs of its export."""

    def start(beams: int, steps: int) -> Start:
        starts, limits = model.first_tokens(input_ids, steps)
        batch = {"input_ids": input_ids, "attention_mask": attention_mask}
        decoder = GraphDecoder(calls, batch | {"decoder_input_ids": starts})
        is_real = torch.ones_like(starts, dtype=torch.bool)
        return Start(decoder, decoder.logits[:, -1], limits, starts, is_real)

    return model.generate_from(start, input_ids, **settings)
