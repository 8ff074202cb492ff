"""MPNet's learned bias and BLOOM's ALiBi, against transformers."""

import pytest
import torch
import transformers
from torch.testing import assert_close

import ehat

from ..support.stock import save_stock

HEADS = {"mpnet": "MaskedLM", "bloom": "CausalLM"}


def pair(name, **changes):
    stock, _ = save_stock("model", name, HEADS[name], **changes)
    supernet = getattr(ehat, f"SupernetFor{HEADS[name]}").from_pretrained("model")
    return supernet, stock.requires_grad_()


@pytest.mark.parametrize(
    ("name", "changes"), [("mpnet", {}), ("bloom", {"n_head": 6, "hidden_size": 24})]
)
def test_losses_and_gradients_on_every_back_end(family, name, changes):
    supernet, stock = (model.to(family.device) for model in pair(name, **changes))
    ids = torch.randint(5, 200, (2, 21), device=family.device)
    mask = torch.arange(21, device=family.device) < family.tensor([[21], [6]])
    labels = ids.where(mask & (ids % 2 == 0), -100)
    ours, theirs = (
        m(ids, attention_mask=mask, labels=labels, **o).loss
        for m, o in ((supernet, {"output_logits": False}), (stock, {}))
    )
    (ours + theirs).backward()
    assert_close(ours, theirs)
    for key, parameter in supernet.named_parameters():
        assert_close(parameter.grad, stock.get_parameter(key).grad)


@pytest.mark.parametrize("name", HEADS)
def test_far_tokens_and_gaps_in_the_mask(name):
    supernet, stock = pair(name)
    ids, mask = torch.randint(5, 200, (2, 190)), torch.ones(2, 190, dtype=torch.bool)
    mask[1, :3] = mask[1, 20:40] = mask[1, 170:] = False
    assert_close(*(model(ids, attention_mask=mask).logits[mask] for model in (supernet, stock)))


@pytest.mark.parametrize("name", HEADS)
def test_layers_with_heads_of_their_own_export(name):
    supernet, _ = pair(name, num_attention_heads=4) if name == "mpnet" else pair(name, n_head=4)
    subnet, ids = ehat.Subnet(12, [3, 2], [7, 9], head_sizes=[4, 4]), torch.randint(5, 200, (2, 9))
    small = supernet.get_active_subnet(subnet)
    assert sum(x.numel() for x in small.parameters()) == supernet.count_parameters(subnet)
    done = ehat.export("model", "out", subnet=subnet, onnx=True)
    exported = getattr(transformers, done.loader).from_pretrained("out", trust_remote_code=True)
    assert_close(exported(ids).logits, supernet(ids, subnet=subnet).logits)


@pytest.mark.parametrize("beams", [1, 2])
def test_bloom_generates_as_transformers_does(family, beams):
    supernet, stock = (model.to(family.device) for model in pair("bloom"))
    ids = family.tensor([[5, 6, 9, 10], [1, 1, 7, 8]])
    settings = {"max_new_tokens": 4, "min_new_tokens": 4, "num_beams": beams, "pad_token_id": 1}
    assert torch.equal(
        *(model.generate(ids, attention_mask=ids != 1, **settings) for model in (supernet, stock))
    )
