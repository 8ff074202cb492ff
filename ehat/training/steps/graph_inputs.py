"""All that differs between two replays of a graph, in one device buffer."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from ehat_kernels import Size

from ...models.labels import IGNORED_LABEL
from ...models.layers.sizes import GraphSize, HostSize, ModelSizes
from ...models.supernet import Supernet
from ...spaces import Architecture
from ...types import Batch
from ..config import TrainingConfig

TreePath = tuple[int, ...]  # the keys that lead to a number in nested sizes
Numbers = dict[TreePath, int | float]
Layout = dict[str, tuple[tuple[int, ...], torch.dtype]]
Capacity = Callable[[bool, int, int], tuple[int, int]]
"""Gives the rows and length of a graph's buffers, from `(is_scoring, rows, length)` of a batch."""

_FIRST_SLOT = 2  # after the number of examples and the loss's weight


def numbers_in(sizes: Any, path: TreePath = (), numbers: Numbers | None = None) -> Numbers:
    """The sizes and rates of a forward pass. A rate of 0 is left out, since it launches nothing."""
    numbers = {} if numbers is None else numbers
    for key, value in sizes.items() if isinstance(sizes, dict) else enumerate(sizes):
        if isinstance(value, tuple | dict):
            numbers_in(value, (*path, key), numbers)
        elif type(value) is GraphSize:
            numbers[*path, key, value] = value
        elif value:
            numbers[*path, key] = value
    return numbers


def _replaced(sizes: Any, values: Mapping[TreePath, object], path: TreePath = ()) -> Any:
    if isinstance(sizes, dict):
        return {key: _replaced(value, values, (*path, key)) for key, value in sizes.items()}
    if isinstance(sizes, tuple):
        return type(sizes)(*(_replaced(v, values, (*path, key)) for key, v in enumerate(sizes)))
    return values.get(path, sizes)


def fixed_on_device(model: Supernet, subnet: Architecture) -> ModelSizes:
    """The sizes of a teacher, whose rows must be laid out like a graph's."""
    sizes = model.sizes_of(subnet, with_dropout=False)
    whole = {path: n for path, n in numbers_in(sizes).items() if type(n) is int}
    values = torch.tensor([*whole.values()], dtype=torch.int32, device=model.device)
    pairs = zip(whole.items(), values, strict=True)
    return _replaced(sizes, {path: Size(value, n, n) for (path, n), value in pairs})


def configured_capacity(
    config: TrainingConfig, is_scoring: bool, rows: int, length: int
) -> tuple[int, int]:
    """The `Capacity` of a trainer. Batches by tokens share a buffer for each range of lengths,
    which holds under one and a half times `max_tokens`."""
    rows = config.per_gpu_eval_batch_size if is_scoring else config.per_gpu_train_batch_size
    if not config.max_tokens:
        return rows, config.max_seq_length
    step = 1 << max((length - 1).bit_length() - 2, 0)  # 1, 2, 3, 4, 6, 8, 12, 16, 24, ...
    end = -(-length // step) * step
    rows = rows if is_scoring else max(config.max_tokens // (end - step + 1), 1)
    return rows, min(config.max_seq_length, end)


class GrowingCapacity:
    """A `Capacity` for each power of two of the length, with the most rows that it has seen. Those
    grow by half or more, so that batches of any shapes take few graphs."""

    def __init__(self) -> None:
        self._rows: dict[int, int] = {}

    def __call__(self, is_scoring: bool, rows: int, length: int) -> tuple[int, int]:
        length = max(1 << (length - 1).bit_length(), 16)
        if rows > (most := self._rows.get(length, 0)):
            self._rows[length] = most = max(rows, most + most // 2)
        return most, length


def layout_of(
    batch: Batch, model: Supernet, capacity: Callable[[int, int], tuple[int, int]], max_length: int
) -> Layout:
    """The shape and the dtype that each of the batch's tensors has in a graph's buffer."""
    per_token = model.input_format.padded_names(batch)
    longest = max((batch[name].size(1) for name in per_token), default=1)
    rows, length = capacity(len(batch[model.main_input_name]), longest)
    return {
        name: (
            (rows, min(length, max_length)) if name in per_token else (rows, *values.shape[1:]),
            torch.float32 if values.is_floating_point() else torch.int32,
        )
        for name, values in sorted(batch.items())
    }


class StepInputs:
    """A graph's inputs, in one buffer of 32-bit values: single numbers, and then each padded tensor
    of a batch. Between them, the `extremes` give each size's capacity and multiple."""

    def __init__(self, extremes: Iterable[Numbers], layout: Layout, device: torch.device) -> None:
        seen = defaultdict(list)
        for numbers in extremes:
            for path, value in numbers.items():
                seen[path].append(value)
        self._slots = {path: slot for slot, path in enumerate(seen, _FIRST_SLOT)}
        whole = {path: [v for v in values if isinstance(v, int)] for path, values in seen.items()}
        self._bounds = {path: (max(v), math.gcd(*v)) for path, v in whole.items() if v}
        (rows, *_), _ = next(iter(layout.values()))
        self._layout = layout = layout | {"targets": ((rows,), torch.int32)}
        self._lengths = [_FIRST_SLOT + len(seen), *(math.prod(s) for s, _ in layout.values())]
        self._buffer = torch.zeros(sum(self._lengths), dtype=torch.int32, device=device)

        self._ints, self._floats, batch = self._parts(self._buffer)
        self.targets = batch.pop("targets")  # for distillation
        self.arguments = {**batch, "num_examples": Size(self._ints[0], rows)}
        self.loss_weight = self._floats[1]

    def _parts(self, buffer: Tensor) -> tuple[Tensor, Tensor, Batch]:
        numbers, *pieces = buffer.split(self._lengths)
        pairs = zip(self._layout.items(), pieces, strict=True)
        batch = {key: piece.view(dtype).view(shape) for (key, (shape, dtype)), piece in pairs}
        return numbers, numbers.view(torch.float32), batch

    def obstacle(self, batch: Batch, subnets: Iterable[Numbers]) -> str | None:
        """Why a batch or a subnet does not fit, if so."""
        for key, values in batch.items():
            shape, capacity = list(values.shape), list(self._layout[key][0])
            if any(size > most for size, most in zip(shape, capacity, strict=True)):
                return f"a batch of shape {shape} is over the capacity of {capacity}"
        for path, value in (item for numbers in subnets for item in numbers.items()):
            most, multiple = self._bounds.get(path, (value, value))
            if path not in self._slots or value > most or value % multiple:
                return "a subnet has sizes beyond the search space's capacities and multiples"
        return None

    def upload(
        self, batch: Batch, numbers: Numbers, weight: float = 1.0, targets: Tensor | None = None
    ) -> None:
        # A new staging buffer each time: the previous copy may not have left the host yet.
        staging = torch.zeros(len(self._buffer), dtype=torch.int32, pin_memory=self._buffer.is_cuda)
        as_ints, as_floats, padded = self._parts(staging)
        ints, floats = as_ints.numpy(), as_floats.numpy()
        ints[0], floats[1] = len(next(iter(batch.values()))), weight
        for path, value in numbers.items():
            (ints if path in self._bounds else floats)[self._slots[path]] = value
        if "labels" in padded:
            padded["labels"].numpy().fill(IGNORED_LABEL)
        for key, values in (batch if targets is None else batch | {"targets": targets}).items():
            values = values.cpu() if values.dtype != torch.bfloat16 else values.cpu().float()
            padded[key].numpy()[tuple(map(slice, values.shape))] = values.numpy()
        self._buffer.copy_(staging, non_blocking=True)

    def following(self, sizes: ModelSizes) -> ModelSizes:
        """Sizes of the same structure that follow the buffer."""

        def on_device(path: TreePath, value: object) -> Size | Tensor | int:
            slot, bounds = self._slots[path], self._bounds.get(path)
            if bounds is None:
                return self._floats[slot]
            if type(value) is HostSize:
                return bounds[0] if bounds[0] == bounds[1] else 0
            return Size(self._ints[slot], *bounds)

        numbers = numbers_in(sizes)
        return _replaced(sizes, {path: on_device(path, value) for path, value in numbers.items()})
