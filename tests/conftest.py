import atexit
import gc
import os
import shlex
from importlib.util import find_spec
from pathlib import Path

import huggingface_hub
import hypothesis
import pytest
import torch
from accelerate.state import AcceleratorState

from ehat.cli import main

from .support.backends import ALL_BACKENDS, DTYPES, FAMILIES, HAS_GPU, KERNEL_BACKENDS
from .support.interpreter import speed_up_the_interpreter

SHARED = Path(__file__).resolve().parents[2] / "shared"

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=25,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")

if not HAS_GPU and find_spec("triton"):
    speed_up_the_interpreter()


def pytest_collection_finish():
    gc.freeze()  # or each collection walks all that torch and transformers have imported
    atexit.register(gc.unfreeze)  # Triton's bindings would report leaks


@pytest.fixture(autouse=True)
def threads(request):
    """Workers share the cores. The kernels' own tests keep their threads, to show any race."""
    count = torch.get_num_threads()
    if "PYTEST_XDIST_WORKER" in os.environ and request.path.parent.name != "kernels":
        torch.set_num_threads(1)
    yield
    torch.set_num_threads(count)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def fresh_accelerator():
    """Accelerate keeps its first settings for the life of a process."""
    AcceleratorState._reset_state(True)


@pytest.fixture(autouse=True)
def temporary_token_cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.getbasetemp()
    monkeypatch.setattr("ehat.data.text_blocks.cached_assets_path", lambda *_: folder)


@pytest.fixture
def ehat_says(capsys):
    """Runs a command that must end with `status`, and returns what it printed."""

    def run(command, status=0):
        capsys.readouterr()
        got, printed = main(shlex.split(command)), capsys.readouterr()
        assert got == status, printed.err
        return printed.out + printed.err

    return run


@pytest.fixture
def clock(monkeypatch):
    from .support.clock import Clock  # needs SciPy, which the GPU's tests do without

    clock = Clock()
    monkeypatch.setattr(
        "ehat.latency.profiler.Profiler.groups",
        lambda _, subnets: clock.groups(subnets),
    )
    monkeypatch.setattr("ehat.compression.latency.Profiler", clock.profiler())
    monkeypatch.setattr("ehat.compression.latency.time_workloads", clock.time_workloads)
    monkeypatch.setattr("ehat.compression.latency.psutil.cpu_percent", lambda *_, **__: [0] * 999)
    for name in "MOST_PASSES", "PASSES_AS_IS":  # so that no run lasts its budget
        monkeypatch.setattr(f"ehat.compression.distilling.{name}", 2)
    return clock


@pytest.fixture(params=ALL_BACKENDS)
def backend(request):
    """The reference, each of this processor's instruction sets, and the GPU back ends."""
    with request.param.chosen():
        yield request.param


@pytest.fixture(params=KERNEL_BACKENDS)
def kernels(request):
    """Every back end but the reference."""
    with request.param.chosen():
        yield request.param


@pytest.fixture(params=FAMILIES)
def family(request):
    """Every back end, with only the best instruction set."""
    with request.param.chosen():
        yield request.param


@pytest.fixture(params=DTYPES, ids=["fp32", "bf16", "fp16"])
def dtype(request):
    return request.param


@pytest.fixture
def shared():
    """Finds real data and golden outputs, which live beside the checkout."""

    def find(name):
        if not (SHARED / name).exists():
            pytest.skip(f"../shared/{name} is absent")
        return SHARED / name

    return find


@pytest.fixture
def from_the_hub():
    def check(name):
        try:
            huggingface_hub.hf_hub_download(name, "config.json")
        except OSError:
            pytest.skip(f"{name} cannot be downloaded")
        return name

    return check


@pytest.fixture
def small_bert(from_the_hub):
    return from_the_hub("google/bert_uncased_L-2_H-128_A-2")
