"""One order of a model's heads and neurons, from which a subnet of any size can be cut."""

from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, pairwise
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import Tensor

from ..models.supernet import Supernet
from ..progress_bars import bar
from ..storage.files import replacing
from ..types import Batch
from .curvature import Curvature, Sensitivity, joined_weights, sensitivities
from .elimination import input_losses, survival, weighted_by_effect
from .importance import check_has_all_sublayers, unit_orders
from .regression import ORDERING_SLOPE


class Ordering(NamedTuple):
    """What a model's heads, neurons, tokens and layers are worth. The lists go by sublayer."""

    scores: list[Tensor]  # of its heads or neurons, the best highest
    losses: list[Tensor]  # what each of its inner channels is worth, once they are in order
    token_weights: Tensor  # [sublayers, tokens]
    block_influence: Tensor  # how far each layer turns the stream (Men et al., 2024)

    def save(self, path: Path, **others: Tensor) -> None:
        tensors = {"token_weights": self.token_weights, "turning": self.block_influence, **others}
        for place, (scores, losses) in enumerate(zip(self.scores, self.losses, strict=True)):
            tensors |= {str(place): scores, f"losses.{place}": losses}
        with replacing(path) as draft:
            save_file(tensors, draft)

    @classmethod
    def load(cls, path: Path) -> "Ordering | None":
        """Reads what `save` wrote. An older file, which has only scores, gives None."""
        if "token_weights" not in (stored := load_file(path)):
            return None
        places = range(len(stored["token_weights"]))
        return cls(
            scores=[stored[str(place)] for place in places],
            losses=[stored[f"losses.{place}"] for place in places],
            token_weights=stored["token_weights"],
            block_influence=stored["turning"],
        )


@torch.no_grad()
def find_ordering(
    model: Supernet,
    batches: Iterable[Batch],
    observe: Callable[[Sequence[Sensitivity]], None] | None = None,
) -> Ordering:
    """Ranks units by OBS, from a forward and a backward pass. The model does not change."""
    check_has_all_sublayers(model)
    layers = model.blocks()
    sublayers = [weights.folded() for layer in layers for weights in layer.weights()]
    curvatures = [Curvature(w.matrices[-1], has_bias=w.biases[-1] is not None) for w in sublayers]
    bounds = [*accumulate((len(layer.units) for layer in layers), initial=0)]
    token_weights, influence = [], torch.zeros(len(layers))
    for measured in sensitivities(model, batches):
        for curvature, (seen, gradient, weights) in zip(curvatures, measured, strict=True):
            curvature.add(seen.inner, gradient, weights)
        token_weights.append([sublayer.token_weights.cpu() for sublayer in measured])
        spans = (measured[first:end] for first, end in pairwise(bounds))
        influence += torch.stack([_block_influence(x[0], x[-1]) for x in spans]).cpu()
        if observe is not None:
            observe(measured)

    projections = [
        weighted_by_effect(weights.matrices[-1], curvature.gradients)
        for weights, curvature in zip(sublayers, curvatures, strict=True)
    ]
    scores = []
    counts = [(n, 1 if i else x.group_size) for x in layers for i, n in enumerate(x.units)]
    for place in bar("Ordering", range(len(sublayers))):
        units, group_size = counts[place]
        covariance = curvatures[place].inputs.damped(ORDERING_SLOPE)
        scores.append(_scores(projections[place], covariance, units, group_size))
    losses = []
    for place, units in enumerate(unit_orders(model, scores)):
        inputs = torch.arange(projections[place].size(1)).view(len(units), -1)[units].flatten()
        covariance = curvatures[place].inputs.damped(ORDERING_SLOPE)
        losses.append(input_losses(projections[place], covariance, inputs))
    return Ordering(scores, losses, joined_weights(token_weights), influence)


def _scores(projection: Tensor, covariance: Tensor, units: int, group_size: int) -> Tensor:
    """Each unit's rank under OBS. Heads that share their keys and values stay together."""
    size = len(covariance) // units
    scores = survival(projection, covariance, size)
    if group_size > 1:
        groups = survival(projection, covariance, size * group_size)
        scores += units * groups.repeat_interleave(group_size)
    return scores.double()


def _block_influence(attention: Sensitivity, ffn: Sensitivity) -> Tensor:
    leaving = ffn.activations.stream + ffn.activations.change
    return (1 - F.cosine_similarity(attention.activations.stream, leaving)).sum()
