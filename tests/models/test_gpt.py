"""GPT-2 and GPT-Neo, against Hugging Face's models."""

import pytest
import torch
import transformers

import ehat
from ehat.pruning.importance import order_by_importance

from ..support.generators import GPT_SUBNETS, padded, sentences, tiny_gpt

gpts = pytest.mark.parametrize("name", ["gpt2", "gpt_neo"])
CLASSIFIER, SPANS = ehat.SupernetForSequenceClassification, ehat.SupernetForQuestionAnswering
STOCK = {
    ehat.SupernetForCausalLM: transformers.AutoModelForCausalLM,
    CLASSIFIER: transformers.AutoModelForSequenceClassification,
    SPANS: transformers.AutoModelForQuestionAnswering,
}


def stock_model(model, folder):
    model.save_pretrained(folder)
    reference, report = STOCK[type(model)].from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return reference.to(model.device)


@gpts
@pytest.mark.parametrize("kind", STOCK)
def test_losses_and_gradients(family, tmp_path, name, kind):
    model = tiny_gpt(name, kind, pad_token_id=0).to(family.device)
    lengths = (9, 9, 9) if kind is SPANS else (9, 2, 6)
    ids, mask = padded(sentences(lengths), 0, device=family.device)
    classes = family.tensor([0, 1, 1])
    labels = {"labels": classes if kind is CLASSIFIER else ids.where(mask != 0, -100)}
    if kind is SPANS:
        labels = {"start_positions": classes, "end_positions": classes + 4}
    reference = stock_model(model, tmp_path)
    ours, theirs = (net(ids, attention_mask=mask, **labels).loss for net in (model, reference))
    (ours + theirs).backward()
    torch.testing.assert_close(ours, theirs)
    for key, parameter in model.named_parameters():
        torch.testing.assert_close(parameter.grad, reference.get_parameter(key).grad)


@gpts
def test_a_uniform_subnet_is_a_stock_model(tmp_path, name):
    model, subnet = tiny_gpt(name), ehat.Subnet(18, [3, 3], [7, 7], layers=[1, 2])
    ids = torch.tensor(sentences([12]))
    expected = stock_model(model.get_active_subnet(subnet), tmp_path)(ids).logits
    torch.testing.assert_close(model(ids, subnet=subnet).logits, expected)


@gpts
@pytest.mark.parametrize("subnet", GPT_SUBNETS)
def test_extracted_subnets(tmp_path, name, subnet):
    model, ids = tiny_gpt(name), torch.tensor(sentences([12]))
    model.get_active_subnet(subnet).save_pretrained(tmp_path)
    small = ehat.SupernetForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(small(ids).logits, model(ids, subnet=subnet).logits)
    assert sum(p.numel() for p in small.parameters()) == model.count_parameters(subnet)


@pytest.mark.parametrize("kind", [ehat.SupernetForCausalLM, CLASSIFIER])
def test_padding_may_be_on_either_side(kind):
    model, losses = tiny_gpt("gpt_neo", kind), []
    for side in "left", "right":
        ids, mask = padded(sentences([9, 2, 6]), 7, side)
        labels = torch.tensor([0, 1, 1]) if kind is CLASSIFIER else ids
        losses.append(model(ids, mask, labels=labels).loss)
    torch.testing.assert_close(*losses)


def test_training_stores_no_logits_unless_asked():
    model, ids = tiny_gpt().train(), torch.tensor(sentences([5]))
    assert model(ids, labels=ids).logits is None
    assert model(ids, labels=ids, output_logits=True).logits.shape == (1, 5, 30)


@gpts
def test_sorting_by_importance_keeps_the_full_model(name):
    model, ids = tiny_gpt(name), torch.tensor(sentences([9, 9]))
    before = model(ids, labels=ids)
    for key, dim, order in order_by_importance(model, [before.loss]).moves:
        parameter = model.get_parameter(key)
        parameter.data = parameter.data.index_select(dim, order)
    torch.testing.assert_close(model(ids).logits, before.logits)
    narrow = ehat.Subnet(24, [2] * 3, [20] * 3, head_sizes=[6] * 3)
    assert not torch.allclose(*(net(ids, subnet=narrow).logits for net in (model, tiny_gpt(name))))


@gpts
def test_new_weights_are_drawn_as_hugging_face_draws_them(name):
    config = tiny_gpt(name, hidden_size=96).config
    stock = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for key, parameter in ehat.SupernetForCausalLM(config).named_parameters():
        moments = (torch.std_mean(x) for x in (parameter, stock.get_parameter(key)))
        torch.testing.assert_close(*moments, rtol=0, atol=0.002)


@pytest.mark.parametrize(
    ("name", "length"), [("distilbert/distilgpt2", 40), ("EleutherAI/gpt-neo-125m", 300)]
)
@torch.no_grad()
def test_real_logits_and_greedy_text(from_the_hub, name, length):
    """GPT-Neo's local window is 256 tokens."""
    text = " ".join(f"On day {n} the ship sailed {n * 7 % 31} miles." for n in range(40))
    tokenizer = transformers.AutoTokenizer.from_pretrained(from_the_hub(name))
    ids = tokenizer(text, return_tensors="pt")["input_ids"][:, :length]
    ours = ehat.SupernetForCausalLM.from_pretrained(name)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(name)
    got, plain = ours(ids).logits, theirs(ids).logits
    expected = theirs.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=20)
    assert ids.size(1) == length and torch.equal(ours.generate(ids, max_new_tokens=20), expected)
    exact = theirs.double()(ids).logits
    assert (got - exact).abs().max() <= 2 * (plain - exact).abs().max()
