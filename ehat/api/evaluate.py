"""Scores subnets with the weights that they inherit, and labels new rows with one."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from ..evaluation.dev_set import score_warnings
from ..evaluation.evaluator import joined
from ..loading.loaded_model import LoadedModel, SubnetLike
from ..loading.options import RunOptions
from ..loading.sources import Source
from ..models.decoding.settings import GenerationSettings
from ..progress_bars import bar
from ..spaces import Architecture
from ..storage.files import PathLike
from ..types import Example, Prediction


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
        counts = model.count_parameters(subnet), model.count_parameters(subnet, embeddings=False)
        scores, signature = run.generated_scores(subnet, decoding)
        scores = score(subnet) | scores
        warnings = score_warnings(scores, run.first_dev_set)
        results.append(
            EvalResult(scores, *counts, flops, flops / most, subnet, signature, warnings)
        )
    return results


def predict(
    source: Source | LoadedModel,
    rows: PathLike,
    options: RunOptions | None = None,
    *,
    subnet: SubnetLike = "largest",
) -> Iterator[Prediction]:
    """A prediction for each row of a file like the task's own, as the rows are read."""
    run = LoadedModel.of(source, options)
    chosen, size = run.subnet(subnet), run.options.per_gpu_eval_batch_size

    def logits(examples: Sequence[Example]) -> Tensor:
        return joined([*run.forward(run.collate.inputs(examples), chosen).values()]).float().cpu()

    run.find_columns(Path(rows), run.model, needs_label=False)
    return run.task.predict(Path(rows), run.tokenizer, logits, size)
