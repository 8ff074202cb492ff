"""Checks that a teacher suits its student, and keeps its outputs for batches that come again."""

import hashlib
from collections.abc import Collection

import torch

from ..errors import InputError
from ..models.layers.captured import CapturedOutputs
from ..models.supernet import ROTATION_KEY, Supernet
from ..types import Batch

_MOST_BYTES = 2 << 30


def check_teacher(teacher: Supernet, student: Supernet, matches_states: bool) -> None:
    if type(teacher) is not type(student):
        raise InputError(
            f"the teacher is a {type(teacher).__name__}, not a {type(student).__name__}"
        )
    student.check_teacher(teacher)
    if not matches_states:
        return
    is_mapped = student.stacks[-1].teacher_layers
    if teacher.full_subnet != student.full_subnet and not is_mapped:
        raise InputError(
            f"the teacher has {teacher.full_subnet}, but the model {student.full_subnet}; their "
            f"hidden states cannot be matched, so set distill_hidden_weight to 0"
        )
    if getattr(teacher.config, ROTATION_KEY, None) != getattr(student.config, ROTATION_KEY, None):
        raise InputError(
            "the teacher's hidden channels are not rotated like the model's; teach with the sorted "
            "model, or set distill_hidden_weight to 0"
        )


class TeacherCache:
    """The teacher's outputs for the first `count` batches, as far as they fit, with the states that
    enter these `layers`. Its pass is about half of an update."""

    def __init__(self, count: int, layers: Collection[int]) -> None:
        self._count, self._layers = count, layers
        self._outputs, self._bytes = dict[bytes, CapturedOutputs](), 0

    def get(self, batch: Batch) -> CapturedOutputs | None:
        return self._outputs.get(_key_of(batch))

    def put(self, batch: Batch, captured: CapturedOutputs) -> None:
        if len(self._outputs) >= self._count:
            return
        captured.states = {
            layer: state._replace(x=state.x.to(torch.bfloat16))
            for layer, state in captured.states.items()
            if layer in self._layers
        }
        if lm_head := captured.lm_head:  # out of the kernels' pool, which the steps need
            captured.lm_head = lm_head._replace(x=lm_head.x.clone())
        parts = *captured.outputs, *captured.states.values(), captured.lm_head
        self._bytes += sum(part[0].untyped_storage().nbytes() for part in parts if part)
        if self._bytes <= _MOST_BYTES:
            self._outputs[_key_of(batch)] = captured


def _key_of(batch: Batch) -> bytes:
    digest = hashlib.blake2b(repr([values.shape for values in batch.values()]).encode())
    for values in batch.values():
        digest.update(values.numpy().tobytes())
    return digest.digest()
