"""Lean layers give the answers of transformers' own, whatever is done to the model."""

import copy
import pickle
from unittest.mock import Mock

import peft
import pytest
import torch
import transformers
from torch import nn

import ehat
from ehat.models.checkpoints.export_spec import set_lean
from ehat.models.families import FAMILIES
from ehat.remote_code import modeling_lean

from ..support.stock import TEXTS, save_stock

FREE = ehat.Subnet(64, [2, 0, 1], [0, 96, 40], [32] * 3)


def exported(tmp_path, family="bert", subnet=None):
    """The subnet without and with lean layers, and a padded batch."""
    config = transformers.CONFIG_MAPPING[family]
    sizes = {"hidden_size": 64, "num_hidden_layers": 3}
    sizes = {config.attribute_map.get(key, key): size for key, size in sizes.items()}
    sizes[FAMILIES[family].ffn_size] = 128
    _, tokenizer = save_stock(tmp_path / "source", family, "TokenClassification", **sizes)
    supernet, models = ehat.SupernetForTokenClassification.from_pretrained(tmp_path / "source"), []
    for lean in False, True:
        set_lean(supernet.config, lean)
        (folder := tmp_path / f"lean-{lean}").mkdir()
        (small := supernet.get_active_subnet(subnet)).save_export(folder, torch.float32)
        models.append(small.hf_model(folder))
    return *models, tokenizer(TEXTS[:3], padding=True, return_tensors="pt")


@pytest.fixture
def called_linears():
    calls = []
    with nn.modules.module.register_module_forward_hook(
        lambda module, *_: calls.append(module) if type(module) is nn.Linear else None
    ):
        yield calls


@pytest.fixture(params=["stock", "panels", "onednn"])
def products(request, monkeypatch):
    if request.param == "onednn" and not torch.backends.mkldnn.is_available():
        pytest.skip("this torch has no oneDNN")
    monkeypatch.setattr(modeling_lean, "PANEL_ROWS", 128 * (request.param == "panels"))
    monkeypatch.setattr(modeling_lean, "USES_ONEDNN", request.param == "onednn")


@pytest.mark.parametrize("subnet", [None, FREE], ids=["uncut", "free"])
@pytest.mark.parametrize("family", modeling_lean.MODEL_TYPES)
@torch.no_grad()
def test_they_answer_as_the_stock_layers_do_without_calling_them(
    tmp_path, products, called_linears, family, subnet
):
    stock, lean, batch = exported(tmp_path, family, subnet)
    for inputs in batch, {key: x[2:] for key, x in batch.items()}:
        for attention in "sdpa", "eager":
            wanted = stock(**inputs).logits
            lean.set_attn_implementation(attention)
            called_linears.clear()
            torch.testing.assert_close(lean(**inputs).logits, wanted)
            assert {*called_linears} <= {lean.classifier, *lean.base_model.children()}


@torch.no_grad()
def test_texts_of_every_length_need_few_shapes_of_product(tmp_path, products):
    stock, lean, _ = exported(tmp_path, subnet=FREE)
    for length in range(1, 20):
        ids = torch.randint(5, 10, (3, length), generator=torch.Generator().manual_seed(length))
        torch.testing.assert_close(lean(ids).logits, stock(ids).logits)
    counts = {n: len(modeling_lean._padded(torch.zeros(n, 1))) for n in range(1, 513)}
    assert len({*counts.values()}) == 24
    assert all(n <= count <= max(n + 3, 1.25 * n) for n, count in counts.items())


def up(model):
    return model.bert.encoder.layer[1].intermediate.dense


def with_adapter(model):
    config = peft.LoraConfig(target_modules=["query"], init_lora_weights=False)
    peft.inject_adapter_in_model(config, model).eval()


def narrow(model):
    down = model.bert.encoder.layer[1].output.dense.weight
    for weight, dim in (up(model).weight, 0), (up(model).bias, 0), (down, 1):
        weight.data = weight.data.narrow(dim, 0, 48)


def fused_update(model):
    up(model).weight.grad = torch.randn_like(up(model).weight)
    torch.optim.AdamW([up(model).weight], 0.1, fused=True).step()


CHANGES = {
    "in place": lambda model: up(model).weight.data.mul_(2),
    "one number": lambda model: up(model).weight.data[5, 7].fill_(9),
    "numpy": lambda model: up(model).weight.detach().numpy().fill(0.1),
    "optimizer": fused_update,
    "new data": lambda model: setattr(up(model).weight, "data", 2 * up(model).weight.data),
    "new weight": lambda model: setattr(up(model), "bias", nn.Parameter(up(model).bias + 1)),
    "no bias": lambda model: setattr(up(model), "bias", None),
    "transposed": lambda model: setattr(up(model).weight, "data", torch.randn(64, 128).T),
    "sliced": narrow,
    "hook": lambda model: up(model).register_forward_hook(lambda _, __, y: 2 * y),
    "pre-hook": lambda model: up(model).register_forward_pre_hook(lambda _, x: 2 * x[0]),
    "patch": lambda model: setattr(up(model), "forward", lambda x: x.repeat(1, 1, 2)),
    "dropout": lambda model: model.bert.encoder.layer[1].output.dropout.train(),
    "adapter": with_adapter,
    "dtype": lambda model: model.bfloat16(),
    "training": lambda model: model.train(),
}


@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_they_follow_changes_to_the_model(tmp_path, products, change):
    *models, batch = exported(tmp_path)
    answers = []
    for model in models:
        before = model(**batch).logits
        torch.manual_seed(0)
        CHANGES[change](model)
        answers.append(model(**batch).logits)
        assert not torch.allclose(answers[-1].float(), before, atol=1e-4)
    torch.testing.assert_close(*answers)


@pytest.mark.parametrize("products", ["onednn"], indirect=True)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_matrix_is_packed_once_for_each_change(tmp_path, monkeypatch, products, mode):
    _, lean, batch = exported(tmp_path)
    pack = Mock(wraps=torch.ops.mkldnn._reorder_linear_weight)
    monkeypatch.setattr(torch.ops.mkldnn, "_reorder_linear_weight", pack)
    for packed in 3 * 6, 4 * 6:
        with mode():
            lean(**batch), lean(**batch)
        assert pack.call_count == packed
        up(lean).weight.data.mul_(2)


@pytest.mark.parametrize("other", ["numpy", "model"])
@torch.no_grad()
def test_they_follow_a_write_to_memory_that_something_else_shares(tmp_path, products, other):
    stock, lean, batch = exported(tmp_path)
    twin = copy.deepcopy(lean)
    up(twin).weight = up(lean).weight
    shared = up(lean).weight.detach().numpy() if other == "numpy" else up(twin).weight.data
    lean(**batch)
    shared *= 2
    up(stock).weight *= 2
    for model in twin, lean:
        torch.testing.assert_close(model(**batch).logits, stock(**batch).logits)


def test_gradients_attentions_and_autocast_are_the_stock_layers(tmp_path):
    *models, batch = exported(tmp_path)
    found = []
    for model in models:
        model(**batch).logits.sum().backward()
        with torch.no_grad(), torch.autocast("cpu"):
            halved = model(**batch).logits
        model.set_attn_implementation("eager")
        with torch.no_grad():
            out = model(**batch, output_attentions=True, output_hidden_states=True)
        found.append([up(model).weight.grad, halved, *out.attentions, *out.hidden_states])
    assert len(found[1]) == 9
    torch.testing.assert_close(*found, atol=0, rtol=0)


@torch.no_grad()
def test_a_call_may_ask_for_causal_attention(tmp_path):
    stock, lean, batch = exported(tmp_path)
    ids = batch["input_ids"][2:]
    wanted = stock(ids, is_causal=True).logits
    assert not torch.allclose(wanted, stock(ids).logits)
    torch.testing.assert_close(lean(ids, is_causal=True).logits, wanted)
    decoders = (type(x).from_pretrained(x.name_or_path, is_decoder=True) for x in (stock, lean))
    torch.testing.assert_close(*(model(ids).logits for model in decoders))


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@torch.no_grad()
def test_a_copy_is_lean_on_weights_of_its_own(tmp_path, called_linears, copied):
    stock, lean, batch = exported(tmp_path, subnet=FREE)
    before = lean(**batch).logits
    original, lean.bert.encoder.layer = (layers := lean.bert.encoder.layer), copied(layers)
    for model in stock, lean:
        up(model).weight.mul_(2)
    wanted = stock(**batch).logits
    called_linears.clear()
    torch.testing.assert_close(lean(**batch).logits, wanted)
    lean.bert.encoder.layer = original
    assert called_linears == [lean.classifier] and lean(**batch).logits.equal(before)
