"""Drives Triton's real compiler without a GPU, with the arguments that the real launchers pass.

Run as `python -m tests.support.offline JOB [ARGUMENTS]`, without TRITON_INTERPRET. Prints JSON.
"""

import json
import os
import random
import re
import subprocess
import sys
import tempfile
from collections import Counter
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel

import ehat
import ehat_kernels as ek
from ehat_kernels.backends import triton as triton_backend
from ehat_kernels.backends.triton.launch import Kernel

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
    triton.runtime.driver.set_active(Driver(arch))
    triton_backend.device_type = lambda: "cpu"
    os.environ["EHAT_BACKEND"] = "triton"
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
        ek.sliced_layer_norm(odd),
        ek.sliced_embedding(torch.zeros(3, dtype=torch.int32), weight, 59),
    ]
    with mock.patch("ehat_kernels.ops.cross_entropy.CHUNK_LOGITS", 80 * 3072):
        outs.append(ek.sliced_cross_entropy(x, weight, bias, torch.zeros(100, dtype=torch.int64)))
    torch.autograd.backward(outs, [torch.zeros_like(out) for out in outs])
    for active_only in False, True:
        ek.SlicedAdamW([weight], active_only=active_only).step()


def main_loops(sass):
    """The instructions of each innermost loop that multiplies on the tensor cores."""
    lines = [(int(at, 16), text) for at, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", sass)]
    # After the last exit come out-of-line waits, whose jumps back are no loops.
    end = max(at for at, text in lines if "EXIT" in text)
    jumps = [(at, re.search(r"\bBRA\b.*0x([0-9a-f]+)", text)) for at, text in lines if at < end]
    loops = [(int(jump[1], 16), at) for at, jump in jumps if jump and int(jump[1], 16) < at]
    bodies = {loop: [text for at, text in lines if loop[0] <= at <= loop[1]] for loop in loops}
    loops = [
        loop
        for loop in loops
        if any(re.search(r"\b(HG?MMA|UTCHMMA)\b", text) for text in bodies[loop])
    ]
    inner = [a for a in loops if not any(b != a and a[0] <= b[0] and b[1] <= a[1] for b in loops)]
    return [bodies[loop] for loop in inner]


def summarise(loop):
    opcodes = Counter(re.sub(r"^@!?U?P\w+\s+", "", text).split()[0] for text in loop)
    copies = [opcode for opcode in opcodes if opcode.startswith("LDGSTS")]
    return {
        "async_copy_bytes": sorted({16 if ".128" in c else 8 if ".64" in c else 4 for c in copies}),
        "plain_loads": sum(n for opcode, n in opcodes.items() if opcode.split(".")[0] == "LDG"),
        "spills": sum(n for opcode, n in opcodes.items() if opcode.startswith(("LDL", "STL"))),
    }


def inspect(kernel):
    names = kernel.src.fn.arg_names
    options = {names[path[0]]: value for path, value in kernel.src.constants.items()}
    about = {"name": kernel.name, "shared": kernel.metadata.shared}
    about["options"] = {key: str(value) for key, value in options.items()}
    if "DTYPE" not in options or kernel.name == "adamw_kernel":
        return about
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-sass", "-res-usage", file.name]
        dump = subprocess.run(command, capture_output=True, text=True, check=True)
    sass = dump.stdout + dump.stderr
    registers = int(re.search(r"REG:(\d+)", sass)[1])
    return about | {"registers": registers, "loops": list(map(summarise, main_loops(sass)))}


def compile_variants(arch, dtype, scope):
    """`scope` is "all", or "one" for the first variant of each kernel."""
    found, seen, launches = {}, set(), []

    def on_launch(kernel, arguments):
        plain = [a if type(a) in (int, float, bool, str) else type(a) for a in arguments]
        launches.append((kernel.hash, plain))
        if kernel.hash not in found:
            found[kernel.hash] = inspect(kernel)

    def skip_repeats(fn, compile, **_):
        names = fn.jit_function.arg_names
        kind = fn.name, "PASS" in names and compile["constants"][(names.index("PASS"),)]
        is_repeat = kind in seen
        seen.add(kind)
        return is_repeat

    pretend_gpu(int(arch), on_launch)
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
        "variants": list(found.values()),
        "short_cut_agrees": first == run(),
    }


def without_the_short_cut(launch):
    def forgetful(self, *args, **options):
        self.variants.clear()
        launch(self, *args, **options)

    return forgetful


def count_variants(subnets):
    """How many variants have been selected after each of some random subnets. Compiles none."""
    keys, counts, rng = set(), [], random.Random(0)
    pretend_gpu(90, lambda *_: None)
    triton.knobs.runtime.jit_cache_hook = lambda key, fn, **_: keys.add((fn.name, key)) or True
    model = bert_base(12).train()
    for _ in range(int(subnets)):
        batch = tiny_batch([rng.randint(33, 64), rng.randint(33, 64)])
        with torch.autocast("cpu", torch.bfloat16):
            model(**batch, subnet=SPACE.sample(rng)).loss.backward()
        model.zero_grad()
        counts.append(len(keys))
    return counts


if __name__ == "__main__":
    job = {"compile": compile_variants, "count": count_variants}[sys.argv[1]]
    print(json.dumps(job(*sys.argv[2:])))
