import copy
import json
from types import SimpleNamespace

import pytest
import torch
import transformers
from torch.func import functional_call

import ehat
from bench import baseline
from ehat import InputError, Subnet, SubnetError, SupernetForSequenceClassification as Supernet

from ..support.backends import poison_outside
from ..support.models import NO_DROPOUT, tiny_batch, tiny_config, tiny_model

REGROUPED = Subnet(18, [3, 2], [40, 7])
KEPT = Subnet(24, [3, 1], [10, 20], head_sizes=[6, 6], layers=[0, 2])


def hugging_face_copy(model):
    reference = transformers.BertForSequenceClassification(copy.deepcopy(model.config))
    reference.load_state_dict(model.state_dict())
    return reference.to(model.device).eval()


def grads(model):
    return {name: p.grad for name, p in model.named_parameters()}


@pytest.mark.parametrize(
    "changes", [{}, {"num_labels": 1, "hidden_act": "gelu_new"}, {"num_labels": 3}]
)
def test_the_full_model_equals_hugging_faces(family, changes):
    model, batch = tiny_model(**changes).to(family.device), tiny_batch(device=family.device)
    batch["attention_mask"][0, [0, 1, 4]] = 0  # padding on the left, and a hole
    if model.config.num_labels == 1:
        batch["labels"] = batch["labels"] * 2.5
    reference = hugging_face_copy(model)
    ours, theirs = model(**batch), reference(**batch)
    (ours.loss + theirs.loss).backward()
    torch.testing.assert_close(dict(ours), dict(theirs))
    torch.testing.assert_close(grads(model), grads(reference))


def test_a_real_checkpoint_equals_hugging_faces():
    name = "google/bert_uncased_L-2_H-128_A-2"
    try:
        theirs = transformers.BertForSequenceClassification.from_pretrained(name)
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")
    ours = Supernet.from_pretrained(name, num_labels=2)
    assert 0.01 < ours.classifier.weight.std() < 0.03
    ours.classifier.load_state_dict(theirs.classifier.state_dict())
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    batch = tokenizer(
        ["A cat.", "It rained all day."], ["A kitten.", "Dry."], padding=True, return_tensors="pt"
    )
    torch.testing.assert_close(ours(**batch).logits, theirs(**batch).logits)


@pytest.mark.parametrize("subnet", [REGROUPED, KEPT])
def test_subnets_equal_the_benchmarks_baseline(subnet):
    model, batch = tiny_model(), tiny_batch()
    reference = hugging_face_copy(model)
    ours = model(**batch, subnet=subnet).loss
    theirs = baseline.bert_loss(reference, subnet, **batch)
    (ours + theirs).backward()
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(grads(model), grads(reference))


@pytest.mark.parametrize("autocast", [None, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("subnet", [REGROUPED, KEPT])
def test_training_with_nan_in_every_inactive_weight(kernels, subnet, autocast):
    model, batch = tiny_model().train().to(kernels.device), tiny_batch(device=kernels.device)
    blocks = {name: p.shape for name, p in model.get_active_subnet(subnet).named_parameters()}
    if subnet is KEPT:
        blocks = {name.replace("layer.1", "layer.2"): shape for name, shape in blocks.items()}
    poisoned = {
        name: poison_outside(p.detach(), *blocks.get(name, [0]))
        for name, p in model.named_parameters()
    }

    def logits(**parameters):
        return functional_call(model, parameters, kwargs=batch | {"subnet": subnet}).logits

    kernels.compare(logits, autocast, **poisoned)


@pytest.mark.parametrize("subnet", [REGROUPED, KEPT, Subnet(12, [2, 2], [9, 9])])
def test_an_extracted_subnet_stands_alone(tmp_path, subnet):
    model, batch = tiny_model(), tiny_batch()
    expected = model(**batch, subnet=subnet).logits
    model.get_active_subnet(subnet).save_pretrained(tmp_path)
    alone = Supernet.from_pretrained(tmp_path)
    torch.testing.assert_close(alone(**batch).logits, expected)
    count = sum(p.numel() for p in alone.parameters())
    assert count == model.count_parameters(subnet) == alone.count_parameters()
    assert (tmp_path / "model.safetensors").stat().st_size < 4 * count + 6000


def test_an_extracted_subnet_shares_no_memory():
    model = tiny_model()
    before = copy.deepcopy(model.state_dict())
    for parameter in model.get_active_subnet().parameters():
        torch.nn.init.zeros_(parameter)
    torch.testing.assert_close(model.state_dict(), before)


@pytest.mark.parametrize("subnet", [None, Subnet(12, [2, 2], [9, 9])])
def test_hugging_face_loads_what_has_a_stock_shape(tmp_path, subnet):
    model, batch = tiny_model().get_active_subnet(subnet), tiny_batch()
    model.save_pretrained(tmp_path)
    stock = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path)
    torch.testing.assert_close(stock(**batch).logits, model(**batch).logits)


def test_hugging_face_refuses_what_it_would_misread(tmp_path):
    tiny_model().get_active_subnet(Subnet(24, [4, 2], [40, 40])).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="attention heads"):
        transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path)


def test_a_failed_save_leaves_the_old_files(tmp_path, monkeypatch):
    tiny_model().save_pretrained(tmp_path)
    before = {path.name: path.read_bytes() for path in tmp_path.iterdir()}

    def fill_the_disk(self, folder, **_):
        (folder / "config.json").write_text("{")
        raise OSError("No space left on device")

    monkeypatch.setattr(transformers.PreTrainedModel, "save_pretrained", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        tiny_model(num_labels=3).save_pretrained(tmp_path)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_saving_removes_weights_with_other_shards(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    tiny_model(num_labels=3).save_pretrained(tmp_path, max_shard_size="20KB")
    assert Supernet.from_pretrained(tmp_path, config=tmp_path).classifier.weight.shape == (3, 24)
    tiny_model().save_pretrained(tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {"config.json", "model.safetensors"}


def test_hugging_face_conventions():
    model, batch = tiny_model(), tiny_batch()
    loss, logits = model(**batch, return_dict=False)
    model.resize_token_embeddings(40, mean_resizing=False)
    torch.testing.assert_close(model(**batch).to_tuple(), (loss, logits))
    assert model(torch.tensor([[39]])).logits.shape == (1, 2)
    assert model.count_parameters() == sum(p.numel() for p in model.parameters())
    with pytest.raises(InputError, match="not for regression"):
        tiny_model(problem_type="regression")(**batch)
    with pytest.raises(InputError, match="the label 2 is outside the model's 0 to 1"):
        model(**batch | {"labels": torch.tensor([0, 2, -100])})


def test_counts_for_bert_base():
    with torch.device("meta"):
        model = Supernet(transformers.BertConfig())
    assert model.count_parameters() == 109_483_778
    assert model.count_parameters(ehat.SearchSpace.load("ehat").smallest) == 16_649_114
    assert model.count_parameters() - model.count_parameters(embeddings=False) == 31_036 * 768
    layer = 30 * (4 * 768**2 + 2 * 768 * 3072) + 2 * 30**2 * 768 + 30 * 3 * 768
    assert model.count_flops(length=30) == 2 * (12 * layer + 30 * 768)
    assert model.count_flops(output_layer=True) - model.count_flops() == 2 * 768 * 770


def test_the_default_subnet_and_the_original_config_object():
    model, batch = tiny_model(), tiny_batch()
    full, small = model(**batch).logits, model(**batch, subnet=REGROUPED).logits
    original = SimpleNamespace(
        sample_hidden_size=18,
        sample_num_hidden_layers=2,
        sample_num_attention_heads=[3, 2, 4],
        sample_intermediate_size=[40, 7, 40],
    )
    model.set_sample_config(original)
    assert torch.equal(model(**batch).logits, small)  # and so dropout has stayed off
    model.set_sample_config(None)
    assert torch.equal(model(**batch).logits, full)
    assert not torch.equal(model.train()(**batch).logits, full)


def test_dropout_shrinks_with_the_subnet():
    model = tiny_model(hidden_dropout_prob=0.2, attention_probs_dropout_prob=0.4).train()
    sizes = model.sizes_for(REGROUPED)
    assert (sizes.embedding_dropout, sizes.head_dropout) == pytest.approx((0.15, 0.15))
    assert sizes.layers[1][:6] == pytest.approx((2, 18, 7, 0.4 * 2 / 4, 0.2 * 7 / 40, 0.15))


def test_position_0_and_type_0_get_gradients():
    model = tiny_model(**NO_DROPOUT)
    model(**tiny_batch()).loss.backward()
    tables = model.bert.embeddings
    assert tables.position_embeddings.weight.grad[0].any()
    assert tables.token_type_embeddings.weight.grad.any(1).all()


def test_masks_and_types_are_optional_and_rows_may_be_empty():
    model, ids = tiny_model(), tiny_batch((4, 4))["input_ids"]
    explicit = model(ids, torch.ones_like(ids), torch.zeros_like(ids)).logits
    assert torch.equal(model(ids).logits, explicit)
    assert model(ids, torch.zeros_like(ids)).logits.isfinite().all()
    assert model(ids[:0]).logits.shape == (0, 2)


def test_bad_input_names_the_value_and_the_limit():
    model, ids = tiny_model(), torch.ones(2, 3, dtype=torch.int64)
    with pytest.raises(IndexError, match="id 30 is out of range: the table has 30 rows"):
        model(ids * 30)
    with pytest.raises(InputError, match="18 tokens long, but 1 to 16 fit"):
        model(ids.repeat(1, 6))
    with pytest.raises(InputError, match=r"attention_mask is \[2, 2\] .* input_ids is \[2, 3\]"):
        model(ids, ids[:, :2])
    with pytest.raises(InputError, match=r"labels is \[3\], but the batch has 2"):
        model(ids, labels=ids[0])
    with pytest.raises(SubnetError, match="hidden size is 48, but the supernet's is only 24"):
        model(ids, subnet=Subnet(48, [2], [8]))


def test_checkpoints_that_would_be_misread_are_refused(tmp_path):
    with pytest.raises(InputError, match="model type is 't5'"):
        Supernet(transformers.T5Config())
    with pytest.raises(InputError, match="hidden_act is 'mish'"):
        Supernet(tiny_config(hidden_act="mish"))
    tiny_model().save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"ehat_format_version": 2}))
    with pytest.raises(InputError, match="format version 2"):
        Supernet.from_pretrained(tmp_path)
