"""The task heads and RoBERTa, against Hugging Face's models."""

import copy
import os

import pytest
import torch
import transformers

import ehat
from ehat import InputError, Subnet

from ..support.models import HEADS, tiny_batch, tiny_model

STOCK = {
    "classes": transformers.AutoModelForSequenceClassification,
    "spans": transformers.AutoModelForQuestionAnswering,
    "mlm": transformers.AutoModelForMaskedLM,
}


def batch_for(head, lengths=(7, 2, 5), device="cpu"):
    batch = tiny_batch(lengths, device)
    labels, mask = batch.pop("labels"), batch["attention_mask"]
    masked = batch["input_ids"].roll(1, 1).where((batch["input_ids"] % 3 == 0) & (mask != 0), -100)
    by_head = {
        "classes": {"labels": labels},
        "both": {"labels": torch.stack([labels, labels * 2.5], 1)},
        "spans": {"start_positions": labels, "end_positions": mask.sum(1) - 1 + 99 * labels},
        "mlm": {"labels": masked},
    }
    return batch | by_head[head]


def stock_model(model, head, folder):
    model.save_pretrained(folder)
    reference, report = STOCK[head].from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return reference.to(model.device)


@pytest.mark.parametrize("head", STOCK)
@pytest.mark.parametrize("name", ["bert", "roberta", "distilbert", "mpnet"])
def test_losses_and_gradients(family, tmp_path, name, head):
    model = tiny_model(HEADS[head], family=name).to(family.device)
    # Hugging Face lets padding into the softmax over answer positions.
    batch = batch_for(head, (6, 6, 6) if head == "spans" else (7, 2, 5), family.device)
    reference = stock_model(model, head, tmp_path)
    ours, theirs = model(**batch).loss, reference(**batch).loss
    (ours + theirs).backward()
    torch.testing.assert_close(ours, theirs)
    for key, parameter in model.named_parameters():
        torch.testing.assert_close(parameter.grad, reference.get_parameter(key).grad)


@pytest.mark.parametrize("head", ["spans", "mlm"])
@pytest.mark.parametrize("name", ["bert", "xlm-roberta", "distilbert"])
def test_logits_of_real_tokens_and_loading_a_stock_checkpoint(tmp_path, name, head):
    reference = stock_model(tiny_model(HEADS[head], family=name), head, tmp_path / "ours")
    reference.save_pretrained(tmp_path / "stock")
    batch = tiny_batch()
    del batch["labels"]
    ours, theirs = HEADS[head].from_pretrained(tmp_path / "stock")(**batch), reference(**batch)
    real = batch["attention_mask"] != 0
    for key in theirs:
        torch.testing.assert_close(ours[key][real], theirs[key][real])


def test_an_answer_s_loss_does_not_depend_on_padding():
    model, batch = tiny_model(HEADS["spans"]), batch_for("spans", (2, 7))
    batch["end_positions"] = torch.tensor([1, 6])
    alone = {key: value[:1, :2] if value.dim() == 2 else value[:1] for key, value in batch.items()}
    torch.testing.assert_close(model(**batch, num_examples=1).loss, model(**alone).loss)


def test_two_heads_add_their_losses():
    batch = batch_for("both")
    out, (classes, values) = tiny_model(HEADS["both"])(**batch), batch["labels"].T
    expected = torch.nn.functional.cross_entropy(out.logits[:, :2], classes.long())
    torch.testing.assert_close(out.loss, expected + (out.logits[:, 2] - values).square().mean())


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("name", ["bert", "roberta", "distilbert", "mpnet"])
def test_extracted_subnets(tmp_path, name, head):
    model, batch = tiny_model(HEADS[head], family=name), batch_for(head)
    subnet = Subnet(18, [3, 2], [40, 7], layers=[0, 2])
    model.get_active_subnet(subnet).save_pretrained(tmp_path)
    small = HEADS[head].from_pretrained(tmp_path)
    torch.testing.assert_close(small(**batch).loss, model(**batch, subnet=subnet).loss)
    assert sum(p.numel() for p in small.parameters()) == model.count_parameters(subnet)


def test_roberta_s_positions_shorten_its_input():
    model = tiny_model(family="roberta")
    assert model(torch.full((1, 14), 5)).logits.isfinite().all()
    with pytest.raises(InputError, match="15 tokens long, but 1 to 14 fit"):
        model(torch.full((1, 15), 5))


def test_a_masked_lm_s_vocabulary_grows(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    model = ehat.SupernetForMaskedLM.from_pretrained(tmp_path)
    model.resize_token_embeddings(40, mean_resizing=False)
    assert model(torch.tensor([[39]])).logits.shape == (1, 1, 40)
    assert not model.cls["predictions"].bias.any()
    with pytest.raises(InputError, match="tie_word_embeddings"):
        tiny_model(ehat.SupernetForMaskedLM, tie_word_embeddings=False)


def test_a_real_distilbert(from_the_hub):
    name = from_the_hub("distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    texts = ["A gorgeous, witty, seductive movie.", "Dull.", "It never quite earns its ending."]
    batch = transformers.AutoTokenizer.from_pretrained(name)(
        texts, padding=True, return_tensors="pt"
    )
    ours, theirs = (
        kind.from_pretrained(name)(**batch).logits for kind in (HEADS["classes"], STOCK["classes"])
    )
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4)


def test_a_real_masked_lm(small_bert):
    batch = transformers.AutoTokenizer.from_pretrained(small_bert)(
        "It is [MASK].", return_tensors="pt"
    )
    ours, theirs = (
        kind.from_pretrained(small_bert)(**batch).logits for kind in (HEADS["mlm"], STOCK["mlm"])
    )
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4)


@pytest.mark.parametrize("with_config", [False, True])
def test_the_original_scripts_checkpoint(tmp_path, with_config):
    model = tiny_model(hidden_size=128, num_attention_heads=4 if with_config else 2, num_labels=3)
    weights = model.state_dict() | {"bert.embeddings.position_ids": torch.arange(16)[None]}
    torch.save(weights, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=with_config)
    if with_config:
        config = copy.deepcopy(model.config)
        config.sample_hidden_size, config.sample_num_attention_heads = 64, [2, 2]
        config.save_pretrained(tmp_path)
    loaded = HEADS["classes"].from_pretrained(tmp_path)
    assert torch.equal(loaded(**tiny_batch()).logits, model(**tiny_batch()).logits)


def test_pickled_code_is_never_run(tmp_path):
    class Program:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"weight": Program()}, file := tmp_path / "pytorch_model.bin")
    for content in file.read_bytes(), file.read_bytes()[:200], b"", b"hello":
        file.write_bytes(content)
        with pytest.raises(InputError, match="damaged, or holds more than tensors"):
            HEADS["classes"].from_pretrained(file)
    assert not (tmp_path / "ran").exists()
