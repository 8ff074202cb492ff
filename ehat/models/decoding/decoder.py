"""Runs a subnet's layers one token at a time, on a cache that is allocated once."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import ehat_kernels as ek

from ... import graphs
from ...errors import InputError
from ..layer import Block
from ..parts import Projection, Sublayer
from ..sizes import LayerSizes, SizeLike, Sizes
from .workspaces import BUCKET, Workspace, shelf_of

_STREAMED_ROWS = 4  # up to here, a GPU's kernel reads fp32 weights as they are


class Source(NamedTuple):
    """A layer's keys and values of the encoder's output: [sentences, keys, width]. A sentence's
    beams share them."""

    keys: Tensor
    values: Tensor
    mask: Tensor


class Ends(NamedTuple):
    """What comes before and after a model's layers."""

    embed: Callable[[Tensor, Tensor], Tensor]  # of ids and positions
    norm: Callable[[Tensor], Tensor]
    words: Tensor  # the output layer's weight
    max_length: int


class _Layer(NamedTuple):
    block: Block
    sublayers: Sequence[Sublayer]
    arguments: list[tuple[list[Tensor], list[Tensor | None]]]
    sizes: LayerSizes
    source: Source | None


class CachedDecoder:
    """Its rows are the beams of the unfinished sentences. On a GPU a step is a graph, which keeps
    computing the rows that have finished, and which a later call of like shape replays."""

    def __init__(
        self,
        model: nn.Module,
        blocks: Sequence[Block],
        sizes: Sizes,
        ends: Ends,
        sources: Sequence[Source] = (),
    ) -> None:
        self._model, self._ends, self._width, self._layers = model, ends, sizes.hidden_size, []
        for place, (number, own) in enumerate(sizes.layers.items()):
            if blocks[number]._forward_hooks or blocks[number]._forward_pre_hooks:
                raise InputError(f"layer {number} has a hook, which decoding would never call")
            sublayers, source = blocks[number].sublayers(), sources[place] if sources else None
            arguments = [sublayer.arguments() for sublayer in sublayers]
            self._layers.append(_Layer(blocks[number], sublayers, arguments, own, source))
        self._subnet = sizes.hidden_size, *sizes.layers.items()

    def start(self, prompts: Tensor, real: Tensor, beams: int, steps: int) -> Tensor:
        """Reads prompts that are padded on the left, and returns each one's next logits."""
        (count, length), device = prompts.shape, self._ends.words.device
        prompts, real = prompts.to(device), real.to(device)
        positions = (real.cumsum(1) - 1).clamp(min=0)
        x = self._ends.embed(prompts, positions)
        autocast = torch.is_autocast_enabled(device.type)
        dtype = torch.get_autocast_dtype(device.type) if autocast else x.dtype
        self._length, self._beams, self._sentences = length, beams, count
        self._recorder = graphs.recorder_on(device) if steps > 1 else None
        if self._recorder is None:
            self._space = self._allocate(length + steps - 1, dtype)
        else:
            self._space = self._kept_workspace(_in_buckets(length + steps - 1), dtype)
        self._is_padded = self._recorder is not None or not bool(real.all())
        self._space.key_mask.fill_(True)[:count, :length] = real
        self._space.positions.zero_()[:count] = positions[:, -1:]
        slots = torch.arange(length, device=device)
        return self._logits(self._run(x, slots, length, beams=1)[:, -1])

    def step(
        self, tokens: Sequence[int], parents: Sequence[int], sentences: Sequence[int]
    ) -> Tensor:
        """Each row continues the row in `parents` by a token. `sentences` are the places, among
        those of the previous step, of the ones that go on. Returns the rows' next logits."""
        self._reorder(parents, sentences)
        space, rows, self._length = self._space, len(tokens), self._length + 1
        space.tokens[:rows, 0] = torch.tensor(tokens)
        space.used.fill_(self._length)
        if self._recorder is None:
            return self._advance(rows, self._length)
        if space.replay is not None:
            space.replay()
        else:
            self._recorder.warm_up(self._advance_all)
            space.replay = self._recorder.capture(self._advance_all)
            self._recorder = space.replay and self._recorder
        assert space.logits is not None
        return space.logits[:rows]

    def finish(self) -> None:
        """Leaves the buffers and their graph to the model's next call."""
        if self._recorder is not None:
            self._shelf.put(self._key, self._space)

    def _allocate(self, length: int, dtype: torch.dtype) -> Workspace:
        rows, like = self._sentences * self._beams, self._ends.words
        width = max(_as_int(layer.sizes.attention_width) for layer in self._layers)
        return Workspace(
            like.new_empty(len(self._layers), 2, rows, length, width, dtype=dtype),
            like.new_ones(rows, length, dtype=torch.bool),
            like.new_zeros(rows, 1, dtype=torch.int64),
            like.new_zeros(rows, 1, dtype=torch.int64),
            like.new_zeros((), dtype=torch.int32),
        )

    def _kept_workspace(self, length: int, dtype: torch.dtype) -> Workspace:
        """With this call's sources and twins copied into it."""
        sources = [x for layer in self._layers for x in layer.source or ()]
        shapes = [(len(x), _in_buckets(x.size(1)), *x.shape[2:]) for x in sources]
        modes = torch.is_inference_mode_enabled(), torch.backends.cuda.matmul.fp32_precision
        backend = ek.active_backend(self._ends.words.device, resolve=False)
        self._key = (
            self._subnet,
            self._sentences,
            self._beams,
            length,
            dtype,
            modes,
            backend,
            *shapes,
        )
        self._shelf = shelf_of(self._model)
        space = self._shelf.take(self._key) or self._allocate(length, dtype)
        space.sources = space.sources or [*map(Tensor.new_empty, sources, shapes)]
        for kept, source in zip(space.sources, sources, strict=True):
            kept.zero_()[:, : source.size(1)] = source
        for place, layer in enumerate(self._layers if sources else ()):
            own = Source(*space.sources[3 * place : 3 * place + 3])
            self._layers[place] = layer._replace(source=own)
        if dtype != self._ends.words.dtype and len(space.tokens) > _STREAMED_ROWS:
            self._use_twins(space, dtype)
        return space

    def _use_twins(self, space: Workspace, dtype: torch.dtype) -> None:
        """Under autocast, the weights are cast once for the call, and not by each step."""
        projections = [p for layer in self._layers for s in layer.sublayers for p in s.projections]
        wholes = [self._ends.words, *(x for p in projections for x in p[:2] if x is not None)]
        space.twins = space.twins or [torch.empty_like(x, dtype=dtype) for x in wholes]
        torch._foreach_copy_(space.twins, wholes)
        twins = iter(space.twins)
        self._ends = self._ends._replace(words=next(twins))

        def narrowed(p: Projection) -> Projection:
            return p._replace(weight=next(twins), bias=None if p.bias is None else next(twins))

        for place, layer in enumerate(self._layers):
            own = [s._replace(projections=[*map(narrowed, s.projections)]) for s in layer.sublayers]
            arguments = [sublayer.arguments() for sublayer in own]
            self._layers[place] = layer._replace(sublayers=own, arguments=arguments)

    def _logits(self, x: Tensor) -> Tensor:
        return ek.sliced_linear(self._ends.norm(x), self._ends.words)

    def _advance_all(self) -> None:
        space = self._space
        logits = self._advance(len(space.tokens), ek.Size(space.used, space.cache.size(3)))
        if space.logits is None:  # in the real run, which precedes the capture
            space.logits = torch.empty_like(logits)
        space.logits.copy_(logits)

    def _advance(self, rows: int, length: SizeLike) -> Tensor:
        space = self._space
        # Only rows that have finished can get past the last position.
        positions = space.positions[:rows].add_(1).clamp(max=self._ends.max_length - 1)
        x = self._ends.embed(space.tokens[:rows], positions)
        return self._logits(self._run(x, space.used.long().view(1) - 1, length, self._beams)[:, 0])

    def _reorder(self, parents: Sequence[int], sentences: Sequence[int]) -> None:
        space, device = self._space, self._space.cache.device
        if moves := [(row, parent) for row, parent in enumerate(parents) if row != parent]:
            targets, origins = torch.tensor(moves, device=device).T
            used = space.cache[:, :, :, : self._length]
            for tensor, dim in (used, 2), (space.key_mask, 0), (space.positions, 0):
                tensor.index_copy_(dim, targets, tensor.index_select(dim, origins))
        if len(sentences) < self._sentences:
            kept, self._sentences = torch.tensor(sentences, device=device), len(sentences)
            for tensor in (tensor for layer in self._layers for tensor in layer.source or ()):
                tensor[: len(kept)] = tensor.index_select(0, kept)

    def _run(self, x: Tensor, slots: Tensor, length: SizeLike, beams: int) -> Tensor:
        """`x` is [rows, new tokens, width]. Their keys go to `slots`, which end at `length`."""
        rows = len(x)
        key_mask = self._space.key_mask[:rows] if self._is_padded else None
        for cache, (block, sublayers, arguments, own, source) in zip(
            self._space.cache, self._layers, strict=True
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


def _in_buckets(length: int) -> int:
    return -(-length // BUCKET) * BUCKET


def _as_int(size: SizeLike) -> int:
    assert isinstance(size, int), "a decoder serves one subnet, whose sizes are on the host"
    return size
