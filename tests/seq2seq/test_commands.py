"""The commands on encoder-decoders, with scores from the libraries that users would take."""

import csv
import json
import os
from pathlib import Path

import pytest
import sacrebleu
import torch
import transformers
from rouge_score.rouge_scorer import RougeScorer
from sklearn.metrics import f1_score

import ehat
from ehat import InputError, RunOptions, Target
from ehat.evaluation.text_metrics import text_score

from ..export.test_consumers import consumers
from ..support.seq2seq import FREE, save_source, texts, tiny_tokenizer

SOURCES = texts(60)
TARGETS = [text[::-1] for text in SOURCES]


def write_table(name, **columns):
    with Path(name).open("w", newline="") as file:
        csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])
    return name


def write_lines(name, lines):
    Path(name).write_text("".join(f"{line}\n" for line in lines))
    return name


def written_by_transformers(folder, sources, **settings):
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder, trust_remote_code=True)
    batch = tiny_tokenizer()(sources, padding=True, return_tensors="pt")
    ids = model.generate(**batch, **settings)
    return tiny_tokenizer().batch_decode(ids, skip_special_tokens=True)


def with_short_texts(kind, folder="model"):
    stock = save_source(kind, folder)
    stock.generation_config.update(max_length=8, _from_model_config=False)
    stock.generation_config.save_pretrained(folder)
    return folder


def test_a_table_and_parallel_files_get_the_libraries_scores():
    with_short_texts("t5")
    theirs = written_by_transformers("model", [f"a b {text}" for text in SOURCES])
    references = [f"{text[:7]} c" for text in theirs]
    rouge = map(RougeScorer(["rougeL"]).score, references, theirs)
    expected = {
        "bleu": sacrebleu.corpus_bleu(theirs, [references]).score,
        "chrf": sacrebleu.corpus_chrf(theirs, [references]).score,
        "rouge_l": 100 * sum(score["rougeL"].fmeasure for score in rouge) / len(theirs),
    }
    write_lines("val.en", SOURCES), write_lines("val.de", references)
    languages = {"source_lang": "en", "target_lang": "de"}
    for data in [
        {"validation_file": write_table("a.csv", article=SOURCES, highlights=references)},
        {"validation_file": write_table("b.csv", de=references, en=SOURCES), **languages},
        {"data_dir": ".", **languages},
    ]:
        scores = ehat.evaluate("model", RunOptions(prefix="a b ", **data))[0].scores
        assert {key: scores[key] for key in expected} == pytest.approx(expected)
    assert expected["bleu"] > 10


def test_rouge_reads_other_scripts():
    assert text_score(
        "rouge_l", ["кот спит", "東京へ"], ["кот ест", "東京に"]
    ).value == pytest.approx(100 * (1 / 2 + 2 / 3) / 2)


def test_wrong_files_are_named():
    with_short_texts("bart")
    long = write_table("long.csv", source=["a", "b"], target=["a", "a " * 50])
    with pytest.raises(InputError, match=r"long\.csv, line 3: the target has 51 tokens"):
        ehat.evaluate("model", RunOptions(validation_file=long))
    half = write_table("half.csv", source=["a", ""], target=["a", "b"])
    with pytest.raises(InputError, match=r"half\.csv, line 3: the source is blank"):
        ehat.evaluate("model", RunOptions(validation_file=half))
    write_lines("val.en", SOURCES), write_lines("val.de", TARGETS[:-1])
    with pytest.raises(InputError, match="line 60 is blank or missing"):
        ehat.evaluate("model", RunOptions(data_dir=".", source_lang="en", target_lang="de"))


@pytest.mark.parametrize("kind", ["flan", "marian"])
def test_train_search_export_and_generate(kind, ehat_says, clock):
    with_short_texts(kind)
    write_table("pairs.csv", source=SOURCES, target=TARGETS), write_lines("in.txt", SOURCES[:5])
    said = ehat_says(
        "train --model_name_or_path model --train_file pairs.csv --max_steps 3 --prefix 'a b ' "
        "--output_dir run"
    )
    assert "--sampling sandwich" in said
    budget = "--evo_iter 0 --population_size 4 --parent_size 2 --fitness chrf"
    ehat_says(f"search run/seq2seq --max_parameters 25000 {budget} --output_dir search")
    ehat_says("export run/seq2seq --subnet search/best.json --output_dir small")
    ehat_says("generate small --input in.txt --output out.txt")
    theirs = written_by_transformers("small", [f"a b {text}" for text in SOURCES[:5]])
    assert Path("out.txt").read_text().splitlines() == theirs


@pytest.mark.skipif(not os.environ.get("EHAT_OLD_TRANSFORMERS"), reason="make test installs 4.57")
def test_exports_are_served_by_both_versions_and_by_optimum():
    jobs, expected = [], []
    write_lines("texts.txt", SOURCES[:3])
    for kind in "t5", "flan", "bart", "marian":
        model = ehat.SupernetForSeq2SeqLM.from_pretrained(with_short_texts(kind, kind))
        batch = tiny_tokenizer()(SOURCES[:3], padding=True, return_tensors="pt")
        for name, subnet in ("stock", model.full_subnet.only_layers([1], [0, 2])), ("free", FREE):
            has_onnx = (kind, name) in {("t5", "free"), ("bart", "stock")}
            ehat.export(kind, folder := f"{kind}-{name}", subnet=subnet, onnx=has_onnx)
            ids = model.generate(**batch, subnet=subnet, num_beams=2)
            for backend in ["torch", "onnx"][: 1 + has_onnx]:
                jobs.append([folder, "seq2seq", backend])
                expected.append(tiny_tokenizer().batch_decode(ids, skip_special_tokens=True))
    Path("jobs.json").write_text(json.dumps(jobs))
    consumers(True, "serve", "jobs.json")
    assert json.loads(Path("jobs.json.answers").read_text()) == expected


@pytest.mark.parametrize(("kind", "any_shape"), [("t5", False), ("marian", True)])
def test_compress_needs_only_sources(kind, any_shape, clock):
    with_short_texts(kind)
    data, references = write_lines("in.en", texts(200)), written_by_transformers("model", SOURCES)
    test = write_table("test.csv", source=SOURCES, target=references)
    target, options = Target(speedup=1.5, any_shape=any_shape), RunOptions(validation_file=test)
    result = ehat.compress("model", data, "out", target, options, minutes=1)
    assert result.speedup >= 1.5 and result.needs_remote_code == any_shape
    ours = written_by_transformers(result.path, SOURCES)
    assert (result.metric, result.source_score) == ("BLEU", pytest.approx(100))
    assert result.score == pytest.approx(sacrebleu.corpus_bleu(ours, [references]).score)
    faster = Target(speedup=2, any_shape=any_shape)
    assert ehat.compress("model", data, "out", faster, options, minutes=1).speedup >= 2


def test_the_stack_that_costs_more_loses_more(clock):
    def slow(stack):
        clock.latency = lambda subnet: (
            1
            + sum(
                (20 if place.stack == stack else 1) * (1 + count / 400)
                for place, count in subnet.units().items()
            )
        )
        result = ehat.compress("model", "in.txt", f"{stack}", Target(speedup=1.4), minutes=0.01)
        assert result.metric == "chrF against the source"
        encoder, decoder = (len(layers) for layers in result.subnet.stack_units())
        return encoder, decoder

    with_short_texts("bart"), write_lines("in.txt", texts(60))
    assert slow(stack=0)[0] == 2 and slow(stack=1) == (3, 2)


def test_a_zero_shot_classifier_is_scored_on_its_candidate_labels(clock):
    names = dict(enumerate(["contradiction", "entailment", "neutral"]))
    save_source(
        "bart",
        "model",
        "SequenceClassification",
        id2label=names,
        label2id={x: n for n, x in names.items()},
    )
    labels, tested = ["a", "b c", "d"], [*dict.fromkeys(texts(25, seed=3))]
    zero_shot = {"candidate_labels": labels, "hypothesis_template": "x {} y"}
    options = RunOptions(validation_file=write_lines("test.txt", tested), **zero_shot)
    data, target = write_lines("in.txt", SOURCES), Target(speedup=2, any_shape=True)
    result = ehat.compress("model", data, "out", target, options, minutes=1)

    def best_labels(folder):
        classify = transformers.pipeline("zero-shot-classification", folder, trust_remote_code=True)
        return [answer["labels"][0] for answer in classify(tested, **zero_shot)]

    with torch.no_grad():
        agreement = f1_score(best_labels("model"), best_labels(str(result.path)), average="macro")
    assert result.score == pytest.approx(agreement) and "on 25 examples" in result.summary
    save_source("bart", "unnamed", "SequenceClassification")
    with pytest.raises(InputError, match="needs a class named entailment"):
        ehat.compress("unnamed", data, "other", target, options)


def test_barts_classifier_goes_to_onnx():
    save_source("bart", "model", "SequenceClassification")
    assert ehat.export("model", "small", subnet=FREE, onnx=True).differences["ONNX Runtime"] < 1e-4
