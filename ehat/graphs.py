"""Records functions as CUDA graphs."""

import gc
from collections.abc import Callable

import torch

import ehat_kernels as ek

Work = Callable[[], None]
Recorder = Callable[[Work], Work]
"""Does some work once, and returns a function that repeats its launches on the same buffers."""


class CudaRecorder:
    """Its graphs share a memory pool. They may replay in any order, provided that the work leaves
    all its results in tensors that existed before."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()

    def __call__(self, work: Work) -> Work:
        # The real run is also the warm-up, which compiles the kernels. Capturing runs nothing.
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            work()
        torch.cuda.current_stream().wait_stream(self._stream)
        gc.collect()  # destroying somebody's old graph in the middle would abort the capture
        graph = torch.cuda.CUDAGraph()
        # Under the default mode, calls from NCCL's watchdog thread would abort the capture.
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            work()
        return graph.replay


def recorder_on(device: torch.device) -> Recorder | None:
    """None off a GPU, and for the torch back end, which reads sizes on the host."""
    return (
        CudaRecorder() if device.type == "cuda" and ek.active_backend(device) != "torch" else None
    )
