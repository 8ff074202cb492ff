"""Orders a model so that its leading blocks lose little, and its output stays."""

import hashlib
from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ..models.family import LAYER_ORDER_KEY
from ..models.heads.causal_lm import SupernetForCausalLM
from ..models.layers.captured import CapturedOutputs
from ..models.single_stack import SingleStackSupernet
from ..models.supernet import CHANNELS_KEY, ROTATION_KEY
from ..progress_bars import bar
from ..types import Batch
from .curvature import Sensitivity
from .importance import order_by_scores
from .ordering import find_ordering

# The next layer to drop is the best, on so many batches, of so many that change the stream least.
_TRIAL_BATCHES, _TRIED_LAYERS = 2, 4


class _ChannelStatistics:
    """The hidden channels' covariance as norms see them, and their effect on the loss."""

    def __init__(self, model: SingleStackSupernet) -> None:
        width, zeros = model.config.hidden_size, next(model.parameters()).new_zeros
        self.covariance, self.effects = zeros(width, width), zeros(width)

    def add(self, sublayers: Sequence[Sensitivity]) -> None:
        effects = sublayers[0].activations.stream * sublayers[0].gradient
        for (stream, _, change), gradient, _ in sublayers:
            self.covariance.addmm_((normed := F.normalize(stream)).T, normed)
            effects += change * gradient
        self.effects += effects.square().sum(0)

    def scores(self) -> Tensor:
        return torch.add(*(x / x.sum() for x in (self.effects, self.covariance.diagonal())))


def dropping_order(
    layers: Sequence[int], least: int, tried: int, divergence: Callable[[list[int]], float]
) -> list[int]:
    """Orders `layers` so that the first to be dropped is last; they come with the likeliest last.
    Until the `least` are left, the smallest `divergence` picks among the `tried` likeliest."""
    kept, dropped = [*layers], list[int]()
    for _ in bar("Ranking layers", range(len(kept) - least)):
        weakest = min(kept[-tried:], key=lambda layer: divergence(sorted({*kept} - {layer})))
        dropped.insert(0, weakest)
        kept.remove(weakest)
    return kept + dropped


@torch.no_grad()
def _layer_order(
    model: SupernetForCausalLM, block_influence: Tensor, batches: Sequence[Batch]
) -> list[int]:
    """The layers, the most important first. Trials settle the last quarter, which spaces drop."""
    full, run = model.full_subnet, partial(model, output_logits=False)
    teachers = [CapturedOutputs(is_teacher=True) for _ in batches]
    for batch, teacher in zip(batches, teachers, strict=True):
        run(**batch, subnet=full, captured=teacher)

    def divergence(layers: list[int]) -> float:
        subnet = full.only_layers(layers)
        return sum(
            float(run(**batch, subnet=subnet, captured=CapturedOutputs(teacher.lm_head)).loss)
            for batch, teacher in zip(batches, teachers, strict=True)
        )

    layers = block_influence.argsort(descending=True, stable=True).tolist()
    return dropping_order(layers, len(layers) - len(layers) // 4, _TRIED_LAYERS, divergence)


@torch.no_grad()
def _rotate(model: SupernetForCausalLM, covariance: Tensor) -> None:
    """Rotates the stream to its principal axes, as SliceGPT does. An RMSNorm is blind to that once
    its gain has been folded into what reads it, and so the output layer must be untied."""
    axes = torch.linalg.eigh(covariance.double()).eigenvectors.flip(1)
    sublayers = [sublayer.matrices for layer in model.blocks() for sublayer in layer.weights()]
    readers = [*(matrices[:-1] for matrices in sublayers), [model.output_weight]]
    for norm, weights in zip(model.backbone.stream_norms(), readers, strict=True):
        for weight in weights:
            weight.copy_(weight.double() * norm.weight @ axes)
        norm.weight.fill_(1)
    writers = [matrices[-1].T for matrices in sublayers]
    for weight in model.backbone.token_embedding.weight, *writers:
        weight.copy_(weight.double() @ axes)
    digest = hashlib.blake2b(axes.cpu().numpy().tobytes(), digest_size=6).hexdigest()
    setattr(model.config, ROTATION_KEY, digest)
    model.config.__dict__.pop(CHANNELS_KEY, None)


def sort_model(model: SingleStackSupernet, batches: Sequence[Batch]) -> None:
    """Orders heads and neurons in place. A Llama-style model's hidden channels are ordered too, by
    a rotation if its output layer is untied, and its layers' order is noted in its config."""
    if not (isinstance(model, SupernetForCausalLM) and model.family.rescales_norms):
        ordering = find_ordering(model, bar("Measuring", batches))
        order_by_scores(model, ordering.scores, by_channel=None).apply(model)
        return
    channels = _ChannelStatistics(model)
    ordering = find_ordering(model, bar("Measuring", batches), channels.add)
    rotates = model.family.may_rotate and not model.is_tied
    by_channel = None if rotates else channels.scores()
    order_by_scores(model, ordering.scores, by_channel).apply(model)
    if rotates:
        _rotate(model, channels.covariance)
    order = _layer_order(model, ordering.block_influence, batches[:_TRIAL_BATCHES])
    setattr(model.config, LAYER_ORDER_KEY, order)
