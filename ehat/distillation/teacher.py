"""Spares the teacher's pass over a batch that comes again, which is about half of an update."""

import hashlib
from typing import Any

import torch

from ..models.layers.captured import CapturedOutputs
from ..models.supernet import Supernet
from ..spaces import Architecture
from ..training.train_step import TrainStep
from ..types import Batch
from .loss import DistillationLoss

_MOST_BYTES = 2 << 30


class CachingStep(TrainStep):
    """It keeps the teacher's trace for the first `count` batches, as far as they fit, with the
    states that enter these `layers`."""

    def __init__(self, count: int, layers: set[int], *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self._count, self._layers = count, layers
        self._traces, self._bytes = dict[bytes, CapturedOutputs](), 0

    def observe(
        self, batch: Batch, teacher: Supernet, subnet: Architecture, distillation: DistillationLoss
    ) -> None:
        contents = repr([x.tolist() for x in batch.values()])
        if (key := hashlib.blake2b(contents.encode()).digest()) in self._traces:
            distillation.teacher = self._traces[key]
            return
        super().observe(batch, teacher, subnet, distillation)
        if (captured := distillation.teacher) and len(self._traces) < self._count:
            captured.states = {
                layer: state._replace(x=state.x.to(torch.bfloat16))
                for layer, state in captured.states.items()
                if layer in self._layers
            }
            if words := captured.words:  # out of the kernels' pool, which the steps need
                captured.words = words._replace(x=words.x.clone())
            kept = [
                own[0]
                for own in (*captured.outputs, *captured.states.values(), captured.words)
                if own
            ]
            self._bytes += sum(x.untyped_storage().nbytes() for x in kept)
            if self._bytes <= _MOST_BYTES:
                self._traces[key] = captured
