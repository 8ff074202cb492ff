import pytest
import torch

from ehat import Subnet
from ehat_kernels.plans import taped

from ..support.backends import TRITON
from ..support.launches import Launches
from ..support.models import tiny_batch, tiny_model


@pytest.mark.parametrize("backend", [TRITON], indirect=True)
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("is_taped", [False, True])
def test_a_layers_forward_pass_takes_seven_launches_and_a_few_for_casts(
    backend, autocast, is_taped, monkeypatch
):
    monkeypatch.setattr(taped, "WARM_UP_CALLS", 1 if is_taped else float("inf"))
    model, counts = tiny_model().train().to(backend.device), []
    for depth in 2, 2, 3:  # the first makes the tapes
        with Launches() as launches, torch.autocast(backend.device, torch.float16, autocast):
            model(**tiny_batch(device=backend.device), subnet=Subnet(12, [2] * depth, [8] * depth))
        counts.append(launches.total)
    assert counts[2] - counts[1] == 7 + (4 if is_taped else 3) * autocast
