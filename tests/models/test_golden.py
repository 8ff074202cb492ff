"""The outputs of the original authors' code."""

import json

import pytest
import torch

import ehat


@pytest.mark.parametrize("number", range(5))
def test_golden_bert(backend, shared, number):
    folder = shared("golden/bert")
    golden = json.loads((folder / "cases.json").read_text())
    case = golden["cases"][number]
    batch = {k: backend.tensor(v) for k, v in golden["batch"].items()}
    model = ehat.SupernetForSequenceClassification.from_pretrained(folder).to(backend.device)
    shape = case["subnet"]
    out = model(**batch, subnet=ehat.Subnet(shape["hidden"], shape["heads"], shape["ffn"]))
    out.loss.backward()

    torch.testing.assert_close(out.logits, backend.tensor(case["logits"]), rtol=0, atol=1e-4)
    assert out.loss.item() == pytest.approx(case["loss"], rel=1e-5)
    for name, expected in case["grad_norms"].items():
        grad = model.get_parameter(name).grad
        norm = 0.0 if grad is None else grad.norm().item()
        assert abs(norm - expected) <= 1e-4 * expected + 1e-6, name
