"""Sequence classification and regression."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.modeling_outputs import SequenceClassifierOutput

import ehat_kernels as ek

from ..errors import InputError
from ..spaces import Subnet
from .sizes import SizeLike, Sizes
from .supernet import Supernet

IGNORED_LABEL = -100


class SupernetForSequenceClassification(Supernet):
    """The loss is the mean squared error for one label, and otherwise the cross-entropy."""

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.classifier = ek.SlicedLinear(config.hidden_size, config.num_labels)
        self.post_init()

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        *,
        labels: Tensor | None = None,
        subnet: Subnet | Sizes | None = None,
        num_examples: SizeLike | None = None,
        return_dict: bool | None = None,
    ) -> Any:
        """Takes a padded batch. Only its first `num_examples` sequences count in the loss."""
        sizes = self._sizes(subnet)
        if labels is not None:
            self._check_problem_type()
        if input_ids.dim() != 2:
            raise InputError(f"input_ids must be [batch, length], not {list(input_ids.shape)}")
        mask = _beside(input_ids, "attention_mask", attention_mask, 1)
        types = _beside(input_ids, "token_type_ids", token_type_ids, 0)
        pooled = ek.dropout(self.body(input_ids, mask, types, sizes), sizes.head_dropout)
        logits = self.classifier(pooled, in_features=sizes.hidden_size)
        loss = None if labels is None else classification_loss(logits, labels, num_examples)
        out = SequenceClassifierOutput(loss=loss, logits=logits)
        as_dict = self.config.return_dict if return_dict is None else return_dict
        return out if as_dict else out.to_tuple()

    def _check_problem_type(self) -> None:
        labels, problem = self.classifier.out_features, self.config.problem_type
        supported = "regression" if labels == 1 else "single_label_classification"
        if problem not in (None, supported):
            raise InputError(f"with {labels} labels the loss is for {supported}, not for {problem}")

    def _head_parameters(self, subnet: Subnet) -> int:
        return (subnet.hidden_size + 1) * self.classifier.out_features

    def _head_macs(self, subnet: Subnet, length: int) -> int:
        return subnet.hidden_size * (subnet.hidden_size + self.classifier.out_features)


def _beside(input_ids: Tensor, name: str, given: Tensor | None, default: int) -> Tensor:
    if given is None:
        return torch.full_like(input_ids, default)
    if given.shape != input_ids.shape or given.device != input_ids.device:
        raise InputError(
            f"{name} is {list(given.shape)} on {given.device}, but input_ids is "
            f"{list(input_ids.shape)} on {input_ids.device}"
        )
    return given


def classification_loss(logits: Tensor, labels: Tensor, rows: SizeLike | None = None) -> Tensor:
    """The mean loss of the first `rows` rows, in at least fp32."""
    batch, classes = logits.shape
    if labels.numel() != batch:
        raise InputError(f"labels is {list(labels.shape)}, but the batch has {batch} sequences")
    logits, labels = logits.to(torch.promote_types(logits.dtype, torch.float32)), labels.flatten()
    count = batch if rows is None else rows.value if isinstance(rows, ek.Size) else rows
    if rows is not None:
        used = torch.arange(batch, device=logits.device) < count
        logits = logits.where(used[:, None], 0)
        labels = labels.where(used, 0 if classes == 1 else IGNORED_LABEL)
    if classes == 1:
        return F.mse_loss(logits[:, 0], labels.to(logits.dtype), reduction="sum") / count
    if labels.is_floating_point():
        raise InputError(f"labels for {classes} classes must be integers, not {labels.dtype}")
    if rows is None and labels.is_cpu:
        wrong = labels[(labels != IGNORED_LABEL) & ((labels < 0) | (labels >= classes))]
        if len(wrong):
            raise InputError(f"the label {wrong[0]} is outside the model's 0 to {classes - 1}")
    return F.cross_entropy(logits, labels.long(), ignore_index=IGNORED_LABEL)
