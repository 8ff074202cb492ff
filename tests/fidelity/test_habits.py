"""What users of transformers expect of any model: a bare backbone, vectors and positions as inputs,
and LoRA folders."""

import json
from dataclasses import replace
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import ehat
from ehat.models.families import FAMILIES, TEXT_MODELS, WITH_TOKEN_TASKS

from ..support.stock import TEXTS, save_stock

IDS = torch.tensor([[5, 6, 9, 10, 12], [7, 8, 11, 1, 1]])
REAL = IDS != 1
MASK = REAL.long()  # as DeBERTa-v2 needs it


@pytest.mark.parametrize("name", TEXT_MODELS)
def test_a_base_model(name):
    stock, _ = save_stock("model", name, "")
    ours = ehat.SupernetModel.from_pretrained("model")
    got, expected = (m(IDS, attention_mask=MASK, output_hidden_states=True) for m in (ours, stock))
    assert_close(got.last_hidden_state[REAL], expected.last_hidden_state[REAL])
    assert_close(got.pooler_output, expected.get("pooler_output"))
    assert_close([x[REAL] for x in got.hidden_states], [x[REAL] for x in expected.hidden_states])

    subnet = ehat.Subnet(12, [1, 2], [7, 9], head_sizes=[8, 4])
    if FAMILIES[name].keeps_head_size:
        subnet = replace(subnet, head_sizes=[8, 8], key_heads=ours.full_subnet.key_heads)
    ours.get_active_subnet(subnet).save_pretrained("small")
    small = transformers.AutoModel.from_pretrained("small", trust_remote_code=True)
    assert_close(small(IDS, attention_mask=MASK)[0][REAL], ours(IDS, REAL, subnet=subnet)[0][REAL])


@pytest.mark.parametrize(
    ("name", "head"),
    [(name, "SequenceClassification") for name in TEXT_MODELS]
    + [(name, "TokenClassification") for name in WITH_TOKEN_TASKS],
)
def test_inputs_embeds_and_position_ids(name, head):
    stock, _ = save_stock("model", name, head, pad_token_id=1)
    ours = getattr(ehat, f"SupernetFor{head}").from_pretrained("model")
    vectors = torch.randn(2, 5, stock.get_input_embeddings().embedding_dim, requires_grad=True)
    got, expected = (model(inputs_embeds=vectors).logits for model in (ours, stock))
    assert_close(got, expected)
    assert_close(*(torch.autograd.grad(x.square().sum(), vectors) for x in (got, expected)))

    positions = torch.tensor([[9, 3, 4, 2, 30]])
    if name in ("bloom", "deberta-v2"):
        with pytest.raises(ehat.InputError, match="no position_ids"):
            ours(IDS, REAL, position_ids=positions)
    else:
        first = {"input_ids": IDS[:1], "attention_mask": REAL[:1], "position_ids": positions}
        assert_close(ours(**first).logits, stock(**first).logits)


def test_wrong_inputs_are_named():
    save_stock("model", "bert", "")
    model = ehat.SupernetModel.from_pretrained("model")
    for inputs, cause in [
        ({}, "either input_ids or inputs_embeds"),
        ({"input_ids": IDS, "inputs_embeds": torch.ones(2, 5, 16)}, "either"),
        ({"input_ids": IDS, "position_ids": torch.tensor([0, 1, 0, 1, 2])}, "several texts"),
        ({"inputs_embeds": torch.ones(2, 5, 9)}, "9 channels"),
        ({"input_ids": IDS, "position_ids": IDS[:, :3]}, r"position_ids is \[2, 3\]"),
    ]:
        with pytest.raises(ehat.InputError, match=cause):
            model(**inputs)


def save_lora(name, base_head, head, task, **options):
    save_stock("base", name, base_head, pad_token_id=1)
    loader = getattr(transformers, f"AutoModelFor{head}" if head else "AutoModel")
    labels = {"num_labels": 3} if "Classification" in head else {}
    settings = peft.LoraConfig(task_type=task, r=2, lora_alpha=5, **options)
    model = peft.get_peft_model(loader.from_pretrained("base", **labels), settings)
    for parameter in model.parameters():
        if parameter.requires_grad:
            torch.nn.init.normal_(parameter, std=0.3)
    model.save_pretrained("lora")
    return model.eval()


@pytest.mark.parametrize(
    ("name", "base_head", "head", "task", "options"),
    [
        ("bert", "", "SequenceClassification", "SEQ_CLS", {"use_dora": True}),
        ("roberta", "MaskedLM", "TokenClassification", "TOKEN_CLS", {"use_rslora": True}),
        ("gpt2", "CausalLM", "CausalLM", "CAUSAL_LM", {"fan_in_fan_out": True}),
        ("bloom", "CausalLM", "CausalLM", None, {}),
    ],
)
def test_a_lora_folder_loads_merged(name, base_head, head, task, options):
    adapted = save_lora(name, base_head, head, task, **options)
    ours = getattr(ehat, f"SupernetFor{head}").from_pretrained("lora")
    assert_close(ours(IDS[:1]).logits, adapted(input_ids=IDS[:1]).logits)


def test_the_commands_take_a_lora_folder_and_its_task(records, ehat_says):
    adapted = save_lora("bert", "", "SequenceClassification", "SEQ_CLS")
    Path("in.txt").write_text(TEXTS[0])
    batch = transformers.AutoTokenizer.from_pretrained("base")(TEXTS[0], return_tensors="pt")
    expected = adapted(**batch).logits.softmax(1).max().item()
    ehat_says("export lora --output_dir out")
    for folder in "lora", "out":
        (got,) = records(f"predict {folder} --input in.txt")
        assert got["probability"] == pytest.approx(expected, abs=1e-5)


def test_a_lora_that_does_not_fit_is_refused(ehat_says):
    save_lora("bert", "", "SequenceClassification", "SEQ_CLS")
    weights = load_file(file := "lora/adapter_model.safetensors")
    save_file({key.replace("layer.1", "layer.7"): x.clone() for key, x in weights.items()}, file)
    assert "does not fit base" in ehat_says("export lora --output_dir out", 2)

    config = Path("lora/adapter_config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"peft_type": "IA3"}))
    assert "type IA3" in ehat_says("export lora --output_dir out", 2)

    save_lora("bert", "", "", "FEATURE_EXTRACTION")
    assert "lacks classifier" in ehat_says("export lora --task text --output_dir out", 2)


@pytest.mark.parametrize(
    ("head", "changes", "task"),
    [
        ("TokenClassification", {}, "tag"),
        ("SequenceClassification", {}, "text"),
        ("SequenceClassification", {"problem_type": "multi_label_classification"}, "multilabel"),
        ("SequenceClassification", {"num_labels": 1, "sentence_transformers": {}}, "rerank"),
        ("QuestionAnswering", {}, "squad"),
        ("MaskedLM", {}, "mlm"),
    ],
)
def test_a_checkpoint_says_what_its_task_is(ehat_says, head, changes, task):
    save_stock("model", "bert", head, **changes)
    ehat_says("export model --output_dir out")
    assert json.loads(Path("out/run.json").read_text())["task"] == task


def test_a_bare_backbone_does_not(ehat_says):
    save_stock("model", "bert", "")
    assert "give --task" in ehat_says("export model --output_dir out", 2)
