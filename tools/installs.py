"""`make installs`: installs the last commit three ways, and trains in each new environment."""

import os
import platform
import shutil
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SAMPLES = ROOT / "tests/stored/v1"
TRAIN = "-m ehat train --task text --train_file table.csv --validation_file table.csv"
TRAIN += (
    " --text_columns text --model_name_or_path text/best --max_steps 4 --backend cpu --overwrite"
)
DESCRIBE = """
import importlib.util as util, ehat_kernels.backends.cpu as cpu
extras = [name for name in ("triton", "ehat_kernels._cuda") if util.find_spec(name)]
print(", ".join([*cpu.INSTRUCTION_SETS, *extras]))
"""


def run(folder, *command, **variables):
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONPATH"} | variables
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stdout}{done.stderr}")
    return done.stdout.strip()


def train(name, folder, *python):
    started = time.perf_counter()
    run(folder, *python, *TRAIN.split())
    assert (folder / "checkpoints/text/results.json").exists()
    kernels = run(folder, *python, "-c", DESCRIBE)
    print(f"{name}: trained in {time.perf_counter() - started:.0f} s; has {kernels}", flush=True)


def main():
    with tempfile.TemporaryDirectory() as scratch:
        scratch = Path(scratch)
        run(scratch, "git", "clone", ROOT, "source")
        run(scratch, sys.executable, "-m", "build", "--outdir", ".", "source")
        ways = {
            "wheel": next(scratch.glob("*.whl")),
            "sdist": next(scratch.glob("*.tar.gz")),
            "git URL": f"git+{ROOT.as_uri()}",
        }
        for name, requirement in ways.items():
            folder = shutil.copytree(SAMPLES, scratch / name.split()[0])
            run(folder, sys.executable, "-m", "venv", "venv")
            python, torch = folder / "venv/bin/python", version("torch").partition("+")[0]
            run(folder, python, "-m", "pip", "install", f"torch=={torch}", requirement, NVCC="none")
            run(folder, python, "-m", "pip", "uninstall", "--yes", "triton")
            train(name, folder, python)
            if name == "wheel" and platform.machine() == "x86_64" and shutil.which("qemu-x86_64"):
                train(
                    "wheel on an emulated Haswell", folder, "qemu-x86_64", "-cpu", "Haswell", python
                )
            shutil.rmtree(folder)


if __name__ == "__main__":
    main()
