"""What the heads with labels share, whether they read texts or images."""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

import ehat_kernels as ek

from ...errors import InputError
from ...types import Batch, Example
from ..agreement import AgreementMetric, ClassAgreement, ValueAgreement
from ..inputs import sequences_in_use
from ..labels import IGNORED_LABEL, as_classes, as_values, at_least_fp32, check_range, numbers
from ..layers.captured import CapturedOutputs
from ..layers.packing import to_device
from ..layers.parts import find
from ..layers.sizes import SizeLike
from ..supernet import Supernet


class LabelledHead(Supernet):
    """A head with one output for each of the config's labels."""

    _shared_with_teacher = ("vocab_size", "num_labels")

    @property
    def class_names(self) -> list[str]:
        names = [str(name) for _, name in sorted(self.config.id2label.items())]
        return names if len(names) > 1 else []  # a single output is a value, and no class

    @property
    def _is_multi_label(self) -> bool:
        return self.config.problem_type == "multi_label_classification"


class ClassifierHead(LabelledHead):
    """A head that gives a whole input a class, several labels or a value."""

    family: Any

    @property
    def class_layer(self) -> ek.SlicedLinear:
        return find(self, self.family.classifier.output)

    @property
    def agreement(self) -> AgreementMetric:
        names = self.class_names
        return ClassAgreement(names, self._is_multi_label) if names else ValueAgreement()

    def placeholder_labels(self, example: Example) -> Example:
        return {"labels": [0] * self.config.num_labels if self._is_multi_label else 0}

    def collate_labels(self, examples: Sequence[Example], batch: Batch) -> Batch:
        labels, classes = numbers(examples, "labels"), self.config.num_labels
        if not self._is_multi_label:
            return {"labels": as_values(labels) if classes == 1 else as_classes(labels, classes)}
        if labels[0].numel() != classes or not ((labels >= 0) & (labels <= 1)).all():
            raise InputError(f"each example's labels must be {classes} numbers from 0 to 1")
        return {"labels": labels.float()}

    def _checked_loss(
        self,
        parts: list[Tensor],
        labels: Tensor | None,
        num_examples: SizeLike | None,
        captured: CapturedOutputs | None,
    ) -> Tensor | None:
        """The loss of each output layer's logits, which any distillation is shown too."""
        count, in_use = len(parts[0]), sequences_in_use(parts[0], num_examples)
        if captured is not None:
            captured.outputs += [self._shown(part, in_use) for part in parts]
        if labels is None:
            return None
        self._check_problem_type(len(parts))
        each = self.config.num_labels if self._is_multi_label else len(parts)
        if labels.numel() != count * each:
            raise InputError(
                f"labels is {list(labels.shape)}, but the batch has {count} sequences with {each} "
                f"each"
            )
        return self._loss(parts, labels, in_use)

    def _shown(self, logits: Tensor, in_use: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """What distillation sees. Each of several labels becomes a choice between no and yes."""
        if not self._is_multi_label or (count := logits.size(1)) == 1:
            return logits.squeeze(1), in_use
        used = None if in_use is None else in_use[:, None].expand(-1, count).flatten()
        return F.pad(logits.reshape(-1, 1), (1, 0)), used

    def _loss(self, parts: list[Tensor], labels: Tensor, in_use: Tensor | None) -> Tensor:
        if not self._is_multi_label:
            return mean_loss(parts[0], labels.flatten(), in_use)
        logits = at_least_fp32(parts[0])
        targets = to_device(labels, logits.device).to(logits.dtype).view_as(logits)
        if in_use is None:
            return F.binary_cross_entropy_with_logits(logits, targets)
        logits, targets = (x.where(in_use[:, None], 0) for x in (logits, targets))
        losses = F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
        return (losses.mean(1) * in_use).sum() / in_use.sum()

    def _check_problem_type(self, output_layers: int) -> None:
        labels, problem = self.config.num_labels, self.config.problem_type
        supported = "regression" if labels == 1 else "single_label_classification"
        is_binary = self._is_multi_label and output_layers == 1
        if problem not in (None, supported) and not is_binary:
            raise InputError(f"with {labels} labels the loss is for {supported}, not for {problem}")


def mean_loss(logits: Tensor, labels: Tensor, in_use: Tensor | None) -> Tensor:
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
