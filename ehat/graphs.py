"""Records functions as CUDA graphs."""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache

import torch

import ehat_kernels as ek

from .process import without_collecting

Work = Callable[[], None]

# In torch 2.11, the allocators go on pointing at a graph whose capture failed.
_failed: dict[torch.device, torch.cuda.CUDAGraph] = {}
_one_at_a_time = threading.RLock()  # since a device's recorders share a stream


class Recorder:
    """Captures CUDA graphs that share a memory pool. They may replay in any order, provided that
    the work leaves all its results in tensors that existed before."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.start_anew()

    def start_anew(self) -> None:
        """Once all graphs have been dropped, this lets go of their pool."""
        self._pool = torch.cuda.graph_pool_handle()

    def is_crowded(self) -> bool:
        """Whether a real run might not fit beside the pool, which it cannot use."""
        return torch.cuda.mem_get_info(self._device)[0] < torch.cuda.memory_reserved(self._device)

    def warm_up(self, work: Work) -> None:
        """Runs the work, which compiles the kernels and allocates what must outlast the graph."""
        with self._on_side_stream():
            work()

    def capture(self, work: Work) -> Work | None:
        """Runs nothing, and returns a function that repeats the work's launches on the same
        buffers. If they cannot be captured, warns and returns None."""
        graph = torch.cuda.CUDAGraph()
        try:
            # Destroying somebody's old graph in the middle would abort the capture.
            with self._on_side_stream(), without_collecting(), _private_cublas_workspace():
                torch.cuda.empty_cache()  # or what the warm-up freed would be lost to the pool
                # Under the default mode, calls from NCCL's watchdog thread would abort the capture.
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
                try:
                    work()
                except BaseException:
                    graph.capture_end()
                    graph.reset()  # or half a graph would hold on to the pool
                    raise
                graph.capture_end()
        except RuntimeError as error:
            self._recover(graph, error)
            return None
        no_ids, table = (torch.zeros(n, 1, device=self._device) for n in (0, 1))
        no_ids = no_ids.long()

        def replay() -> None:
            ek.sliced_embedding(no_ids, table)  # launches nothing, but reports an earlier bad id
            graph.replay()

        return replay

    def _recover(self, graph: torch.cuda.CUDAGraph, error: RuntimeError) -> None:
        """Ends a failed capture for torch's allocator and generator, which have not noticed."""
        cause = error.__context__ or error
        if not isinstance(cause, torch.OutOfMemoryError):
            _failed[self._device] = graph
            with torch.cuda.device(self._device):
                index = torch.cuda.current_device()
            with suppress(RuntimeError, AttributeError):  # later releases have done it already
                torch._C._cuda_endAllocateToPool(index, self._pool)
            generator = torch.cuda.default_generators[index]
            generator.graphsafe_set_state(generator.clone_state())
        summary = str(cause).strip().partition("\n")[0][:300]
        warnings.warn(f"running without CUDA graphs, because one failed: {summary}", stacklevel=2)

    @contextmanager
    def _on_side_stream(self) -> Iterator[None]:
        with _one_at_a_time, torch.cuda.device(self._device):
            main, side = torch.cuda.current_stream(), _side_stream(torch.cuda.current_device())
            side.wait_stream(main)
            with torch.cuda.stream(side):
                yield
            main.wait_stream(side)


@cache
def _side_stream(index: int) -> torch.cuda.Stream:
    """A device's one capture stream, since the allocator keeps apart what each stream has freed."""
    return torch.cuda.Stream(index)


@contextmanager
def _private_cublas_workspace() -> Iterator[None]:
    """Takes a workspace from the graph's pool, since destroying any graph frees its stream's."""
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()


def has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


def recorder_on(device: torch.device) -> Recorder | None:
    """A recorder; None off a GPU, after a failed capture, or if sizes are read on the host."""
    if not has_graphs(device) or device in _failed:
        return None
    return Recorder(device) if ek.active_backend(device) in ("cuda", "triton") else None
