"""Encoder-decoders that write text: T5, BART and Marian."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import GenerationConfig, initialization
from transformers.utils import ModelOutput

import ehat_kernels as ek
from ehat_kernels.plans import Keys, Steps

from ...errors import InputError
from ...spaces import Architecture, TranslationSubnet
from ...storage.files import PathLike
from ...types import Batch, Config, Example, RecordLike
from ..decoding.beam_search import Start
from ..decoding.decoder import CachedDecoder
from ..decoding.defaults import read_generation_config
from ..decoding.generation import Caches, GenerativeSupernet, cache_shapes
from ..families import SEQ2SEQ_MODELS
from ..input_format import TextFormat
from ..inputs import check_matrix, per_token
from ..labels import IGNORED_LABEL, token_labels
from ..layers.captured import CapturedOutputs
from ..layers.layer import Layer, LayerExtras
from ..layers.packing import Memory, Tokens
from ..layers.sizes import LayerSizes, SizeLike, TwoStackSizes
from ..layers.sublayers import CrossAttention
from ..two_stacks.family import DECODER
from ..two_stacks.supernet import TwoStackSupernet
from .lm_output import LmOutput, OutputLayer, wants_logits


@dataclass
class Seq2SeqOutput(ModelOutput):
    """The mean losses and the logits. `nll` is the loss without label smoothing, which only a
    model that has some gives, and only in evaluation."""

    loss: Tensor | None = None
    logits: Tensor | None = None
    nll: Tensor | None = None


class SupernetForSeq2SeqLM(GenerativeSupernet, TwoStackSupernet):
    """A model that reads a source and writes a target, as `AutoModelForSeq2SeqLM` does."""

    auto_class, model_types = "Seq2SeqLM", SEQ2SEQ_MODELS
    default_new_tokens, stops_early = 200, False
    _keys_to_ignore_on_load_missing = ["final_logits_bias"]  # noqa: RUF012

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._add_head()
        self.post_init()

    def _add_head(self) -> None:
        config = self.config
        if not self.family.is_tied(config):
            self.lm_head = OutputLayer(self._shape.decoder_width, config.vocab_size, bias=False)
        if self.family.has_output_bias:  # which transformers never trains
            self.register_buffer("final_logits_bias", torch.zeros(1, config.vocab_size))
        self.generation_config = GenerationConfig.from_model_config(config)

    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if (bias := module._buffers.get("final_logits_bias")) is not None:
            initialization.zeros_(bias)

    def _read_defaults(self, name: PathLike, hub: RecordLike) -> None:
        self.generation_config = read_generation_config(name, hub, self.generation_config)

    @property
    def output_weight(self) -> Tensor:
        return cast(Tensor, getattr(self, "lm_head", self._target_table).weight)

    @property
    def _output_bias(self) -> Tensor | None:
        bias = self._buffers.get("final_logits_bias")
        return None if bias is None else bias[0]

    @property
    def _label_smoothing(self) -> float | None:
        return None

    def tied_outputs(self) -> dict[str, Tensor]:
        own = {} if "lm_head" in self._modules else {"lm_head.weight": self.output_weight}
        return super().tied_outputs() | own

    @property
    def max_prompt_length(self) -> int:
        return self.stacks[0].max_length

    @property
    def input_format(self) -> TextFormat:
        return TextFormat(
            vocab_size=self.get_input_embeddings().num_embeddings,
            max_length=self.max_length,
            pad_id=self.config.pad_token_id,
            labels="target_text",
            target_vocab_size=self.config.vocab_size,
        )

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        decoder_input_ids: Tensor | None = None,
        decoder_attention_mask: Tensor | None = None,
        *,
        labels: Tensor | None = None,
        subnet: TranslationSubnet | TwoStackSizes | None = None,
        output_logits: bool | None = None,
        num_examples: SizeLike | None = None,
        captured: CapturedOutputs | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
    ) -> Seq2SeqOutput | tuple[Tensor, ...]:
        """Labels of -100 are left out. Without `decoder_input_ids`, the labels are shifted behind
        the start token. In training with labels there are no logits, unless `output_logits`."""
        sizes = self.sizes_for(subnet)
        self._check_no_states(output_hidden_states)
        if labels is not None:
            check_matrix("labels", labels)
            labels = self._counted(labels)
        if decoder_input_ids is not None:
            ids = decoder_input_ids
            mask = self._mask(ids, decoder_attention_mask, "decoder_")
        elif labels is not None:
            ids, mask = self._shifted(labels, decoder_attention_mask)
        else:
            raise InputError("an encoder-decoder needs decoder_input_ids or labels")
        if len(ids) != len(input_ids):
            raise InputError(f"there are {len(input_ids)} sources, but {len(ids)} targets")
        if (length := ids.size(1)) > (limit := self.stacks[1].max_length):
            raise InputError(f"the target is {length} tokens long, but 1 to {limit} fit")
        memories = self._encode(input_ids, attention_mask, sizes, captured)
        rows = self._decode(ids, mask, memories, sizes.decoder, captured)

        output = LmOutput(rows, sizes.decoder.hidden_size, self.output_weight, self._output_bias)
        loss = nll = None
        if labels is not None:
            labels = per_token(ids, "labels", labels).where(mask, IGNORED_LABEL)
            loss = output.loss(labels, captured, self._label_smoothing or 0.0)
            if self._label_smoothing is not None and not self.training:
                with torch.no_grad():
                    nll = output.loss(labels)
        logits = output.logits(mask) if wants_logits(output_logits, labels, self.training) else None
        return self._returned(Seq2SeqOutput(loss, logits, nll), return_dict)

    def _counted(self, labels: Tensor) -> Tensor:
        """The labels, with -100 for all that are no target."""
        return labels

    def _shifted(self, labels: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        """The decoder's ids and mask. Nothing after a row's last label is computed."""
        previous = F.pad(labels[:, :-1], (1, 0), value=self.start_token)
        ids = previous.where(previous != IGNORED_LABEL, self.config.pad_token_id or 0)
        is_needed = (labels != IGNORED_LABEL).flip(1).cumsum(1).flip(1) > 0
        return ids, is_needed & self._mask(ids, mask, "decoder_")

    def read_sources(
        self, input_ids: Tensor, attention_mask: Tensor | None, subnet: Architecture | None
    ) -> CachedDecoder:
        """Runs the encoder, and returns a decoder that is ready to start."""
        sizes, (_, stack) = self.sizes_of(self.checked(subnet), with_dropout=False), self.stacks
        memories = self._encode(input_ids, attention_mask, sizes)
        layers, embed = sizes.decoder.layers, partial(stack.embed, self._target_table)
        sources = [_source(stack.blocks[n], layers[n], x) for n, x in memories.items()]
        output = self.output_weight, self._output_bias
        return CachedDecoder(self, stack, sizes.decoder, embed, *output, sources=sources)

    def start_decoding(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None,
        subnet: Architecture | None,
        beams: int,
        steps: int,
    ) -> Start:
        decoder = self.read_sources(input_ids, attention_mask, subnet)
        starts, limits = self.first_tokens(input_ids, steps)
        is_real = torch.ones_like(starts, dtype=torch.bool)
        first = decoder.start(starts, is_real, beams, limits[0])
        return Start(decoder, first, limits, starts, is_real)

    def first_tokens(self, input_ids: Tensor, steps: int) -> tuple[Tensor, list[int]]:
        """What each source's target begins with, and the most tokens that may follow."""
        token = getattr(self.generation_config, "decoder_start_token_id", None)
        starts = input_ids.new_full(
            (len(input_ids), 1), self.start_token if token is None else token
        )
        return starts, [min(steps, self.stacks[1].max_length)] * len(starts)

    def count_targets(self, batch: Mapping[str, Tensor]) -> Tensor:
        return (self._counted(batch["labels"]) != IGNORED_LABEL).sum(1)

    def placeholder_labels(self, example: Example) -> Example:
        return {"labels": [self.start_token]}

    def collate_labels(self, examples: Sequence[Example], batch: Batch) -> Batch:
        return token_labels(examples, "labels", self.max_length, classes=self.config.vocab_size)

    def caches(self) -> Caches:
        shape, width_of = self._shape, partial(self.family.attention_width, self.config, DECODER)
        past, memory = (
            cache_shapes(name, ((heads, width_of(heads)) for heads in counts))
            for name, counts in (("past", shape.decoder_heads), ("memory", shape.cross_heads))
        )
        return Caches(past, memory)

    def extract(self, subnet: Architecture | None, shares_embedding: bool) -> Self:
        """A narrower subnet has a token table of its own anyway."""
        return super().extract(subnet, shares_embedding and not self.family.regrouped_width)

    def _head_costs(self, width: int, length: int) -> tuple[int, int]:
        table = width * self.config.vocab_size
        return 0 if self.family.is_tied(self.config) else table, length * table


def _source(layer: Layer, size: LayerSizes, memory: Memory) -> Keys:
    """Projects the packed memory once, and pads it for the decoding steps."""
    operands = layer.operands(size, Tokens(0), LayerExtras(memory))
    k, v, key_mask, offsets, _ = CrossAttention(Steps(), layer.layer_config, operands).keys()
    assert isinstance(offsets, ek.Offsets), "the encoder runs eagerly"
    starts = offsets.values
    slots = starts[:-1, None] + torch.arange(max(offsets.lengths), device=starts.device)
    is_inside = slots < starts[1:, None]
    slots = slots.where(is_inside, 0).long()
    return Keys(k[slots], v[slots], is_inside if key_mask is None else key_mask[slots] & is_inside)
