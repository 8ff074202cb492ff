"""A layer whose Triton launches are replayed from a tape trains as one whose launchers run."""

from contextlib import nullcontext
from functools import partial
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import ehat
import ehat_kernels as ek
from ehat.models.layers.packing import Tokens
from ehat_kernels.plans import taped

from ..models.test_plans import model_of
from ..support.backends import HAS_GPU, needs_triton
from ..support.generators import GENERATORS, padded, sentences
from ..support.gpu import DEVICE, gpu
from ..support.models import tiny_batch, tiny_model

pytestmark = [needs_triton, pytest.mark.gpu] if HAS_GPU else [needs_triton]


@pytest.fixture(autouse=True)
def replays(monkeypatch):
    """A list with an entry for each layer that a tape has served."""
    served, forward = [], taped._Node.forward
    monkeypatch.setattr(taped, "_tapes", {})
    monkeypatch.setattr(taped, "WARM_UP_CALLS", 1)
    monkeypatch.setattr(taped._Node, "forward", lambda *a: served.append(1) or forward(*a))
    with ek.use_backend("triton"):
        yield served


def results(model, batch, autocast=None, **options):
    torch.manual_seed(0)
    model.train().zero_grad()
    with torch.autocast(DEVICE, autocast, autocast is not None):
        out = model(*batch, **options)[0]
    out.float().sin().sum().backward()
    return out, {name: x.grad for name, x in model.named_parameters() if x.grad is not None}


def assert_alike(model, batch, **options):
    """Only the order of a sum may differ, so 16 bits may be off by a rounding."""
    got = results(model, batch, **options)
    with mock.patch.object(taped, "run", lambda *_: None):
        expected = results(model, batch, **options)
    torch.testing.assert_close(got, expected, **{"rtol": 2e-3, "atol": 1e-3} if HAS_GPU else {})


@pytest.mark.parametrize(
    ("name", "head", "autocast"),
    [
        ("bert", "SequenceClassification", torch.float16),
        ("gpt2", "SequenceClassification", None),
        ("llama", "SequenceClassification", torch.float16),
        ("modernbert", "TokenClassification", None),
    ],
)
def test_one_tape_serves_batches_of_other_lengths(replays, name, head, autocast):
    model, subnets = model_of(name, getattr(ehat, f"SupernetFor{head}"))
    subnet, counts = subnets[-1], []
    for lengths in [5, 2], [1, 9]:
        assert_alike(
            model.to(DEVICE), padded(sentences(lengths), 1), autocast=autocast, subnet=subnet
        )
        counts.append(len(taped._tapes))
    assert len(replays) == 2 * subnet.num_layers and counts[0] == counts[1]


@pytest.mark.parametrize("name", ["mpnet", "qwen3", "translator"])
def test_a_layer_that_needs_more_than_triton_runs_without_a_tape(replays, name):
    batch, options = padded(sentences([3, 2]), 1), {}
    if name == "translator":
        model, options = GENERATORS["pre-norm"](), {"labels": batch[0]}
    else:
        model, _ = model_of(name, ehat.SupernetForSequenceClassification)
    subnet = model.load_space().smallest
    assert_alike(model.to(DEVICE), batch, subnet=subnet, **options)
    assert len(replays) < len(model.blocks(subnet))


def one_layer(**changes):
    return tiny_model(num_hidden_layers=1, **changes).to(DEVICE), [*tiny_batch((3, 2)).values()][:2]


def test_a_tape_follows_weights_that_move_freeze_or_turn(replays):
    model, batch = one_layer()
    weight = model.blocks()[0].weights()[-1].matrices[0]
    for change in (
        lambda: None,
        lambda: setattr(weight, "data", -weight.data),
        lambda: setattr(weight, "data", torch.randn_like(weight.T.contiguous()).T),
        lambda: weight.requires_grad_(False),
    ):
        change()
        assert_alike(model, batch)
    assert (len(replays), len(taped._tapes)) == (4, 3)
    weight.data = weight[:, :-1].clone()
    with pytest.raises(ValueError, match="allows 0 to 23"):
        results(model, batch)


def test_a_checkpointed_layer_takes_no_tape_between_its_two_forward_passes(replays, monkeypatch):
    monkeypatch.setattr(taped, "WARM_UP_CALLS", 2)
    model, batch = one_layer(hidden_size=12)
    model._set_gradient_checkpointing(True, partial(checkpoint, use_reentrant=False))
    assert_alike(model, batch)
    assert not replays


def test_a_gain_that_changed_since_the_forward_pass_is_refused():
    model, batch = one_layer()
    loss, gain = model.train()(*batch).logits.sum(), model.blocks()[0].weights()[0].norm.weight
    gain.data = gain[:-1].clone()
    with pytest.raises(ValueError, match="has changed since the forward pass"):
        loss.backward()


@pytest.mark.skipif(HAS_GPU, reason="compute-sanitizer does this on a GPU")
@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_it_touches_no_row_beyond_those_in_use(replays, name):
    """The input, the result and its gradient are shorter than the tape's capacity."""
    model, _ = model_of(name, ehat.SupernetForCausalLM)
    layer, size = model.train().blocks()[0], model.sizes_for(None).layers[0]
    width, empty, guarded = model.config.hidden_size, torch.empty, []

    def before_nans(values):
        guarded.append(whole := torch.full((16, width), torch.nan))
        return whole[:5].copy_(values)

    def guarding(*args, size=(), **options):
        return (
            before_nans(torch.zeros(size))
            if size == (5, width)
            else empty(*args or [size], **options)
        )

    tokens = model.backbone.with_positions(
        Tokens(width, ek.Offsets([2, 3], "cpu"), 5), torch.arange(5)
    )
    x, grad = (before_nans(torch.randn(5, width)).detach() for _ in range(2))
    with mock.patch.object(torch, "empty", guarding):
        out = layer(x.requires_grad_(), size, tokens)
    out.backward(grad)
    assert replays and len(guarded) == 3 and all(whole[5:].isnan().all() for whole in guarded)
    assert all(t.isfinite().all() for t in (out, x.grad, *(p.grad for p in layer.parameters())))


def test_it_adds_to_lent_gradients_and_reads_lent_cast_copies(replays):
    def weights_after(runs_tapes):
        model = tiny_model(num_hidden_layers=2).train().to(DEVICE)
        optimizer, space = torch.optim.SGD(model.parameters(), 0.1), model.load_space("full")
        step = ehat.TrainStep(
            model, optimizer, space, autocast=torch.bfloat16, accumulation_steps=2
        )
        step.take_known_tier()
        step.steps.use_graphs(False)
        with nullcontext() if runs_tapes else mock.patch.object(taped, "run", lambda *_: None):
            for lengths in (3, 2), (1, 4):
                step(tiny_batch(lengths))
        return model.state_dict()

    with gpu():
        torch.testing.assert_close(weights_after(True), weights_after(False))
    assert len(replays) == 4


def test_a_tape_waits_for_a_launch_to_recur_and_never_serves_deterministic_mode(
    replays, monkeypatch
):
    monkeypatch.setattr(taped, "WARM_UP_CALLS", 2)
    (model, batch), counts = one_layer(hidden_size=8), []
    for is_deterministic in False, False, True:
        with mock.patch.object(taped.host, "must_repeat_exactly", lambda: is_deterministic):  # noqa: B023
            model.train()(*batch)
        counts.append(len(replays))
    assert counts == [0, 1, 1]
