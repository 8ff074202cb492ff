"""`ehat compress` from end to end, on tiny models and with a clock that counts weights."""

import json
import random
import re
from pathlib import Path

import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer

import ehat
from ehat.compression import distilling
from ehat.compression.shaping import stages
from ehat.models.families import FAMILIES, TEXT_MODELS
from ehat.pruning.refitting import refitted
from ehat.storage.files import write_records
from ehat.training import timed_schedule
from ehat.training.updates import Updates

from ..support.embedders import save_embedder
from .conftest import save_source

pytestmark = pytest.mark.usefixtures("clock")
COMMAND = "compress model --data rows.csv --output_dir small"


def compress(data="texts.txt", options=None, **target):
    return ehat.compress("model", data, "small", ehat.Target(**target), options)


@pytest.mark.parametrize("family", TEXT_MODELS)
def test_each_family_gives_an_ordinary_checkpoint_that_meets_the_target(family, clock):
    head = "CausalLM" if FAMILIES[family].is_causal else "SequenceClassification"
    source, _ = save_source(family, head)
    done = compress(speedup=1.6)
    small = getattr(transformers, f"AutoModelFor{head}").from_pretrained(done.path)
    assert type(small) is type(source) and small.num_parameters() < source.num_parameters()
    full = getattr(ehat, f"SupernetFor{head}").from_pretrained("model").full_subnet
    assert done.speedup == pytest.approx(clock.latency(full) / clock.latency(done.subnet))
    assert done.speedup >= 1.6
    rates = {key: x for key, x in source.config.to_dict().items() if "drop" in key}
    assert rates.items() <= small.config.to_dict().items()


@pytest.mark.parametrize(
    ("head", "changes", "metric"),
    [
        ("SequenceClassification", {}, "agreement by class"),
        ("SequenceClassification", {"num_labels": 1}, "R² against the source"),
        (
            "SequenceClassification",
            {"problem_type": "multi_label_classification"},
            "agreement by class",
        ),
        ("TokenClassification", {"id2label": {0: "O", 1: "B-X"}}, "F1 against the source"),
        ("MaskedLM", {}, "perplexity"),
    ],
)
def test_each_head_learns_from_plain_lines(head, changes, metric):
    save_source("bert", head, **changes)
    assert compress().metric == metric


def test_a_language_models_last_fit_reads_text_that_its_ordering_did_not(monkeypatch, in_a_folder):
    save_source("llama", "CausalLM")
    Path("texts.txt").write_text("\n".join(random.Random(0).choices(in_a_folder, k=2000)))
    monkeypatch.setitem(stages._STAGES, "ordering", stages._Stage(1, most_tokens=200))
    read = []

    def counted(source, subnets, batches, token_weights, in_bf16):
        read.append([tuple(ids) for batch in batches for ids in batch["input_ids"].tolist()])
        assert token_weights.size(1) == sum(batch["attention_mask"].sum() for batch in batches)
        return refitted(source, subnets, batches, token_weights, in_bf16)

    monkeypatch.setattr(stages, "refitted", counted)
    compress(speedup=1.3)
    quick, *_, last = read
    assert last[: len(quick)] == quick and len({*last}) == len(last) > 10 * len(quick)


def test_an_embedder_stays_near_its_source(in_a_folder):
    source, done = save_embedder("model"), compress(speedup=1.3)
    both = (model.encode(in_a_folder) for model in (source, SentenceTransformer(str(done.path))))
    cosine = (next(both) * next(both)).sum(1).mean()
    stated = re.search(r"mean cosine of (\S+)", done.summary)[1]
    assert float(stated) == pytest.approx(cosine, abs=0.02)
    assert done.metric == "agreement of neighbours"
    assert "source_cosine" in ehat.evaluate("small/run")[0].scores


@pytest.mark.parametrize(
    ("head", "changes", "metric"),
    [
        ("QuestionAnswering", {}, "f1"),
        ("SequenceClassification", {"num_labels": 1, "sentence_transformers": {}}, "mrr"),
    ],
)
def test_questions_serve_a_reader_and_a_reranker(head, changes, metric, in_a_folder):
    source, _ = save_source("bert", head, **changes)
    answers = [{"text": "the", "answer_start": 0}]
    paragraphs = [
        {"context": f"the {text}", "qas": [{"question": text, "answers": answers}]}
        for text in in_a_folder
    ]
    Path("asked.json").write_text(json.dumps({"data": [{"paragraphs": paragraphs}]}))
    Path("test.json").write_text(json.dumps({"data": [{"paragraphs": paragraphs[:12]}]}))
    done = compress("asked.json", ehat.RunOptions(validation_file="test.json"))
    assert done.metric == metric
    config = transformers.AutoConfig.from_pretrained(done.path)
    assert config.problem_type == source.config.problem_type


def test_a_taggers_labels_score_it(in_a_folder):
    save_source("bert", "TokenClassification", id2label={0: "O", 1: "B-X"})
    tagged = (
        "".join(f"{x} {'B-X' if x == 'ship' else 'O'}\n" for x in text.split())
        for text in in_a_folder
    )
    Path("train.txt").write_text("\n".join(tagged))
    assert compress("train.txt").metric == "f1"


def test_the_scores_are_the_exports_on_rows_that_training_did_not_see(ehat_says):
    save_source()
    done = compress("rows.csv", ehat.RunOptions(label_column="label"))
    (split,) = Path("small").glob("split-*")
    parts = [{*file.read_text().split("\n")} - {""} for file in split.glob("*/rows.jsonl")]
    assert sum(map(len, parts)) == len(set.union(*parts)) == 120
    options = ehat.RunOptions(validation_file=split / "testing/rows.jsonl", text_columns=["review"])
    for model, score in ("model", done.source_score), (done.path, done.score):
        assert ehat.evaluate(model, options)[0].scores["accuracy"] == score
    assert f"{done.score:.4f}" in (done.path / "README.md").read_text()
    assert "standard error" in done.report.read_text()


def test_an_embedder_learns_a_task_first_only_if_it_is_asked_to(ehat_says):
    save_embedder("model")
    assert "The task is embed" in ehat_says(f"{COMMAND} --speedup 1.3")
    said = ehat_says(f"{COMMAND} --speedup 1.3 --label_column label --overwrite")
    assert "The task is text, which the model learns first" in said
    assert transformers.pipeline("text-classification", "small/1.3x")("good")[0]["label"] in "01"


def test_an_expert_can_take_over(ehat_says):
    save_source()
    done = compress()
    assert ehat.evaluate("small/run", ehat.RunOptions(space="full"))[0].scores["accuracy"] > 0
    ehat_says("export small/run --subnet small/search-2x/best.json --output_dir again")
    assert (
        Path("again/model.safetensors").read_bytes()
        == (done.path / "model.safetensors").read_bytes()
    )
    limit = f"--latency_ms {done.latency_ms}"
    assert "Best of" in ehat_says(
        f"search small/run --profile small/profile.csv {limit} --output_dir mine"
    )


def test_another_target_costs_no_training(monkeypatch):
    save_source()
    first = compress()
    kept = (first.path / "model.safetensors").read_bytes()
    monkeypatch.setattr(Updates, "make", None)
    slower, faster, limited = compress(speedup=1.5), compress(speedup=3), compress(latency_ms=7)
    assert 1.5 <= slower.speedup < first.speedup < 3 <= faster.speedup and limited.latency_ms <= 7
    assert (first.path / "model.safetensors").read_bytes() == kept
    assert compress(speedup=5).speedup >= 5


def test_a_limit_on_the_drop_gives_the_fastest_within_it():
    save_source("gpt2", "CausalLM")
    assert compress(max_drop=1).subnet == ehat.Subnet(16, [2], [8])


def test_a_limit_on_the_drop_that_nothing_meets_keeps_the_run():
    save_source(num_labels=1)
    with pytest.raises(ehat.InputError, match="no shape loses as little as 0; the least is"):
        compress(max_drop=0)
    assert Path("small/run/results.json").exists()


def test_a_hopeless_target_is_refused_before_training(ehat_says):
    save_source()
    assert "is 5.8 times as fast as the source" in ehat_says(f"{COMMAND} --speedup 50", 2)
    assert "within the limit" in ehat_says(f"{COMMAND} --latency_ms 500", 2)
    assert not Path("small/run").exists()


def test_the_same_command_continues_after_a_kill(ehat_says, monkeypatch):
    save_source()
    make, steps = Updates.make, []

    def dying(updates, step):
        steps.append(step)
        if steps == [0, 1, 2, 3]:
            raise SystemExit
        return make(updates, step)

    monkeypatch.setattr(Updates, "make", dying)
    monkeypatch.setattr(timed_schedule, "_SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(distilling, "MOST_PASSES", 6)
    monkeypatch.setattr(distilling, "_UPDATES", 10**9)
    with pytest.raises(SystemExit):
        ehat_says(COMMAND)
    said = ehat_says(COMMAND)
    assert steps[:6] == [0, 1, 2, 3, 3, 4] and "Choosing" not in said and "Ordering" not in said


def test_other_inputs_need_another_folder(ehat_says):
    save_source()
    ehat_says(COMMAND)
    assert "differs in seed" in ehat_says(f"{COMMAND} --seed 1", 2)
    save_source(num_labels=3)
    assert "differs in weights" in ehat_says(COMMAND, 2)
    Path("small/run/notes.txt").write_text("mine")
    assert "Distilling" in ehat_says(f"{COMMAND} --overwrite")
    assert Path("small/run/notes.txt").exists()


def test_a_model_in_memory_stays_as_it_is():
    save_source()
    model = ehat.SupernetForSequenceClassification.from_pretrained("model")
    before = {key: x.clone() for key, x in model.state_dict().items()}
    assert ehat.compress(model, "texts.txt", "small").speedup >= 2
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("family", ["bert", "mpnet", "modernbert", "bloom", "qwen2"])
def test_any_shape_uses_nearly_all_of_its_limit(family):
    head = "CausalLM" if FAMILIES[family].is_causal else "SequenceClassification"
    save_source(family, head)
    done = compress(any_shape=True, speedup=2.5)
    assert 2.5 <= done.speedup < 2.8 and done.needs_remote_code


def test_a_quantised_result_is_scored_as_its_file_answers():
    import onnx
    import onnxruntime

    save_source(num_labels=1)
    done, tokenizer = compress(quantize="int8"), transformers.AutoTokenizer.from_pretrained("model")
    (file,) = Path("small").glob("split-*/testing/texts.txt")
    rows = [tokenizer(line, return_tensors="pt") for line in file.read_text().split("\n") if line]
    session = onnxruntime.InferenceSession(done.path / "model_quantized.onnx")
    source = transformers.AutoModelForSequenceClassification.from_pretrained("model")
    ours = torch.tensor(
        [session.run(None, {k: x.numpy() for k, x in row.items()})[0].item() for row in rows]
    )
    theirs = torch.tensor([source(**row).logits.item() for row in rows])
    assert done.score == pytest.approx(
        float(1 - (ours - theirs).square().mean() / theirs.var(correction=0)), rel=1e-3
    )
    assert "source in int8" in done.summary
    operators = [node.op_type for node in onnx.load(done.path / "model_quantized.onnx").graph.node]
    assert operators.count("Attention") == sum(map(bool, done.subnet.num_heads))
    card = (done.path / "README.md").read_text()
    assert all("2x-int8/model_quantized.onnx" in text for text in (card, done.loading_call))


def test_all_missing_input_is_named_at_once(ehat_says):
    write_records(
        "two.csv", ({"title": f"the {n} film", "body": f"the {n} ship"} for n in range(9))
    )
    said = ehat_says("compress --data two.csv --minutes 0", 2)
    assert all(x in said for x in ("give a model and --output_dir", "minutes", "--text_columns"))
    save_source(head="")
    assert "has no labels to teach" in ehat_says(
        "compress model --data texts.txt --output_dir x", 2
    )
    assert not Path("x").exists()


def test_labels_that_are_not_the_models_are_an_error_only_if_they_were_named(ehat_says):
    save_source()
    Path("rows.csv").write_text(Path("rows.csv").read_text().replace(",1\n", ",odd\n"))
    said = ehat_says(COMMAND)
    assert "the labels are not used" in said and "Its agreement" in said
    said = ehat_says(f"{COMMAND} --label_column label --overwrite", 2)
    assert "error: rows.csv, line " in said and "'odd'" in said


def test_a_users_text_stays_text_in_the_card():
    save_source()
    Path("texts.txt").rename(name := "`<img src=x>.txt")
    assert f"`` {name} ``" in (compress(name).path / "README.md").read_text()


def test_neither_the_source_nor_a_users_profile_is_replaced(ehat_says):
    save_source()
    Path("small").mkdir()
    Path("small/profile.csv").write_text("mine")
    assert "small/profile.csv is in the way" in ehat_says(f"{COMMAND} --overwrite", 2)
    Path("small/profile.csv").unlink()
    ehat_says(COMMAND)
    for source in "small/run", "small/2x":
        assert "would be replaced" in ehat_says(
            f"{COMMAND.replace('model', source)} --overwrite", 2
        )


def test_overwriting_loses_nothing_to_a_bad_file_and_times_anew(ehat_says, clock):
    save_source()
    first = compress()
    Path("few.txt").write_text("one\ntwo\n")
    ehat_says("compress model --data few.txt --output_dir small --overwrite", 2)
    assert compress().subnet == first.subnet
    clock.slowdown = 3
    slower = 3 * first.latency_ms * first.speedup
    assert f"The source takes {slower:.3g} ms" in ehat_says(f"{COMMAND} --overwrite")


@pytest.mark.parametrize("name", ["tagged.txt", "tagged.conllu", "tagged.jsonl"])
def test_a_taggers_file_is_known_whatever_its_words_and_tags(name, in_a_folder):
    save_source("bert", "TokenClassification", id2label={0: "NOUN", 1: "DET"})
    rows = [["role", *text.split()] for text in in_a_folder]
    Path(name).write_text(
        "\n" * 600 + "\n".join("".join(f"{x} DET\n" for x in row) for row in rows)
    )
    if name.endswith("jsonl"):
        write_records(name, ({"tokens": row, "tags": ["DET"] * 5} for row in rows))
    done = compress(name)
    assert done.metric == "f1" and "with 2" in done.summary  # tokens of sentences, and not of lines


@pytest.mark.parametrize("is_embedder", [True, False])
def test_pairs_with_foreign_labels_still_teach(is_embedder, in_a_folder):
    save_embedder("model") if is_embedder else save_source(num_labels=1, sentence_transformers={})
    write_records(
        "nli.csv", ({"premise": x, "hypothesis": x[::-1], "label": "no"} for x in in_a_folder)
    )
    assert "agreement of" in compress("nli.csv", speedup=1.3).metric
