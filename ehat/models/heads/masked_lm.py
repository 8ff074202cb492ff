"""Masked-LM pretraining, whose last layer and head compute only the masked tokens."""

from collections.abc import Mapping, Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn
from transformers import initialization
from transformers.modeling_outputs import MaskedLMOutput

import ehat_kernels as ek

from ...errors import InputError
from ...spaces import Subnet
from ...types import Batch, Config, Example, Tokenizer
from ..agreement import Perplexity
from ..families import FAMILIES
from ..family import MaskedLmHead
from ..inputs import as_inputs, per_token, sequences_in_use
from ..labels import IGNORED_LABEL, token_labels
from ..layers.captured import CapturedOutputs
from ..layers.packing import Read
from ..layers.parts import find, place
from ..layers.sizes import SizeLike, Sizes
from ..supernet import Masking
from .base import TextSupernet
from .lm_output import LmOutput, wants_logits


class OutputBias(nn.Module):
    def __init__(self, vocab_size: int) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(vocab_size))

    def initialise(self) -> None:
        initialization.zeros_(self.bias)


class SupernetForMaskedLM(TextSupernet):
    """A masked language model, whose output layer is the token embedding."""

    auto_class, is_language_model = "MaskedLM", True
    agreement = Perplexity(predicts_next=False)
    model_types = tuple(name for name, family in FAMILIES.items() if family.masked_lm_head)

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        hidden = config.hidden_size
        self._paths = paths = cast(MaskedLmHead, self.family.masked_lm_head)
        width = self.backbone.embedding_width(hidden)
        place(self, paths.bias, OutputBias(config.vocab_size))
        has_biases, eps = self.family.transform is None, self.family.layer_config(config).norm_eps
        place(self, paths.dense, ek.SlicedLinear(hidden, width, bias=has_biases))
        place(self, paths.norm, ek.SlicedLayerNorm(width, eps, bias=has_biases))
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
        captured: CapturedOutputs | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
    ) -> MaskedLMOutput | tuple[Tensor, ...]:
        """`labels` is -100 for the tokens that are not to be predicted. In training with labels
        there are no logits, unless `output_logits`."""
        sizes = self.sizes_for(subnet)
        inputs = as_inputs(input_ids, attention_mask, token_type_ids, position_ids, inputs_embeds)
        mask = inputs.mask
        with_logits = wants_logits(output_logits, labels, self.training)
        read: Read = "all"
        if labels is not None:
            labels = per_token(inputs.ids, "labels", labels)
            if (in_use := sequences_in_use(mask, num_examples)) is not None:
                labels = labels.where(in_use[:, None], IGNORED_LABEL)
            labels = labels.where(mask != 0, IGNORED_LABEL)
            read = "all" if with_logits else labels != IGNORED_LABEL
        rows = self.backbone(inputs, sizes, read, captured, output_hidden_states)

        head, dense, norm = (find(self, path) for path in self._paths[:3])
        activation = self._paths.activation or self.family.layer_config(self.config).activation
        width, count = self.backbone.embedding_width(sizes.hidden_size), rows.packing.rows
        x = dense(rows.x, width, activation=activation, in_features=sizes.hidden_size, rows=count)
        rows = rows._replace(x=norm(x, width=width, rows=count))
        output = LmOutput(rows, width, self.backbone.token_embedding.weight, head.bias)
        loss = None if labels is None else output.loss(labels, captured)
        logits = output.logits(mask) if with_logits else None
        out = MaskedLMOutput(loss=loss, logits=logits, hidden_states=rows.hidden_states)
        return self._returned(out, return_dict)

    def tied_outputs(self) -> dict[str, Tensor]:
        paths, table = self._paths, self.backbone.token_embedding.weight
        return {f"{paths.tied}.weight": table, f"{paths.tied}.bias": find(self, paths.bias).bias}

    def count_targets(self, batch: Mapping[str, Tensor]) -> Tensor:
        return (batch["labels"] != IGNORED_LABEL).sum(1)

    def collate_labels(self, examples: Sequence[Example], batch: Batch) -> Batch:
        return token_labels(examples, "input_ids", self.max_length, classes=self.config.vocab_size)

    def masking(self, tokenizer: Tokenizer | None, rate: float) -> Masking:
        return _BertMasking(tokenizer, self.config.vocab_size, rate)

    def set_input_embeddings(self, table: nn.Embedding) -> None:  # type: ignore[override]
        super().set_input_embeddings(table)
        head = find(self, self._paths.bias)
        growth = table.num_embeddings - len(head.bias)
        head.bias = nn.Parameter(nn.functional.pad(head.bias.detach(), (0, growth)))

    def head_channels(self) -> list[tuple[Tensor, int]]:
        dense, norm = (find(self, path) for path in self._paths[1:3])
        channels = [(dense.weight, 1)]
        if not self.backbone.fixed_embedding_size:
            channels += [(parameter, 0) for parameter in (*dense.parameters(), *norm.parameters())]
        return channels

    def _head_costs(self, hidden: int, length: int) -> tuple[int, int]:
        vocab_size, width = self.config.vocab_size, self.backbone.embedding_width(hidden)
        first = self._transform_size(hidden) or (hidden + 3) * width
        return first + vocab_size, length * width * (hidden + 1 + vocab_size)


class _BertMasking:
    """BERT's masking: of the chosen tokens, 80% become the mask and 10% a random token. Examples
    that come with labels stay as they are."""

    def __init__(self, tokenizer: Tokenizer | None, vocab_size: int, rate: float) -> None:
        self._rate, self._mask_id = rate, getattr(tokenizer, "mask_token_id", None)
        if tokenizer is not None and self._mask_id is not None:
            self._is_ordinary = np.ones(vocab_size, bool)
            self._is_ordinary[tokenizer.all_special_ids] = False
            self._ordinary = np.flatnonzero(self._is_ordinary[: len(tokenizer)])

    def __call__(
        self, examples: Sequence[Example], seeds: Sequence[Sequence[int]], batch: Batch
    ) -> list[Example]:
        labelled, rows = [], (batch["input_ids"].numpy(), batch["attention_mask"].numpy())
        for example, seed, ids, real in zip(examples, seeds, *rows, strict=True):
            if "labels" not in example:
                labels = self._hide(np.random.default_rng(seed), ids, real)
                example = {**example, "labels": labels[: len(example["input_ids"])]}
            labelled.append(example)
        return labelled

    def _hide(self, rng: np.random.Generator, ids: np.ndarray, real: np.ndarray) -> np.ndarray:
        if self._mask_id is None:
            raise InputError("masking examples needs a tokenizer with a mask token")
        labels = np.full_like(ids, IGNORED_LABEL)
        places = np.flatnonzero(self._is_ordinary[ids] & (real != 0))
        chosen = rng.permutation(places)[: max(round(self._rate * len(places)), 1)]
        labels[chosen], fate = ids[chosen], rng.random(len(chosen))
        replaced = chosen[fate >= 0.9]
        ids[chosen[fate < 0.8]] = self._mask_id
        ids[replaced] = rng.choice(self._ordinary, len(replaced))
        return labels
