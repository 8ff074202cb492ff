"""Builds the extensions with ninja. They do not link against torch, so any torch can use them."""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
CXX = os.environ.get("CXX", "c++")
NVCC = shutil.which(os.environ.get("NVCC", "nvcc"))

HOST_FLAGS = ["-fPIC", "-fvisibility=hidden", "-Wall", "-Wextra"]
CPU_FLAGS = ["-ffp-contract=fast", "-fno-math-errno"]
# Apple's compiler has no OpenMP; the kernels then run on one thread.
OPENMP = ["-Wno-unknown-pragmas"] if sys.platform == "darwin" else ["-fopenmp"]
LINK_FLAGS = ["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else []
# Machine code for Ampere, Ada and Hopper, and PTX that the driver compiles for later ones.
CUDA_TARGETS = [
    "-gencode=arch=compute_80,code=sm_80",
    "-gencode=arch=compute_90,code=[sm_90,compute_90]",
]


def commands(extension: Extension) -> tuple[list[str], list[str]]:
    """The compile and link commands, without their files."""
    strict = os.environ.get("EHAT_WERROR") == "1"
    host = [*HOST_FLAGS, "-Werror"] if strict else HOST_FLAGS
    common = ["-std=c++17", "-O3"]
    for folder in (pybind11.get_include(), sysconfig.get_path("include")):
        common += ["-isystem", folder]
    if extension.name.endswith("_cuda"):
        assert NVCC is not None
        device = [*CUDA_TARGETS, "-Werror=all-warnings"] if strict else CUDA_TARGETS
        return [NVCC, *common, *device, "-Xcompiler", ",".join(host)], [NVCC, *CUDA_TARGETS]
    compiler, extra = shlex.split(CXX), shlex.split(os.environ.get("CXXFLAGS", ""))
    return (
        [*compiler, *common, *host, *CPU_FLAGS, *OPENMP, *extra],
        [*compiler, *OPENMP, *LINK_FLAGS, *extra],
    )


def escaped(path: Path) -> str:
    return str(path).replace("$", "$$").replace(" ", "$ ").replace(":", "$:")


def ninja_lines(extension: Extension, target: Path) -> list[str]:
    compile_command, link_command = commands(extension)
    name = extension.name
    objects = {f"{name}/{Path(source).name}.o": ROOT / source for source in extension.sources}
    return [
        f"rule compile_{name}",
        f"  command = {shlex.join(compile_command)} -MMD -MF $out.d -c $in -o $out",
        "  depfile = $out.d",
        "  description = compile $in",
        f"rule link_{name}",
        f"  command = {shlex.join(link_command)} -shared $in -o $out",
        "  description = link $out",
        *(f"build {made}: compile_{name} {escaped(source)}" for made, source in objects.items()),
        f"build {escaped(target)}: link_{name} {' '.join(objects)}",
    ]


class NinjaBuild(build_ext):
    def build_extensions(self) -> None:
        lines = []
        for module in self.extensions:
            lines += ninja_lines(module, Path(self.get_ext_fullpath(module.name)).resolve())
        # An installer's own folder is new each time, and would have everything compiled again.
        folder = ROOT / "build" / f"{sys.implementation.cache_tag}-{sysconfig.get_platform()}"
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "build.ninja").write_text("\n".join(lines) + "\n")
        subprocess.run(["ninja", "-C", str(folder)], check=True)


def extension(name: str, pattern: str) -> Extension:
    sources = sorted(str(path.relative_to(ROOT)) for path in (ROOT / "csrc" / name).glob(pattern))
    return Extension(f"ehat_kernels._{name}", sources)


extensions = [extension("cpu", "*.cpp")]
if NVCC is not None:
    extensions.append(extension("cuda", "*.cu"))
setup(ext_modules=extensions, cmdclass={"build_ext": NinjaBuild})
