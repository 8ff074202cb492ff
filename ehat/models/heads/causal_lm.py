"""Causal language models: the GPTs, and Llama's kind."""

from collections.abc import Callable, Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.modeling_outputs import CausalLMOutput

from ...errors import InputError
from ...spaces import Architecture, Subnet
from ...storage.files import PathLike
from ...types import Batch, Config, Example, RecordLike
from ..agreement import Perplexity
from ..backbones.base import layer_dims
from ..decoding.beam_search import Start
from ..decoding.decoder import CachedDecoder
from ..decoding.defaults import read_generation_config
from ..decoding.generation import Caches, GenerativeSupernet, cache_shapes
from ..families import DECODERS
from ..family import Family
from ..inputs import as_inputs, per_token
from ..labels import IGNORED_LABEL, token_labels
from ..layers.captured import CapturedOutputs
from ..layers.sizes import SizeLike, Sizes
from ..supernet import Supernet
from .base import TextSupernet
from .lm_output import LmOutput, OutputLayer, wants_logits


class SupernetForCausalLM(GenerativeSupernet, TextSupernet):
    """A next-token model. Its output layer is the token embedding, unless a Llama's is untied."""

    auto_class, model_types = "CausalLM", DECODERS
    agreement = Perplexity(predicts_next=True)

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        if not getattr(config, "tie_word_embeddings", True):
            self.lm_head = OutputLayer(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    @property
    def is_tied(self) -> bool:
        return "lm_head" not in self._modules

    @property
    def output_weight(self) -> Tensor:
        return (self.backbone.token_embedding if self.is_tied else self.lm_head).weight

    def untie(self) -> None:
        if self.is_tied:
            table, self.config.tie_word_embeddings = self.output_weight, False
            self.lm_head = OutputLayer(table.size(1), len(table), bias=False, device="meta")
            self.lm_head.weight = nn.Parameter(table.detach().clone(), table.requires_grad)

    def get_output_embeddings(self) -> nn.Module | None:
        return None if self.is_tied else self.lm_head

    def set_output_embeddings(self, layer: nn.Linear) -> None:
        """Takes over its weight, as `resize_token_embeddings` needs."""
        self.lm_head.weight, self.lm_head.out_features = layer.weight, layer.out_features

    def head_channels(self) -> list[tuple[Tensor, int]]:
        return [] if self.is_tied else [(self.output_weight, 1)]

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        *,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        subnet: Subnet | Sizes | None = None,
        output_logits: bool | None = None,
        num_examples: SizeLike | None = None,
        captured: CapturedOutputs | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
    ) -> CausalLMOutput | tuple[Tensor, ...]:
        """`labels` are shifted here, so they may be `input_ids`. Padding predicts nothing and is
        never predicted. In training with labels there are no logits, unless `output_logits`."""
        sizes = self.sizes_for(subnet)
        inputs = as_inputs(input_ids, attention_mask, token_type_ids, position_ids, inputs_embeds)
        mask = inputs.mask
        rows = self.backbone(inputs, sizes, "all", captured, output_hidden_states)
        output = LmOutput(rows, sizes.hidden_size, self.output_weight)
        loss = logits = None
        if labels is not None:
            targets = _next_tokens(per_token(inputs.ids, "labels", labels), mask)
            loss = output.loss(targets, captured)
        if wants_logits(output_logits, labels, self.training):
            logits = output.logits(mask)
        out = CausalLMOutput(loss=loss, logits=logits, hidden_states=rows.hidden_states)
        return self._returned(out, return_dict)

    def tied_outputs(self) -> dict[str, Tensor]:
        return {"lm_head.weight": self.output_weight} if self.is_tied else {}

    def _read_defaults(self, name: PathLike, hub: RecordLike) -> None:
        self.generation_config = read_generation_config(name, hub)

    @property
    def max_prompt_length(self) -> int:
        return self.max_length - 1

    def count_targets(self, batch: Mapping[str, Tensor]) -> Tensor:
        return (_next_tokens(batch["labels"], batch["attention_mask"]) != IGNORED_LABEL).sum(1)

    def collate_labels(self, examples: Sequence[Example], batch: Batch) -> Batch:
        """The labels, which for an example without any are its ids."""
        labels = token_labels(examples, "input_ids", self.max_length, self.config.vocab_size)
        lacks_labels = torch.tensor([["labels" not in example] for example in examples])
        takes_ids = lacks_labels & (batch["attention_mask"] != 0)
        return {"labels": batch["input_ids"].where(takes_ids, labels["labels"])}

    def caches(self) -> Caches:
        shapes = [(dims.keys // dims.head, dims.keys) for dims in layer_dims(self.full_subnet)]
        return Caches(past=cache_shapes("past", shapes), memory={})

    def _head_costs(self, hidden: int, length: int) -> tuple[int, int]:
        table = hidden * self.config.vocab_size
        return 0 if self.is_tied else table, length * table

    def start_decoding(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None,
        subnet: Architecture | None,
        beams: int,
        steps: int,
    ) -> Start:
        backbone, sizes = self.backbone, self.sizes_of(self.checked(subnet), with_dropout=False)
        is_real = real = per_token(input_ids, "attention_mask", attention_mask) != 0
        lengths = real.sum(1).tolist()
        if not 1 <= min(lengths) <= max(lengths) < self.max_length:
            wrong = max(lengths) if min(lengths) else 0
            raise InputError(f"a prompt is {wrong} tokens long, but 1 to {self.max_length - 1} fit")
        to_the_right = torch.argsort(real.to(torch.uint8), stable=True)[:, -max(lengths) :]
        prompts, real = input_ids.gather(1, to_the_right), real.gather(1, to_the_right)
        limits = [min(steps, self.max_length - length) for length in lengths]
        decoder = CachedDecoder(self, backbone, sizes, backbone.embed, self.output_weight)
        first = decoder.start(prompts.where(real, 0), real, beams, max(limits))
        return Start(decoder, first, limits, input_ids, is_real)


def as_causal_lm(
    model: Supernet, feature: str, suits: Callable[[Family], object]
) -> SupernetForCausalLM:
    """The model, if it is a language model whose family `suits` the `feature`."""
    if not isinstance(model, SupernetForCausalLM) or not suits(model.family):
        raise InputError(
            f"{feature} is for Llama-style language models, not for a {model.config.model_type} "
            f"{type(model).__name__}"
        )
    return model


def _next_tokens(labels: Tensor, mask: Tensor) -> Tensor:
    following = labels[:, 1:].where((mask[:, 1:] != 0) & (mask[:, :-1] != 0), IGNORED_LABEL)
    return F.pad(following, (0, 1), value=IGNORED_LABEL)
