"""ELECTRA's embeddings have a width of their own, or else follow the hidden size."""

import pytest
import torch
import transformers
from torch.testing import assert_close

import ehat

from ..support.stock import save_stock

IDS = torch.tensor([[5, 6, 9, 10]])
HEADS = ["SequenceClassification", "TokenClassification", "QuestionAnswering", "MaskedLM"]


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize(("embedding_size", "exported_size"), [(6, 6), (16, 8)])
def test_a_narrower_subnet_is_a_stock_electra(tmp_path, head, embedding_size, exported_size):
    stock, _ = save_stock(tmp_path / "model", "electra", head, embedding_size=embedding_size)
    model = getattr(ehat, f"SupernetFor{head}").from_pretrained(tmp_path / "model")
    assert_close(model(IDS)[0], stock(IDS)[0])

    subnet = ehat.Subnet(8, [1], [12])
    model.get_active_subnet(subnet).save_pretrained(tmp_path / "small")
    loader = getattr(transformers, f"AutoModelFor{head}")
    small, report = loader.from_pretrained(tmp_path / "small", output_loading_info=True)
    assert not any(report.values()) and small.config.embedding_size == exported_size
    assert small.num_parameters() == model.count_parameters(subnet)
    assert_close(model(IDS, subnet=subnet)[0], small(IDS)[0])


def test_a_subnet_that_transformers_would_build_without_the_projection_is_refused(tmp_path):
    save_stock(tmp_path, "electra", "SequenceClassification", embedding_size=8)
    model = ehat.SupernetForSequenceClassification.from_pretrained(tmp_path)
    assert {subnet.hidden_size for subnet in model.load_space("stock")} == {16}
    with pytest.raises(ehat.InputError, match="embedding"):
        model.get_active_subnet(ehat.Subnet(8, [1], [12]))
