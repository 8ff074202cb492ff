"""A GPU for the tests: the real one, or else the CPU playing the second of two cards.

Triton's interpreter then serves `auto`, and the product's own recorder captures simulated graphs.
"""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import torch

from ehat import graphs
from ehat_kernels import backends

from .backends import HAS_GPU
from .graphs import Graph

DEVICE = "cuda" if HAS_GPU else "cpu"
SECOND = 1


class Cuda:
    """Stands for `torch.cuda`. As there, launches escape a capture on another card's stream."""

    def __init__(self):
        self.current, self.streams, self.is_short_of_memory = 0, {}, False
        self.default_generators = [mock.Mock(), mock.Mock()]
        self.graph_pool_handle = self.empty_cache = object
        self.current_device = lambda: self.current
        self.memory_reserved = lambda device: 1
        self.mem_get_info = lambda device: (0 if self.is_short_of_memory else 2, 3)
        self.Stream = lambda index: SimpleNamespace(index=index, wait_stream=lambda _: None)
        self.current_stream = lambda: self.streams.get(self.current) or self.Stream(self.current)

    @contextmanager
    def device(self, _):
        with mock.patch.object(self, "current", SECOND):
            yield

    def stream(self, stream):
        return mock.patch.dict(self.streams, {stream.index: stream})

    def CUDAGraph(self):
        graph = Graph()

        def begin(*_, **__):
            if self.current == SECOND and SECOND in self.streams:
                graph.begin()

        return SimpleNamespace(
            capture_begin=begin, capture_end=graph.end, replay=graph, reset=lambda: None
        )


class Torch:
    def __init__(self, cuda):
        self.cuda, self._C = cuda, mock.Mock()

    def __getattr__(self, name):
        return getattr(torch, name)


def forget_back_ends():
    for table in backends._select, backends.named, backends._best, backends.load:
        table.cache_clear()


@contextmanager
def gpu():
    """Yields a record of the captures and the replays, and the stand-in if there is one."""
    seen = SimpleNamespace(captures=0, replays=0, warm_ups=0, cuda=None if HAS_GPU else Cuda())
    capture, warm_up = graphs.Recorder.capture, graphs.Recorder.warm_up

    def counted_capture(self, work):
        seen.captures += 1
        replay = capture(self, work)

        def counted_replay():
            seen.replays += 1
            replay()

        return replay and counted_replay

    def counted_warm_up(self, work):
        seen.warm_ups += 1
        warm_up(self, work)

    simulated = {"torch": Torch(seen.cuda), "has_graphs": lambda device: True}
    forget_back_ends()
    try:
        with (
            mock.patch.multiple(graphs.Recorder, capture=counted_capture, warm_up=counted_warm_up),
            mock.patch.multiple(graphs, _failed={}, **{} if HAS_GPU else simulated),
            mock.patch.dict(backends._BEST_FIRST, {} if HAS_GPU else {"cpu": ("triton",)}),
        ):
            yield seen
    finally:
        forget_back_ends()
        graphs._side_stream.cache_clear()
