import onnx
import pytest

import ehat
from ehat.exporting.onnx_files import open_onnx

from ..support.stock import save_stock


@pytest.mark.parametrize(
    ("family", "head"), [("bert", "SequenceClassification"), ("llama", "CausalLM")]
)
def test_the_file_gets_a_copy_in_8_bits_that_answers_nearly_alike(family, head, tmp_path):
    source, tokenizer = save_stock(tmp_path / "model", family, head)
    folder = ehat.export(tmp_path / "model", tmp_path / "small", quantize="int8").path
    (quantised,) = folder.glob("*_quantized.onnx")
    assert "MatMulInteger" in {node.op_type for node in onnx.load(quantised).graph.node}
    batch = tokenizer("a fine film", return_tensors="pt")
    (got,) = open_onnx(["model"], folder, quantised=True)["model"](batch)
    wanted = source(**batch).logits
    assert 0 < (got - wanted).norm() < 0.1 * wanted.norm()
