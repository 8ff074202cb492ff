"""`auto` on a processor with AMX against both of its choices. The baseline is `library`."""

import statistics

import pytest
import torch

import ehat
import ehat_kernels as ek
from ehat_kernels.backends.amx import has_amx

from .machine import DEVICE, ON_GPU
from .test_step import side
from .workload import EhatLoop, stream

BACKENDS = {"baseline": "library", "cpu": "cpu", "ehat": "auto"}
LENGTHS, STEPS = (1, 2, 4, 8, 16, 32, 64, 128), 4

pytestmark = [
    pytest.mark.skipif(ON_GPU or not has_amx(), reason="needs a processor with AMX"),
    pytest.mark.parametrize("dtype", ["bf16"], indirect=True),
]


@pytest.mark.parametrize("weights", ["bf16", "autocast"])
@torch.no_grad()
def test_amx_sentence(compare_cases, setting, dtype, weights):
    config, space = setting
    model, subnets = (
        ehat.SupernetForSequenceClassification(config).eval(),
        space.sample_distinct(2, seed=0),
    )
    model.to(dtype if weights == "bf16" else torch.float32)

    def scoring(backend, batch):
        def run(_):
            with ek.use_backend(backend), torch.autocast("cpu", dtype, weights == "autocast"):
                for subnet in subnets:
                    model(**batch, subnet=subnet)

        return run

    cases = {
        f"{length} tokens": {
            name: scoring(backend, model.example_inputs(1, length))
            for name, backend in BACKENDS.items()
        }
        for length in LENGTHS
    }
    compare_cases(cases, 7, dtype, calls=len(subnets))


def test_amx_step(compare_times, setting, dtype):
    (config, space), items = setting, stream(setting[1], STEPS)
    items.insert(0, (space.largest, items[0][1]))
    loops = {name: EhatLoop(config, DEVICE, dtype, backend) for name, backend in BACKENDS.items()}
    sides = {name: side(loop.step, items) for name, loop in loops.items()}
    compare_times(sides, STEPS, dtype, average=statistics.mean)
