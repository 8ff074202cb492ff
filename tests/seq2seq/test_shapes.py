"""Which layers an encoder-decoder loses, under a made-up divergence and made-up costs."""

from types import SimpleNamespace

import pytest
import torch

import ehat
from ehat.compression.shaping.costs import SublayerCosts
from ehat.compression.shaping.two_stack_shapes import TwoStackShapes
from ehat.compression.shaping.two_stack_stages import TwoStackStages

from ..support.seq2seq import tiny_config

# A decoder's layer costs 0.2 and an encoder's 0.05, of which a fifth is its FFN's.
COSTS = SublayerCosts(0, [0.04, 0, 0.16, 0, 0], [0, 0.01 / 40, 0, 0, 0.04 / 40])


def proposed_layers(divergence, budget):
    """`divergence` takes each stack's missing layers, of four."""
    model = ehat.SupernetForSeq2SeqLM(tiny_config("t5", num_layers=4))
    stages = TwoStackStages(model, None, None, TwoStackShapes(model, lambda _: True), None, 1e3)
    stages.pace = 1e-6
    stages.divergence = lambda _, subnet, batches: divergence(
        *({0, 1, 2, 3} - {*kept} for kept in subnet.stack_units())
    )
    stages._ordering = SimpleNamespace(
        losses=[torch.ones(count) for count in model.full_subnet.units().values()],
        block_influence=torch.tensor([9.0, 1, 1, 1] * 2),
    )
    subnets = (ladder(budget) for ladder in stages.ladders(COSTS, budget, any_shape=False))
    return [tuple([*kept] for kept in subnet.stack_units()) for subnet in subnets]


def test_a_broken_decoder_does_not_hide_what_the_encoder_is_worth():
    def saturating(encoder, decoder):
        return max(min(len(encoder), 1), 0.5 * len(decoder) ** 1.5)

    assert all(encoder == [0, 1, 2, 3] for encoder, _ in proposed_layers(saturating, 0.45))


@pytest.mark.parametrize(("budget", "kept"), [(0.61, [0, 3]), (0.41, [0])])
def test_the_last_layer_goes_last(budget, kept):
    def least_for_the_last(encoder, decoder):
        return 10 * len(encoder) + sum(4 - layer for layer in decoder)

    assert ([0, 1, 2, 3], kept) in proposed_layers(least_for_the_last, budget)


def test_cheap_layers_come_back_once_a_costly_one_has_gone():
    def least_for_the_encoder(encoder, decoder):
        return 0.01 * sum(encoder) + sum(decoder)

    assert ([0, 1, 2, 3], [0, 2, 3]) in proposed_layers(least_for_the_encoder, 0.81)
