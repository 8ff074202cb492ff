import onnx
import onnxruntime
import pytest
import torch

import ehat

from ..support.stock import save_stock


@pytest.mark.parametrize(
    ("family", "head", "files"),
    [("bert", "SequenceClassification", ["model"]), ("llama", "CausalLM", ["decoder", "model"])],
)
def test_each_file_gets_a_twin_in_8_bits_that_answers_nearly_alike(family, head, files, tmp_path):
    source, tokenizer = save_stock(tmp_path / "model", family, head)
    folder = ehat.export(tmp_path / "model", tmp_path / "small", quantize="int8").path
    twins = sorted(folder.glob("*_quantized.onnx"))
    assert [file.name for file in twins] == [f"{name}_quantized.onnx" for name in files]
    assert all("MatMulInteger" in {x.op_type for x in onnx.load(own).graph.node} for own in twins)
    batch, session = (
        tokenizer("a fine film", return_tensors="pt"),
        onnxruntime.InferenceSession(twins[-1]),
    )
    (got,) = session.run(None, {one.name: batch[one.name].numpy() for one in session.get_inputs()})
    wanted = source(**batch).logits
    assert 0 < (torch.from_numpy(got) - wanted).norm() < 0.1 * wanted.norm()
