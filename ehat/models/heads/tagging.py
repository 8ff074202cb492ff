"""Token classification. In training, the last layer computes only the labelled tokens."""

from collections.abc import Mapping, Sequence

import torch.nn.functional as F
from torch import Tensor
from transformers.modeling_outputs import TokenClassifierOutput

import ehat_kernels as ek

from ...spaces import Subnet
from ...types import Batch, Config, Example
from ..agreement import AgreementMetric, TagAgreement
from ..families import WITH_TOKEN_TASKS
from ..inputs import as_inputs, per_token
from ..labels import IGNORED_LABEL, at_least_fp32, check_range, token_labels
from ..layers.captured import CapturedOutputs
from ..layers.packing import Read
from ..layers.sizes import SizeLike, Sizes
from ..layers.sublayers import dropped
from .base import TextSupernet
from .labelled import LabelledHead
from .lm_output import wants_logits


class SupernetForTokenClassification(LabelledHead, TextSupernet):
    """A tagger, which gives each token a class."""

    auto_class, model_types, labels_each_token = "TokenClassification", WITH_TOKEN_TASKS, True

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._add_transform()
        self.classifier = ek.SlicedLinear(config.hidden_size, config.num_labels)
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
    ) -> TokenClassifierOutput | tuple[Tensor, ...]:
        """`labels` is -100 for the tokens that have none. In training with labels there are no
        logits, unless `output_logits`."""
        sizes = self.sizes_for(subnet)
        inputs = as_inputs(input_ids, attention_mask, token_type_ids, position_ids, inputs_embeds)
        # A teacher must show the very rows that its student does.
        with_logits = wants_logits(output_logits, labels, self.training or captured is not None)
        read: Read = "all"
        if labels is not None:
            labels = per_token(inputs.ids, "labels", labels).where(inputs.mask != 0, IGNORED_LABEL)
            read = "all" if with_logits else labels != IGNORED_LABEL
            if labels.is_cpu and num_examples is None:
                check_range("label", labels[labels != IGNORED_LABEL], self.config.num_labels)
        rows = self.backbone(inputs, sizes, read, captured, output_hidden_states)

        x = self._transformed(rows.x, sizes.hidden_size, rows.packing.rows)
        x, loss = dropped(x, sizes.head_dropout), None
        packed = self.classifier(x, in_features=sizes.hidden_size, rows=rows.packing.rows)
        if labels is not None:
            counts = (targets := rows.take(labels).long()) != IGNORED_LABEL
            counted = at_least_fp32(packed).where(counts[:, None], 0)
            loss = F.cross_entropy(counted, targets, reduction="sum") / counts.sum().clamp(min=1)
            if captured is not None:
                captured.outputs.append((packed, counts))
        logits = rows.padded(packed, inputs.mask, fill=0) if with_logits else None
        out = TokenClassifierOutput(loss=loss, logits=logits, hidden_states=rows.hidden_states)
        return self._returned(out, return_dict)

    @property
    def class_layer(self) -> ek.SlicedLinear:
        return self.classifier

    @property
    def agreement(self) -> AgreementMetric:
        return TagAgreement(self.class_names, self._is_multi_label)

    def placeholder_labels(self, example: Example) -> Example:
        return {"labels": [0] * len(example["input_ids"])}

    def scored(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        is_labelled = labels != IGNORED_LABEL
        return logits[:, : labels.size(1)][is_labelled], labels[is_labelled]

    def count_targets(self, batch: Mapping[str, Tensor]) -> Tensor:
        return (batch["labels"] != IGNORED_LABEL).sum(1)

    def collate_labels(self, examples: Sequence[Example], batch: Batch) -> Batch:
        return token_labels(examples, "labels", self.max_length, classes=self.config.num_labels)

    def head_channels(self) -> list[tuple[Tensor, int]]:
        return self._first_readers(self.classifier)

    def _head_costs(self, hidden: int, length: int) -> tuple[int, int]:
        first, labels = self._transform_size(hidden), self.config.num_labels
        return first + (hidden + 1) * labels, length * (first + hidden * labels)
