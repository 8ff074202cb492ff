"""`TrainStep` against a plain loop with torch's operators: on the CPU, and on both of a GPU's
tiers, which are simulated where there is none."""

import copy
import sys
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest import mock

import pytest
import torch
from accelerate import Accelerator
from torch.optim.lr_scheduler import LambdaLR, OneCycleLR

import ehat
import ehat_kernels as ek
from ehat import Subnet
from ehat.training.steps import reduction, tiers
from ehat.training.steps.graph_inputs import GrowingCapacity
from ehat_kernels.backends.interface import Kernels
from ehat_kernels.backends.library import abilities
from ehat_kernels.plans import direct, passes
from tests.support.backends import HAS_GPU, needs_triton
from tests.support.gpu import DEVICE, gpu
from tests.support.launches import Launches
from tests.support.models import NO_DROPOUT, tiny_batch, tiny_model
from tests.support.runs import launch_two_ranks

SPACE = ehat.SearchSpace([12, 24], [1, 2], [8, 40], [1, 2])
DEEP, SHALLOW, NARROW = Subnet(24, [2, 1], [40, 8]), Subnet(24, [1], [40]), Subnet(12, [2], [8])
WORK = [(DEEP, (5, 2)), (NARROW, (3, 4)), (SHALLOW, (6,)), (NARROW, (1, 2))]
on_a_gpu = [pytest.mark.replay, needs_triton, *([pytest.mark.gpu] if HAS_GPU else [])]
TIERS = [pytest.param(name, marks=on_a_gpu) for name in ("replay", "library")]


@contextmanager
def on(tier):
    """A back end that is named takes no trial."""
    if tier == "cpu":
        yield None
        return
    as_a_gpu = mock.patch.object(
        abilities, "abilities_of", lambda _: abilities.Abilities(True, True, True)
    )
    with nullcontext() if HAS_GPU else as_a_gpu, gpu() as card:
        name = ek.active_backend(DEVICE) if tier == "replay" else tier
        with ek.use_backend(name):
            yield card


def model_on(tier, **changes):
    model = tiny_model(num_hidden_layers=2, **NO_DROPOUT | changes)
    return model.train().to("cpu" if tier == "cpu" else DEVICE)


def groups_of(model):
    head = [*model.classifier.parameters()]
    rest = [p for p in model.parameters() if all(p is not in_head for in_head in head)]
    return [{"params": head, "lr": 0.02}, {"params": rest, "lr": 0.01}]


OPTIMIZERS = {
    "SlicedAdamW": lambda model: ek.SlicedAdamW(groups_of(model), eps=1e-3),
    "AdamW": lambda model: torch.optim.AdamW(groups_of(model), eps=1e-3),
    "SGD": lambda model: torch.optim.SGD(groups_of(model), momentum=0.9),
}
SCHEDULERS = {
    "decay": lambda optimizer: LambdaLR(optimizer, lambda step: 1 / (1 + step)),
    "momentum too": lambda optimizer: OneCycleLR(optimizer, [0.02, 0.01], total_steps=9),
}


def plain_loop(model, optimizer, scheduler, work, accumulation_steps=1, max_grad_norm=0.0):
    for number, (subnet, lengths) in enumerate(work, 1):
        with ek.use_backend("torch"):
            loss = model(**tiny_batch(lengths, seed=number), subnet=subnet).loss
            (loss / accumulation_steps).backward()
            if number % accumulation_steps == 0:
                if max_grad_norm:
                    torch.nn.utils.clip_grad_norm_(model.parameters(), max_grad_norm)
                optimizer.step()
                optimizer.zero_grad()
                scheduler.step()
        yield loss.detach()


def assert_follows_a_plain_loop(
    tier, optimizer="SlicedAdamW", scheduler="decay", work=WORK, between=None, **options
):
    """`between(number, model, optimizer)` is done to both sides before each batch."""
    model, reference = model_on(tier), model_on(tier)
    ours, theirs = (
        OPTIMIZERS[optimizer](model),
        OPTIMIZERS[optimizer.removeprefix("Sliced")](reference),
    )
    schedule, step = SCHEDULERS[scheduler](ours), ehat.TrainStep(model, ours, SPACE, **options)
    expected = plain_loop(reference, theirs, SCHEDULERS[scheduler](theirs), work, **options)
    for number, (subnet, lengths) in enumerate(work, 1):
        for side in ((model, ours), (reference, theirs)) if between else ():
            between(number, *side)
        loss = step(tiny_batch(lengths, seed=number), subnet)
        if step.has_updated:
            schedule.step()
        torch.testing.assert_close(loss, next(expected))
        torch.testing.assert_close(model.state_dict(), reference.state_dict())
    assert all(type(group["lr"]) is float for group in ours.param_groups)
    assert all(parameter.grad is None for parameter in model.parameters())
    return step


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("tier", ["cpu", *TIERS])
@pytest.mark.parametrize(
    ("optimizer", "options"),
    [
        ("SlicedAdamW", {"max_grad_norm": 0.5}),
        ("SlicedAdamW", {"accumulation_steps": 2, "scheduler": "momentum too"}),
        ("SGD", {"accumulation_steps": 2, "max_grad_norm": 0.5}),
    ],
)
def test_it_gives_a_plain_loops_losses_and_weights(tier, optimizer, options):
    with on(tier) as card:
        step = assert_follows_a_plain_loop(tier, optimizer, **options)
    assert step.tier.name == tier
    assert tier == "cpu" or (card.replays > 0) == (tier == "replay")


@pytest.mark.parametrize("tier", TIERS[:1])
def test_only_sliced_adamw_is_captured(tier):
    for optimizer, captures in ("SlicedAdamW", 2), ("AdamW", 1):
        with on(tier) as card:
            assert_follows_a_plain_loop(tier, optimizer, work=[WORK[1]] * 2)
        assert card.captures == card.replays == captures


def test_on_a_cpu_it_has_a_plain_loops_bits_with_dropout_and_autocast():
    def losses_and_weights(is_plain):
        model = tiny_model().train()
        optimizer, losses = ek.SlicedAdamW(model.parameters()), []
        step = ehat.TrainStep(model, optimizer, SPACE, autocast=torch.bfloat16)
        for subnet, lengths in WORK:
            if not is_plain:
                losses.append(step(tiny_batch(lengths), subnet))
                continue
            with torch.autocast("cpu", torch.bfloat16):
                losses.append(model(**tiny_batch(lengths), subnet=subnet).loss)
            losses[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
        return losses, model.state_dict()

    torch.testing.assert_close(*map(losses_and_weights, (False, True)), rtol=0, atol=0)


@pytest.mark.parametrize("tier", TIERS[:1])
@pytest.mark.parametrize(("ratio", "chosen"), [(2.0, "replay"), (1.0, "library")])
@pytest.mark.filterwarnings("error::UserWarning")
def test_the_first_call_makes_the_trainers_trial(tier, monkeypatch, ratio, chosen):
    def timed(work, device):
        return ratio if ek.active_backend(device, resolve=False) == "library" else 1.0

    monkeypatch.setattr(tiers, "timed", timed)
    monkeypatch.setattr(sys.modules[__name__], "SPACE", ehat.SearchSpace([12], [2], [8], [1]))
    with gpu():
        step = assert_follows_a_plain_loop(tier, work=[WORK[1]] * 2)
    assert step.tier.name == chosen and "ms replayed" in step.tier.reason


def reload(model, optimizer):
    state = copy.deepcopy(optimizer.state_dict())
    next(iter(state["state"].values()))["exp_avg"].add_(1)
    optimizer.load_state_dict(state)


CHANGES = {
    "moved": lambda model, _: setattr(model.classifier.weight, "data", -model.classifier.weight),
    "frozen": lambda model, _: model.classifier.requires_grad_(False),
    "hooked": lambda model, _: model.blocks()[0].register_forward_hook(lambda *a: a[-1].flip(1)),
    "reloaded": reload,
    "reset": lambda _, optimizer: optimizer.state.clear(),
    "masked": lambda model, _: model.classifier.weight.register_hook(torch.zeros_like),
}


@pytest.mark.parametrize("tier", TIERS[:1])
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.filterwarnings("ignore:running without CUDA graphs")
def test_a_replay_never_misses_what_the_user_changed(tier, change):
    def between(number, *side):
        if number == 2:
            CHANGES[change](*side)

    with on(tier):
        assert_follows_a_plain_loop(tier, work=[WORK[1]] * 2, between=between)


@pytest.mark.parametrize("tier", TIERS)
def test_weights_are_cast_once_for_an_update_and_never_go_stale(tier):
    def losses(is_step):
        model = model_on(tier)
        optimizer, weight = ek.SlicedAdamW(model.parameters(), 0.05), model.blocks()[0].weights()
        step = ehat.TrainStep(
            model, optimizer, SPACE, autocast=torch.bfloat16, accumulation_steps=2
        )
        for number in range(4):
            if number == 2:
                weight[-1].matrices[-1].data.mul_(-9)
            if is_step:
                yield step(tiny_batch((3, 2)), NARROW)
                continue
            with torch.autocast(DEVICE, torch.bfloat16):
                yield (loss := model(**tiny_batch((3, 2)), subnet=NARROW).loss).detach()
            (loss / 2).backward()
            if number % 2:
                optimizer.step()
                optimizer.zero_grad()

    with on(tier), mock.patch.object(torch, "_foreach_copy_", wraps=torch._foreach_copy_) as casts:
        got = [*losses(True)]
        count = sum(any(x.dim() == 2 for x in call.args[0]) for call in casts.call_args_list)
        torch.testing.assert_close(got, [*losses(False)])
    assert count == 2 and not torch.equal(got[1], got[2])


@pytest.mark.parametrize("tier", TIERS[1:])
def test_adamw_leaves_the_gradient_zero_without_another_launch(tier):
    with on(tier):
        model = model_on(tier)
        step = ehat.TrainStep(model, ek.SlicedAdamW(model.parameters()), SPACE)
        step(tiny_batch(), NARROW)
        update = step.steps._update
        update.apply({0})  # which uploads its table of addresses
        update.buffer[: update._grads[0].numel()] = 1
        with Launches() as launches:
            update.apply({0})
    assert (launches.kernels, launches.operators) == (2, 0) and not update.buffer.any()


@pytest.mark.parametrize("tier", TIERS[:1])
def test_a_fixed_head_size_reaches_a_graphs_attention(tier):
    def head_sizes(space):
        spying = mock.patch.object(Kernels, "attend", autospec=True, side_effect=Kernels.attend)
        with on(tier), spying as spy:
            model = model_on(tier)
            step = ehat.TrainStep(model, ek.SlicedAdamW(model.parameters()), space)
            step(tiny_batch((2,)), space.smallest)
        spec = spy.call_args.args[1]
        assert isinstance(spec.heads, ek.Size)
        return spec.head_size

    assert head_sizes(ehat.SearchSpace([12, 24], [1, 2], [8], [1], head_size=6)) == 6
    assert head_sizes(ehat.SearchSpace([12, 24], [1, 2], [8], [1])) is None


IRREGULAR = {
    "lacks attention_mask": lambda batch: batch.pop("attention_mask"),
    "has position_ids": lambda batch: batch.update(position_ids=batch["input_ids"] % 5),
}


@pytest.mark.parametrize("tier", TIERS[:1])
@pytest.mark.parametrize("fault", IRREGULAR)
def test_a_batch_that_a_graph_cannot_hold_runs_eagerly(tier, fault):
    IRREGULAR[fault](batch := tiny_batch((3, 3)))
    expected = model_on("cpu")(**batch, subnet=NARROW).loss
    with on(tier), pytest.warns(UserWarning, match=f"without CUDA graphs, because a batch {fault}"):
        model = model_on(tier)
        loss = ehat.TrainStep(model, ek.SlicedAdamW(model.parameters()), SPACE)(batch, NARROW)
    torch.testing.assert_close(loss.cpu(), expected)


@pytest.mark.parametrize("tier", ["cpu", *TIERS])
@pytest.mark.filterwarnings("ignore:some steps run without")
@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"labels": None}, "it needs labels"),
        ({"labels": [0, 1]}, "labels is a list, not a tensor"),
        ({"labels": torch.zeros(1, dtype=torch.int64)}, "the batch has 2 sequences"),
        ({"attention_mask": torch.ones(2, 1)}, "attention_mask is"),
    ],
)
def test_a_bad_batch_is_named_and_changes_nothing(tier, change, error):
    with on(tier):
        before = copy.deepcopy((model := model_on(tier)).state_dict())
        step = ehat.TrainStep(model, ek.SlicedAdamW(model.parameters()), SPACE)
        with pytest.raises(ehat.InputError, match=error):
            step(tiny_batch((2, 2)) | change, NARROW)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"autocast": "bf16"}, "autocast is torch.bfloat16"),
        ({"accumulation_steps": 0}, "accumulation_steps must be at least 1"),
        ({"max_grad_norm": -1.0}, "max_grad_norm must be at least 0"),
        ({"model": torch.nn.Linear(1, 1)}, "not a Linear"),
        ({"optimizer": torch.optim.SGD(tiny_model().parameters())}, "none of the model's"),
    ],
)
def test_bad_arguments_are_named(options, error):
    model = tiny_model()
    arguments = {"model": model, "optimizer": ek.SlicedAdamW(model.parameters())} | options
    with pytest.raises(ehat.InputError, match=error):
        ehat.TrainStep(**arguments, space=SPACE)(tiny_batch(), NARROW)


def test_a_prepared_optimizer_is_refused():
    model, accelerator = tiny_model(), Accelerator(cpu=True)
    optimizer = accelerator.prepare(ek.SlicedAdamW(model.parameters()))
    with pytest.raises(ehat.InputError, match=r"without accelerator\.prepare"):
        ehat.TrainStep(model, optimizer, SPACE, accelerator=accelerator)


@pytest.mark.parametrize("tier", ["cpu", TIERS[1]])
def test_a_pass_that_fails_midway_leaves_no_gradient_and_no_cast_copy_behind(tier):
    def weights_after(fails):
        model = model_on(tier)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        step = ehat.TrainStep(model, optimizer, SPACE, autocast=torch.bfloat16)
        full = mock.patch.object(passes.Take, "backward", side_effect=torch.OutOfMemoryError)
        if fails:
            with full, pytest.raises(torch.OutOfMemoryError):
                step(tiny_batch((2, 3)), DEEP)
        model.blocks()[0].weights()[-1].matrices[0].data.neg_()
        return step(tiny_batch((2, 3)), DEEP), model.state_dict()

    with on(tier):
        torch.testing.assert_close(weights_after(True), weights_after(False))


def test_batches_of_any_shapes_take_few_buffers():
    capacity, shapes = GrowingCapacity(), set()
    for rows in range(1, 65):
        for length in range(1, 513, 7):
            room = capacity(False, rows, length)
            assert room[0] >= rows and room[1] >= length and room[1] < max(2 * length, 17)
            shapes.add(room)
    assert len(shapes) <= 6 * 12 and capacity(False, 3, 100) == capacity(False, 64, 128)


def run_as_rank(folder):
    """The ranks' subnets differ in depth. Each parameter is a bucket."""
    accelerator, sent = Accelerator(cpu=True), []
    all_reduce, add = torch.distributed.all_reduce, direct._Node.backward

    def noted(what, function):
        return lambda *args, **options: sent.append(what) or function(*args, **options)

    with (
        on("library"),
        mock.patch.object(reduction, "BUCKET_BYTES", 1),
        mock.patch.object(reduction.dist, "all_reduce", noted("bucket", all_reduce)),
        mock.patch.object(direct._Node, "backward", noted("layer", add)),
    ):
        model = model_on("library")
        optimizer = OPTIMIZERS["SlicedAdamW"](model)
        with pytest.raises(ehat.InputError, match="gradients of 2 ranks, pass an accelerator"):
            ehat.TrainStep(model, optimizer, SPACE)
        step = ehat.TrainStep(model, optimizer, SPACE, accelerator=accelerator)
        for number in range(1 + accelerator.process_index, 5, 2):
            subnet, lengths = WORK[number - 1]
            step(tiny_batch(lengths, seed=number), subnet)
    if accelerator.is_main_process:  # whose first subnet has two layers
        first, second = [place for place, what in enumerate(sent) if what == "layer"][:2]
        assert first >= 4 and second - first > 16, "the head and a layer must be under way"
    torch.save(model.state_dict(), folder / f"{accelerator.process_index}.pt")


@needs_triton
@pytest.mark.skipif(HAS_GPU, reason="runs two ranks on the CPU")
def test_two_ranks_reduce_during_the_backward_pass_and_equal_one(tmp_path):
    launch_two_ranks(__file__, tmp_path)
    model = model_on("cpu")
    optimizer = OPTIMIZERS["AdamW"](model)
    list(plain_loop(model, optimizer, LambdaLR(optimizer, lambda _: 1), WORK, accumulation_steps=2))
    for rank in range(2):
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), model.state_dict())


if __name__ == "__main__":
    run_as_rank(Path(sys.argv[1]))
