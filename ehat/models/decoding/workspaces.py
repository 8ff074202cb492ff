"""A decoder's buffers. With their graph, they are kept from one call of a model to the next."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from ...graphs import Work

BUCKET = 64  # lengths are rounded up to a multiple, so that similar calls share a graph
_KEPT, _KEPT_BYTES = 16, 2**30  # for each model; the latest stays whatever its size


@dataclass(eq=False)
class Workspace:
    """All that a step's graph reads and writes, beside the model's weights."""

    cache: Tensor  # [layers, keys and values, rows, length, width]
    key_mask: Tensor
    positions: Tensor
    tokens: Tensor
    used: Tensor  # of the cache's length
    sources: list[Tensor] = field(default_factory=list)
    cast_copies: list[Tensor] = field(default_factory=list)
    logits: Tensor | None = None
    replay: Work | None = None

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in (self.cache, *self.sources, *self.cast_copies))


class WorkspaceCache:
    """One model's idle workspaces. One that is in use is taken out, so no two threads share it."""

    def __init__(self, weights: Hashable) -> None:
        self.weights = weights
        self._kept: dict[Hashable, Workspace] = {}

    def take(self, key: Hashable) -> Workspace | None:
        return self._kept.pop(key, None)

    def put(self, key: Hashable, workspace: Workspace) -> None:
        self._kept[key], total = workspace, 0
        for place, (name, kept) in enumerate(reversed(self._kept.copy().items())):
            total += kept.nbytes
            if place >= _KEPT or (place and total > _KEPT_BYTES):
                self._kept.pop(name, None)


_caches: WeakKeyDictionary[nn.Module, WorkspaceCache] = WeakKeyDictionary()


def workspace_cache(model: nn.Module) -> WorkspaceCache:
    """The model's cache. It is new once a weight has moved, since graphs hold addresses."""
    tensors = *model.parameters(), *model.buffers()
    weights = tuple((x.data_ptr(), x.dtype, x.shape, x.stride()) for x in tensors)
    if (cache := _caches.get(model)) is None or cache.weights != weights:
        cache = _caches[model] = WorkspaceCache(weights)
    return cache
