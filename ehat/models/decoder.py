"""Runs a subnet's layers one token at a time, on a cache that is allocated once."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import ehat_kernels as ek

from .. import graphs
from .block import Block
from .sizes import LayerSizes, SizeLike, Sizes
from .sublayer import Sublayer


class Source(NamedTuple):
    """A layer's keys and values of the encoder's output: [sentences, keys, width]. A sentence's
    beams share them."""

    keys: Tensor
    values: Tensor
    mask: Tensor


class _Layer(NamedTuple):
    block: Block
    sublayers: Sequence[Sublayer]
    arguments: list[tuple[list[Tensor], list[Tensor | None]]]
    sizes: LayerSizes
    source: Source | None


class CachedDecoder:
    """Its rows are the beams of the unfinished sentences. On a GPU a step is a graph, which keeps
    computing the rows that have finished."""

    def __init__(
        self,
        blocks: Sequence[Block],
        sizes: Sizes,
        embed: Callable[[Tensor, Tensor], Tensor],
        logits: Callable[[Tensor], Tensor],
        max_length: int,
        sources: dict[int, Source] | None = None,
    ) -> None:
        self._embed, self._logits, self._max_length = embed, logits, max_length
        self._width, self._layers = sizes.hidden_size, []
        for number, own in sizes.layers.items():
            sublayers, source = blocks[number].sublayers(), sources[number] if sources else None
            arguments = [sublayer.arguments() for sublayer in sublayers]
            self._layers.append(_Layer(blocks[number], sublayers, arguments, own, source))

    def start(self, prompts: Tensor, real: Tensor, beams: int, steps: int) -> Tensor:
        """Reads prompts that are padded on the left, and returns each one's next logits."""
        (count, length), device = prompts.shape, prompts.device
        positions = (real.cumsum(1) - 1).clamp(min=0)
        x = self._embed(prompts, positions)
        autocast = torch.is_autocast_enabled(device.type)
        dtype = torch.get_autocast_dtype(device.type) if autocast else x.dtype
        rows, capacity = count * beams, length + steps - 1
        width = max(_as_int(layer.sizes.attention_width) for layer in self._layers)
        self._cache = x.new_empty(len(self._layers), 2, rows, capacity, width, dtype=dtype)
        self._key_mask = real.new_ones(rows, capacity)
        self._key_mask[:count, :length] = real
        self._positions = positions.new_zeros(rows, 1)
        self._positions[:count] = positions[:, -1:]
        self._is_padded = not bool(real.all())
        self._length, self._beams, self._sentences = length, beams, count

        self._recorder = graphs.recorder_on(device)
        self._replay: graphs.Work | None = None
        self._tokens = prompts.new_zeros(rows, 1)
        self._used = torch.zeros((), dtype=torch.int32, device=device)
        slots = torch.arange(length, device=device)
        return self._logits(self._run(x, slots, length, beams=1)[:, -1])

    def step(
        self, tokens: Sequence[int], parents: Sequence[int], sentences: Sequence[int]
    ) -> Tensor:
        """Each row continues the row in `parents` by a token. `sentences` are the places, among
        those of the previous step, of the ones that go on. Returns the rows' next logits."""
        self._reorder(parents, sentences)
        rows, self._length = len(tokens), self._length + 1
        self._tokens[:rows, 0] = torch.tensor(tokens)
        self._used.fill_(self._length)
        if self._recorder is None:
            return self._advance(rows, self._length)
        if self._replay is None:
            self._replay = self._recorder(self._advance_all)
        else:
            self._replay()
        return self._output[:rows]

    def _advance_all(self) -> None:
        logits = self._advance(len(self._tokens), ek.Size(self._used, self._cache.size(3)))
        if not hasattr(self, "_output"):  # in the real run, which precedes the capture
            self._output = torch.empty_like(logits)
        self._output.copy_(logits)

    def _advance(self, rows: int, length: SizeLike) -> Tensor:
        # Only rows that have finished can get past the last position.
        positions = self._positions[:rows].add_(1).clamp(max=self._max_length - 1)
        x = self._embed(self._tokens[:rows], positions)
        return self._logits(self._run(x, self._used.long().view(1) - 1, length, self._beams)[:, 0])

    def _reorder(self, parents: Sequence[int], sentences: Sequence[int]) -> None:
        device = self._cache.device
        if moves := [(row, parent) for row, parent in enumerate(parents) if row != parent]:
            targets, origins = torch.tensor(moves, device=device).T
            used = self._cache[:, :, :, : self._length]
            for tensor, dim in (used, 2), (self._key_mask, 0), (self._positions, 0):
                tensor.index_copy_(dim, targets, tensor.index_select(dim, origins))
        if len(sentences) < self._sentences:
            kept, self._sentences = torch.tensor(sentences, device=device), len(sentences)
            for tensor in (tensor for layer in self._layers for tensor in layer.source or ()):
                tensor[: len(kept)] = tensor.index_select(0, kept)

    def _run(self, x: Tensor, slots: Tensor, length: SizeLike, beams: int) -> Tensor:
        """`x` is [rows, new tokens, width]. Their keys go to `slots`, which end at `length`."""
        rows = len(x)
        key_mask = self._key_mask[:rows] if self._is_padded else None
        for cache, (block, sublayers, arguments, own, source) in zip(
            self._cache, self._layers, strict=True
        ):
            weights, biases = arguments[0]
            inner = _as_int(own.attention_width)
            keys, values = cache[:, :rows, :, :inner]
            q, k, v = ek.sliced_qkv(_opened(block, sublayers[0], x), weights[:3], biases[:3], inner)
            keys.index_copy_(1, slots, k)
            values.index_copy_(1, slots, v)
            options: dict[str, Any] = {"key_length": length, "key_mask": key_mask}
            mixed = ek.attention(
                q, keys, values, own.num_heads, **options, **block.attention_options()
            )
            x = _closed(
                block, sublayers[0], x, ek.sliced_linear(mixed, weights[3], biases[3], self._width)
            )

            if source is not None and own.cross_heads is not None:
                (weights, biases), count = arguments[1], rows // beams
                q = ek.sliced_linear(_opened(block, sublayers[1], x), weights[0], biases[0], inner)
                keys, values, mask = (tensor[:count] for tensor in source)
                mixed = ek.attention(
                    q.view(count, -1, inner), keys, values, own.cross_heads, key_mask=mask
                )
                change = ek.sliced_linear(
                    mixed.reshape(q.shape), weights[3], biases[3], self._width
                )
                x = _closed(block, sublayers[1], x, change)
            x = block.feed_forward(x, sublayers[-1], own, {})
        return x


def _opened(block: Block, sublayer: Sublayer, x: Tensor) -> Tensor:
    return sublayer.normalise(x) if block.pre_norm else x


def _closed(block: Block, sublayer: Sublayer, x: Tensor, change: Tensor) -> Tensor:
    return x + change if block.pre_norm else sublayer.normalise(change, residual=x)


def _as_int(size: SizeLike) -> int:
    assert isinstance(size, int), "a decoder serves one subnet, whose sizes are on the host"
    return size
