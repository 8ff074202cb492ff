"""GPT language models."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.modeling_outputs import CausalLMOutput

from ...errors import InputError
from ...files import PathLike
from ...spaces import Subnet
from ..decoding.decoder import CachedDecoder, Ends
from ..decoding.defaults import read_generation_config
from ..decoding.generation import Generating, Start
from ..labels import IGNORED_LABEL, as_token_labels
from ..sizes import SizeLike, Sizes
from ..stack import DECODERS, StackSupernet
from ..supernet import beside
from ..trace import Trace
from .word_output import WordOutput, wants_logits


class SupernetForCausalLM(Generating, StackSupernet):
    """The output layer is the word table."""

    bodies, token_labels = DECODERS, "next"

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.post_init()

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        *,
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
        mask = beside(input_ids, "attention_mask", attention_mask, 1)
        rows = self._encode(
            input_ids, mask, token_type_ids, sizes, "all", trace, output_hidden_states
        )
        words = WordOutput(rows, sizes.hidden_size, self.body.wte.weight)
        loss = logits = None
        if labels is not None:
            loss = words.loss(_next_tokens(beside(input_ids, "labels", labels, 0), mask), trace)
        if wants_logits(output_logits, labels, self.training):
            logits = words.logits(mask)
        out = CausalLMOutput(loss=loss, logits=logits, hidden_states=rows.hidden_states)
        return self._returned(out, return_dict)

    def tied_outputs(self) -> dict[str, Tensor]:
        return {"lm_head.weight": self.body.wte.weight}

    def _read_defaults(self, name: PathLike, hub: Mapping[str, Any]) -> None:
        self.generation_config = read_generation_config(name, hub)

    @property
    def max_prompt_length(self) -> int:
        return self.max_length - 1

    def count_targets(self, batch: Mapping[str, Tensor]) -> Tensor:
        return (_next_tokens(batch["labels"], batch["attention_mask"]) != IGNORED_LABEL).sum(1)

    def checked_labels(self, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return as_token_labels(batch["labels"], self.config.vocab_size)

    def _head_costs(self, hidden: int, length: int) -> tuple[int, int]:
        return 0, length * hidden * self.config.vocab_size

    def start_decoding(
        self, input_ids: Tensor, attention_mask: Tensor | None, subnet: Any, beams: int, steps: int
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

        def embed(ids: Tensor, positions: Tensor) -> Tensor:
            return body.wte(ids, sizes.hidden_size) + body.wpe(positions, sizes.hidden_size)

        ends = Ends(embed, body.ln_f, body.wte.weight, self.max_length)
        decoder = CachedDecoder(self, body.blocks, sizes, ends)
        first = decoder.start(prompts.where(real, 0), real, beams, max(limits))
        return Start(decoder, first, limits, input_ids)


def _next_tokens(labels: Tensor, mask: Tensor) -> Tensor:
    following = labels[:, 1:].where((mask[:, 1:] != 0) & (mask[:, :-1] != 0), IGNORED_LABEL)
    return F.pad(following, (0, 1), value=IGNORED_LABEL)
