"""The output layer over a vocabulary, which masked LMs, GPTs and encoder-decoders share."""

from typing import NamedTuple

from torch import Tensor, nn

import ehat_kernels as ek

from ..layers.captured import CapturedOutputs
from ..layers.packing import Rows
from ..layers.sizes import SizeLike


class OutputLayer(nn.Linear):
    """An untied output layer. It is read and never called, so a hook on it is refused."""

    forward = nn.Module.forward


class LmOutput(NamedTuple):
    """An output layer with its input, from which come a loss, or logits, or both."""

    rows: Rows
    width: SizeLike
    weight: Tensor
    bias: Tensor | None = None

    def loss(
        self, labels: Tensor, captured: CapturedOutputs | None = None, smoothing: float = 0.0
    ) -> Tensor:
        """The mean cross-entropy. `labels` has the padded batch's shape."""
        if captured is not None:
            captured.lm_head = ek.Teacher(self.rows.x.detach(), self.weight, self.bias, self.width)
            if captured.is_teacher:
                return self.rows.x.new_zeros(())
        return ek.sliced_cross_entropy(
            self.rows.x,
            self.weight,
            self.bias,
            self.rows.take(labels),
            label_smoothing=smoothing,
            in_features=self.width,
            rows=self.rows.packing.rows,
            teacher=None if captured is None else captured.teacher_lm_head,
        )

    def logits(self, mask: Tensor) -> Tensor:
        x, rows = self.rows.x, self.rows.packing.rows
        packed = ek.sliced_linear(x, self.weight, self.bias, in_features=self.width, rows=rows)
        return self.rows.padded(packed, mask, fill=0)


def wants_logits(output_logits: bool | None, labels: Tensor | None, training: bool) -> bool:
    """Whether to form logits. By default not in training with labels, where they cost the most."""
    return labels is None or not training if output_logits is None else output_logits
