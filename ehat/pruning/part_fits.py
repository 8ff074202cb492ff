"""Least-squares fits of a sublayer's parts. Each list has a tensor for each batch."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..models.layers.parts import OffsetRMSNorm, Weights
from .regression import regression

_LEAST_GAIN, _LEAST_NORM_GAIN = 0.05, 0.3  # of the mean


def before_gains(error: Tensor, change: Tensor, weights: Weights) -> Tensor:
    """An error in the stream as one in the last projection, which may pass a scale or a norm. A
    channel that those all but shut is left alone."""
    if (gain := weights.scale) is None and weights.output_norm is None:
        return error
    if gain is None:
        gain, error = weights.output_norm.gain, error * change.square().mean(1, keepdim=True).sqrt()
    return error * _inverse(gain, _LEAST_GAIN)


def rescaled(columns: Tensor, scale: Tensor, new_scale: Tensor) -> Tensor:
    """A projection's columns that write the same under another `LayerScale`."""
    return columns * (scale * _inverse(new_scale, _LEAST_GAIN))[:, None]


def _inverse(gain: Tensor, least: float) -> Tensor:
    """One over each gain, but less for those under the `least` share of the mean."""
    return gain / (gain.square() + (least * gain.abs().mean()) ** 2 + 1e-20)


def before_norm(
    norm: nn.LayerNorm, sums: list[Tensor], wanted: list[Tensor], token_weights: list[Tensor]
) -> list[Tensor]:
    """Fits the norm to go from the sums to what is wanted, and moves them by what it misses."""
    width = len(norm.weight)
    sums = [x[:, :width] for x in sums]
    fit_norm(norm, sums, wanted, token_weights)
    normed = (F.layer_norm(x, (width,), norm.weight, norm.bias, norm.eps) for x in sums)
    inverse = _inverse(norm.weight, _LEAST_NORM_GAIN)
    return [
        x + x.std(1, keepdim=True) * (goal[:, :width] - reached) * inverse
        for x, goal, reached in zip(sums, wanted, normed, strict=True)
    ]


def fit_output_norm(
    norm: OffsetRMSNorm,
    changes: list[Tensor],
    sums: list[Tensor],
    wanted: list[Tensor],
    token_weights: list[Tensor],
) -> None:
    """Fits the gain of what a sublayer adds, by one regression for each channel."""
    counts, width = torch.cat(token_weights), len(norm.weight)
    x = F.rms_norm(torch.cat(changes), (width,), eps=norm.eps)
    error = torch.cat(wanted)[:, :width] - torch.cat(sums)
    norm.weight.add_(counts @ (x * error) / (counts @ (x.square() + 1e-3)).clamp(min=1e-30))


def fit_readers(
    weights: Sequence[Tensor],
    wholes: Sequence[Tensor],
    seen: list[Tensor],
    wanted: list[Tensor],
    token_weights: list[Tensor],
) -> None:
    """Fits the matrices that read a norm, all by one map from the subnet's to the supernet's."""
    width, whole_width = seen[0].size(1), wanted[0].size(1)
    padded = (F.pad(x, (0, whole_width - width)) for x in seen)
    errors = [goal - x for x, goal in zip(padded, wanted, strict=True)]
    widening, _ = regression(seen, errors, token_weights, has_bias=False)
    widening += torch.eye(whole_width, width, device=widening.device)
    for weight, whole in zip(weights, wholes, strict=True):
        weight.copy_(whole[: len(weight)] @ widening)


def fit_norm(
    norm: nn.LayerNorm, sums: list[Tensor], wanted: list[Tensor], token_weights: list[Tensor]
) -> None:
    """Fits a norm's gain and bias, by one regression for each channel."""
    counts = torch.cat(token_weights)
    if not counts.any():
        return
    counts, width = counts / counts.sum(), len(norm.weight)
    x = F.layer_norm(torch.cat(sums), (width,), eps=norm.eps)
    goal = torch.cat(wanted)[:, :width]
    mean, goal_mean = counts @ x, counts @ goal
    x -= mean
    error = goal - goal_mean - norm.weight * x
    norm.weight.add_(counts @ (x * error) / (counts @ x.square() + 1e-6))
    norm.bias.copy_(goal_mean - norm.weight * mean)
