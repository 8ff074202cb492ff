"""Orders a model so that its leading blocks lose little, and its output stays."""

import hashlib
import math
from collections.abc import Callable, Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..bars import bar
from ..spaces import Subnet
from ..types import Batch
from .family import LAYER_ORDER_KEY
from .heads.causal_lm import SupernetForCausalLM
from .importance import order_by_scores
from .probing import Passage, probed
from .stack import StackSupernet
from .supernet import CHANNELS_KEY, ROTATION_KEY
from .trace import Trace

# The next layer to drop is the best, on so many batches, of so many that change the stream least.
_TRIAL_BATCHES, _TRIED_LAYERS = 2, 4


class _Survey:
    """Sums over all tokens. Dropping a set of a sublayer's units costs the sum of their block of a
    matrix, so units that cancel each other go together. One matrix measures the change in the
    stream, and one that in the loss; each alone misjudges some units."""

    def __init__(self, model: StackSupernet) -> None:
        self._outs = [own.matrices[-1] for layer in model.blocks() for own in layer.weights()]
        self._units = [count for layer in model.blocks() for count in layer.units]
        width, zeros = model.config.hidden_size, self._outs[0].new_zeros
        self._by_stream = [zeros(out.size(1), out.size(1)) for out in self._outs]
        self._by_loss = [zeros(count, count) for count in self._units]
        self.covariance, self.channels = zeros(width, width), zeros(width)
        self.turning = zeros(len(model.blocks()))

    def add(self, passages: Sequence[Passage], loss: Tensor) -> None:
        grads = torch.autograd.grad(loss, [x for own in passages for x in (own.inner, own.change)])
        with torch.no_grad():
            by_channel = passages[0].stream * grads[1]
            for place, (stream, inner, change) in enumerate(passages):
                effects = (inner * grads[2 * place]).unflatten(1, (self._units[place], -1)).sum(2)
                relative = inner / (stream + change).norm(dim=1, keepdim=True).clamp(min=1e-12)
                self._by_loss[place].addmm_(effects.T, effects)
                self._by_stream[place].addmm_(relative.T, relative)
                self.covariance.addmm_((normed := F.normalize(stream)).T, normed)
                by_channel += change * grads[2 * place + 1]
                if place % 2:
                    same = F.cosine_similarity(passages[place - 1].stream, stream + change)
                    self.turning[place // 2] += (1 - same).sum()
            self.channels += by_channel.square().sum(0)

    def costs(self, place: int) -> Tensor:
        out, count = self._outs[place].detach(), self._units[place]
        by_stream = _in_blocks(self._by_stream[place] * (out.T @ out), count)
        both = by_stream, self._by_loss[place]
        return torch.stack([own / own.trace().clamp(min=1e-30) for own in both]).sum(0).cpu()


def _in_blocks(costs: Tensor, count: int) -> Tensor:
    return costs.view(count, len(costs) // count, count, -1).sum((1, 3))


def _survival(costs: Tensor) -> Tensor:
    """How long each unit lasts, if the one that adds least to the cost so far is always next."""
    added, ranks = costs.diagonal().clone(), torch.zeros(len(costs), dtype=torch.float64)
    for rank in range(len(costs)):
        ranks[unit := int(added.argmin())] = rank
        added += 2 * costs[unit]
        added[unit] = math.inf
    return ranks


def _head_scores(costs: Tensor, group_size: int) -> Tensor:
    groups = _survival(_in_blocks(costs, len(costs) // group_size))
    return groups.repeat_interleave(group_size) * len(costs) + _survival(costs)


def dropping_order(
    layers: Sequence[int], least: int, tried: int, gap: Callable[[list[int]], float]
) -> list[int]:
    """The `layers`, which come likeliest last, with the first to be dropped last. Until the `least`
    are left, trials pick among so many of the likeliest."""
    kept, dropped = [*layers], list[int]()
    for _ in bar("Ranking layers", range(len(kept) - least)):
        dropped.insert(0, min(kept[-tried:], key=lambda layer: gap(sorted({*kept} - {layer}))))
        kept.remove(dropped[0])
    return kept + dropped


@torch.no_grad()
def _layer_order(
    model: SupernetForCausalLM, turning: Tensor, batches: Sequence[Batch]
) -> list[int]:
    """The most important first. Trials settle the last quarter, which is what spaces drop."""
    full, taught = model.full_subnet, [Trace(only_teaches=True) for _ in batches]
    for batch, trace in zip(batches, taught, strict=True):
        model(**batch, subnet=full, trace=trace, output_logits=False)

    def divergence(layers: list[int]) -> float:
        lists = full.num_heads, full.ffn_sizes, full.head_sizes, range(len(turning)), full.key_heads
        subnet = Subnet(full.hidden_size, *(x and [x[n] for n in layers] for x in lists))  # type: ignore[arg-type]
        outs = (
            model(**batch, subnet=subnet, trace=Trace(trace.words), output_logits=False)
            for batch, trace in zip(batches, taught, strict=True)
        )
        return sum(float(out.loss) for out in outs)

    layers = turning.argsort(descending=True, stable=True).tolist()
    return dropping_order(layers, len(layers) - len(layers) // 4, _TRIED_LAYERS, divergence)


@torch.no_grad()
def _rotate(model: SupernetForCausalLM, covariance: Tensor) -> None:
    """To the stream's principal axes. An RMSNorm is blind to that once its gain has been folded
    into what reads it, and so the output layer must be the model's own."""
    axes = torch.linalg.eigh(covariance.double()).eigenvectors.flip(1)
    sublayers = [own for layer in model.blocks() for own in layer.weights()]
    readers = [*(own.matrices[:-1] for own in sublayers), [model.output_weight]]
    for norm, weights in zip(model.body.stream_norms(), readers, strict=True):
        for weight in weights:
            weight.copy_(weight.double() * norm.weight @ axes)
        norm.weight.fill_(1)
    for weight in model.body.word_table.weight, *(own.matrices[-1].T for own in sublayers):
        weight.copy_(weight.double() @ axes)
    digest = hashlib.blake2b(axes.cpu().numpy().tobytes(), digest_size=6).hexdigest()
    setattr(model.config, ROTATION_KEY, digest)
    model.config.__dict__.pop(CHANNELS_KEY, None)


def _loss_to_keep(model: StackSupernet, batch: Batch, generator: torch.Generator) -> Tensor:
    """A language model's own. For another head it is how the outputs move in a random direction,
    which needs no true labels."""
    trace, options = Trace(), model.scoring_options(batch)
    out = model(**batch, subnet=model.full_subnet, trace=trace, **options)
    if model.predicts_words:
        return out.loss * model.count_targets(batch).sum()
    moves = (x * torch.randn(x.shape, generator=generator).to(x) for x, _ in trace.outputs)
    return torch.stack([move.sum() for move in moves]).sum()


def _surveyed(model: StackSupernet, batches: Iterable[Batch]) -> tuple[_Survey, list[Tensor]]:
    """With each sublayer's scores of its heads or neurons."""
    survey, scores, generator = _Survey(model), [], torch.Generator().manual_seed(0)
    with probed(model) as passages, torch.enable_grad():
        for batch in batches:
            survey.add(passages, _loss_to_keep(model, batch, generator))
            passages.clear()
    for number, layer in enumerate(model.blocks()):
        scores.append(_head_scores(survey.costs(2 * number), layer.group_size))
        scores.append(_survival(survey.costs(2 * number + 1)))
    return survey, scores


def unit_scores(model: StackSupernet, batches: Iterable[Batch]) -> tuple[list[Tensor], Tensor]:
    """Of any family: each sublayer's, and how far each layer turns the stream."""
    survey, scores = _surveyed(model, batches)
    return scores, survey.turning.cpu()


def nest(model: SupernetForCausalLM, batches: Sequence[Batch]) -> None:
    """Orders heads, neurons and hidden channels in place, and notes the layers' order in the
    config. The channels are rotated if the output layer is untied, and else only permuted."""
    survey, scores = _surveyed(model, bar("Measuring", batches))
    shares = (x / x.sum() for x in (survey.channels, survey.covariance.diagonal()))
    order_by_scores(model, scores, torch.add(*shares) if model.is_tied else None).apply(model)
    if not model.is_tied:
        _rotate(model, survey.covariance)
    order = _layer_order(model, survey.turning, batches[:_TRIAL_BATCHES])
    setattr(model.config, LAYER_ORDER_KEY, order)
