"""Times each candidate for the tile table against cuBLAS or SDPA, and checks its result."""

from functools import partial
from itertools import cycle, islice, product

import torch
import torch.nn.functional as F

import ehat_kernels as ek
from bench.workload import recorder
from ehat_kernels.backends.interface import UNLIMITED, AttentionSpec, Dropout, LinearSpec
from ehat_kernels.backends.triton import TritonKernels, blocks, tiles

from .steps import seconds
from .worker import DEVICE, ON_GPU

KERNELS, DTYPE = TritonKernels(), torch.bfloat16
# The super weight's shape, and the active block's.
WEIGHTS = [((768, 768), (768, 768)), ((3072, 768), (2048, 540)), ((768, 3072), (768, 3072))]
ROWS = [512, 2048, 4096, 12288]
BATCHES = [(32, 53, 64), (32, 384, 64), (32, 53, 45)]  # sequences, their length, the head size
if not ON_GPU:
    WEIGHTS, ROWS, BATCHES = [((24, 16), (20, 12))], [9], [(1, 5, 8)]
COPIES, CALLS = (4, 12) if ON_GPU else (1, 1)  # inputs take turns, so that few stay in the cache


def cases(once):
    """To fill the cache, one shape with the candidates dealt out as cases is enough."""
    found = {}
    for name, rows, (whole, block) in product(tiles.PRODUCTS, ROWS, WEIGHTS):
        case = partial(matmul, name, rows, whole, block)
        found[f"{name}, {rows} × {block[1]} → {block[0]}"] = name, case, tiles.TILE_CANDIDATES
    for name, shape in product(blocks.PASSES, BATCHES):
        case, kind = partial(attention, name, *shape), (name, shape[2])
        found[f"attention {name}, {shape}"] = (
            kind,
            case,
            blocks.CANDIDATES[f"attention {name}, any"],
        )
    cases = {name: partial(case, candidates) for name, (_, case, candidates) in found.items()}
    if not once:
        return cases
    first = {kind: (case, candidates) for kind, case, candidates in reversed(found.values())}
    return {f"{k}: {one}": partial(case, [one]) for k, (case, own) in first.items() for one in own}


def randn(*shape):
    return torch.randn(shape, dtype=DTYPE, device=DEVICE)


def microseconds(calls):
    """Inside a graph, so that Python's time does not count."""

    def work():
        for call in islice(cycle(calls), CALLS):
            call()

    (own := recorder()).warm_up(work)
    replay = own.capture(work)
    return 1e6 * min(seconds(replay) for _ in range(3 if ON_GPU else 1)) / CALLS


def race(row, candidates, calls, results, expected, library_us):
    """Each candidate's time, or why it is out. The first of the `calls` fills the `results`."""
    from triton.runtime.errors import OutOfResources

    times = []
    for candidate in candidates:
        tiles.use({row: candidate}, DEVICE)
        try:
            for result in results:
                result.fill_(torch.nan)
            took = microseconds(calls)
            pairs = zip(results, expected, strict=True)
            is_right = all((x.float() - y).norm() <= 0.02 * y.float().norm() for x, y in pairs)
            times.append([candidate, took if is_right else "wrong"])
        except OutOfResources:
            times.append([candidate, "too large"])
    tiles.use({row: tiles.DEFAULTS[row]}, DEVICE)
    card = torch.cuda.get_device_name() if ON_GPU else "none"
    result = {"row": row, "default": tiles.DEFAULTS[row], "library us": library_us, "times": times}
    wrong = [candidate for candidate, took in times if took == "wrong"]
    return result | {"card": card} | ({"error": f"wrong with {wrong}"} if wrong else {})


def matmul(name, m, whole, block, candidates):
    (n, k), spec = block, LinearSpec(m, block[1], block[0], DTYPE)
    ours, theirs = [], []
    for _ in range(COPIES):
        x, weight, grad = randn(m, k), randn(*whole), randn(m, n)
        if name == "forward":
            out, size = randn(m, n), tiles.row_of(name, m, *whole, 1)
            call = partial(KERNELS.linear_forward, spec, x, [weight], [None], [out], None)
            a, b = x, weight[:n, :k].T
        elif name == "input gradient":
            out, size = randn(m, k), tiles.row_of(name, m, *whole, 1)
            call = partial(KERNELS.linear_input_grad, spec, [grad], [weight], out, None, None)
            a, b = grad, weight[:n, :k]
        else:
            out, size = randn(*whole).float(), tiles.row_of(name, m, *whole, 1)
            call = partial(KERNELS.linear_parameter_grads, spec, [grad], x, [out], [None])
            a, b, out = grad.T, x, out[:n, :k]
        ours.append((call, out))
        theirs.append(partial(torch.mm, a, b))
    calls, results, expected = [call for call, _ in ours], [ours[0][1]], [theirs[0]()]
    return race(size, candidates, calls, results, expected, microseconds(theirs))


def attention(name, batch, length, size, candidates):
    """A backward pass is timed whole, with the other half at its default. The kernels have their
    dropout compiled in, at a rate of 0."""
    heads = 12 if ON_GPU else 1
    (q, k, v, grad), width = randn(4, 1, batch * length, heads * size), heads * size
    offsets, reach = ek.Offsets([length] * batch, DEVICE).values, (UNLIMITED, UNLIMITED)
    spec = AttentionSpec(
        heads, width, offsets, offsets, q.size(1), None, *reach, None, Dropout(0.0, 2**61, None)
    )
    out, stats = KERNELS.attend(spec, (q, k, v), False, True)

    def sdpa():
        leaves = [x.detach().requires_grad_(name != "forward") for x in (q, k, v)]
        split = (x.view(batch, length, heads, size).transpose(1, 2) for x in leaves)
        mixed = F.scaled_dot_product_attention(*split).transpose(1, 2).reshape(q.shape)
        return [mixed] if name == "forward" else torch.autograd.grad(mixed, leaves, grad)

    if name == "forward":
        results, call = [out], partial(KERNELS.attention_forward, spec, (q, k, v), out, stats)
    else:
        results = [torch.empty_like(q) for _ in range(3)]
        call = partial(KERNELS.attention_backward, spec, (q, k, v), out, stats, grad, results, None)
    row = f"attention {name}, {'any' if size % 8 else 'aligned'}"
    return race(row, candidates, [call], results, sdpa(), microseconds([sdpa]))
