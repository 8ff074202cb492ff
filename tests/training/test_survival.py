"""Runs that are killed, interrupted, out of space or diverging. EHAT_KILL_STRIDE=1 kills at every
file operation."""

import os
import resource
import signal
import subprocess
import sys

import pytest
import torch

import ehat

from ..support.models import tiny_model
from ..support.runs import ENVIRONMENT, assert_identical, logged, make_trainer, train, weights_in

STEPS = {"per_gpu_train_batch_size": 4, "max_steps": 9}


def test_a_kill_at_any_moment_resumes_to_identical_files(tmp_path):
    stride = os.environ.get("EHAT_KILL_STRIDE", "5")
    command = [sys.executable, "-m", "tests.support.killing", tmp_path, stride]
    done = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


def at_forward_pass(model, number, action):
    calls = []
    model.register_forward_pre_hook(
        lambda *_: calls.append(0) or (len(calls) == number and action()) or None
    )
    return model


@pytest.mark.parametrize(
    ("head", "settings"),
    [("classes", {}), ("mlm", {"max_tokens": 24}), ("spans", {"mixed_precision": "bf16"})],
)
@pytest.mark.parametrize(("number", "step"), [(signal.SIGINT, 4), (signal.SIGTERM, 6)])
def test_a_signal_saves_and_exits(tmp_path, head, settings, number, step):
    settings = STEPS | settings | {"head": head, "eval_steps": 6}
    train(tmp_path / "whole", **settings)
    trainer = make_trainer(tmp_path / "parts", **settings)
    at_forward_pass(trainer.model, step, lambda: signal.raise_signal(number))
    handler = signal.getsignal(signal.SIGINT)  # a background job's ignores it
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    assert signal.getsignal(signal.SIGINT) is handler
    assert_identical(weights_in(tmp_path / "parts", "best"), weights_in(tmp_path / "parts"))
    assert train(tmp_path / "parts", resume=True, **settings)["resumed_from_step"] == step
    assert_identical(weights_in(tmp_path / "parts"), weights_in(tmp_path / "whole"))
    assert logged(tmp_path / "parts", "loss") == logged(tmp_path / "whole", "loss")


def test_a_finished_run_is_extended(tmp_path):
    settings = {"per_gpu_train_batch_size": 4, "lr_scheduler_type": "constant"}
    assert train(tmp_path / "whole", num_epochs=3, **settings)["resumed_from_step"] is None
    first = train(tmp_path / "parts", num_epochs=1.5, **settings)
    again = train(tmp_path / "parts", num_epochs=1.5, resume=True, **settings)
    assert again == first | {"resumed_from_step": 9}
    assert train(tmp_path / "parts", num_epochs=3, resume=True, **settings)["steps"] == 18
    assert_identical(weights_in(tmp_path / "parts"), weights_in(tmp_path / "whole"))


def test_a_run_cannot_be_shortened_past_its_step(tmp_path):
    train(tmp_path, **STEPS)
    with pytest.raises(ehat.InputError, match="has made 9 updates, so it cannot end after 4"):
        train(tmp_path, resume=True, **STEPS | {"max_steps": 4})


def test_a_signal_during_the_last_save_still_exits(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, max_steps=1, on_save=lambda _: signal.raise_signal(signal.SIGINT))
    assert (tmp_path / "results.json").exists()


def test_an_older_checkpoint_continues_in_another_folder(tmp_path):
    train(tmp_path / "a", save_total_limit=2, **STEPS)
    older = tmp_path / "a" / "checkpoints" / "step-6"
    with pytest.raises(ehat.InputError, match="older save of this run; continue it in a new"):
        train(tmp_path / "a", resume=older, **STEPS)
    assert train(tmp_path / "b", resume=older, **STEPS)["resumed_from_step"] == 6
    assert_identical(weights_in(tmp_path / "a"), weights_in(tmp_path / "b"))


def test_a_full_disk_leaves_the_last_checkpoint_whole(tmp_path):
    limits, saved = resource.getrlimit(resource.RLIMIT_FSIZE), []

    def fill_the_disk(folder):  # the weights will still fit, but not the optimizer's state
        saved.append({file.name: file.read_bytes() for file in folder.iterdir()})
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(saved[0]["model.safetensors"]), limits[1]))

    try:
        with pytest.raises(OSError, match=r"cannot save step 9.*Earlier checkpoints are whole"):
            train(tmp_path / "full", on_save=fill_the_disk, **STEPS)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert saved == [{file.name: file.read_bytes() for file in tmp_path.glob("full/last/*")}]
    assert not list(tmp_path.glob("full/.sav*"))
    train(tmp_path / "full", resume=True, **STEPS)
    train(tmp_path / "whole", **STEPS)
    assert_identical(weights_in(tmp_path / "full"), weights_in(tmp_path / "whole"))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("classifier.bias", "training loss is nan at step 4"),
        ("bert.embeddings.position_embeddings.weight", "not finite at step 4"),
    ],
)
def test_divergence_spoils_no_checkpoint(tmp_path, name, message):
    model = tiny_model()
    at_forward_pass(model, 4, lambda: model.get_parameter(name).data[-1].fill_(torch.nan) is None)
    with pytest.raises(ehat.InputError, match=message):
        train(tmp_path, model, save_steps=1, **STEPS)
    for folder in "last", "best":
        assert all(weight.isfinite().all() for weight in weights_in(tmp_path, folder).values())
    assert train(tmp_path, resume=True, **STEPS)["resumed_from_step"] == 3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1, "weight_decay": 0.1}, "seed was 42, but is now 1; weight_decay was 0.0"),
        ({"examples": 22}, r"training_data was \['21 examples"),
        ({"space": "full"}, "search_space was"),
        ({"gradient_accumulation_steps": 2}, "gradient_accumulation_steps was 1, but is now 2"),
    ],
)
def test_a_resume_with_other_settings_names_them(tmp_path, change, message):
    train(tmp_path)
    before = {file: file.read_bytes() for file in tmp_path.rglob("*.json*")}
    with pytest.raises(ehat.InputError, match=message):
        train(tmp_path, resume=True, **change)
    assert before == {file: file.read_bytes() for file in tmp_path.rglob("*.json*")}


def test_a_truncated_checkpoint_is_named(tmp_path):
    train(tmp_path)
    os.truncate(tmp_path / "last" / "optimizer.safetensors", 100)
    with pytest.raises(ehat.InputError, match=r"cannot resume from .*optimizer.safetensors"):
        train(tmp_path, resume=True)


def test_two_runs_cannot_share_a_folder(tmp_path):
    with pytest.raises(ehat.InputError, match="another process is training in"):
        train(tmp_path, on_save=lambda _: train(tmp_path, resume=True))
