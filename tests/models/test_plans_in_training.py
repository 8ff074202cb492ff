"""A planned layer trains to the bits of the op-by-op path, and autograd treats it as any node."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import ehat
import ehat_kernels as ek
from ehat.models.families import FAMILIES
from ehat_kernels.backends.cpu import INSTRUCTION_SETS
from ehat_kernels.check.compare import poisoned_buffers

from ..support.generators import GENERATORS, padded, randomised, sentences
from ..support.models import tiny_batch, tiny_model
from ..support.plans import op_by_op, planned
from ..support.stock import stock_config

PLAIN = [name for name, own in FAMILIES.items() if not own.pre_norm and not own.relative_bias]


@pytest.fixture(autouse=True)
def on_the_kernels():
    with ek.use_backend("cpu"):
        yield


def step_of(model, *inputs, context=nullcontext, **options):
    def step():
        torch.manual_seed(0)
        model.train().zero_grad()
        with context():
            out = model(*inputs, **options)[0]
        out.float().sin().sum().backward()
        grads = {name: x.grad for name, x in model.named_parameters() if x.grad is not None}
        return out, grads, torch.rand(1)

    return step


def assert_trained_alike(step, called=0):
    with poisoned_buffers():
        got, layers = planned(step)
    assert layers == called
    torch.testing.assert_close(got, op_by_op(step), rtol=0, atol=0)


@pytest.mark.parametrize("is_mixed", [False, True])
@pytest.mark.parametrize("family", PLAIN)
def test_every_family_of_berts_kind_trains_alike(family, dtype, is_mixed):
    model = randomised(ehat.SupernetForTokenClassification(stock_config(family, pad_token_id=1)))
    model.to(torch.float32 if is_mixed else dtype)
    subnets = None, *model.load_space().sample_distinct(2, seed=0)

    def context():
        return torch.autocast("cpu", dtype, is_mixed and dtype != torch.float32)

    for subnet, lengths in zip(subnets, ([1], [7, 2, 5], [120, 90]), strict=True):
        batch = padded(sentences(lengths), 1)
        assert_trained_alike(step_of(model, *batch, subnet=subnet, context=context))


@pytest.mark.parametrize("instruction_set", INSTRUCTION_SETS)
def test_a_classifier_calls_only_its_last_layer(instruction_set):
    model = tiny_model(hidden_size=96, intermediate_size=800)
    with ek.use_backend(f"cpu:{instruction_set}"):
        for threads, subnet in enumerate(model.load_space().sample_distinct(3, seed=0), 1):
            torch.set_num_threads(threads)
            assert_trained_alike(step_of(model, **tiny_batch([16] * 5 * threads), subnet=subnet), 1)


def test_a_translators_encoder_trains_alike():
    model, (ids, mask) = GENERATORS["post-norm"](), padded(sentences([5, 1, 3]), 1)
    subnet = model.load_space().sample_distinct(1, seed=1)[0]
    step = step_of(model, ids, mask, labels=ids, subnet=subnet)
    got, layers = planned(step)
    expected, all_layers = op_by_op(lambda: planned(step))
    assert layers < all_layers
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


@pytest.mark.parametrize("trained", ["bias", "LayerNorm", "value", "layer.1"])
def test_frozen_parameters_get_no_gradient(trained):
    model = tiny_model()
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(trained in name)
    assert_trained_alike(step_of(model, **tiny_batch()), 1)


def test_saved_tensors_may_move_and_be_read_twice():
    model, batch = tiny_model(), tiny_batch()

    def copying():
        return torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone)

    assert_trained_alike(step_of(model, **batch, context=copying), 1)
    loss, weight = model(**batch).loss, model.blocks()[0].weights()[0].matrices[0]
    assert torch.equal(*(torch.autograd.grad(loss, weight, retain_graph=True)[0] for _ in range(2)))


@pytest.mark.parametrize("place", range(3))
def test_layers_after_a_hook_see_what_it_did(place):
    model = randomised(tiny_model(ehat.SupernetForTokenClassification))
    last = model.blocks()[-1].weights()[-1].projections[0].weight

    def hook(layer, inputs):
        last.data = torch.randn_like(last)

    model.blocks()[place].register_forward_pre_hook(hook)
    assert_trained_alike(step_of(model, *padded(sentences([7, 2, 5]), 1)), 1)


def test_the_words_that_a_hook_keeps_stay_as_they_were():
    model, kept = tiny_model().train(), []
    model.get_input_embeddings().register_forward_hook(lambda *a: kept.extend((a[2], a[2].clone())))
    model(**tiny_batch())
    assert torch.equal(*kept)


def test_layers_are_called_where_somebody_could_tell():
    model, batch = tiny_model().train(), tiny_batch()
    with model.blocks()[0].register_full_backward_hook(lambda *_: None):
        assert planned(lambda: model(**batch))[1] == 2
    model._set_gradient_checkpointing(True, partial(checkpoint, use_reentrant=False))
    assert planned(lambda: model(**batch))[1] == 3


@pytest.mark.parametrize(
    ("spoil", "error"),
    [
        (lambda x: setattr(x, "data", x[:, :-1].clone()), "has changed since the forward pass"),
        (lambda x: x.untyped_storage().resize_(0), "has no storage"),
        (lambda x: x.detach().mul_(2), "modified by an inplace operation"),
    ],
)
def test_a_weight_that_changed_since_the_forward_pass_is_refused(spoil, error):
    model = tiny_model()
    loss = model(**tiny_batch()).loss
    spoil(model.blocks()[0].weights()[-1].matrices[0])
    with pytest.raises((ValueError, RuntimeError), match=error):
        loss.backward()
