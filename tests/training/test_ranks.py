"""Two real ranks over gloo, against one with the same total batch. Each rank runs this file."""

import json
import signal
import socket
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest
import torch

import ehat
from ehat.evaluation import metrics
from tests.support import seq2seq
from tests.support.generators import randomised
from tests.support.models import HEADS, NO_DROPOUT, tiny_examples, tiny_model, tiny_tokenizer
from tests.support.runs import (
    ENVIRONMENT,
    assert_identical,
    launch_two_ranks,
    logged,
    make_trainer,
    weights_in,
)

# 25 examples leave the second rank without one at each epoch's end; 70 make 7 batches of 11.
COMMON = {"examples": 25, "per_gpu_eval_batch_size": 11, "adam_epsilon": 1e-3, "weight_decay": 0.1}
COMMON |= {"max_grad_norm": 0.5, "gradient_accumulation_steps": 2}
RECIPE = {"sampling": "sandwich", "distill": True, "full_size_steps": 2, "importance_examples": 9}
CASES = {
    "plain": {"metrics": metrics.accuracy_and_f1},
    "recipe": RECIPE | {"head": "both"},
    "mlm": {"head": "mlm", "distill": True},
}
# ZeRO keeps moving a skipped layer by its momentum, so it equals AdamW only at one depth.
ONE_DEPTH = ehat.SearchSpace([24], [2, 4], [20, 40], [3], head_size=6)
LAUNCHES = {
    "ddp": {},
    "fsdp": {"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "2"},
    "zero": {"ACCELERATE_USE_DEEPSPEED": "true", "ACCELERATE_DEEPSPEED_ZERO_STAGE": "2"},
}


def trainer_for(folder, kind, case, batch_size, dropout=NO_DROPOUT, **more):
    settings = COMMON | CASES[case] | {"per_gpu_train_batch_size": batch_size} | more
    if kind == "zero":
        settings.setdefault("space", ONE_DEPTH)
    model = tiny_model(HEADS[settings.get("head", "classes")], **dropout)
    return make_trainer(folder, model, **settings)


def t5_trainer(folder, batch_size):
    """Its first layers hold the tables of distances that all the others read."""
    model = randomised(ehat.SupernetForSeq2SeqLM(seq2seq.tiny_config("t5")))
    data = [{"input_ids": x["input_ids"], "labels": x["input_ids"][1:]} for x in tiny_examples(6)]
    settings = {"per_gpu_train_batch_size": batch_size, "max_steps": 2, "adam_epsilon": 1e-3}
    config = ehat.TrainingConfig(output_dir=folder, warmup_steps=0, **settings)
    return ehat.Trainer(model, config, data, data, space="full")


def run_as_rank(root, kind):
    if kind == "zero":  # which would first compile an all-reduce that only its inference uses
        mock.patch("deepspeed.comm.torch.build_shm_op", lambda: None).start()
    t5_trainer(root / "t5", 3).train()
    for case in CASES:
        trainer = trainer_for(root / case, kind, case, 3)
        trainer.train()
    assert (
        type(trainer._steps).__name__
        == {"ddp": "Accelerated", "fsdp": "Fsdp", "zero": "DeepSpeed"}[kind] + "Steps"
    )
    trainer.compare_subnets([trainer.space.smallest], epochs=1)

    settings = {"dropout": {}, "space": "dynabert"}
    trainer_for(root / "whole", kind, "recipe", 3, **settings).train()
    trainer = trainer_for(root / "parts", kind, "recipe", 3, save_steps=4, **settings)
    saves = []
    trainer._on_save = lambda _: (
        saves.append(0) or (len(saves) == 2 and signal.raise_signal(signal.SIGINT))
    )
    with pytest.raises(KeyboardInterrupt):  # on both ranks, although only the main one is told
        trainer.train()
    trainer_for(root / "parts", kind, "recipe", 3, resume=True, **settings).train()


@pytest.mark.parametrize("kind", LAUNCHES)
def test_two_ranks_equal_one_and_resume_exactly(tmp_path, kind):
    if kind == "zero" and find_spec("deepspeed") is None:
        pytest.skip("DeepSpeed is not installed")
    launch_two_ranks(__file__, tmp_path, kind, CUDA_VISIBLE_DEVICES="", **LAUNCHES[kind])
    t5_trainer(tmp_path / "t5 alone", 6).train()
    torch.testing.assert_close(weights_in(tmp_path / "t5"), weights_in(tmp_path / "t5 alone"))
    for case in CASES:
        alone = trainer_for(tmp_path / "alone" / case, kind, case, 6).train()
        both = json.loads((tmp_path / case / "results.json").read_text())
        torch.testing.assert_close(
            weights_in(tmp_path / case), weights_in(tmp_path / "alone" / case)
        )
        assert both["last"] == pytest.approx(alone["last"], rel=1e-5)
        assert both["seen"] == alone["seen"]
        losses = [
            [r["train_loss"] for r in logged(f / case, "train_loss")]
            for f in (tmp_path, tmp_path / "alone")
        ]
        assert losses[0] == pytest.approx(losses[1], rel=1e-5)
    assert "finetuned" in both["comparison"]["subnets"][0]
    assert json.loads((tmp_path / "parts" / "results.json").read_text())["resumed_from_step"] == 4
    assert_identical(weights_in(tmp_path / "parts"), weights_in(tmp_path / "whole"))

    single = trainer_for(
        tmp_path / "parts", kind, "recipe", 6, space="dynabert", resume=True, num_epochs=3
    )
    assert single.train()["resumed_from_step"] == 6


def test_accelerate_launch(tmp_path):
    tiny_tokenizer().save_pretrained(tmp_path)
    tiny_model().save_pretrained(tmp_path)
    (tmp_path / "rows.csv").write_text("text,label\n" + "a b,x\nc,y\n" * 5)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launcher = f"--use_fsdp --fsdp_version 2 --num_processes 2 --main_process_port {port}"
    flags = "--task text --train_file rows.csv --validation_file rows.csv --text_columns text"
    command = (
        f"-m accelerate.commands.launch {launcher} --mixed_precision bf16 -m ehat train {flags}"
    )
    argv = [sys.executable, *command.split(), "--model_name_or_path=.", "--max_seq_length=8"]
    subprocess.run(
        argv, cwd=tmp_path, env=ENVIRONMENT | {"CUDA_VISIBLE_DEVICES": ""}, check=True, timeout=600
    )
    settings = json.loads((tmp_path / "checkpoints" / "text" / "run.json").read_text())
    assert (settings["ranks"], settings["precision"]) == (2, "bf16")


if __name__ == "__main__":
    run_as_rank(Path(sys.argv[1]), sys.argv[2])
