"""Sorting a Llama-style model, refitting a subnet, and learning conversations."""

import json
import random
from pathlib import Path

import pytest
import torch
import transformers

import ehat
from ehat.data.conversations import encode_conversations
from ehat.distillation.divergence import TeacherDivergence
from ehat.pruning.curvature import token_weights
from ehat.pruning.refitting import refitted

from ..support.llamas import IDS, LLAMAS, TEMPLATE, UNEVEN, UNIFORM, save_llama
from ..support.runs import weights_in
from ..support.stock import save_stock, stock_tokenizer

SORT = "sort model --train_file text.txt --max_seq_length 64 --sequences 24 --output_dir sorted"
TALK = [("user", "hi"), ("assistant", "yes?"), ("user", "bye"), ("assistant", "ok")]


@pytest.fixture(autouse=True)
def text():
    rng = random.Random(0)
    Path("text.txt").write_text("".join(rng.choices("abcdefghij klmnop\n", k=3000)))


def gap(model, source, ids=IDS, **options):
    return (model(ids, **options).logits - source(ids).logits).square().mean()


@pytest.mark.parametrize("head", ["tied", "untied", "copied"])
@pytest.mark.parametrize("kind", LLAMAS[1:])
def test_sorting_keeps_the_output_in_transformers(ehat_says, kind, head):
    stock, _ = save_llama(kind, tie_word_embeddings=head != "untied")
    rotates = head != "tied" and kind != "gemma3_text"
    if head == "copied" and not rotates:
        assert "--untie_head is for" in ehat_says(f"{SORT} --untie_head", status=2)
        return
    ehat_says(f"{SORT} --untie_head" if head == "copied" else SORT)
    again = transformers.AutoModelForCausalLM.from_pretrained("sorted")
    torch.testing.assert_close(again(IDS).logits, stock(IDS).logits, rtol=0, atol=1e-4)
    assert again.config.tie_word_embeddings == (head == "tied")
    assert hasattr(again.config, "ehat_rotation") == rotates
    assert len({file.stat().st_mode for file in Path("sorted").glob("[cm]*")}) == 1
    assert sorted(again.config.ehat_layer_order) == [0, 1, 2, 3]


@torch.no_grad()
def test_what_does_nothing_is_sorted_last(ehat_says):
    """So cutting it costs nothing, wherever it stood. The stream lies in an oblique subspace."""
    stock, _ = save_llama()
    plane = torch.linalg.qr(torch.randn(48, 32))[0]
    stock.model.embed_tokens.weight.copy_(stock.model.embed_tokens.weight @ plane @ plane.T * 50)
    for number, layer in enumerate(stock.model.layers):
        out, down = layer.self_attn.o_proj.weight, layer.mlp.down_proj.weight
        out[:, :32] = down[:, 3:19] = 0
        for weight in out, down:
            weight.copy_(plane @ plane.T @ weight * (number != 1))
    stock.save_pretrained("model")
    ehat_says(SORT)
    model = ehat.SupernetForCausalLM.from_pretrained("sorted")
    assert model.config.ehat_layer_order[-1] == 1
    subnet = ehat.Subnet(32, [2] * 3, [24] * 3, [8] * 3, [0, 2, 3], [1] * 3)
    unsorted = ehat.SupernetForCausalLM.from_pretrained("model")
    assert gap(model, stock, subnet=subnet) < 1e-8 < 0.01 < gap(unsorted, stock, subnet=subnet)


@pytest.mark.parametrize("subnet", [UNIFORM, UNEVEN], ids=["uniform", "uneven"])
@pytest.mark.parametrize("kind", ["qwen2", "qwen3"])
def test_refitting_brings_a_subnet_nearer_on_new_text(kind, subnet):
    stock, model = save_llama(kind)
    *fitted, new = torch.randint(20, (9, 8, 32))
    batches = [{"input_ids": x, "attention_mask": torch.ones_like(x), "labels": x} for x in fitted]
    weights = token_weights(model, batches)
    fit, whole = refitted(model, [subnet, model.full_subnet], batches, weights)
    assert gap(fit, stock, new) < 0.6 * gap(model, stock, new, subnet=subnet)
    assert gap(whole, stock, new) < 1e-9


@pytest.mark.parametrize("head", ["SequenceClassification", "TokenClassification", "MaskedLM"])
def test_an_encoder_is_sorted_and_refitted_on_texts_without_labels(ehat_says, head):
    stock, _ = save_stock("model", "bert", head)
    ehat_says(SORT.replace("24", "150"))
    again = getattr(transformers, f"AutoModelFor{head}").from_pretrained("sorted")
    torch.testing.assert_close(again(IDS % 50).logits, stock(IDS % 50).logits, rtol=0, atol=1e-4)
    assert not torch.equal(
        *(x.bert.encoder.layer[0].intermediate.dense.bias for x in (again, stock))
    )
    ehat.Subnet(16, [2, 2], [8, 8]).save("subnet.json")
    said = ehat_says("export sorted --subnet subnet.json --refit 150 --output_dir cut")
    assert "held-out divergence" in said and "stays as it was" not in said


def test_an_export_is_refitted_only_if_that_helps(ehat_says, monkeypatch):
    save_llama()
    ehat_says(SORT)
    UNIFORM.save("subnet.json")
    export = "export sorted --subnet subnet.json --output_dir"
    ehat_says(f"{export} plain")
    for losses, name in ([2.0, 1.0], "better"), ([1.0, 2.0], "worse"):
        monkeypatch.setattr(TeacherDivergence, "__call__", lambda *_, left=losses: left.pop(0))
        said = ehat_says(f"{export} {name} --refit 24")
        files = (Path(folder, "model.safetensors").read_bytes() for folder in ("plain", name))
        assert ("stays as it was" in said) == (len({*files}) == 1) == (name == "worse")
    assert "more text" in ehat_says(f"{export} few --refit 1", 2)


def chat_tokenizer(template=TEMPLATE):
    (tokenizer := stock_tokenizer("llama")).chat_template = template
    return tokenizer


def write_talks(*talks):
    rows = ({"messages": [{"role": role, "content": x} for role, x in talk]} for talk in talks)
    (path := Path("talks.jsonl")).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def learned(example, tokenizer):
    return tokenizer.decode([label for label in example["labels"] if label != -100])


def test_only_answers_and_their_ends_are_learned():
    (example,) = encode_conversations(write_talks(TALK), tokenizer := chat_tokenizer(), 99)
    assert learned(example, tokenizer) == "yes?<|endoftext|>ok<|endoftext|>"
    forgetful = TEMPLATE.replace(
        "m.content", "(m.content if loop.last else m.content.split('>')[-1])"
    )
    talk = [TALK[0], ("assistant", "<think>hm</think>yes?"), *TALK[2:]]
    (example,) = encode_conversations(write_talks(talk), chat_tokenizer(forgetful), 99)
    assert learned(example, tokenizer) == "yes?<|endoftext|>ok<|endoftext|>"
    # As Mistral's does, this moves a text to the last turn. And "d" also occurs in the end token.
    moving = TEMPLATE.replace(
        "m.role + ':'", "m.role + (':!' if loop.last and m.role == 'user' else ':')"
    )
    (example,) = encode_conversations(
        write_talks([TALK[0], ("assistant", "d"), *TALK[2:]]), chat_tokenizer(moving), 99
    )
    assert learned(example, tokenizer) == "d<|endoftext|>ok<|endoftext|>"


def test_a_call_of_a_tool_is_an_answer():
    template = TEMPLATE.replace("m.content", "m.content + ('call' if m.tool_calls else '')")
    talk = [{"role": role, "content": "a"} for role in ("user", "assistant", "tool", "assistant")]
    talk[1] |= {"content": "", "tool_calls": [{"name": "f"}]}
    (path := Path("talks.jsonl")).write_text(json.dumps({"messages": talk}))
    (example,) = encode_conversations(path, tokenizer := chat_tokenizer(template), 99)
    assert learned(example, tokenizer) == "call<|endoftext|>a<|endoftext|>"


@pytest.mark.parametrize(
    ("talk", "template", "length", "cause"),
    [
        (TALK, None, 99, "no chat template"),
        (TALK[:1], TEMPLATE, 99, "line 1 has no message of the assistant"),
        ([("human", "hi")], TEMPLATE, 99, "the role 'human'"),
        ([("assistant", None)], TEMPLATE, 99, "content is no text"),
        (TALK, "{{ raise_exception('roles must alternate') }}", 99, "line 1: roles must"),
        (TALK, TEMPLATE, 9, "raise --max_seq_length"),
    ],
)
def test_bad_conversations_are_refused(talk, template, length, cause):
    with pytest.raises(ehat.InputError, match=cause):
        encode_conversations(write_talks(talk), chat_tokenizer(template), length)


def test_a_chat_model_from_training_to_its_answers(ehat_says, records):
    save_llama(eos_token_id=1)  # which is not the template's
    chat_tokenizer().save_pretrained("model")
    write_talks(*[TALK[:2], TALK[2:]] * 4)
    train = "train --model_name_or_path model --task clm --train_file talks.jsonl --space stock"
    train += " --validation_file talks.jsonl --learning_rate 0.02 --warmup_steps 0 --distill"
    train += " --sampling sandwich --distill_hidden_weight 0 --eval_steps 99"
    for flag in "01":
        ehat_says(f"{train} --max_steps 2 --output_dir {flag} --gradient_checkpointing {flag}")
    torch.testing.assert_close(weights_in(Path("0/clm")), weights_in(Path("1/clm")))
    ehat_says(f"{train} --max_steps 40 --output_dir runs")
    ehat_says("export runs/clm --subnet smallest --output_dir out")
    assert transformers.AutoTokenizer.from_pretrained("out").chat_template == TEMPLATE
    Path("in.txt").write_text("hi\nbye")
    answers = [row["output"] for row in records("generate out --input in.txt --json")]
    assert answers == ["yes?", "ok"]
    assert records("generate out --input in.txt --json --chat 0")[0]["output"] != "yes?"
