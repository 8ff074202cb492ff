"""The output layer over a vocabulary, which masked LMs, GPTs and translation share."""

from typing import Any, NamedTuple

from torch import Tensor

import ehat_kernels as ek

from ..labels import IGNORED_LABEL
from ..packing import Rows
from ..sizes import SizeLike
from ..trace import Trace


class WordOutput(NamedTuple):
    rows: Rows
    width: SizeLike
    weight: Tensor
    bias: Tensor | None = None

    def loss(self, labels: Tensor, trace: Trace | None = None, smoothing: float = 0.0) -> Tensor:
        """`labels` has the padded batch's shape."""
        targets = self.rows.take(labels)
        if trace is not None:
            trace.outputs.append((self._packed_logits(), targets != IGNORED_LABEL))
        layer = self.rows.x, self.weight, self.bias
        return ek.sliced_cross_entropy(*layer, targets, label_smoothing=smoothing, **self._block())

    def logits(self, mask: Tensor) -> Tensor:
        return self.rows.padded(self._packed_logits(), mask, 0)

    def _packed_logits(self) -> Tensor:
        return ek.sliced_linear(self.rows.x, self.weight, self.bias, **self._block())

    def _block(self) -> dict[str, Any]:
        return {"in_features": self.width, "rows": self.rows.packing.rows}


def wants_logits(output_logits: bool | None, labels: Tensor | None, training: bool) -> bool:
    """By default they are left out only where they would cost the most: in training with labels."""
    return labels is None or not training if output_logits is None else output_logits
