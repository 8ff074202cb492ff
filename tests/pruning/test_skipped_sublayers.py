"""A subnet may lack a layer's attention or its FFN."""

import pytest
import torch
import transformers
from torch import nn

import ehat
import ehat_kernels as ek
from ehat.models.families import FAMILIES, TEXT_MODELS

from ..support.stock import save_stock

IDS = torch.tensor([[2, 7, 9, 11, 3], [2, 8, 6, 3, 0]])
BATCH = {"input_ids": IDS, "attention_mask": (IDS != 0).long()}
SKIPPING = ehat.Subnet(16, [2, 0], [0, 24], [8, 8])


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_it_is_transformers_model_without_those_parts():
    stock, _ = save_stock("model", "bert", "SequenceClassification")
    first, second = stock.bert.encoder.layer
    for part in first.output, second.attention.output:
        part.dense.weight.zero_(), part.dense.bias.zero_()
        part.LayerNorm = nn.Identity()
    model = ehat.SupernetForSequenceClassification.from_pretrained("model")
    for mode in torch.no_grad, torch.enable_grad:
        with mode():
            torch.testing.assert_close(
                model(**BATCH, subnet=SKIPPING).logits, stock(**BATCH).logits
            )


@pytest.mark.parametrize("name", TEXT_MODELS)
def test_its_export_answers_alike_in_transformers_and_in_ehat(name):
    head = "CausalLM" if (is_causal := FAMILIES[name].is_causal) else "TokenClassification"
    save_stock("model", name, head)
    kind = getattr(ehat, f"SupernetFor{head}")
    model = kind.from_pretrained("model")
    subnet = SKIPPING
    if is_causal:
        subnet = ehat.Subnet(16, [2, 2], [0, 24], key_heads=model.full_subnet.key_heads)
    ehat.export("model", "out", subnet=subnet, onnx=name == "distilbert")
    loader, ids = getattr(transformers, f"AutoModelFor{head}"), IDS[:1] + 3
    small = loader.from_pretrained("out", trust_remote_code=True)
    for exported in small, kind.from_pretrained("out"):
        torch.testing.assert_close(exported(ids).logits, model(ids, subnet=subnet).logits)
    if is_causal:
        options = {"max_new_tokens": 4, "do_sample": False}
        assert torch.equal(
            small.generate(ids, **options), model.generate(ids, subnet=subnet, **options)
        )


@pytest.mark.parametrize("is_extracted", [False, True])
def test_every_back_end_gives_the_references_gradient(family, is_extracted):
    save_stock("model", "bert", "SequenceClassification")
    model = ehat.SupernetForSequenceClassification.from_pretrained("model").to(family.device)
    model, subnet = (model.get_active_subnet(SKIPPING), None) if is_extracted else (model, SKIPPING)

    def gradients():
        model.zero_grad()
        model(**BATCH, labels=torch.tensor([0, 1]), subnet=subnet).loss.backward()
        return {name: x.grad for name, x in model.named_parameters() if x.grad is not None}

    got = gradients()
    with ek.use_backend("torch"):
        torch.testing.assert_close(got, gradients(), rtol=1e-4, atol=1e-5)
    assert not any("layer.0.output" in name or "layer.1.attention" in name for name in got)


@pytest.mark.parametrize(
    ("heads", "ffn_sizes", "cause"),
    [([0, 2], [8, 8], "first layer needs"), ([2, 0], [8, 0], "neither heads nor an FFN")],
)
def test_what_cannot_run_is_refused(heads, ffn_sizes, cause):
    with pytest.raises(ehat.SubnetError, match=cause):
        ehat.Subnet(16, heads, ffn_sizes, [8, 8])


def test_a_causal_model_keeps_its_attention():
    save_stock("model", "gpt2", "CausalLM")
    with pytest.raises(ehat.SubnetError, match="a head in each layer"):
        ehat.SupernetForCausalLM.from_pretrained("model")(IDS, subnet=SKIPPING)
