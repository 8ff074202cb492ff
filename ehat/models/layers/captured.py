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
    """Filled by the model. It is no dataclass, because FSDP would hand the model a copy."""

    def __init__(self, taught: Teacher | None = None, is_teacher: bool = False) -> None:
        """A vocabulary's logits are too many to show. Such a head shows its output layer as `words`
        instead, and mixes what it is `taught` into its loss. One that `is_teacher` has none."""
        self.taught, self.is_teacher = taught, is_teacher
        self.words: Teacher | None = None
        # By the layer that they enter; the output enters none.
        self.states: dict[int, HiddenState] = {}
        # Logits [targets, choices], or values [targets], each with the mask of those in use.
        self.outputs: list[tuple[Tensor, Tensor | None]] = []
