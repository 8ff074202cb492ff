"""Runs a subnet's layers one token at a time, on a cache that is allocated once."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

import ehat_kernels as ek
from ehat_kernels.plans import Keys

from ... import graphs
from ...errors import InputError
from ...iteration import batched
from ..layers.launch_plan import PlannedStep
from ..layers.layer import LayerExtras
from ..layers.layer_stack import LayerStack
from ..layers.packing import Tokens
from ..layers.parts import Projection, Weights, owner
from ..layers.sizes import SizeLike, Sizes
from ..layers.sublayers import KVCache
from .workspaces import BUCKET, Workspace, workspace_cache

_STREAMED_ROWS = 4  # up to here, a GPU's kernel reads fp32 weights as they are


class CachedDecoder:
    """A decoder with a KV cache, whose rows are the beams of the unfinished sentences. On a GPU a
    step is a graph, which keeps computing finished rows, and serves later calls of like shape."""

    def __init__(
        self,
        model: nn.Module,
        stack: LayerStack,
        sizes: Sizes,
        embed: Callable[[Tensor, Tensor, Sizes], Tensor],
        output_weight: Tensor,
        output_bias: Tensor | None = None,
        sources: Sequence[Keys] = (),
    ) -> None:
        """`embed` takes ids and positions. The `sources` are each layer's keys of the encoder's
        output, which a sentence's beams share."""
        self._model, self._stack, self._sizes = model, stack, sizes
        self._embed, self._output, self._tokens = embed, output_weight, Tokens(sizes.hidden_size)
        self._output_bias = output_bias
        self._run = partial(stack.run_layers, sizes=sizes, tokens=self._tokens)
        self._sources = [x for source in sources for x in source[:3] if isinstance(x, Tensor)]
        self._weights: dict[int, list[Weights]] = {}
        self._widths: list[int] = []
        for number, size in sizes.layers.items():
            layer, width = stack.blocks[number], size.key_width or size.attention_width
            assert isinstance(width, int), "a decoder serves one subnet, with sizes on the host"
            if layer._forward_hooks or layer._forward_pre_hooks:
                raise InputError(f"layer {number} has a hook, which a graph would never call")
            self._weights[number] = layer.weights(size.num_heads, size.group_size)
            self._widths.append(width)

    def start(self, prompts: Tensor, real: Tensor, beams: int, steps: int) -> Tensor:
        """Reads prompts that are padded on the left, and returns each one's next logits."""
        (count, length), device = prompts.shape, self._output.device
        prompts, real = prompts.to(device), real.to(device)
        positions = (real.cumsum(1) - 1).clamp(min=0)
        x = self._embed(prompts, positions, self._sizes)
        autocast = torch.is_autocast_enabled(device.type)
        dtype = torch.get_autocast_dtype(device.type) if autocast else x.dtype
        self._length, self._beams, self._sentences = length, beams, count
        self._planned: PlannedStep | None = None
        self._recorder = graphs.recorder_on(device) if steps > 1 else None
        if self._recorder is None:
            self._space = self._allocate(length + steps - 1, dtype)
        else:
            self._space = self._kept_workspace(_in_buckets(length + steps - 1), dtype)
        self._is_padded = self._recorder is not None or not bool(real.all())
        self._space.key_mask.fill_(True)[:count, :length] = real
        self._space.positions.zero_()[:count] = positions[:, -1:]
        slots = torch.arange(length, device=device)
        extras = self._extras(count, slots, length, beams=1)
        return self._logits(self._run(x, extras=extras, positions=positions)[:, -1])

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
            self._workspaces.put(self._key, self._space)

    def _allocate(self, length: int, dtype: torch.dtype) -> Workspace:
        rows, like = self._sentences * self._beams, self._output
        shape = len(self._widths), 2, rows, length, max(self._widths)
        return Workspace(
            cache=like.new_empty(shape, dtype=dtype),
            key_mask=like.new_ones(rows, length, dtype=torch.bool),
            positions=like.new_zeros(rows, 1, dtype=torch.int64),
            tokens=like.new_zeros(rows, 1, dtype=torch.int64),
            used=like.new_zeros((), dtype=torch.int32),
        )

    def _kept_workspace(self, length: int, dtype: torch.dtype) -> Workspace:
        """A workspace that outlasts the call, with its sources and cast weights copied in."""
        sources, subnet = self._sources, (self._sizes.hidden_size, *self._sizes.layers.items())
        shapes = [(len(x), _in_buckets(x.size(1)), *x.shape[2:]) for x in sources]
        modes = torch.is_inference_mode_enabled(), torch.backends.cuda.matmul.fp32_precision
        backend = ek.active_backend(self._output.device, resolve=False)
        self._key = subnet, self._sentences, self._beams, length, dtype, modes, backend, *shapes
        self._workspaces = workspace_cache(self._model)
        space = self._workspaces.take(self._key) or self._allocate(length, dtype)
        space.sources = space.sources or [*map(Tensor.new_empty, sources, shapes)]
        for kept, source in zip(space.sources, sources, strict=True):
            kept.zero_()[:, : source.size(1)] = source
        self._sources = space.sources
        is_cast = dtype != self._output.dtype and len(space.tokens) > _STREAMED_ROWS
        self._use_cast_copies(space, dtype if is_cast else None)
        return space

    def _use_cast_copies(self, space: Workspace, dtype: torch.dtype | None) -> None:
        """Under autocast, the weights are cast once for the call, and not by each step. Those that
        were copied to be read need a lasting address too."""
        projections = [p for layer in self._weights.values() for s in layer for p in s.projections]
        wholes = [self._output, *(x for p in projections for x in p[:2] if x is not None)]
        if not (wholes := [x for x in wholes if dtype or not isinstance(owner(x), nn.Parameter)]):
            return
        space.cast_copies = space.cast_copies or [torch.empty_like(x, dtype=dtype) for x in wholes]
        torch._foreach_copy_(space.cast_copies, wholes)
        cast_copies = dict(zip(wholes, space.cast_copies, strict=True))
        self._output = cast_copies.get(self._output, self._output)

        def narrowed(p: Projection) -> Projection:
            bias = None if p.bias is None else cast_copies.get(p.bias, p.bias)
            return p._replace(weight=cast_copies.get(p.weight, p.weight), bias=bias)

        for number, layer in self._weights.items():
            self._weights[number] = [
                s.with_projections([*map(narrowed, s.projections)]) for s in layer
            ]

    def _logits(self, x: Tensor) -> Tensor:
        x = self._stack.finish(x, self._sizes.hidden_size)
        return ek.sliced_linear(x, self._output, self._output_bias)

    def _advance_all(self) -> None:
        space = self._space
        logits = self._advance(len(space.tokens), ek.Size(space.used, space.cache.size(3)))
        if space.logits is None:  # in the real run, which precedes the capture
            space.logits = torch.empty_like(logits)
        space.logits.copy_(logits)

    def _advance(self, rows: int, length: SizeLike) -> Tensor:
        space = self._space
        # Only rows that have finished can get past the last position.
        positions = space.positions[:rows].add_(1).clamp(max=self._stack.max_length - 1)
        x = self._embed(space.tokens[:rows], positions, self._sizes)
        slots = space.used.long().view(1) - 1
        out = self._planned(x, positions, slots) if self._planned else None
        if out is None:
            extras = self._extras(rows, slots, length, self._beams)
            calls = self._stack.calls(self._sizes, self._tokens, extras, positions)
            self._planned = PlannedStep.of(x, calls)
            out = self._planned(x, positions, slots) if self._planned else None
            out = self._run(x, extras=extras, positions=positions) if out is None else out
        return self._logits(out[:, 0])

    def _reorder(self, parents: Sequence[int], sentences: Sequence[int]) -> None:
        space, device = self._space, self._space.cache.device
        if moves := [(row, parent) for row, parent in enumerate(parents) if row != parent]:
            targets, origins = torch.tensor(moves, device=device).T
            used = space.cache[:, :, :, : self._length]
            for tensor, dim in (used, 2), (space.key_mask, 0), (space.positions, 0):
                tensor.index_copy_(dim, targets, tensor.index_select(dim, origins))
        if len(sentences) < self._sentences:
            kept, self._sentences = torch.tensor(sentences, device=device), len(sentences)
            for tensor in self._sources:
                tensor[: len(kept)] = tensor.index_select(0, kept)

    def _extras(
        self, rows: int, slots: Tensor, length: SizeLike, beams: int
    ) -> dict[int, LayerExtras]:
        """Each layer's cache and source. The new keys go to `slots`, which end at `length`."""
        extras = {}
        mask = self._space.key_mask[:rows] if self._is_padded else None
        caches = self._space.cache[:, :, :rows]
        parts = batched((x[: rows // beams] for x in self._sources), 3)
        sources = [Keys(k, v, source_mask) for k, v, source_mask in parts]
        for place, (number, weights) in enumerate(self._weights.items()):
            k, v = caches[place, ..., : self._widths[place]].unbind()
            cache = KVCache(Keys(k, v, mask, length=length), slots)
            extras[number] = LayerExtras(sources[place] if sources else None, cache, weights)
        return extras


def _in_buckets(length: int) -> int:
    return -(-length // BUCKET) * BUCKET
