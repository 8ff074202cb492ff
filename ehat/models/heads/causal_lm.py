"""GPT language models."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.modeling_outputs import CausalLMOutput

from ...errors import InputError
from ...files import PathLike
from ...spaces import Architecture, Subnet
from ...types import Batch, Config, Example, RecordLike
from ..decoding.decoder import CachedDecoder
from ..decoding.defaults import read_generation_config
from ..decoding.generation import Caches, Generating, Start, cache_shapes
from ..families import DECODERS
from ..inputs import beside
from ..labels import IGNORED_LABEL, lengths_of, token_labels
from ..sizes import SizeLike, Sizes
from ..stack import StackSupernet
from ..trace import Trace
from .word_output import WordOutput, wants_logits


class SupernetForCausalLM(Generating, StackSupernet):
    """The output layer is the word table."""

    auto_class, model_types = "CausalLM", DECODERS

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.post_init()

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
        trace: Trace | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
    ) -> Any:
        """`labels` are shifted here, so they may be `input_ids`. Padding predicts nothing and is
        never predicted. In training with labels there are no logits, unless `output_logits`."""
        sizes = self.sizes_for(subnet)
        inputs = self._inputs(
            input_ids, attention_mask, token_type_ids, position_ids, inputs_embeds
        )
        mask = inputs.mask
        rows = self._encode(inputs, sizes, "all", trace, output_hidden_states)
        words = WordOutput(rows, sizes.hidden_size, self.body.word_table.weight)
        loss = logits = None
        if labels is not None:
            loss = words.loss(_next_tokens(beside(inputs.ids, "labels", labels, 0), mask), trace)
        if wants_logits(output_logits, labels, self.training):
            logits = words.logits(mask)
        out = CausalLMOutput(loss=loss, logits=logits, hidden_states=rows.hidden_states)
        return self._returned(out, return_dict)

    def tied_outputs(self) -> dict[str, Tensor]:
        return {"lm_head.weight": self.body.word_table.weight}

    def _read_defaults(self, name: PathLike, hub: RecordLike) -> None:
        self.generation_config = read_generation_config(name, hub)

    @property
    def max_prompt_length(self) -> int:
        return self.max_length - 1

    def count_targets(self, batch: Mapping[str, Tensor]) -> Tensor:
        return (_next_tokens(batch["labels"], batch["attention_mask"]) != IGNORED_LABEL).sum(1)

    def collate_labels(self, examples: Sequence[Example], batch: Batch) -> Batch:
        """An example without labels is its own."""
        lengths = lengths_of(examples, "input_ids", self.max_length)
        labels = token_labels(examples, lengths, self.config.vocab_size)["labels"]
        is_own = torch.tensor([["labels" not in example] for example in examples])
        return {"labels": batch["input_ids"].where(is_own & (batch["attention_mask"] != 0), labels)}

    def caches(self) -> Caches:
        shapes = [shape[1:3] for shape in self.full_subnet.layer_shapes()]
        return Caches(cache_shapes("past", shapes), {})

    def _head_costs(self, hidden: int, length: int) -> tuple[int, int]:
        return 0, length * hidden * self.config.vocab_size

    def start_decoding(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None,
        subnet: Architecture | None,
        beams: int,
        steps: int,
    ) -> Start:
        body, sizes = self.body, self.sizes_of(self.checked(subnet), with_dropout=False)
        real = beside(input_ids, "attention_mask", attention_mask, 1) != 0
        lengths = real.sum(1).tolist()
        if not 1 <= min(lengths) <= max(lengths) < self.max_length:
            wrong = max(lengths) if min(lengths) else 0
            raise InputError(f"a prompt is {wrong} tokens long, but 1 to {self.max_length - 1} fit")
        to_the_right = torch.argsort(real.to(torch.uint8), stable=True)[:, -max(lengths) :]
        prompts, real = input_ids.gather(1, to_the_right), real.gather(1, to_the_right)
        limits = [min(steps, self.max_length - length) for length in lengths]
        decoder = CachedDecoder(self, body, sizes, body.embed, body.word_table.weight)
        first = decoder.start(prompts.where(real, 0), real, beams, max(limits))
        return Start(decoder, first, limits, input_ids)


def _next_tokens(labels: Tensor, mask: Tensor) -> Tensor:
    following = labels[:, 1:].where((mask[:, 1:] != 0) & (mask[:, :-1] != 0), IGNORED_LABEL)
    return F.pad(following, (0, 1), value=IGNORED_LABEL)
