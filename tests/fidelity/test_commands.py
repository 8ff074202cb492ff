"""For a checkpoint that eHAT accepts, its commands and a full-size export give what transformers
gives. Any other is refused by name."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import ehat
from ehat.models.families import DECODERS, ENCODERS, WITH_TOKEN_TASKS

from ..support.stock import TEXTS, save_stock

TEXT = "--task text --text_columns text"
BACKWARDS = {"id2label": {0: "positive", 1: "negative"}}
LONG = "a long text " * 14  # more than the 128 tokens that a run keeps by default


def pipeline(task, folder, **options):
    return transformers.pipeline(task, str(folder), device="cpu", **options)


def write_table(path, texts, labels):
    rows = (json.dumps({"text": t, "label": x}) for t, x in zip(texts, labels, strict=True))
    Path(path).write_text("\n".join(rows))


def classifies_alike(model, tokenizer, records, ehat_says):
    texts, names = [text.strip() for text in (*TEXTS, LONG)], model.config.id2label
    expected = pipeline("text-classification", "model")(texts)
    write_table("rows.jsonl", texts, [row["label"] if len(names) > 1 else 0.5 for row in expected])
    key = "value" if model.config.problem_type == "regression" else "probability"
    got = records(f"predict model {TEXT} --input rows.jsonl")
    assert [row[key] for row in got] == pytest.approx([row["score"] for row in expected], abs=1e-5)
    if key == "probability":
        assert [row["label"] for row in got] == [row["label"] for row in expected]
    (scores,) = records(f"eval model {TEXT} --validation_file rows.jsonl")
    labels = [[*names.values()].index(x["label"]) if len(names) > 1 else 0.5 for x in expected]
    ehat_says(f"export model {TEXT} --output_dir out")
    exported = pipeline("text-classification", "out", trust_remote_code=True)
    assert exported.model.config.id2label == names
    pad = model.config.pad_token_id  # an ordinary token cannot pad a batch, in the source either
    size = 3 if pad is None or pad in tokenizer.all_special_ids else 1
    assert exported(texts, batch_size=size) == [pytest.approx(row, abs=1e-5) for row in expected]
    losses = [
        model(**tokenizer(text, return_tensors="pt"), labels=torch.tensor([label])).loss
        for text, label in zip(texts, labels, strict=True)
    ]
    assert scores["loss"] == pytest.approx(torch.stack(losses).mean().item(), abs=1e-5)


def exports_alike(model, batch, task, ehat_says):
    ehat_says(f"export model --task {task} --output_dir out")
    got = type(model).from_pretrained("out")(**batch)
    for name, expected in model(**batch).items():
        if name.endswith("logits"):
            torch.testing.assert_close(got[name], expected)


def answers_alike(model, tokenizer, records, ehat_says):
    question, context = "what", "the ship sailed on"
    batch = tokenizer(question, context, return_tensors="pt", return_offsets_mapping=True)
    spans, out = batch.pop("offset_mapping")[0], model(**batch)
    inside = [place for place, part in enumerate(batch.sequence_ids()) if part == 1]
    pairs = [(start, end) for start in inside for end in inside if start <= end]
    start, end = max(pairs, key=lambda p: out.start_logits[0, p[0]] + out.end_logits[0, p[1]])
    Path("rows.csv").write_text(f"question,context\n{question},{context}")
    (got,) = records("predict model --task squad --max_seq_length 99 --input rows.csv")
    assert got["answer"] == context[spans[start, 0] : spans[end, 1]].strip()
    exports_alike(model, batch, "squad", ehat_says)


def fills_alike(model, tokenizer, records, ehat_says):
    Path("in.txt").write_text(text := f"a fine {tokenizer.mask_token}, and on")
    (got,) = records("predict model --task mlm --input in.txt")
    assert got["fills"] == [pipeline("fill-mask", "model")(text)[0]["token_str"].strip()]
    exports_alike(model, tokenizer(text, return_tensors="pt"), "mlm", ehat_says)


def continues_alike(model, tokenizer, records, ehat_says, flags="--max_new_tokens 9"):
    Path("in.txt").write_text("\n".join(TEXTS[:3]))
    batches = [tokenizer(text, return_tensors="pt") for text in TEXTS[:3]]
    settings = {"max_new_tokens": 9} if flags else {}
    new = [model.generate(**x, **settings)[0, x["input_ids"].size(1) :] for x in batches]
    got = records(f"generate model --input in.txt --json {flags}")
    assert [row["output"] for row in got] == tokenizer.batch_decode(new, skip_special_tokens=True)
    exports_alike(model, batches[0], "clm", ehat_says)
    again = type(model).from_pretrained("out").generate(**batches[0], **settings)
    assert torch.equal(again[0, -len(new[0]) :], new[0])
    Path("in.txt").write_text(TEXTS[0])
    (scores,) = records("eval model --validation_file in.txt")
    expected = model(**batches[0], labels=batches[0]["input_ids"]).loss.item()
    assert scores["loss"] == pytest.approx(expected, abs=1e-5)


HEADS = {
    "SequenceClassification": classifies_alike,
    "QuestionAnswering": answers_alike,
    "MaskedLM": fills_alike,
    "CausalLM": continues_alike,
}
CASES = [
    *((family, "SequenceClassification", BACKWARDS) for family in ENCODERS + DECODERS),
    *((family, "QuestionAnswering", {}) for family in WITH_TOKEN_TASKS),
    *((family, "MaskedLM", {}) for family in ENCODERS),
    *((family, "CausalLM", {}) for family in DECODERS),
    *((family, "SequenceClassification", {"pad_token_id": 0}) for family in DECODERS),
    ("gpt2", "SequenceClassification", {"pad_token_id": 1, "num_labels": 3}),
    ("modernbert", "SequenceClassification", {"classifier_pooling": "mean"}),
    ("llama", "CausalLM", {"tie_word_embeddings": True}),
    ("bert", "SequenceClassification", {"num_labels": 1}),
    ("roberta", "SequenceClassification", {"num_labels": 1, "problem_type": "regression"}),
    ("bert", "SequenceClassification", {"output_hidden_states": True, "dtype": "bfloat16"}),
]


@pytest.mark.parametrize(("family", "head", "changes"), CASES)
def test_every_family_and_head_gives_what_transformers_gives(
    records, ehat_says, family, head, changes
):
    model, tokenizer = save_stock("model", family, head, **changes)
    model.save_pretrained("model")  # in float32, which the commands compute in
    HEADS[head](model, tokenizer, records, ehat_says)


@pytest.mark.parametrize(
    "settings",
    [
        {"max_new_tokens": 7, "min_new_tokens": 3, "eos_token_id": list(range(40, 200))},
        {"max_length": 30},
        {"max_new_tokens": 9, "repetition_penalty": 1.5},
        {"max_new_tokens": 6, "repetition_penalty": 1.5, "num_beams": 3, "early_stopping": True},
        {"max_new_tokens": 6, "num_beams": 3, "early_stopping": True},
        {"max_new_tokens": 9, "num_beams": 2, "no_repeat_ngram_size": 2},
        {"max_new_tokens": 6, "do_sample": True, "top_k": 1, "temperature": 0.5},
    ],
)
def test_the_generation_config_is_followed_and_exported(records, ehat_says, settings):
    model, tokenizer = save_stock("model", "gpt2", "CausalLM")
    model.generation_config.update(**settings)
    model.save_pretrained("model")
    continues_alike(model, tokenizer, records, ehat_says, flags="")
    ehat_says(
        "train --task clm --model_name_or_path model --train_file in.txt "
        "--validation_file in.txt --max_steps 1 --space full"
    )
    stored = json.loads(Path("checkpoints/clm/best/generation_config.json").read_text())
    assert settings.items() <= stored.items()


@pytest.mark.parametrize("key", ["typical_p", "encoder_no_repeat_ngram_size"])
def test_a_generation_config_that_cannot_be_followed_is_refused(ehat_says, key):
    save_stock("model", "gpt2", "CausalLM")
    Path("model/generation_config.json").write_text(json.dumps({key: 2}))
    Path("in.txt").write_text("a")
    assert key in ehat_says("generate model --input in.txt", 2)
    Path("in.txt").write_text("a b c")
    ehat_says("eval model --validation_file in.txt")


def test_a_gpt_classifier_is_not_taken_for_a_language_model(ehat_says):
    save_stock("model", "gpt2", "SequenceClassification")
    assert "AutoModelForSequenceClassification" in ehat_says("export model --output_dir out")


@pytest.mark.parametrize(
    ("head", "task"), [("SequenceClassification", "text"), ("CausalLM", "clm")]
)
def test_an_ordinary_token_that_is_the_pad_id_stays_ordinary(ehat_says, head, task):
    _, tokenizer = save_stock("model", "gpt2", head, pad_token_id=2)
    ehat_says(f"export model --task {task} --output_dir out")
    exported = transformers.AutoTokenizer.from_pretrained("out")
    assert exported.decode([2], skip_special_tokens=True) == tokenizer.decode([2]) == "!"


@pytest.mark.parametrize(
    ("head", "changes", "cause"),
    [
        ("TokenClassification", {}, "BertForTokenClassification"),
        ("MultipleChoice", {"num_labels": 1}, "BertForMultipleChoice"),
        ("SequenceClassification", {"problem_type": "multi_label_classification"}, "multi-label"),
        ("SequenceClassification", {"problem_type": "regression"}, "regression of 2 values"),
        ("SequenceClassification", {"id2label": {1: "a", 2: "b"}}, "count from 0"),
    ],
)
def test_another_kind_of_head_is_refused_by_name(ehat_says, head, changes, cause):
    save_stock("model", "bert", head, **changes)
    if "Sequence" not in head:  # with a pooler, as older releases stored one
        weights = load_file("model/model.safetensors")
        pooler = {"weight": torch.eye(16), "bias": torch.zeros(16)}
        weights |= {f"bert.pooler.dense.{name}": x for name, x in pooler.items()}
        save_file(weights, "model/model.safetensors", {"format": "pt"})
    assert cause in ehat_says("export model --task text --output_dir out", 2)


@pytest.mark.parametrize(
    ("family", "head", "key", "source"),
    [
        ("gpt2", "CausalLM", "lm_head.weight", "transformer.wte.weight"),
        ("bert", "MaskedLM", "cls.predictions.decoder.bias", "cls.predictions.bias"),
        (
            "roberta",
            "MaskedLM",
            "lm_head.decoder.weight",
            "roberta.embeddings.word_embeddings.weight",
        ),
    ],
)
@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
def test_a_stored_output_layer_must_be_the_tied_one(family, head, key, source, file):
    save_stock("model", family, head)
    weights, kind = load_file("model/model.safetensors"), getattr(ehat, f"SupernetFor{head}")
    weights = {name: x.clone() for name, x in weights.items()}
    Path("model/model.safetensors").unlink()
    save = torch.save if file.endswith(".bin") else save_file
    save(weights | {key: weights[source].clone()}, f"model/{file}")
    kind.from_pretrained("model")
    save(weights | {key: weights[source] + 1}, f"model/{file}")
    with pytest.raises(ehat.InputError, match=f"stores a {key} of its own"):
        kind.from_pretrained("model")


def test_an_adapters_tensors_and_folder_are_refused(ehat_says):
    save_stock("model", "bert", "SequenceClassification")
    key = "bert.encoder.layer.1.attention.self.query.lora_A.weight"
    weights = load_file("model/model.safetensors") | {key: torch.ones(2, 16)}
    save_file(weights, "model/model.safetensors", {"format": "pt"})
    assert key in ehat_says("export model --task text --output_dir out", 2)
    Path("model/adapter_config.json").write_text("{}")
    assert "PEFT adapter" in ehat_says("export model --task text --output_dir out", 2)
