"""What a forward pass shows to distillation."""

from typing import NamedTuple

from torch import Tensor

from ehat_kernels import Teacher

from .sizes import SizeLike


class HiddenState(NamedTuple):
    """Packed rows, of which the leading `width` channels are in use."""

    x: Tensor
    offsets: Tensor
    width: SizeLike


class CapturedOutputs:
    """The hidden states and outputs of one pass, which the model fills in. It is no dataclass,
    because FSDP would hand the model a copy.

    A language model's logits are too many to keep, so it shows its `lm_head`: the output layer with
    its input. A student mixes the `teacher_lm_head` into its loss. A teacher computes no loss.
    """

    def __init__(self, teacher_lm_head: Teacher | None = None, is_teacher: bool = False) -> None:
        self.teacher_lm_head, self.is_teacher = teacher_lm_head, is_teacher
        self.lm_head: Teacher | None = None
        # By the layer that they enter; the output enters none.
        self.states: dict[int, HiddenState] = {}
        # Logits [targets, choices], or values [targets], each with the mask of those in use.
        self.outputs: list[tuple[Tensor, Tensor | None]] = []
