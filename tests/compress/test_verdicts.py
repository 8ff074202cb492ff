"""`ehat compress` loses nothing of the user's, delivers what was asked for, and says what is so."""

import json
from pathlib import Path

import datasets
import pandas
import pytest
import torch
import transformers
from huggingface_hub import ModelCard
from safetensors.torch import load_file
from sentence_transformers import CrossEncoder, SentenceTransformer

import ehat
from ehat.compression import distilling
from ehat.compression.latency import LatencyModel
from ehat.compression.pipeline import Pipeline
from ehat.storage.files import write_records
from ehat.training.updates import Updates

from ..support.embedders import save_embedder
from .conftest import save_source

pytestmark = pytest.mark.usefixtures("clock")


def compress(data="texts.txt", options=None, source="model", minutes=20, overwrite=False, **target):
    aim = ehat.Target(**target)
    return ehat.compress(source, data, "small", aim, options, minutes=minutes, overwrite=overwrite)


def contents(folder):
    return {
        file.relative_to(folder): file.read_bytes()
        for file in Path(folder).rglob("[!.]*")
        if file.is_file()
    }


@pytest.mark.parametrize("name", ["README.md", "model.safetensors"])
def test_an_export_that_has_changed_is_never_replaced(name):
    save_source()
    path = compress().path
    assert compress().path == path
    with (path / name).open("ab") as file:
        file.write(b" ")
    before = contents("small")
    for again in compress, lambda: compress(overwrite=True):
        with pytest.raises(ehat.InputError, match=f"{name} has changed since"):
            again()
    with pytest.raises(ehat.InputError, match="has changed since"):
        ehat.export("model", path, overwrite=True)
    assert contents("small") == before


def test_overwriting_keeps_the_old_work_until_there_is_a_new_result(monkeypatch):
    save_source()
    compress()
    before = contents("small/run")
    with pytest.raises(ehat.InputError, match="out of reach"):
        compress(speedup=50, overwrite=True)
    assert contents("small/run") == before and not Path("small/replaced-compression").exists()

    for _ in range(2):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Updates, "make", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
            compress(speedup=3, overwrite=True)
        assert contents("small/replaced-compression/run") == before
    assert compress(speedup=3).speedup >= 3 and not Path("small/replaced-compression").exists()


def test_a_new_source_labels_the_validation_rows_anew():
    source, _ = save_source()
    for favourite in 0, 1:
        source.classifier.bias.copy_(99 * torch.eye(2)[favourite])
        source.save_pretrained("model")
        compress(overwrite=True)
        assert ehat.evaluate("small/run")[0].scores["accuracy"] == 1


def test_a_test_that_had_a_say_in_the_shape_is_not_called_unseen_by_it():
    save_source()
    assert "choice of shape" not in compress(max_drop=1).summary


def test_one_disturbed_shape_does_not_cost_the_model(clock, monkeypatch):
    """The first shape to be tried seems eight times as slow as it is, however often it is timed."""
    save_source()
    latency, best_ladder, slowed = clock.latency, Pipeline._best_ladder, []

    def disturbed(subnet):
        slowed.extend([] if slowed or subnet.approx_parameters > 10_000 else [subnet])
        return latency(subnet) * (8 if subnet in slowed else 1)

    def choose(*args, **options):
        monkeypatch.setattr(clock, "latency", disturbed)
        return best_ladder(*args, **options)

    monkeypatch.setattr(Pipeline, "_best_ladder", choose)
    done = compress(any_shape=True)
    assert slowed and 2 <= done.speedup < 2.25


@pytest.fixture
def slower_after_training(clock, monkeypatch):
    latency, train = clock.latency, distilling.Distillation.train

    def slowing(*args):
        monkeypatch.setattr(
            clock, "latency", lambda x: latency(x) * (1 if x.approx_parameters > 10_000 else 1.2)
        )
        return train(*args)

    monkeypatch.setattr(distilling.Distillation, "train", slowing)


@pytest.mark.parametrize("any_shape", [False, True])
def test_a_result_that_misses_its_last_timing_is_cut_further(any_shape, slower_after_training):
    save_source()
    done = compress(any_shape=any_shape, speedup=1.5)
    assert 1.5 <= done.speedup < 1.7 and "distilled" in done.summary


@pytest.mark.parametrize("helps", [True, False])
def test_a_further_cut_is_trained_again_if_that_helps(helps, slower_after_training, monkeypatch):
    save_source()
    trial, tried = distilling.Distillation.trial, []

    def judged(distillation, student, seconds):
        _, trained = trial(distillation, student, seconds)
        tried[:] = student, trained
        return -1 if helps else 1e9, trained

    monkeypatch.setattr(distilling.Distillation, "trial", judged)
    done = compress(speedup=1.5)
    delivered = load_file(done.path / "model.safetensors")["classifier.weight"]
    is_delivered = [x.model.state_dict()["classifier.weight"].equal(delivered) for x in tried]
    assert tried[0].subnet == done.subnet and is_delivered == [not helps, helps]


def test_one_slow_copy_in_the_last_timing_cuts_nothing(clock, monkeypatch):
    save_source()
    measure, train, calls = LatencyModel.measure, distilling.Distillation.train, []

    def slow_at_first(*args):
        calls.append(measured := measure(*args))
        return measured._replace(share=1.2 * measured.share) if len(calls) == 1 else measured

    def training(*args):
        monkeypatch.setattr(LatencyModel, "measure", slow_at_first)
        return train(*args)

    monkeypatch.setattr(distilling.Distillation, "train", training)
    done = compress(any_shape=True)
    assert len(calls) == 3 and done.speedup == pytest.approx(1 / calls[0].share)


def test_more_minutes_train_further_and_each_target_has_its_own_run():
    save_source()

    def steps(run):
        return json.loads(Path("small", run, "results.json").read_text())["steps"]

    compress()
    first = steps("run")
    assert compress() and steps("run") == first
    assert compress(minutes=30) and steps("run") == 2 * first
    done = compress(minutes=40, speedup=3)
    assert steps("run") == 2 * first and steps("run-3x") == first
    ehat.export("small/run-3x", "again", subnet="small/search-3x/best.json")
    torch.testing.assert_close(
        *(load_file(Path(x, "model.safetensors")) for x in ("again", done.path))
    )


@pytest.mark.parametrize("rate", [30.0, 1e30], ids=["harms", "diverges"])
def test_training_that_harms_leaves_the_fit(rate, monkeypatch):
    save_source()
    monkeypatch.setattr(distilling, "learning_rate", lambda _: rate)
    monkeypatch.setattr(distilling, "MOST_PASSES", 4)
    assert "training did not improve" in compress().summary
    assert any("gained nothing" in warning for warning in compress(minutes=30).warnings)


def test_a_refusal_costs_the_next_command_no_time():
    save_source()
    with pytest.raises(ehat.InputError, match="out of reach"):
        compress(speedup=50)
    assert json.loads(Path("small/compress.json").read_text())["seconds"] == 0


def test_labels_that_the_source_cannot_predict_are_not_its_measure(in_a_folder):
    save_source()
    classify = transformers.pipeline("text-classification", "model")
    answers = [int(answer["label"][-1]) for answer in classify(in_a_folder)]
    write_records(
        "rows.csv", ({"text": x, "label": 1 - y} for x, y in zip(in_a_folder, answers, strict=True))
    )
    assert compress("rows.csv").metric == "agreement by class"
    done = compress("rows.csv", ehat.RunOptions(label_column="label"), overwrite=True)
    assert done.source_score == 0 and any("a constant answer" in x for x in done.warnings)


def test_a_validation_file_is_the_test_and_training_sees_none_of_it(in_a_folder, monkeypatch):
    _, tokenizer = save_source()
    test, seen, batch_of = in_a_folder[:40], set(), Updates._batch
    write_records("test.csv", ({"review": text, "label": len(text) % 2} for text in test))

    def noted(*args):
        batch = batch_of(*args)
        seen.update(tuple(row[row != 0].tolist()) for row in batch["input_ids"])
        return batch

    monkeypatch.setattr(Updates, "_batch", noted)
    done = compress(options=ehat.RunOptions(validation_file="test.csv"))
    options = ehat.RunOptions(validation_file="test.csv", text_columns=["review"])
    assert done.score == ehat.evaluate(done.path, options)[0].scores["accuracy"]
    assert len(seen) > 60 and not seen & {*map(tuple, tokenizer(test)["input_ids"])}


def test_the_card_has_the_licence_the_warnings_and_a_snippet_that_loads(monkeypatch):
    save_source(id2label={0: "<img src=x>", 1: "[a](b)"})
    Path("model/README.md").write_text("---\nlicense: cc-by-nc-4.0\nlanguage: pt\n---\n# Mine\n")
    done = compress()
    card = ModelCard.load(done.path / "README.md")
    assert (card.data.license, card.data.language) == ("cc-by-nc-4.0", "pt")
    assert "Warning: the test has only 12 examples" in card.text
    assert not any(x in card.text.replace("\\<", "").replace("\\[", "") for x in ("<img", "[a]"))
    assert "<img src=x>" not in done.report.read_text()
    monkeypatch.chdir("small")
    exec(card.text.split("```python")[1].split("```")[0], scope := {})
    assert scope["model"].config.num_hidden_layers == done.subnet.num_layers


def test_the_report_has_six_other_sizes_at_their_timed_speeds(clock):
    save_source()
    compress(any_shape=True)
    curve = json.loads(Path("small/search-2x/results.json").read_text())["curve"]
    source = max(map(clock.latency, clock.timed))
    timed = {str(subnet): source / clock.latency(subnet) for subnet in clock.timed}
    assert len(curve) == 6 and all(x["speedup"] == timed[x["shape"]] for x in curve)


def test_an_export_keeps_the_sources_dtype():
    source, _ = save_source()
    source.to(torch.bfloat16).save_pretrained("model")
    for path in compress().path, ehat.export("model", "whole").path:
        assert {x.dtype for x in load_file(path / "model.safetensors").values()} == {torch.bfloat16}
        assert transformers.AutoConfig.from_pretrained(path).dtype == torch.bfloat16


@pytest.mark.parametrize("target", [{}, {"any_shape": True}, {"speedup": 1.2}])
def test_a_size_is_a_target(target):
    save_source()
    done = compress(size_mb=0.065, **target)
    names = "model.safetensors", "tokenizer.json", "tokenizer_config.json"
    assert 0.04 < done.size_mb == sum((done.path / x).stat().st_size for x in names) / 1e6 <= 0.065
    with pytest.raises(ehat.InputError, match=r"smallest shape takes 0\.0"):
        compress(size_mb=0.001, **target)


def test_a_vocabulary_is_trimmed_only_on_request_and_may_spare_any_cut():
    _, tokenizer = save_source(vocab_size=3000)
    words = tokenizer.get_vocab() | {f"слово{n}": n for n in range(len(tokenizer), 3000)}
    type(tokenizer)(vocab=words).save_pretrained("model")
    assert transformers.AutoConfig.from_pretrained(compress().path).vocab_size == 3000
    done = compress(size_mb=0.12, trim_vocabulary=True)
    assert "needed no cut" in done.summary and done.score == 1
    both = (transformers.pipeline("text-classification", str(x)) for x in ("model", done.path))
    source, trimmed = (classify("a good film")[0] for classify in both)
    assert trimmed == pytest.approx(source, abs=2e-7)  # sorted neurons add up in another order


@pytest.mark.parametrize("data", ["texts.txt", "rows.csv"])
def test_a_late_padding_piece_does_not_keep_the_pieces_before_it(data, in_a_folder):
    """ModernBERT has its special pieces last."""
    _, tokenizer = save_source(vocab_size=3000, pad_token_id=2999)
    words = tokenizer.get_vocab() | {f"слово{n}": n for n in range(len(tokenizer), 2999)}
    words |= {"unused": words["[PAD]"], "[PAD]": 2999}
    type(tokenizer)(vocab=words).save_pretrained("model")
    texts = [text + " film" * (n % 3) for n, text in enumerate(in_a_folder)]
    Path("texts.txt").write_text("\n".join(texts))
    write_records("rows.csv", ({"review": x, "label": int("good" in x)} for x in texts))
    served = {"runtime": "onnx", "quantize": "int8", "batch_size": 4}
    done = compress(data, size_mb=1, trim_vocabulary=True, **served)
    config = transformers.AutoConfig.from_pretrained(done.path)
    pad_id = transformers.AutoTokenizer.from_pretrained(done.path).pad_token_id
    assert config.pad_token_id == pad_id < config.vocab_size < 300


@pytest.mark.parametrize("is_new_word", [False, True])
def test_a_trimmed_tagger_is_scored_on_what_its_tokenizer_reads(is_new_word, in_a_folder):
    tags = {0: "O", 1: "B-X", 2: "B-Y"}
    _, tokenizer = save_source("bert", "TokenClassification", id2label=tags, vocab_size=200)
    words = tokenizer.get_vocab()
    for piece in "пляж", "п", "##л", "##я", "##ж":
        words[piece] = len(words)
    type(tokenizer)(vocab=words).save_pretrained("model")
    first = "пляж " * 5 if is_new_word else ""
    Path("test.txt").write_text("\n".join(f"{first}{text} on" for text in in_a_folder[:30]))
    options = ehat.RunOptions(validation_file="test.txt")
    done = compress(options=options, size_mb=1, trim_vocabulary=True)
    assert "needed no cut" in done.summary and (done.score < 1) == is_new_word
    assert transformers.AutoTokenizer.from_pretrained(done.path).tokenize("пляж")[0] == "п"


@pytest.mark.parametrize("seconds_per_token", [1e-6, 0.01])
def test_the_winner_of_a_race_is_delivered_if_there_is_time_for_one(seconds_per_token, monkeypatch):
    save_source(num_hidden_layers=8)
    raced = []

    def trial(_, student, seconds):
        raced.append(student.subnet)
        return -len(raced), student

    monkeypatch.setattr("ehat.compression.pipeline._FAR_BEHIND", float("inf"))
    monkeypatch.setattr("ehat.compression.shaping.stages.Stages.pace", seconds_per_token)
    monkeypatch.setattr(distilling.Distillation, "trial", trial)
    done = compress()
    assert len(raced) == (3 if seconds_per_token < 0.01 else 0)
    assert not raced or done.subnet.layers == raced[-1].layers != raced[0].layers


def test_the_reports_ordinary_sizes_lose_layers_before_their_ffns_are_nearly_gone():
    save_source(num_hidden_layers=8)
    curve = json.loads(compress().report.with_name("results.json").read_bytes())["curve"]
    assert len(curve) == 6 and not curve[1]["shape"].startswith("depth 8")
    assert not curve[1]["shape"].endswith("FFN 8")


def test_where_int8_alone_meets_the_target_nothing_is_cut(clock):
    source, _ = save_source()
    clock.gain_of_int8 = 2.5
    done = compress(quantize="int8")
    assert done.speedup == pytest.approx(2.5) and not Path("small/run").exists()
    assert done.subnet == ehat.SupernetForSequenceClassification(source.config).full_subnet


@pytest.mark.parametrize("form", [list, pandas.DataFrame, datasets.Dataset.from_list])
def test_texts_and_a_pipeline_come_from_a_notebook(form, in_a_folder):
    save_source()
    texts = [f"{text}\nand so on" for text in in_a_folder]
    data = texts if form is list else form([{"id": n, "review": x} for n, x in enumerate(texts)])
    done = compress(data, source=transformers.pipeline("text-classification", "model"))
    assert done.speedup >= 2 and "on 12 examples" in done.summary


def test_sentence_transformers_models_come_from_a_notebook(in_a_folder):
    save_embedder("embedder")
    done = compress(in_a_folder, source=SentenceTransformer("embedder"), speedup=1.3)
    assert done.loader == "SentenceTransformer"
    save_source(num_labels=1)
    pairs = [(text[:8], text) for text in in_a_folder]
    done = compress(pairs, source=CrossEncoder("model"), overwrite=True)
    assert done.metric in ("mrr", "agreement of order")
    assert CrossEncoder(str(done.path)).predict(pairs[:2]).shape == (2,)


def test_serving_on_a_gpu_needs_one():
    save_source()
    with pytest.raises(ehat.InputError, match="needs a GPU"):
        compress(options=ehat.RunOptions(cpu=True), serve_on="gpu")


def test_any_shape_has_lean_layers_which_may_need_no_cut(clock):
    source, tokenizer = save_source()
    clock.gain_of_lean_layers = 1.5
    ordinary, profile = compress(speedup=1.3), Path("small/profile.csv").read_bytes()
    assert not ordinary.needs_remote_code and "with lean layers" not in ordinary.summary
    cut = compress(speedup=3, any_shape=True)
    assert "source with lean layers" in cut.summary and "1.50×" in cut.summary
    assert clock.latency(cut.subnet) > clock.latency(ehat.Subnet(16, [2] * 4, [64] * 4)) / 3
    uncut = compress(speedup=1.4, any_shape=True)
    assert "needed no cut" in uncut.summary and uncut.speedup == pytest.approx(1.5)
    assert Path("small/profile.csv").read_bytes() == profile
    load = transformers.AutoModelForSequenceClassification.from_pretrained
    served, batch = load(uncut.path, trust_remote_code=True), tokenizer("dull", return_tensors="pt")
    assert "modeling_lean" in type(served.bert.encoder.layer[0]).__module__
    with torch.no_grad():
        torch.testing.assert_close(served(**batch).logits, source(**batch).logits)
    assert not compress(speedup=1.6).needs_remote_code
    assert not compress(speedup=1.6, runtime="onnx").path.joinpath("modeling_lean.py").exists()


def test_a_folder_is_blamed_only_if_the_model_is_known_to_read_texts():
    Path("photos").mkdir()
    Path("model").mkdir()
    with pytest.raises(ehat.InputError) as error:
        compress("photos")
    assert "model" in str(error.value) and "photos" not in str(error.value)
    save_source()
    with pytest.raises(ehat.InputError, match="photos is a folder"):
        compress("photos")
