"""Sequence classification and regression."""

from collections.abc import Sequence

import torch
from torch import Tensor
from transformers.modeling_outputs import SequenceClassifierOutput

import ehat_kernels as ek

from ...errors import InputError
from ...remote_code.modeling_subnet import PooledByMask, WithValue
from ...spaces import Subnet
from ...storage.files import PathLike
from ...storage.model_files import PROMPTS_FILE
from ...types import Batch, Config, Example, RecordLike
from ..checkpoints.export_spec import ExportSpec
from ..checkpoints.hub import stored_json
from ..families import DECODERS
from ..inputs import Inputs, as_inputs
from ..labels import as_classes, as_values, numbers
from ..layers.captured import CapturedOutputs
from ..layers.packing import Read
from ..layers.parts import find, place
from ..layers.sizes import SizeLike, Sizes
from ..layers.sublayers import dropped
from ..sbert import cross_encoders
from ..sbert.pooling import pool_packed
from ..supernet import Supernet
from .base import TextSupernet
from .labelled import ClassifierHead, mean_loss
from .seq2seq_classification import Seq2SeqSupernetForSequenceClassification


class SupernetForSequenceClassification(ClassifierHead, TextSupernet):
    """A classifier or regressor of texts. The loss is the mean squared error for one label, and
    otherwise the cross-entropy: with multi_label_classification, a binary one for each label.

    A GPT's reads the last token that is not `pad_token_id`, as transformers' does, unless the
    config has `ehat_reads_end_token`: the end token that eHAT appends may be that very id.
    """

    auto_class = "SequenceClassification"

    def __init__(self, config: Config) -> None:
        if config.model_type in DECODERS and not hasattr(config, "ehat_reads_end_token"):
            config.ehat_reads_end_token = hasattr(config, "ehat_format_version")
        super().__init__(config)
        self._add_heads()
        self.post_init()

    @classmethod
    def class_for(cls, config: Config) -> type[Supernet]:
        has_two_stacks = config.model_type in Seq2SeqSupernetForSequenceClassification.model_types
        is_plain = cls is SupernetForSequenceClassification
        return Seq2SeqSupernetForSequenceClassification if has_two_stacks and is_plain else cls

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
        num_examples: SizeLike | None = None,
        captured: CapturedOutputs | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
    ) -> SequenceClassifierOutput | tuple[Tensor, ...]:
        """Takes a padded batch. Only its first `num_examples` sequences count in the loss."""
        sizes = self.sizes_for(subnet)
        inputs = as_inputs(input_ids, attention_mask, token_type_ids, position_ids, inputs_embeds)
        is_mean = getattr(self.config, self.family.classifier.pooling or "", None) == "mean"
        read: Read = "all" if is_mean else "last" if self.family.is_causal else "first"
        inputs = inputs._replace(mask=self._up_to_the_read_token(inputs))
        rows = self.backbone(inputs, sizes, read, captured, output_hidden_states)
        x = pool_packed(rows, inputs.mask != 0, "mean").to(rows.x.dtype) if is_mean else rows.x
        features = dropped(self._pooled(x, sizes), sizes.head_dropout)
        parts = [head(features, in_features=sizes.hidden_size) for head in self._heads()]
        loss = self._checked_loss(parts, labels, num_examples, captured)
        logits = parts[0] if len(parts) == 1 else torch.cat(parts, 1)
        out = SequenceClassifierOutput(loss=loss, logits=logits, hidden_states=rows.hidden_states)
        return self._returned(out, return_dict)

    def _up_to_the_read_token(self, inputs: Inputs) -> Tensor:
        pad = self.config.pad_token_id
        if pad is None or getattr(self.config, "ehat_reads_end_token", True):
            return inputs.mask
        real = inputs.mask != 0
        return real & ((real & (inputs.ids != pad)).flip(1).cumsum(1).flip(1) > 0)

    def _pooled(self, x: Tensor, sizes: Sizes) -> Tensor:
        table, width = self.family.classifier, sizes.hidden_size
        if table.pooler is None:
            return self._transformed(x, width)
        x = dropped(x, sizes.head_dropout) if table.drops_before_pooler else x
        return table.activation(find(self, table.pooler)(x, width, in_features=width))

    def head_channels(self) -> list[tuple[Tensor, int]]:
        pooler = self.family.classifier.pooler
        return self._first_readers(*([find(self, pooler)] if pooler else self._heads()))

    def _read_defaults(self, name: PathLike, hub: RecordLike) -> None:
        """A `CrossEncoder`'s files go along. vLLM reads its activation from the config."""
        self.source_files = {**self.source_files, **(files := cross_encoders.read_files(name, hub))}
        if files and (activation := stored_json(name, PROMPTS_FILE, hub).get("activation_fn")):
            self.config.sentence_transformers = {"activation_fn": activation}

    @property
    def pools_by_pad_id(self) -> bool:
        """Whether it is a GPT's that the stock class runs rightly, also on batches."""
        config, pad = self.config, self.config.pad_token_id
        has_pad = pad is not None and 0 <= pad < config.vocab_size
        return self.family.is_causal and has_pad and not config.ehat_reads_end_token

    def export_spec(self) -> ExportSpec:
        if (spec := super().export_spec()).files:
            pipeline = {"impl": "modeling_subnet.TextPipeline", "pt": [self.loader_name]}
            spec.config.custom_pipelines = {"text-classification": pipeline}
        return spec

    def _export_mixins(self) -> list[type]:
        return [PooledByMask] if self.family.is_causal and not self.pools_by_pad_id else []

    def _heads(self) -> list[ek.SlicedLinear]:
        return [self.class_layer]

    def _add_heads(self) -> None:
        table, hidden = self.family.classifier, self.config.hidden_size
        self._add_transform()
        if table.pooler is not None:
            place(self, table.pooler, ek.SlicedLinear(hidden, hidden))
        place(self, table.output, ek.SlicedLinear(hidden, self.config.num_labels, bias=table.bias))

    def _head_costs(self, hidden: int, length: int) -> tuple[int, int]:
        table = self.family.classifier
        labels, pooled = self.config.num_labels, hidden if table.pooler else 0
        weights = hidden * (pooled + labels) + self._transform_size(hidden)
        return weights + pooled + (labels if table.bias else 0), weights


class SupernetForClassificationAndRegression(SupernetForSequenceClassification):
    """Two heads, whose losses add. A row of `labels` is a class and a value; a row of `logits` is
    the classes' logits and then the value."""

    def collate_labels(self, examples: Sequence[Example], batch: Batch) -> Batch:
        labels = numbers(examples, "labels")
        if labels.shape[1:] != (2,):
            raise InputError("each example's labels must be a class and a value")
        as_classes(labels[:, 0], self.config.num_labels)
        return {"labels": as_values(labels)}

    def _export_mixins(self) -> list[type]:
        return [WithValue, *super()._export_mixins()]

    def _add_heads(self) -> None:
        super()._add_heads()
        self.regressor = ek.SlicedLinear(self.config.hidden_size, 1)

    def _heads(self) -> list[ek.SlicedLinear]:
        return [*super()._heads(), self.regressor]

    def _loss(self, parts: list[Tensor], labels: Tensor, in_use: Tensor | None) -> Tensor:
        classes, values = labels.view(-1, 2).unbind(1)
        return mean_loss(parts[0], classes.long(), in_use) + mean_loss(parts[1], values, in_use)

    def _head_costs(self, hidden: int, length: int) -> tuple[int, int]:
        parameters, macs = super()._head_costs(hidden, length)
        return parameters + hidden + 1, macs + hidden
