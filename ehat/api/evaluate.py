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
    """One subnet's scores and costs."""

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
    """Scores each of the subnets, in their order, on the task's validation data."""
    loaded = LoadedModel.of(source, options)
    model, evaluator = loaded.model, loaded.evaluator()
    length = flops_length or loaded.task.typical_length

    def result_of(subnet: Architecture) -> EvalResult:
        flops = model.count_flops(subnet, length)
        generated, signature = loaded.generated_scores(subnet, decoding)
        scores = evaluator(subnet) | generated
        return EvalResult(
            scores=scores,
            parameters=model.count_parameters(subnet),
            parameters_without_embeddings=model.count_parameters(subnet, embeddings=False),
            flops=flops,
            flops_share=flops / model.count_flops(loaded.space.largest, length),
            subnet=subnet,
            bleu_signature=signature,
            warnings=score_warnings(scores, loaded.first_dev_set),
        )

    return [*map(result_of, bar("Scoring", [*map(loaded.subnet, subnets)], unit="subnet"))]
