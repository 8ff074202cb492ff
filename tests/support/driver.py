"""Runs Triton's real launcher over a stand-in for libcuda.so.1, and checks what arrives there.

For a process of its own, without TRITON_INTERPRET. CPU tensors stand for device memory.
"""

import ctypes
import hashlib
import os
import re
import struct
import subprocess
import sys
import tempfile
from ctypes import CFUNCTYPE, POINTER, c_uint, c_void_p
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import torch
import triton
from triton.backends.nvidia import driver as nvidia
from triton.compiler import CompiledKernel
from triton.runtime import _allocation, build
from triton.runtime.cache import get_cache_manager
from triton.runtime.jit import mangle_type

from ehat_kernels.backends import triton as triton_backend
from ehat_kernels.backends.triton.launch import Kernel

SOURCE = Path(__file__).parents[1] / "gpu" / "shim" / "libcuda.cpp"
SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
STREAM = 0x57EA  # not the default stream, whose launches would escape a graph's capture
SCRATCH = 2  # pointers that Triton appends to every kernel's parameters


@dataclass
class Launch:
    kernel: CompiledKernel
    grid: list[int]
    block: list[int]
    shared: int
    stream: int | None
    parameters: list[bytes]
    scratch: torch.Tensor | None  # what Triton's allocator gave this launch


@dataclass
class Report:
    launches: int = 0
    by_short_cut: int = 0
    mismatches: list[str] = field(default_factory=list)


def activate(driver):
    triton.runtime.driver.set_active(driver)
    triton_backend.device_type = lambda: "cpu"
    os.environ["EHAT_BACKEND"] = "triton"


def pretend_driver(arch, on_launch):
    """From here on, each launch is held against the arguments of its `Kernel.__call__`, and then
    goes to `on_launch(launch)`. Returns the report, which grows."""
    report, arrived, jitted = Report(), [], []
    call, run = Kernel.__call__, triton.JITFunction.run

    def noted_run(*args, **options):
        jitted.append(run(*args, **options))
        return jitted[-1]

    def checked_call(self, programs, device, *args, **options):
        arrived.clear()
        jitted.clear()
        call(self, programs, device, *args, **options)
        is_skipped = programs == 0 or jitted == [None]  # a jit_cache_hook may refuse to compile
        problems = [] if len(arrived) == (not is_skipped) else [f"{len(arrived)} launches"]
        for launch in arrived:
            report.launches += 1
            report.by_short_cut += not jitted
            problems += mismatches(launch, self.jitted, programs, args, options)
            on_launch(launch)
        path = "JIT" if jitted else "short cut"
        report.mismatches += [f"{self.jitted.__name__}, {path}: {text}" for text in problems]

    install(arch, arrived.append)
    Kernel.__call__, triton.JITFunction.run = checked_call, noted_run
    return report


def install(arch, on_launch):
    kernels, load, scratch = {}, CompiledKernel._init_handles, []

    def set_noted_allocator(allocator):
        def allocate(*request):
            scratch.append(allocator(*request))
            return scratch[-1]

        _allocation.set_allocator(allocate)

    def noted_load(self):
        load(self)
        kernels[self.function] = self

    @CFUNCTYPE(None, c_void_p, POINTER(c_uint), c_void_p, POINTER(c_void_p))
    def callback(function, shape, stream, parameters):
        kernel = kernels[function]
        # The array has no length. The launcher sizes it by Triton's signature, the card by the PTX.
        count = SCRATCH + sum(kind != "constexpr" for kind in signature(kernel).values())
        widths = [int(slot[1:]) // 8 for slot in entry(kernel)[0]] + [0] * count
        copies = list(map(ctypes.string_at, parameters[:count], widths))
        memory = scratch.pop() if scratch else None
        on_launch(Launch(kernel, shape[:3], shape[3:6], shape[6], stream, copies, memory))

    path = build_stand_in()
    library = ctypes.CDLL(path)
    library.pretend(c_void_p(library._handle), arch, SHARED_KIB[arch] * 1024, callback)
    link_triton_to(path)
    driver = nvidia.CudaDriver()
    driver.callback = callback  # keeps it alive
    # Triton asks torch for these three.
    driver.get_device_capability = lambda device: divmod(arch, 10)
    driver.get_current_device = lambda: 0
    driver.get_current_stream = lambda device: STREAM
    CompiledKernel._init_handles, triton.set_allocator = noted_load, set_noted_allocator
    activate(driver)


def cache_folder(*keys):
    return get_cache_manager(hashlib.sha256(repr(keys).encode()).hexdigest())


def build_stand_in():
    (headers,), name = nvidia.include_dirs, "libcuda_stand_in.so"
    folder = cache_folder(SOURCE.read_text(), headers)
    if path := folder.get_file(name):
        return path
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, name)
        command = ["g++", "-shared", "-fPIC", "-Wall", "-Wextra", "-Werror", "-isystem", headers]
        subprocess.run([*command, SOURCE, "-o", out], check=True)
        return folder.put(out.read_bytes(), name, binary=True)


def link_triton_to(path):
    """By path and not by the driver's name, since torch may have loaded a real one already."""
    compile_module, load_module = build._build, build._load_module_from_path

    def compile_linked(name, source, folder, library_dirs, include_dirs, _, flags, **options):
        flags = [*flags, path, "-Wl,--wrap=dlopen,-z,lazy"]
        return compile_module(name, source, folder, [], include_dirs, [], flags, **options)

    def load_linked(*args):
        flags = sys.getdlopenflags()
        # Lazily, so the stand-in needs only what is called, and ahead of a real driver's symbols.
        sys.setdlopenflags(os.RTLD_LAZY | os.RTLD_DEEPBIND)
        try:
            return load_module(*args)
        finally:
            sys.setdlopenflags(flags)

    triton.knobs.nvidia.libcuda_path = str(Path(path).parent)
    build._build, build._load_module_from_path = compile_linked, load_linked
    # Triton 3.6 keys a launcher by its source alone, so a run on a real GPU would find these.
    build.get_cache_manager = lambda key: cache_folder(path, key)


def leaves(values, path=()):
    """Flattens tuples, with the paths by which Triton names their members."""
    for i, value in enumerate(values):
        if isinstance(value, tuple):
            yield from leaves(value, (*path, i))
        else:
            yield (*path, i), value


def signature(kernel):
    return dict(leaves(kernel.src.signature.values()))


@cache
def entry(kernel):
    """The PTX's parameter types, such as "u64", and its block."""
    header = re.search(r"\.entry[^{]*", kernel.asm["ptx"])[0]
    block = [int(n) for n in re.search(r"\.reqntid (.*)", header)[1].split(",")]
    return re.findall(r"\.param \.(\w+)", header), [*block, 1, 1][:3]


def mismatches(launch, function, programs, args, options):
    kernel = launch.kernel
    if kernel.src.fn is not function:
        yield f"launched {kernel.name}"
        return
    names, kinds, (slots, block) = function.arg_names, signature(kernel), entry(kernel)
    bound = function.signature.bind(*args, **{k: v for k, v in options.items() if k in names})
    bound.apply_defaults()
    passed, constants = [], dict(leaves_of_constants(kernel))
    for path, value in leaves(bound.arguments.values()):
        name = names[path[0]] + "".join(f"[{i}]" for i in path[1:])
        if path not in constants:
            passed.append((name, path, value))
        elif isinstance(value, torch.Tensor) or value != constants[path]:
            yield f"{name} was compiled in as {constants[path]}"

    address, size = 0, 0
    if launch.scratch is not None:
        address, size = launch.scratch.data_ptr(), launch.scratch.nbytes
    pairs = {
        "grid": (launch.grid, [programs, 1, 1]),
        "block": (launch.block, block),
        "shared memory": (launch.shared, kernel.metadata.shared),
        "stream": (launch.stream, STREAM),
        "count of arguments": (len(passed) + SCRATCH, len(slots)),
        "count of parameters": (len(launch.parameters), len(slots)),
        "scratch": (b"".join(launch.parameters[-SCRATCH:]), struct.pack("<QQ", address, 0)),
        "scratch's size": (size, programs * kernel.metadata.global_scratch_size),
    }
    pairs |= {k: (getattr(kernel.metadata, k), v) for k, v in options.items() if k not in names}
    yield from (f"{what} is {a}, not {b}" for what, (a, b) in pairs.items() if a != b)

    for (name, path, value), slot, got in zip(passed, slots, launch.parameters, strict=False):
        kind = kinds.get(path, "nothing")
        wanted = encode(value, kind, slot)
        if wanted is None:
            shown = value.dtype if isinstance(value, torch.Tensor) else value
            yield f"{name}, {shown}, does not fit {kind} in .{slot}"
        elif got != wanted:
            yield f"{name} is 0x{got[::-1].hex()}, not 0x{wanted[::-1].hex()}"
        elif ["tt.divisibility", 16] in kernel.src.attrs.get(path, []) and got[0] % 16:
            yield f"{name} was compiled as a multiple of 16"


def leaves_of_constants(kernel):
    for path, value in kernel.src.constants.items():
        yield from leaves(value, path) if isinstance(value, tuple) else [(path, value)]


def encode(value, kind, slot):
    """The bytes of `value` as Triton's type `kind` in a PTX `slot`, or None if it does not fit."""
    if isinstance(value, torch.Tensor):
        fits = slot == "u64" and kind == mangle_type(value)
        return struct.pack("<Q", value.data_ptr()) if fits else None
    if slot in ("f32", "f64") and isinstance(value, int | float):
        return struct.pack("<f" if slot == "f32" else "<d", value)
    if not isinstance(value, int):
        return None
    try:
        return value.to_bytes(int(slot[1:]) // 8, "little", signed=kind.startswith("i"))
    except OverflowError:
        return None
