"""Second-order pruning, against brute force and plain least squares."""

import itertools
import random

import pytest
import torch
from sklearn.linear_model import LinearRegression, Ridge

import ehat
from ehat.models.families import TEXT_MODELS
from ehat.pruning.allocation import Option, allocate
from ehat.pruning.elimination import input_losses, survival
from ehat.pruning.importance import order_by_scores
from ehat.pruning.ordering import Ordering, find_ordering
from ehat.pruning.refitting import refitted
from ehat.pruning.regression import FIT_SLOPE, Covariance, regression

from ..support.stock import save_stock


@pytest.mark.parametrize("seed", range(8))
def test_allocation_finds_what_trying_every_choice_does(seed):
    """Each sublayer has a fixed cost, and losses that need not be convex."""
    rng = random.Random(seed)
    sublayers = [
        [Option(n, loss, (3 + n) * bool(n)) for n, loss in enumerate(falling)]
        for falling in (sorted((rng.random() for _ in range(4)), reverse=True) for _ in range(5))
    ]
    budget = rng.randrange(4, 28) + 0.5
    choices = (c for c in itertools.product(*sublayers) if sum(x.cost for x in c) <= budget)
    best = min(choices, key=lambda choice: sum(option.loss for option in choice))
    assert allocate(sublayers, budget) == [option.width for option in best]
    assert allocate(sublayers, -1) == [0] * 5


def lost_by_keeping(kept, inputs, weight):
    outputs = inputs @ weight.T
    if not kept:
        return float(outputs.square().sum())
    solution = torch.linalg.lstsq(inputs[:, kept], outputs).solution
    return float((outputs - inputs[:, kept] @ solution).square().sum())


@pytest.mark.parametrize("size", [1, 3])
def test_each_unit_to_go_is_the_one_that_least_squares_misses_least(size):
    inputs = (torch.randn(200, 12) @ torch.randn(12, 12)).double()
    weight, left, gone = torch.randn(5, 12).double(), [*range(12 // size)], []

    def without(unit):
        kept = [size * stays + n for stays in left if stays != unit for n in range(size)]
        return lost_by_keeping(kept, inputs, weight)

    while left:
        gone.append(min(left, key=without))
        left.remove(gone[-1])
    assert survival(weight, inputs.T @ inputs, size).argsort().tolist() == gone


def test_the_losses_are_those_of_refitting_each_leading_block():
    inputs = (torch.randn(200, 9) @ torch.randn(9, 9)).double()
    weight, order = torch.randn(5, 9).double(), torch.randperm(9)
    losses = input_losses(weight, inputs.T @ inputs, order)
    expected = [lost_by_keeping(order[:n].tolist(), inputs, weight) for n in range(9)]
    assert [float(losses[n:].sum()) for n in range(9)] == pytest.approx(expected)


def test_the_regression_is_weighted_least_squares_but_for_its_ridge(monkeypatch):
    for name in "_LEAST_RIDGE", "FIT_SLOPE":
        monkeypatch.setattr(f"ehat.pruning.regression.{name}", 0)
    monkeypatch.setattr("ehat.pruning.regression._GRAM_BLOCK", 3)
    rows, targets, weights = torch.randn(300, 7) + 1, torch.randn(300, 2), torch.randn(300).relu()
    matrix, bias = regression(*(x.split(100) for x in (rows, targets, weights)), has_bias=True)
    expected = LinearRegression().fit(rows, targets, weights)
    assert matrix.numpy() == pytest.approx(expected.coef_, abs=1e-3)
    assert bias.numpy() == pytest.approx(expected.intercept_, abs=1e-3)


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("count", [1, 30, 300], ids="{} rows".format)
def test_fewer_or_more_rows_than_inputs_get_the_same_ridge(monkeypatch, count, has_bias):
    monkeypatch.setattr("ehat.pruning.regression._GRAM_BLOCK", 16)
    rows = (torch.randn(count + 5, 40) * torch.rand(40) + 1).double()
    targets, weights = torch.randn(count + 5, 3).double(), torch.rand(count + 5).double()
    weights[:5] = 0
    covariance = Covariance(rows, 40, is_centred=has_bias)
    covariance.add(rows, weights)
    centred = (rows - has_bias * weights @ rows / weights.sum()).numpy()
    plain = (centred.T * weights.numpy()) @ centred
    ridge = (float(weights.sum()) * covariance.damped(FIT_SLOPE).numpy() - plain).diagonal()
    expected = Ridge(fit_intercept=has_bias).fit(rows.numpy() / ridge**0.5, targets, weights)
    matrix, bias = regression(*(x.split(20) for x in (rows, targets, weights)), has_bias)
    assert matrix.numpy() == pytest.approx(expected.coef_ / ridge**0.5, abs=1e-6)
    assert bias.numpy() == pytest.approx(expected.intercept_, abs=1e-6)


# How much a fit gains on so small a model is partly chance. Phi-3 is held to Mistral's very fit.
@pytest.fixture(params=[name for name in TEXT_MODELS if name != "phi3"])
def ordered(request, tmp_path):
    """An embedder of each family, transformers' backbone of it, its ordering, and batches."""
    family = request.param
    stock, _ = save_stock(tmp_path, family, "")
    model = ehat.SupernetForEmbedding.from_pretrained(tmp_path).eval()
    ids = torch.randint(6, 30, (9, 16, 12))
    batches = [{"input_ids": x, "attention_mask": torch.ones_like(x)} for x in ids]
    find_ordering(model, batches[:-1]).save(tmp_path / "order")
    ordering = Ordering.load(tmp_path / "order")
    order_by_scores(model, ordering.scores, None).apply(model)
    return model, stock, ordering, batches


@torch.no_grad()
def test_an_ordering_keeps_the_outputs_and_a_fit_is_nearer_than_a_cut(ordered):
    model, stock, ordering, (*batches, new) = ordered
    expected, full = stock(**new).last_hidden_state.mean(1), model.full_subnet

    def distance(embedder, subnet=None):
        return float((embedder(**new, subnet=subnet).embeddings - expected).square().mean())

    heads = full.num_heads[0]
    later_heads = heads if model.family.is_causal else 0
    keys = full.key_heads and [full.key_heads[0]] * 2
    subnets = [
        ehat.Subnet(16, [heads, later_heads], [0, 16], [8, 8], key_heads=keys),
        ehat.Subnet(16, [heads], [16], [8], key_heads=keys and keys[:1]),
    ]
    *fits, whole = refitted(model, [*subnets, full], batches, ordering.token_weights)
    assert distance(model) < 1e-10 and distance(whole) < 1e-10
    for subnet, fit in zip(subnets, fits, strict=True):
        assert distance(fit) < 0.7 * distance(model, subnet)


@torch.no_grad()
def test_what_the_outputs_ignore_is_worth_nothing(tmp_path):
    """These neurons write much, but only to a channel that the classifier cannot see."""
    stock, _ = save_stock(tmp_path, "gpt2", "SequenceClassification", pad_token_id=1)
    blind = torch.ones(16)  # a LayerNorm removes the mean
    stock.transformer.h[1].mlp.c_proj.weight[:20] = 3 * blind
    stock.save_pretrained(tmp_path)
    model = ehat.SupernetForSequenceClassification.from_pretrained(tmp_path).eval()
    ids = torch.randint(6, 200, (8, 64, 6))
    batches = [{"input_ids": x, "attention_mask": torch.ones_like(x)} for x in ids]
    scores = find_ordering(model, batches).scores[3]
    assert sorted(scores.argsort()[:20].tolist()) == [*range(20)]


def test_wide_groups_of_heads_are_ordered_on_several_threads():
    inputs, weight = torch.randn(900, 576), torch.randn(8, 576)
    weight[:, :192] *= 10
    weight[:, 384:] *= 3
    torch.set_num_threads(2)
    assert survival(weight, inputs.T @ inputs, 192).tolist() == [2, 0, 1]


def test_stacked_projections_are_ordered_and_fitted_as_separate_ones_are(tmp_path):
    mistral, _ = save_stock(tmp_path / "mistral", "mistral", "", rms_norm_eps=1e-5)
    phi, _ = save_stock(tmp_path / "phi3", "phi3", "")
    weights = mistral.state_dict()
    for name in [name for name in phi.state_dict() if name not in weights]:
        stack, parts = ("qkv", "qkv") if "qkv" in name else ("gate_up", ("gate", "up"))
        weights[name] = torch.cat([weights.pop(name.replace(stack, part)) for part in parts])
    phi.load_state_dict(weights)
    phi.save_pretrained(tmp_path / "phi3")
    ids = torch.randint(6, 30, (8, 16, 12))
    batches = [{"input_ids": x, "attention_mask": torch.ones_like(x)} for x in ids]
    subnet = ehat.Subnet(16, [1, 2], [0, 16], [8, 8], key_heads=[1, 1])

    def fitted_vectors(family):
        model = ehat.SupernetForEmbedding.from_pretrained(tmp_path / family).eval()
        ordering = find_ordering(model, batches)
        order_by_scores(model, ordering.scores, None).apply(model)
        return refitted(model, [subnet], batches, ordering.token_weights)[0](**batches[0])[0]

    torch.testing.assert_close(fitted_vectors("phi3"), fitted_vectors("mistral"))
