"""One sentence through subnets of BERT-base. The baseline is ONNX Runtime on their exports."""

import pytest
import torch

import ehat
from ehat.exporting.entry_points import entry_points
from ehat.exporting.onnx_files import in_onnx

from .machine import ON_GPU

LENGTHS = (26, 53, 128)  # MRPC's mean sentence, its mean pair, and the usual limit
SUBNETS, BURST = 4, 5


@pytest.mark.skipif(ON_GPU, reason="ONNX Runtime is timed on the CPU")
@pytest.mark.parametrize("dtype", ["fp32"], indirect=True)
@torch.no_grad()
def test_sentence(compare_cases, setting, dtype, rehearsal, tmp_path):
    """eHAT reads the supernet's weights. ONNX Runtime has packed a copy of each subnet's."""
    pytest.importorskip("onnxruntime")
    config, space = setting
    model, exported = ehat.SupernetForSequenceClassification(config).eval(), {}
    for subnet in space.sample_distinct(1 if rehearsal else SUBNETS, seed=0):
        small = model.get_active_subnet(subnet)
        points = entry_points(small.export_spec().instantiate(small), small)
        exported[subnet] = in_onnx(points, ["model"], small, False)["model"]

    def sides(length):
        batch = model.example_inputs(1, length)
        calls = {
            "baseline": lambda subnet: exported[subnet](batch)[0],
            "ehat": lambda subnet: model(**batch, subnet=subnet).logits,
        }
        for subnet in exported:
            torch.testing.assert_close(*(call(subnet) for call in calls.values()))
        return {
            name: lambda _, call=call: [call(inputs) for inputs in exported for _ in range(BURST)]
            for name, call in calls.items()
        }

    cases = {f"{length} tokens": sides(length) for length in LENGTHS}
    compare_cases(cases, 7, dtype, calls=len(exported) * BURST)
