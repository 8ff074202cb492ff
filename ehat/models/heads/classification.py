"""Sequence classification and regression."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.modeling_outputs import SequenceClassifierOutput

import ehat_kernels as ek

from ...errors import InputError
from ...remote_code.modeling_subnet import PooledByMask, WithValue
from ...spaces import Subnet
from ...storage.files import PathLike
from ...storage.model_files import PROMPTS_FILE
from ...types import Batch, Config, Example, RecordLike
from ..agreement import AgreementMetric, ClassAgreement, ValueAgreement
from ..checkpoints.export_spec import ExportSpec
from ..checkpoints.hub import stored_json
from ..families import DECODERS
from ..inputs import Inputs, as_inputs, sequences_in_use
from ..labels import IGNORED_LABEL, as_classes, as_values, at_least_fp32, check_range, numbers
from ..layers.captured import CapturedOutputs
from ..layers.packing import Read, to_device
from ..layers.parts import find, place
from ..layers.sizes import SizeLike, Sizes
from ..layers.sublayers import dropped
from ..sbert import cross_encoders
from ..sbert.pooling import pool_packed
from .base import LabelledHead


class SupernetForSequenceClassification(LabelledHead):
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
        in_use = sequences_in_use(features, num_examples)
        if captured is not None:
            captured.outputs += [self._shown(part, in_use) for part in parts]
        loss = None
        if labels is not None:
            self._check_problem_type()
            each = self.config.num_labels if self._is_multi_label else len(parts)
            if labels.numel() != len(features) * each:
                raise InputError(
                    f"labels is {list(labels.shape)}, but the batch has {len(features)} sequences "
                    f"with {each} each"
                )
            loss = self._loss(parts, labels, in_use)
        logits = parts[0] if len(parts) == 1 else torch.cat(parts, 1)
        out = SequenceClassifierOutput(loss=loss, logits=logits, hidden_states=rows.hidden_states)
        return self._returned(out, return_dict)

    def _shown(self, logits: Tensor, in_use: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """What distillation sees. Each of several labels becomes a choice between no and yes."""
        if not self._is_multi_label or (count := logits.size(1)) == 1:
            return logits.squeeze(1), in_use
        used = None if in_use is None else in_use[:, None].expand(-1, count).flatten()
        return F.pad(logits.reshape(-1, 1), (1, 0)), used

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

    def collate_labels(self, examples: Sequence[Example], batch: Batch) -> Batch:
        labels, classes = numbers(examples, "labels"), self.config.num_labels
        if not self._is_multi_label:
            return {"labels": as_values(labels) if classes == 1 else as_classes(labels, classes)}
        if labels[0].numel() != classes or not ((labels >= 0) & (labels <= 1)).all():
            raise InputError(f"each example's labels must be {classes} numbers from 0 to 1")
        return {"labels": labels.float()}

    def head_channels(self) -> list[tuple[Tensor, int]]:
        pooler = self.family.classifier.pooler
        return self._first_readers(*([find(self, pooler)] if pooler else self._heads()))

    def _read_defaults(self, name: PathLike, hub: RecordLike) -> None:
        """A `CrossEncoder`'s files go along. vLLM reads its activation from the config."""
        self.source_files = {**self.source_files, **(files := cross_encoders.read_files(name, hub))}
        if files and (activation := stored_json(name, PROMPTS_FILE, hub).get("activation_fn")):
            self.config.sentence_transformers = {"activation_fn": activation}

    @property
    def class_layer(self) -> ek.SlicedLinear:
        return find(self, self.family.classifier.output)

    @property
    def agreement(self) -> AgreementMetric:
        names = self.class_names
        return ClassAgreement(names, self._is_multi_label) if names else ValueAgreement()

    def placeholder_labels(self, example: Example) -> Example:
        return {"labels": [0] * self.config.num_labels if self._is_multi_label else 0}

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

    def _add_heads(self) -> None:
        table, hidden = self.family.classifier, self.config.hidden_size
        self._add_transform()
        if table.pooler is not None:
            place(self, table.pooler, ek.SlicedLinear(hidden, hidden))
        place(self, table.output, ek.SlicedLinear(hidden, self.config.num_labels, bias=table.bias))

    def _heads(self) -> list[ek.SlicedLinear]:
        return [self.class_layer]

    def _loss(self, parts: list[Tensor], labels: Tensor, in_use: Tensor | None) -> Tensor:
        if not self._is_multi_label:
            return _mean_loss(parts[0], labels.flatten(), in_use)
        logits = at_least_fp32(parts[0])
        targets = to_device(labels, logits.device).to(logits.dtype).view_as(logits)
        if in_use is None:
            return F.binary_cross_entropy_with_logits(logits, targets)
        logits, targets = (x.where(in_use[:, None], 0) for x in (logits, targets))
        losses = F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
        return (losses.mean(1) * in_use).sum() / in_use.sum()

    def _check_problem_type(self) -> None:
        labels, problem = self.config.num_labels, self.config.problem_type
        supported = "regression" if labels == 1 else "single_label_classification"
        is_binary = self._is_multi_label and len(self._heads()) == 1
        if problem not in (None, supported) and not is_binary:
            raise InputError(f"with {labels} labels the loss is for {supported}, not for {problem}")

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
        return _mean_loss(parts[0], classes.long(), in_use) + _mean_loss(parts[1], values, in_use)

    def _head_costs(self, hidden: int, length: int) -> tuple[int, int]:
        parameters, macs = super()._head_costs(hidden, length)
        return parameters + hidden + 1, macs + hidden


def _mean_loss(logits: Tensor, labels: Tensor, in_use: Tensor | None) -> Tensor:
    logits, (batch, classes) = at_least_fp32(logits), logits.shape
    if classes > 1 and labels.is_floating_point():
        raise InputError(f"labels for {classes} classes must be integers, not {labels.dtype}")
    if classes > 1 and in_use is None and labels.is_cpu:
        check_range("label", labels[labels != IGNORED_LABEL], classes)
    labels = to_device(labels, logits.device)
    if in_use is not None:
        logits = logits.where(in_use[:, None], 0)
        labels = labels.where(in_use, 0 if classes == 1 else IGNORED_LABEL)
    if classes == 1:
        count = batch if in_use is None else in_use.sum()
        return F.mse_loss(logits[:, 0], labels.to(logits.dtype), reduction="sum") / count
    return F.cross_entropy(logits, labels.long(), ignore_index=IGNORED_LABEL)
