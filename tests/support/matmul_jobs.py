"""Jobs for `tests.support.offline` that compile the matmuls with tensor descriptors or a split."""

import threading
from dataclasses import asdict
from functools import partial

import torch
import triton
from triton.runtime import _allocation

import ehat_kernels as ek
from ehat_kernels.backends.interface import LinearSpec
from ehat_kernels.backends.triton import tiles
from ehat_kernels.backends.triton.matmul import launchers
from ehat_kernels.tuning.compiling import compile_launches

from .driver import pretend_driver
from .offline import inspect
from .tiles import descriptor_rows

CPU, TOKENS = torch.device("cpu"), 4096


def products(width, count=1, is_transposed=False):
    """A layer of 768 × 768 cut to `width`, as a graph launches it."""

    def empty(*shape, dtype=torch.bfloat16):
        return [torch.empty(shape, dtype=dtype) for _ in range(count)]

    def size(value, capacity, multiple):
        return ek.Size(torch.tensor(value, dtype=torch.int32), capacity, multiple)

    sizes = size(1700, TOKENS, 1), size(width, 768, 4), size(width, 768, 4)
    spec = LinearSpec(*sizes, torch.bfloat16, "gelu" if count == 1 else None)
    x, outs, biases = empty(TOKENS, 768)[0], empty(TOKENS, 768), empty(768, dtype=torch.float32)
    weights, sums = empty(768, 768), empty(768, 768, dtype=torch.float32)
    if is_transposed:
        weights, sums = [weight.T for weight in weights], [total.T for total in sums]
    slope, addend = (x, None) if count == 1 else (None, x)
    launchers.linear_forward(spec, x, weights, biases, outs, slope)
    launchers.linear_input_grad(spec, outs, weights, x, slope, addend)
    launchers.linear_parameter_grads(spec, outs, x, sums, biases, True)


def compile_descriptors(arch="90", candidate="2"):
    """The launches at each width. Those of the second take the short cut, in another thread."""
    variants, seen = [], {}

    def on_launch(launch):
        if (key := launch.kernel.hash) not in seen:
            seen[key] = inspect(launch.kernel) | {"hash": key}
        variants.append(seen[key])

    def users_allocator(size, alignment, stream):
        raise AssertionError("eHAT called the user's allocator")

    report = pretend_driver(int(arch), on_launch)
    _allocation.set_allocator(users_allocator)
    tile = tiles.DESCRIPTOR_CANDIDATES[tiles.LONG + tiles.DESCRIBED][int(candidate)]
    tiles.use(descriptor_rows(tile), CPU)
    products(768)
    thread = threading.Thread(target=products, args=[540])
    thread.start()
    thread.join()
    products(540, count=3, is_transposed=True)
    return {
        "768": variants[:4],
        "540": variants[4:8],
        "three transposed": variants[8:],
        "keeps_allocator": _allocation._allocator.get() is users_allocator,
        "driver": asdict(report),
    }


def compile_split():
    variants = []
    report = pretend_driver(
        90, lambda launch: variants.append(inspect(launch.kernel) | {"grid": launch.grid})
    )
    products(540)
    return {"variants": variants[2:], "driver": asdict(report)}


def compile_ahead():
    """The threads that compiled, and how often, before and during the launches."""
    threads, compile_source = [], triton.compiler.compile

    def noting(*args, **options):
        threads.append(threading.current_thread().name)
        return compile_source(*args, **options)

    report, triton.compiler.compile = pretend_driver(90, lambda launch: None), noting
    tiles.use(descriptor_rows(tiles.DESCRIPTOR_CANDIDATES[tiles.LONG + tiles.DESCRIBED][2]), CPU)
    compile_launches([partial(products, 540)])
    ahead, launches_ahead = list(threads), report.launches
    products(540)
    return {
        "ahead": ahead,
        "later": threads[len(ahead) :],
        "launches_ahead": launches_ahead,
        "driver": asdict(report),
    }
