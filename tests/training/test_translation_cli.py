"""`ehat train --task translation`, with HAT's files and flags."""

import json
import math
import os

import pytest
import sacrebleu
import torch
import yaml

import ehat
from ehat.cli import main

from ..support.corpora import binarise, write_config, write_text
from ..support.runs import assert_identical, logged, weights_in

SUBNET = {"encoder-layer-num": 2, "decoder-layer-num": 1, "decoder-ende-attention-heads-all": [1]}
SUBNET |= {"decoder-arbitrary-ende-attn-all": [1]}
for _side in "encoder", "decoder":
    SUBNET |= {f"{_side}-embed-dim": 12, f"{_side}-ffn-embed-dim-all": [8, 40]}
    SUBNET |= {f"{_side}-self-attention-heads-all": [2, 4]}


@pytest.fixture
def train(tmp_path):
    write_text(tmp_path / "text"), binarise(write_text(tmp_path / "binary"))

    def run(flags="", name="run", data="text", status=0, **settings):
        config = write_config(tmp_path / "config.yml", **settings)
        arguments = f"train --cpu --configs {config} --data {tmp_path / data}"
        assert main(f"{arguments} --save-dir {tmp_path / name} {flags}".split()) == status
        return tmp_path / name / "translation"

    return run


@pytest.fixture
def printed(capsys):
    def run(*arguments):
        capsys.readouterr()
        assert main([*map(str, arguments), "--cpu"]) == 0
        return capsys.readouterr().out.splitlines()

    return run


def stored(run, name="run.json"):
    return json.loads((run / name).read_text())


@pytest.mark.parametrize("data", ["text", "binary"])
def test_it_learns_and_bleu_is_sacrebleu_s(train, printed, tmp_path, data):
    recipe = "--max-update 150 --lr 0.01 --warmup-updates 10 --eval_steps 150"
    run, text = train(recipe, data=data), tmp_path / "text"
    assert {"loss", "loss_smallest"} <= stored(run, "results.json")["best"].keys()
    scores = json.loads(*printed("eval", run))
    translations = printed("generate", run, "--input", text / "valid.de")
    expected = sacrebleu.corpus_bleu(translations, [(text / "valid.en").read_text().splitlines()])
    assert scores["bleu"] == pytest.approx(expected.score) and scores["perplexity"] < 5
    assert scores["bleu"] > 0 and "version:" in scores["bleu_signature"]
    model = ehat.SupernetForTranslation.from_pretrained(run / "best")
    assert scores["flops"] == model.count_flops(model.load_space().largest, 30)
    assert scores["parameters"] == sum(p.numel() for p in model.parameters())


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (
            ["iwslt14.de-en/supertransformer/space1.yml"],
            {"lr_scheduler_type": "inverse_sqrt", "learning_rate": 5e-4, "warmup_init_lr": 1e-7},
        ),
        (
            ["wmt14.en-de/supertransformer/space0.yml"],
            {"learning_rate": 1e-3, "final_learning_rate": 1e-7, "gradient_accumulation_steps": 16},
        ),
        (
            [
                "iwslt14.de-en/subtransformer/HAT_iwslt14deen_titanxp@45.6ms_bleu@33.4.yml",
                "iwslt14.de-en/subtransformer/common.yml",
            ],
            {"warmup_steps": 4000, "weight_decay": 1e-4, "adam_beta2": 0.98},
        ),
    ],
)
def test_hat_s_files_work_unedited(shared, tmp_path, capsys, monkeypatch, files, expected):
    """Stops short of the first update, since the checkpoints would take a gigabyte."""
    trainers, data = [], binarise(write_text(tmp_path / "data"))
    (data / "dict.de.txt").write_bytes((data / "dict.en.txt").read_bytes())
    monkeypatch.setattr(ehat.Trainer, "train", lambda self: trainers.append(self) or 1 / 0)
    files = [shared("data/hat/configs") / name for name in files]
    flags = [
        f"--{flag}={file}" for flag, file in zip(("configs", "sub-configs"), files, strict=False)
    ]
    with pytest.raises(ZeroDivisionError):
        main(["train", "--cpu", *flags, f"--data={data}", f"--save-dir={tmp_path}", "--dropout=.2"])
    (trainer,) = trainers
    assert {key: getattr(trainer.config, key) for key in expected} == expected
    assert (trainer.model.config.dropout, trainer.model.config.qkv_dim) == (0.2, 512)
    if len(files) == 2:
        assert list(trainer.space) == [ehat.load_subnet(files[0])]
    else:
        assert trainer.space == ehat.SearchSpace.load(files[0])
    assert "the key save-interval has no meaning here" in capsys.readouterr().err


def test_hat_s_cosine_schedule_ends_at_the_minimum_rate(train):
    recipe = {"lr-scheduler": "cosine", "max-lr": 0.01, "lr": "1e-3", "warmup-init-lr": "1e-4"}
    run = train("--max-update 12 --warmup-updates 2 --min-lr 0.004 --log-interval 1", **recipe)
    decay = [1e-3 + 9e-3 * (1 + math.cos(math.pi * step / 10)) / 2 for step in range(10)]
    expected = [1e-4, 0.00505, *(rate for rate in decay if rate > 0.004)]
    assert [r["learning_rate"] for r in logged(run, "learning_rate")] == pytest.approx(expected)


def test_shards_alternate_by_epoch(train, tmp_path):
    second = binarise(write_text(tmp_path / "second", [("train", 7)], seed=1))
    run = train(f"--data {tmp_path}/binary:{second} --max-epoch 3")
    seen = stored(run, "results.json")["seen"]
    assert {name: n["examples"] for name, n in seen.items()} == {"1-binary": 80, "2-second": 7}
    assert [record["epoch"] for record in logged(run, "loss")] == [1, 2, 3]


def test_one_subnet_alone_and_from_inherited_weights(train, tmp_path):
    file, supernet = tmp_path / "subnet.yml", train()
    file.write_text(yaml.safe_dump({f"{key}-subtransformer": v for key, v in SUBNET.items()}))
    flags = f"--sub-configs {file} --train-subtransformer --lr 0 --seed 1"
    alone = train(flags, "alone")
    inherited = train(f"{flags} --model_name_or_path {supernet}", "inherited")
    assert list(ehat.SearchSpace.load(alone / "space.json")) == [ehat.load_subnet(file)]
    assert_identical(weights_in(inherited), weights_in(supernet, "best"))
    assert not torch.equal(*(weights_in(run)["decoder.embed_out"] for run in (alone, supernet)))


@pytest.mark.parametrize("data", ["text", "binary"])
def test_a_run_resumes_exactly(train, tmp_path, data):
    whole, parts = (
        train("--max-update 6 --dropout 0.2", "whole", data),
        train("--dropout 0.2", "parts", data),
    )
    again = f"train --task translation --output_dir {parts.parent} --resume --max-update 6"
    assert main(again.split()) == 0
    assert_identical(weights_in(parts), weights_in(whole))


def test_checkpoint_averaging(train, printed, capsys):
    run = train("--max-epoch 3 --keep-last-epochs 3 --lr 0.01 --warmup-updates 1")
    assert main(["average", str(run)]) == 2
    assert "keeps 3 checkpoints" in capsys.readouterr().err
    assert main(["average", str(run), "--last=2"]) == 0
    steps = [record["step"] for record in logged(run, "loss")][1:]
    older, newer = (weights_in(run, f"checkpoints/step-{step}") for step in steps)
    expected = {name: (older[name] + newer[name]) / 2 for name in older}
    torch.testing.assert_close(weights_in(run, "average"), expected)
    assert "bleu" in json.loads(*printed("eval", run / "average", "--max_new_tokens=3"))
    assert main(["average", str(run), "--last=3"]) == 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--optimizer nag", "optimizer is nag: eHAT has only adam"),
        ("--lr-scheduler triangular", "lr_scheduler_type must be one of"),
        ("--update-freq 1,2", "one value for the whole run"),
        ("--decoder-learned-pos", "has decoder-learned-pos, which eHAT does not support"),
        ("--train-subtransformer", "needs a subnet"),
        ("--encoder-embed-choice 48", "the encoder's width is 48"),
        ("--target-lang fr", "train.fr"),
        ("--share-all-embeddings --data {tmp}/binary", "needs one dictionary for both languages"),
    ],
)
def test_settings_that_cannot_work(train, tmp_path, capsys, flags, message):
    assert not train(flags.format(tmp=tmp_path), status=2).exists()
    assert message in capsys.readouterr().err


def test_a_vocabulary_that_is_not_the_checkpoint_s(train, shared, tmp_path, capsys):
    run, data = train(data="binary"), tmp_path / "binary"
    checkpoint = shared("golden/hat-separate/checkpoint.pt")
    assert main(["eval", str(checkpoint), f"--data_dir={data}"]) == 2
    assert "the source vocabulary has 9 entries, but" in capsys.readouterr().err
    entries = (data / "dict.en.txt").read_text().splitlines(keepends=True)
    (data / "dict.en.txt").write_text("".join(entries[::-1]))
    assert main(["eval", str(run)]) == 2
    assert "is not the model's vocabulary" in capsys.readouterr().err


def test_a_checkpoint_of_hat_s_is_scored_averaged_and_trained_further(shared, printed, tmp_path):
    checkpoint, data = shared("golden/hat-separate/checkpoint.pt"), binarise(write_text(tmp_path))
    for file in data.glob("dict.*"):
        file.write_bytes(file.read_bytes() + b"".join(b"w%d 1\n" % n for n in range(51)))
    flags = f"--data_dir={data}", "--max_new_tokens=3"
    scores = printed("eval", checkpoint, *flags)
    assert main(["average", str(checkpoint), str(checkpoint), f"--output_dir={tmp_path}/mean"]) == 0
    assert printed("eval", tmp_path / "mean", *flags) == scores
    start = f"--model_name_or_path={checkpoint}", f"--output_dir={tmp_path}", "--learning_rate=0"
    printed("train", "--task=translation", *start, flags[0], "--max_steps=1")
    assert printed("eval", tmp_path / "translation", *flags) == scores


def test_a_truncated_checkpoint(train, capsys):
    os.truncate((run := train()) / "best" / "model.safetensors", 999)
    assert main(["eval", str(run)]) == 2
    assert f"cannot load the model {run}/best" in capsys.readouterr().err
