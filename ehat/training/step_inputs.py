"""All that differs between two replays of a graph, in one device buffer."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ehat_kernels import Size

from ..models.labels import IGNORED_LABEL
from ..models.sizes import LayerSizes, Sizes
from ..spaces import SearchSpace
from ..tasks.collate import Batch


def _bounds(values: Sequence[int]) -> tuple[int, int]:
    return max(values), math.gcd(*values)


class StepInputs:
    """The buffer holds 32-bit words: integers, floats, and then each padded tensor of a batch."""

    def __init__(
        self,
        space: SearchSpace,
        layout: dict[str, tuple[tuple[int, ...], torch.dtype]],
        device: torch.device,
    ) -> None:
        subnets = space.extremes()
        numbers, *per_layer = zip(*(s for one in subnets for s in one.layer_shapes()), strict=True)
        self._hidden_bounds = _bounds([subnet.hidden_size for subnet in subnets])
        self._layer_bounds = [_bounds(values) for values in per_layer]
        self._depth, self._layout = max(numbers) + 1, layout
        self._lengths = [2 + 3 * self._depth, 4 + 2 * self._depth]
        self._lengths += [math.prod(shape) for shape, _ in layout.values()]
        self._buffer = torch.zeros(sum(self._lengths), dtype=torch.int32, device=device)

        self._ints, self._floats, self.batch = self._parts(self._buffer)
        self.num_examples = Size(self._ints[0], len(self.batch["input_ids"]))
        self.loss_weight, self.learning_rate = self._floats[:2]

    def _parts(self, buffer: Tensor) -> tuple[Tensor, Tensor, Batch]:
        ints, floats, *pieces = buffer.split(self._lengths)
        pairs = zip(self._layout.items(), pieces, strict=True)
        batch = {key: piece.view(dtype).view(shape) for (key, (shape, dtype)), piece in pairs}
        return ints, floats.view(torch.float32), batch

    def obstacle(self, batch: Batch, sizes: Sizes) -> str | None:
        """Why a batch or a subnet does not fit, if so."""
        shape, capacity = batch["input_ids"].shape, self.batch["input_ids"].shape
        if shape[0] > capacity[0] or shape[1] > capacity[1]:
            return f"a batch of shape {list(shape)} is over the capacity of {list(capacity)}"
        pairs = [(sizes.hidden_size, self._hidden_bounds)]
        for own in sizes.layers.values():
            pairs += zip(own[:3], self._layer_bounds, strict=True)
        if max(sizes.layers) >= self._depth or not all(
            isinstance(size, int) and size <= most and size % multiple == 0
            for size, (most, multiple) in pairs
        ):
            return "a subnet has sizes beyond the search space's capacities and multiples"
        return None

    def upload(self, batch: Batch, sizes: Sizes, weight: float = 1.0, lr: float = 0.0) -> None:
        # A new staging buffer each time: the previous copy may not have left the host yet.
        staging = torch.zeros(len(self._buffer), dtype=torch.int32, pin_memory=self._buffer.is_cuda)
        *numbers, padded = self._parts(staging)
        ints, floats = (part.numpy() for part in numbers)
        ints[:2] = len(batch["input_ids"]), sizes.hidden_size
        floats[:4] = weight, lr, sizes.hidden_dropout, sizes.head_dropout
        for layer, own in sizes.layers.items():
            ints[2 + 3 * layer :][:3], floats[4 + 2 * layer :][:2] = own[:3], own[3:]
        if "labels" in padded:
            padded["labels"].numpy().fill(IGNORED_LABEL)
        for key, values in batch.items():
            padded[key].numpy()[tuple(map(slice, values.shape))] = values.numpy()
        self._buffer.copy_(staging, non_blocking=True)

    def device_sizes(self, layers: Sequence[int], with_dropout: bool) -> Sizes:
        """The `Sizes` that follow the buffer, for subnets with these layers."""

        def rate(index: int) -> float | Tensor:
            return self._floats[index] if with_dropout else 0.0

        def layer_sizes(layer: int) -> LayerSizes:
            values = self._ints[2 + 3 * layer :]
            heads, width, ffn = (Size(values[i], *self._layer_bounds[i]) for i in range(3))
            return LayerSizes(heads, width, ffn, rate(4 + 2 * layer), rate(5 + 2 * layer))

        hidden = Size(self._ints[1], *self._hidden_bounds)
        return Sizes(hidden, rate(2), rate(3), {layer: layer_sizes(layer) for layer in layers})
