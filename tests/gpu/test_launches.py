import pytest
import torch

from ehat import Subnet

from ..support.backends import TRITON
from ..support.launches import Launches
from ..support.models import tiny_batch, tiny_model


@pytest.mark.parametrize("backend", [TRITON], indirect=True)
@pytest.mark.parametrize("autocast", [False, True])
def test_a_layers_forward_pass_takes_seven_launches_and_four_for_twins(backend, autocast):
    model, batch, counts = (
        tiny_model().train().to(backend.device),
        tiny_batch(device=backend.device),
        [],
    )
    for depth in 1, 2, 3:
        with Launches() as launches, torch.autocast(backend.device, torch.float16, autocast):
            model(**batch, subnet=Subnet(12, [2] * depth, [8] * depth))
        counts.append(launches.total)
    assert counts[2] - counts[1] == 7 + 4 * autocast
