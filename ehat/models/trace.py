"""What a forward pass shows to distillation."""

from typing import NamedTuple

from torch import Tensor

from .sizes import SizeLike


class State(NamedTuple):
    """Packed rows, of which the leading `width` channels are in use."""

    x: Tensor
    offsets: Tensor
    width: SizeLike


class Trace:
    """Filled by the model. It is no dataclass, because FSDP would hand the model a copy."""

    def __init__(self) -> None:
        # By the layer that they enter; the output enters none.
        self.states: dict[int, State] = {}
        # Logits [targets, choices], or values [targets], each with the mask of those in use.
        self.outputs: list[tuple[Tensor, Tensor | None]] = []
