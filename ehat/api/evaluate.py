"""Scores subnets with the weights that they inherit."""

from collections.abc import Sequence
from typing import NamedTuple

from ..evaluation.dev_set import score_warnings
from ..loading.loaded_model import LoadedModel, SubnetLike
from ..loading.options import RunOptions
from ..loading.sources import Source
from ..models.decoding.settings import GenerationSettings
from ..progress_bars import bar
from ..spaces import Architecture


class EvalResult(NamedTuple):
    scores: dict[str, float]
    parameters: int
    parameters_without_embeddings: int
    flops: int
    flops_share: float  # of the largest subnet's
    subnet: Architecture
    bleu_signature: str | None
    warnings: list[str]


def evaluate(
    source: Source | LoadedModel,
    options: RunOptions | None = None,
    *,
    subnets: Sequence[SubnetLike] = ("largest",),
    decoding: GenerationSettings | None = None,
    flops_length: int | None = None,
) -> list[EvalResult]:
    """A result for each of the subnets, in their order, on the task's validation data."""
    run, results = LoadedModel.of(source, options), []
    model, length, score = run.model, flops_length or run.task.typical_length, run.evaluator()
    for subnet in bar("Scoring", [*map(run.subnet, subnets)], unit="subnet"):
        flops, most = (model.count_flops(own, length) for own in (subnet, run.space.largest))
        scores, signature = run.generated_scores(subnet, decoding)
        scores = score(subnet) | scores
        results.append(
            EvalResult(
                scores=scores,
                parameters=model.count_parameters(subnet),
                parameters_without_embeddings=model.count_parameters(subnet, embeddings=False),
                flops=flops,
                flops_share=flops / most,
                subnet=subnet,
                bleu_signature=signature,
                warnings=score_warnings(scores, run.first_dev_set),
            )
        )
    return results
