"""What a forward pass shows to distillation."""

from torch import Tensor


class Trace:
    """Filled by the model. It is no dataclass, because FSDP would hand the model a copy."""

    def __init__(self) -> None:
        # Packed rows and their offsets, by the layer that they enter; the output enters none.
        self.states: dict[int, tuple[Tensor, Tensor]] = {}
        # Logits [targets, choices], or values [targets], each with the mask of those in use.
        self.outputs: list[tuple[Tensor, Tensor | None]] = []
