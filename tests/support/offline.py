"""Drives Triton's real compiler without a GPU, with the arguments that the real launchers pass.

Run as `python -m tests.support.offline [JOB [ARGUMENTS]]`, without TRITON_INTERPRET. Prints JSON.
A job is one of those in `run_job`, or any function by its dotted name. Its arguments are strings.
Without a job, it reads one from each line and forks for it, which spares each the imports.
"""

import json
import multiprocessing
import pkgutil
import random
import re
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import asdict
from itertools import product
from unittest import mock

import torch
import transformers
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel

import ehat
import ehat_kernels as ek
from bench.workload import replayed_step
from ehat_kernels.backends.interface import AddSpec, Dropout
from ehat_kernels.backends.triton import TritonKernels, tape
from ehat_kernels.backends.triton.launch import Kernel
from ehat_kernels.ops import cross_entropy
from ehat_kernels.plans import taped

from .driver import SHARED_KIB, activate, pretend_driver
from .models import tiny_batch, tiny_config

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
SPACE = ehat.SearchSpace.load("ehat")


class Driver:
    def __init__(self, arch):
        self.get_current_target = lambda: GPUTarget("cuda", arch, 32)
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


def pretend_gpu(arch, on_launch):
    """From here on, a launch ends in `on_launch(kernel, arguments)` instead of the driver."""
    activate(Driver(arch))
    CompiledKernel._init_handles = lambda self: None
    CompiledKernel.run = property(lambda self: lambda *args: on_launch(self, args))


def bert_base(layers):
    sizes = {"hidden_size": 768, "num_attention_heads": 12, "intermediate_size": 3072}
    config = tiny_config(num_hidden_layers=layers, max_position_embeddings=64, **sizes)
    return ehat.SupernetForSequenceClassification(config)


def model_calls(dtype):
    """Training and evaluation with fp32 weights, as the trainer makes them."""
    model, batch = bert_base(2), tiny_batch((50, 30))
    for training in True, False:
        with torch.autocast("cpu", dtype, dtype != torch.float32), torch.set_grad_enabled(training):
            loss = model.train(training)(**batch, subnet=ehat.Subnet(540, [12, 4], [512, 512])).loss
        if training:
            loss.backward()


def op_calls(dtype):
    """Between them, these take the branches of the kernels that the model does not."""

    def leaf(*shape):
        return torch.zeros(shape, dtype=dtype, requires_grad=True)

    x, odd, weight, bias = leaf(100, 540), leaf(100, 59), leaf(3072, 768), leaf(3072)
    padded = leaf(2, 9, 90)
    outs = [
        ek.sliced_linear(x, weight, bias, 540, activation="gelu_tanh"),
        ek.sliced_linear(x[:9], weight.T, None, 540, activation="relu"),
        ek.sliced_linear(odd[:9], weight[::2, ::2], bias, 111),
        ek.attention(padded, padded, padded, 2, causal=True, scale=1.0),
        ek.attention(*[leaf(2, 9, 128)] * 3, 2, relative_bias=leaf(2, 9)),
        ek.sliced_layer_norm(odd),
        ek.sliced_gated_feed_forward(x, [weight] * 3, None, 540),
        ek.sliced_rotary_attention(
            x,
            [weight] * 4,
            None,
            4,
            2,
            turns=torch.zeros(100, 64),
            offsets=ek.Offsets([100], "cpu"),
            causal=True,
            dropout=0.1,
            pre_norm=ek.PreNorm(bias[:768], full_width=768),
        ),
        ek.sliced_embedding(torch.zeros(3, dtype=torch.int32), weight, 59),
    ]
    with mock.patch.multiple(cross_entropy, CHUNK_LOGITS=80 * 3072, GPU_CHUNK_ROWS=1):
        labels, teacher = torch.zeros(100, dtype=torch.int64), ek.Teacher(x, weight, bias)
        outs.append(ek.sliced_cross_entropy(x, weight, bias, labels, teacher=teacher))
    torch.autograd.backward(outs, [torch.zeros_like(out) for out in outs])
    for active_only in False, True:
        ek.SlicedAdamW([weight], active_only=active_only).step(zero_grads=active_only)
    TritonKernels.add(AddSpec(100, 540, Dropout(0.1, 2**61, None)), x.float(), x, x.float())
    tape.zero_kernel(1, x.device, x, 1, BLOCK=4096)


def main_loops(sass):
    """The instructions of each innermost loop that multiplies on the tensor cores."""
    lines = [(int(at, 16), text) for at, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", sass)]
    # After the last exit come out-of-line waits, whose jumps back are no loops.
    end = max(at for at, text in lines if "EXIT" in text)
    labels = re.findall(r"^(\.L_\w+):(?=[^*]*\*([0-9a-f]{4,})\*)", sass, re.MULTILINE)
    places = {label: int(at, 16) for label, at in labels}
    jumps = [(at, re.search(r"\bBRA\b.*`\((.*)\)", text)) for at, text in lines if at < end]
    loops = [(places[jump[1]], at) for at, jump in jumps if jump and places[jump[1]] < at]
    bodies = {loop: [text for at, text in lines if loop[0] <= at <= loop[1]] for loop in loops}
    loops = [
        loop
        for loop in loops
        if any(re.search(r"\b(HG?MMA|UTCHMMA)\b", text) for text in bodies[loop])
    ]
    inner = [a for a in loops if not any(b != a and a[0] <= b[0] and b[1] <= a[1] for b in loops)]
    return [bodies[loop] for loop in inner]


def _bytes(opcode):
    widths = {".128": 16, ".64": 8, ".U16": 2, ".U8": 1}
    return next((width for suffix, width in widths.items() if suffix in opcode), 4)


def summarise(loop):
    opcodes = Counter(re.sub(r"^@!?U?P\w+\s+", "", text).split()[0] for text in loop)
    copies = [opcode for opcode in opcodes if opcode.startswith("LDGSTS")]
    return {
        "instructions": len(loop),
        "async_copy_bytes": sorted({_bytes(opcode) for opcode in copies}),
        "load_bytes": sorted({_bytes(opcode) for opcode in opcodes if opcode.startswith("LDG.")}),
        "wgmma": sum(n for opcode, n in opcodes.items() if opcode.startswith("HGMMA")),
        "conversions": sum(n for opcode, n in opcodes.items() if opcode.startswith("F2F")),
        "plain_loads": sum(n for opcode, n in opcodes.items() if opcode.split(".")[0] == "LDG"),
        "spills": sum(n for opcode, n in opcodes.items() if opcode.startswith(("LDL", "STL"))),
    }


def inspect(kernel, with_loops=True):
    names = kernel.src.fn.arg_names
    options = {names[path[0]]: value for path, value in kernel.src.constants.items()}
    about = {"name": kernel.name, "shared": kernel.metadata.shared}
    about["warps"] = kernel.metadata.num_warps
    about["options"] = {key: str(value) for key, value in options.items()}
    if not with_loops or options.keys().isdisjoint({"PRECISION", "PASS"}):
        return about
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.nvdisasm.path, "--print-code", "--no-dataflow", file.name]
        sass = subprocess.check_output(command, text=True)
    return about | {"loops": list(map(summarise, main_loops(sass)))}


def gpt2_step():
    """One of GPT-2's layers, on 2,048 tokens, as a graph of the trainer runs it."""
    config, ids = transformers.GPT2Config(n_layer=1), torch.zeros(2, 1024, dtype=torch.int64)
    model = ehat.SupernetForCausalLM(config).train()
    step = replayed_step(model, model.load_space("full"), torch.bfloat16)
    batch = {"input_ids": ids, "attention_mask": ids + 1, "labels": ids}
    step.accumulate(batch, model.full_subnet, 1.0, last=False)


def compile_gpt2():
    """Its variants, each with the fewest programs of its launches."""
    variants = {}

    def on_launch(launch):
        if (key := launch.kernel.hash) not in variants:
            variants[key] = inspect(launch.kernel) | {"programs": launch.grid[0]}
        variants[key]["programs"] = min(variants[key]["programs"], launch.grid[0])

    report = pretend_driver(90, on_launch)
    gpt2_step()
    return {"variants": list(variants.values()), "driver": asdict(report)}


def compile_variants(arch, dtype, scope):
    """`scope` is "all", or "one" for the first variant of each kernel."""
    variants, seen, launches = {}, set(), []

    def on_launch(launch):
        kernel = launch.kernel
        launches.append(kernel.hash)
        if kernel.hash not in variants:
            variants[kernel.hash] = inspect(kernel, dtype != "fp32")  # which uses no tensor cores

    def skip_repeats(fn, compile, **_):
        names = fn.jit_function.arg_names
        kind = fn.name, "PASS" in names and compile["constants"][(names.index("PASS"),)]
        is_repeat = kind in seen
        seen.add(kind)
        return is_repeat

    report = pretend_driver(int(arch), on_launch)
    taped.WARM_UP_CALLS = float("inf")  # a rehearsal would add launches; tape_jobs.py has one
    if scope == "one":
        triton.knobs.runtime.jit_cache_hook = skip_repeats

    def run():
        launches.clear()
        torch.manual_seed(0)
        model_calls(DTYPES[dtype])
        op_calls(DTYPES[dtype])
        return list(launches)

    with mock.patch.object(Kernel, "__call__", without_the_short_cut(Kernel.__call__)):
        first = run()
    run()  # fills the short cut's table
    return {
        "triton": triton.__version__,
        "variants": list(variants.values()),
        "short_cut_agrees": first == run(),
        "shared_limit": SHARED_KIB[int(arch)] * 1024,
        "driver": asdict(report),
    }


def without_the_short_cut(launch):
    def forgetful(self, *args, **options):
        self.variants.clear()
        launch(self, *args, **options)

    return forgetful


def fill_kernel(out: tl.tensor, start: tl.int32, step: tl.int32, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(out + at, start + step * at)


def plant_faults():
    """What the driver's check says of a sound short cut, and of several faulty ones."""
    kernel, call, out = Kernel(fill_kernel), Kernel.__call__, torch.zeros(64)
    cpu = out.device

    def launch(programs=2, out=out, start=3, step=5, block=32):
        call(kernel, programs, cpu, out, start, step, BLOCK=block)

    faults = {
        "none": launch,
        "swapped": lambda: launch(start=5, step=3),
        "address": lambda: launch(out=out[4:]),
        "grid": lambda: launch(programs=1),
        "variant": lambda: launch(block=16),
        "lost": lambda: None,
    }
    Kernel.__call__ = lambda *_, **options: faults[fault]()
    report, mismatches = pretend_driver(90, lambda launch: None), {}
    launch()  # these two fill the short cut's table
    launch(block=16)
    for fault in faults:
        kernel(2, cpu, out, 3, 5, BLOCK=32)
        mismatches[fault], report.mismatches = report.mismatches, []
    return mismatches


def count_variants():
    """The kernels of the variants that one subnet selects, and of those that all the space's other
    shapes of a layer add. It compiles none."""
    keys, rng, model = {}, random.Random(0), bert_base(2).train()
    pretend_gpu(90, lambda *_: None)
    triton.knobs.runtime.jit_cache_hook = lambda key, fn, **_: keys.setdefault((fn.name, key), True)
    choices = product(SPACE.hidden_sizes, SPACE.num_heads, SPACE.ffn_sizes)
    shapes = [(hidden, heads, ffn) for hidden, heads, ffn in choices if hidden % heads == 0]
    for number, (hidden, heads, ffn) in enumerate(shapes):
        batch = tiny_batch([rng.randint(33, 64), rng.randint(33, 64)])
        with torch.autocast("cpu", torch.bfloat16):
            model(**batch, subnet=ehat.Subnet(hidden, [heads] * 2, [ffn] * 2)).loss.backward()
        model.zero_grad()
        if number == 0:
            first = len(keys)
    names = [name for name, _ in keys]
    return {"shapes": len(shapes), "first": names[:first], "added": names[first:]}


def run_job(name, *arguments):
    jobs = {
        "compile": compile_variants,
        "count": count_variants,
        "faults": plant_faults,
        "gpt2": compile_gpt2,
    }
    job = jobs.get(name) or pkgutil.resolve_name(name)
    print(json.dumps(job(*arguments)), flush=True)


def serve():
    for line in sys.stdin:
        job = multiprocessing.get_context("fork").Process(target=run_job, args=line.split())
        job.start()
        job.join()
        if job.exitcode:
            print("null", flush=True)


if __name__ == "__main__":
    run_job(*sys.argv[1:]) if sys.argv[1:] else serve()
