"""A run's choice between replay and the library, and the troubles of a first contact with a GPU."""

import json
import warnings
from contextlib import contextmanager

import pytest
import torch

import ehat
import ehat_kernels as ek
from ehat.training.steps import tiers
from ehat.training.steps.flat_update import FlatUpdate
from ehat_kernels import backends

from ..support.backends import HAS_GPU, needs_triton
from ..support.gpu import DEVICE, forget_back_ends, gpu
from ..support.models import NO_DROPOUT, examples_for, tiny_model
from ..support.runs import weights_in

pytestmark = [pytest.mark.replay, needs_triton, *([pytest.mark.gpu] if HAS_GPU else [])]

SPACE = ehat.SearchSpace([12, 24], [2], [8, 40], [1])


@pytest.fixture(autouse=True)
def card(monkeypatch):
    monkeypatch.setattr("ehat.training.trainer.TIMED_STEPS", 1)
    with gpu() as seen:
        yield seen


@pytest.fixture
def library_takes(monkeypatch):
    """Sets the library's time, as a multiple of replay's. The timed work still runs."""

    def set_ratio(ratio):
        def timed(work, device):
            work()
            return ratio if ek.active_backend(device, resolve=False) == "library" else 1.0

        monkeypatch.setattr(tiers, "timed", timed)

    set_ratio(2)
    return set_ratio


def train(folder, **changes):
    settings = {"per_gpu_train_batch_size": 2, "max_seq_length": 9, "max_steps": 2}
    settings |= {"learning_rate": 0.01, "warmup_steps": 0, "adam_epsilon": 1e-3, "eval_steps": 9}
    settings |= {"mixed_precision": "no", "lr_scheduler_type": "constant"}
    config = ehat.TrainingConfig(output_dir=folder, **settings | changes)
    model, data = tiny_model(num_hidden_layers=1, **NO_DROPOUT), examples_for("classes", 8)
    return ehat.Trainer(model, config, data, data[:2], space=SPACE).train()["tier"]


def assert_right(run, **changes):
    with ek.use_backend("torch"):
        train(run / "reference", **changes)
    torch.testing.assert_close(weights_in(run), weights_in(run / "reference"))


@contextmanager
def one_warning(text):
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always", UserWarning)
        yield
    (message,) = [str(warning.message) for warning in said if warning.category is UserWarning]
    assert text in message


@pytest.mark.parametrize(("ratio", "tier"), [(1.2, "replay"), (1.05, "library")])
@pytest.mark.filterwarnings("error::UserWarning")
def test_replay_must_win_by_a_tenth(tmp_path, library_takes, capsys, ratio, tier):
    library_takes(ratio)
    assert train(tmp_path) == tier
    reason = f"a batch takes 1000.0 ms replayed and {1000 * ratio:.1f} ms on the library"
    assert reason in capsys.readouterr().out
    stored = json.loads((tmp_path / "last/training_state.json").read_text())["tier"]
    assert (stored["name"], stored["reason"]) == (tier, reason)
    assert_right(tmp_path)


@pytest.mark.filterwarnings("error::UserWarning")
def test_sound_kernels_pass_in_16_bits(tmp_path, library_takes):
    assert train(tmp_path, mixed_precision="bf16", max_steps=1) == "replay"


def test_a_resumed_run_keeps_its_tier_unless_a_flag_overrides_it(
    tmp_path, library_takes, card, monkeypatch
):
    assert train(tmp_path, max_steps=1) == "replay"
    monkeypatch.setattr(tiers.Trial, "run", None)
    assert train(tmp_path, max_steps=2, resume=True) == "replay"
    captures = card.captures
    with ek.use_backend("library"):
        assert train(tmp_path, max_steps=3, resume=True) == "library"
    assert train(tmp_path, max_steps=4, resume=True, cuda_graphs=False) == "auto"
    assert card.captures == captures
    assert_right(tmp_path, max_steps=4)


def test_a_large_step_is_not_even_captured(tmp_path, card, monkeypatch):
    monkeypatch.setattr(tiers, "MOST_FLOPS", 1000)
    assert (train(tmp_path), card.captures) == ("library", 0)


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_trial_that_does_not_fit_leaves_the_library(tmp_path, monkeypatch):
    def full(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(FlatUpdate, "copy_gradients", full)
    assert train(tmp_path) == "library"
    assert_right(tmp_path)


def test_the_ranks_follow_a_fault_or_else_the_first():
    replay, library = tiers.Tier("replay", ""), tiers.Tier("library", "")
    faults = [tiers.Tier(name, "", is_fault=True) for name in ("library", "library:torch")]
    assert tiers.agreed([replay, library]) == replay
    assert tiers.agreed([replay, *faults]) == faults[1]


@pytest.fixture
def card_is_checked(monkeypatch):
    """Without a GPU, the CPU is put through a card's checks."""
    kernels = backends.triton
    if not HAS_GPU:
        check = staticmethod(lambda device: kernels.card.check(torch.device("cuda")))
        monkeypatch.setattr(kernels.TritonKernels, "check_device", check)
        try_a_launch = kernels.card.try_a_launch
        monkeypatch.setattr(kernels.card, "try_a_launch", lambda _: try_a_launch(DEVICE))
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Tesla T4")
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    forget_back_ends()


def test_an_old_card_trains_without_triton(tmp_path, monkeypatch, card_is_checked):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (7, 5))
    monkeypatch.setattr(backends.triton.launch.Kernel, "__call__", None)
    with one_warning("has the compute capability 7.5, and eHAT's kernels need 8.0"):
        assert train(tmp_path) == "library:torch"
    assert_right(tmp_path)
    with pytest.raises(ek.BackendError, match=r"capability 7\.5"), ek.use_backend("triton"):
        ek.dropout(torch.ones(1, device=DEVICE), 0.5)


def test_a_missing_c_compiler_trains_without_triton(tmp_path, monkeypatch, card_is_checked):
    def launch(*_, **__):
        raise RuntimeError("Failed to find C compiler.")

    monkeypatch.setattr(backends.triton.launch.Kernel, "__call__", launch)
    with one_warning("Triton cannot launch a kernel: Failed to find C compiler."):
        assert train(tmp_path) == "library:torch"
    assert_right(tmp_path)


def break_captures_after(count, card, monkeypatch):
    """Makes later captures read on the host, which is what usually ends one."""
    capture = ehat.graphs.Recorder.capture

    def reading():
        try:
            torch.ones(1, device=DEVICE).item()
        except AssertionError as error:
            raise RuntimeError("operation not permitted when stream is capturing") from error

    monkeypatch.setattr(
        ehat.graphs.Recorder,
        "capture",
        lambda self, work: capture(self, work if card.captures < count else reading),
    )


@pytest.mark.parametrize(("captures", "tier"), [(0, "library"), (1, "replay")])
def test_a_failed_capture_leaves_a_run_that_works(
    tmp_path, monkeypatch, library_takes, card, captures, tier
):
    """The capture fails in the trial, or after it."""
    break_captures_after(captures, card, monkeypatch)
    with one_warning("running without CUDA graphs, because one failed"):
        assert train(tmp_path) == tier
    assert_right(tmp_path)
    if HAS_GPU:
        assert torch.cuda.current_stream() == torch.cuda.default_stream()
        assert torch.rand(9, device=DEVICE).std() > 0
    else:
        assert card.cuda.streams == {}
        card.cuda.default_generators[1].graphsafe_set_state.assert_called_once()


def plant(monkeypatch, kernel, spoil):
    sound = getattr(backends.triton.TritonKernels, kernel)
    faulty = staticmethod(lambda *arguments: sound(*arguments) or (spoil(*arguments) and None))
    monkeypatch.setattr(backends.triton.TritonKernels, kernel, faulty)
    forget_back_ends()


def refuse(*_):
    raise ValueError("out of resource: shared memory")


FAULTS = {
    "attention_backward": (
        lambda *a: [a[-2][0].mul_(1.2)],
        "library",
        "query.weight is off by 20%",
    ),
    "linear_input_grad": (lambda *a: [a[3].mul_(torch.nan)], "library", "is off by nan%"),
    "attention_forward": (refuse, "library", "ValueError is raised: out of resource"),
    "layer_norm_backward": (lambda *a: [a[-1][0].neg_()], "library:torch", "LayerNorm.weight"),
    "adamw": (lambda _, tensors: [tensors.params[0].add_(1)], "library:torch", "AdamW's update"),
}


@pytest.mark.parametrize("kernel", FAULTS)
def test_a_wrong_kernel_is_named_and_avoided(tmp_path, monkeypatch, library_takes, kernel):
    spoil, tier, text = FAULTS[kernel]
    plant(monkeypatch, kernel, spoil)
    with one_warning(text):
        assert train(tmp_path) == tier
    assert_right(tmp_path)


def test_a_fault_that_poisons_the_gpu_names_the_way_around_it(tmp_path, monkeypatch):
    def poisoned(*_):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    plant(monkeypatch, "attention_forward", poisoned)
    monkeypatch.setattr(tiers, "_wait_for", poisoned)
    with pytest.raises(RuntimeError, match=r"(?s)illegal memory.*--backend library:torch"):
        train(tmp_path)
