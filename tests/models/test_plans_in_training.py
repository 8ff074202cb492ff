"""A recorded layer trains as its steps do one by one, and autograd treats it as any node."""

import copy
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import ehat
import ehat_kernels as ek
from ehat.models.families import FAMILIES, TEXT_MODELS
from ehat_kernels.backends.cpu import INSTRUCTION_SETS
from ehat_kernels.check.compare import assert_accurate, poisoned_buffers
from ehat_kernels.check.masks import kernel_masks

from ..support.generators import GENERATORS, padded, randomised, sentences
from ..support.models import tiny_batch, tiny_model
from ..support.plans import op_by_op, ways_of, without_cpp
from ..support.stock import stock_config
from .test_plans import freed, halved, model_of, shrunk

PLANNED = [name for name in TEXT_MODELS if name != "deberta-v2"]
PLAIN = [x for x in PLANNED if not FAMILIES[x].pre_norm and not FAMILIES[x].relative_bias]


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


def assert_trained_alike(step, in_python=0):
    """C++ gives the bits of the same kernel calls from Python."""
    with poisoned_buffers():
        got, ways = ways_of(step)
        expected = without_cpp(step)
    assert ways.pop("direct", 0) == in_python and ways.keys() == {"C++"}
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


def assert_near_float64(model, *inputs, autocast=None, **options):
    """The ops' own rule of accuracy, for a whole model's output and gradients."""

    def results(model, backend, autocast=None):
        context = partial(torch.autocast, "cpu", autocast, autocast is not None)
        with ek.use_backend(backend), kernel_masks():
            out, grads, _ = step_of(model, *inputs, context=context, **options)()
        return torch.cat([x.detach().flatten() for x in (out, *grads.values())])

    with poisoned_buffers():
        got, ways = ways_of(lambda: results(model, ek.active_backend("cpu"), autocast))
    plain = results(model, "torch", autocast)
    exact = results(copy.deepcopy(model).double(), "torch")
    assert "op by op" not in ways
    assert_accurate("a gradient", got, plain, exact, autocast or model.dtype)


@pytest.mark.parametrize("head", ["SequenceClassification", "TokenClassification"])
@pytest.mark.parametrize("name", PLANNED)
def test_every_family_trains_recorded_as_op_by_op(name, head):
    if head == "TokenClassification" and FAMILIES[name].is_causal:
        head = "CausalLM"
    model, subnets = model_of(name, getattr(ehat, f"SupernetFor{head}"))
    for subnet, lengths in zip(subnets, ([1], [7, 2, 5], [120, 90]), strict=False):
        step = step_of(model, *padded(sentences(lengths), 1), subnet=subnet)
        with poisoned_buffers():
            got, ways = ways_of(step)
        assert ways and "op by op" not in ways
        torch.testing.assert_close(got, op_by_op(step), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["bert", "gpt2", "mpnet", "qwen3"])
@pytest.mark.parametrize("backend", ["cpu", "library", "library:torch"])
@pytest.mark.parametrize("is_mixed", [False, True])
def test_a_recorded_layer_is_as_accurate_as_torch_in_16_bits(name, backend, is_mixed):
    model, subnets = model_of(name, ehat.SupernetForSequenceClassification)
    model.to(torch.float32 if is_mixed else torch.bfloat16).uses_dropout = backend == "cpu"
    inputs, autocast = padded(sentences([7, 2, 5]), 1), torch.bfloat16 if is_mixed else None
    with ek.use_backend(backend):
        assert_near_float64(model, *inputs, subnet=subnets[-1], autocast=autocast)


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
def test_only_a_classifiers_last_layer_is_walked_in_python(instruction_set):
    model = tiny_model(hidden_size=96, intermediate_size=800)
    with ek.use_backend(f"cpu:{instruction_set}"):
        for threads, subnet in enumerate(model.load_space().sample_distinct(3, seed=0), 1):
            torch.set_num_threads(threads)
            step = step_of(model, **tiny_batch([16] * 5 * threads), subnet=subnet)
            if subnet.num_layers > 1:
                assert_trained_alike(step, in_python=1)


@pytest.mark.parametrize("name", ["post-norm", "pre-norm"])
def test_a_translator_trains_alike(name):
    model, (ids, mask) = GENERATORS[name](), padded(sentences([5, 1, 3]), 1)
    model.config.update({"dropout": 0.1, "attention_dropout": 0.1, "activation_dropout": 0.1})
    for subnet in model.load_space().sample_distinct(2, seed=1):
        got, ways = ways_of(step := step_of(model, ids, mask, labels=ids, subnet=subnet))
        assert ways.keys() == {"direct"}
        torch.testing.assert_close(got, op_by_op(step))


@pytest.mark.parametrize("trained", ["norm", "down_proj", "k_proj", "layers.1"])
def test_a_pre_norm_layers_frozen_parameters_get_no_gradient(trained):
    model, _ = model_of("qwen3", ehat.SupernetForCausalLM)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(trained in name)
    got = (step := step_of(model, *padded(sentences([7, 2]), 1)))()
    assert got[1].keys() == {name for name, _ in model.named_parameters() if trained in name}
    torch.testing.assert_close(got, op_by_op(step), rtol=0, atol=0)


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
    assert_trained_alike(step_of(model, *padded(sentences([7, 2, 5]), 1)))


@pytest.mark.parametrize("name", ["bert", "roberta"])
def test_the_recorded_embedding_trains_as_its_modules_do(name):
    """A hook makes the modules be called. Padding's rows get no gradient."""
    model, _ = model_of(name, ehat.SupernetForTokenClassification)
    got = (step := step_of(model, torch.tensor([[1, 5, 1, 7]]), torch.ones(1, 4)))()
    with model.get_input_embeddings().register_forward_hook(lambda *_: None):
        torch.testing.assert_close(got, step(), rtol=0, atol=0)
    grad = model.get_input_embeddings().weight.grad
    assert grad[5].any() and not grad[1].any()


def test_a_weight_that_is_stored_transposed_gets_its_gradient_in_that_layout():
    model, subnets = model_of("gpt2", ehat.SupernetForCausalLM)
    weight = model.blocks()[0].mlp.c_fc.weight
    (grad,) = torch.autograd.grad(model(torch.tensor([[3, 4]]), subnet=subnets[1])[0].sum(), weight)
    assert grad.is_contiguous() and grad.any()


def test_the_embeddings_that_a_hook_keeps_stay_as_they_were():
    model, kept = tiny_model().train(), []
    model.get_input_embeddings().register_forward_hook(lambda *a: kept.extend((a[2], a[2].clone())))
    model(**tiny_batch())
    assert torch.equal(*kept)


@pytest.mark.parametrize("name", ["bert", "llama"])
def test_a_checkpointed_layer_is_recorded_too(name):
    model, subnets = model_of(name, ehat.SupernetForSequenceClassification)
    step = step_of(model, *padded(sentences([7, 2, 5]), 1), subnet=subnets[-1])
    expected = step()
    model._set_gradient_checkpointing(True, partial(checkpoint, use_reentrant=False))
    got, ways = ways_of(step)
    assert "op by op" not in ways
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("spoil", "error"),
    [(shrunk, "allows 0 to 23"), (halved, "is torch.float16"), (freed, "has no storage")],
)
def test_a_weight_that_does_not_fit_gets_the_ops_error(spoil, error):
    model = tiny_model().train()
    with torch.no_grad():
        spoil(model.blocks()[-1].weights()[-1].matrices[0])
    with pytest.raises((ValueError, TypeError), match=error):
        model(**tiny_batch())


@pytest.mark.parametrize("layer", [0, -1], ids=["C++", "direct"])
@pytest.mark.parametrize(
    ("spoil", "error"),
    [
        (lambda x: setattr(x, "data", x[:, :-1].clone()), "has changed since the forward pass"),
        (lambda x: x.untyped_storage().resize_(0), "has no storage"),
        (lambda x: x.detach().mul_(2), "modified by an inplace operation"),
    ],
)
def test_a_weight_that_changed_since_the_forward_pass_is_refused(spoil, error, layer):
    model = tiny_model()
    loss = model(**tiny_batch()).loss
    spoil(model.blocks()[layer].weights()[-1].matrices[0])
    with pytest.raises((ValueError, RuntimeError), match=error):
        loss.backward()
