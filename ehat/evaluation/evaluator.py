"""Scores a subnet over whole data sets, whose batches may be shared among ranks."""

import math
from collections.abc import Callable, Mapping
from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.collate import Collator
from ..data.examples import Dataset, fetch
from ..errors import InputError
from ..models.supernet import Supernet
from ..ranks import Ranks
from ..spaces import Architecture
from ..types import Batch, Record

Metrics = Callable[[np.ndarray, np.ndarray], Mapping[str, float]]
"""Scores a whole data set from its logits and labels. The first key ranks checkpoints."""

Forward = Callable[[Batch, Architecture], dict[str, Tensor]]
"""The model's outputs by name, without autograd, for a batch on the CPU."""

_COSTS = {"loss", "perplexity", "mse", "rmse", "mae", "error"}


def is_better(metric: str, score: float, rival: float) -> bool:
    """Whether it beats the rival: by being higher, unless the metric's name says it is a cost."""
    if math.isnan(rival):
        return not math.isnan(score)
    return score < rival if _COSTS & set(metric.split("_")) else score > rival


def describe(scores: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {value:.4f}" for name, value in scores.items())


def stacked(tensors: list[Tensor]) -> Tensor:
    """A head's outputs or labels as one tensor. Several, such as starts and ends, are stacked."""
    return tensors[0] if len(tensors) == 1 else torch.stack(tensors, 1)


def concatenated(batches: list[Tensor]) -> np.ndarray:
    """The batches as one array. Logits for each token are padded to the longest batch."""
    width = max(batch.size(-1) for batch in batches)
    padded = [F.pad(batch, (0, width - batch.size(-1)), value=-math.inf) for batch in batches]
    return torch.cat(padded).numpy()


def plain_forward(model: Supernet, autocast: torch.dtype | None) -> Forward:
    @torch.no_grad()
    def forward(batch: Batch, subnet: Architecture) -> dict[str, Tensor]:
        with torch.autocast(model.device.type, autocast, enabled=autocast is not None):
            return dict(model(**batch, subnet=subnet, **model.scoring_options(batch)))

    return forward


class Evaluator:
    """Scores subnets on named sets. `keep_batches` takes memory, to collate them only once."""

    def __init__(
        self,
        model: Supernet,
        sets: Mapping[str, tuple[Dataset, Metrics | None]],
        forward: Forward,
        collate: Collator,
        batch_size: int,
        ranks: Ranks | None = None,
        keep_batches: bool = False,
    ) -> None:
        keep_batches &= not model.input_format.is_bulky
        self._batch = cache(self._collated) if keep_batches else self._collated
        self._model, self.sets, self._forward = model, sets, forward
        self._collate, self._batch_size, self._ranks = collate, batch_size, ranks or Ranks(0, 1)

    def __call__(self, subnet: Architecture) -> dict[str, float]:
        """The subnet's scores. Those of all sets but the first have its name as a suffix."""
        was_training, scores = self._model.training, dict[str, float]()
        self._model.eval()
        try:
            for number, (name, (_, metrics)) in enumerate(self.sets.items()):
                suffix = f"_{name}" if number else ""
                for key, value in self._score(self._batches(name, subnet), metrics).items():
                    scores[key + suffix] = float(value)
        finally:
            self._model.train(was_training)
        return scores

    def _collated(self, name: str, indices: range) -> Batch:
        return self._collate(fetch(self.sets[name][0], indices), [[i] for i in indices])

    def _batches(self, name: str, subnet: Architecture) -> list[Record]:
        data, _ = self.sets[name]
        model, size, ranks, parts = self._model, self._batch_size, self._ranks, []
        for shared_start in range(0, len(data), size * ranks.world_size):
            start = shared_start + size * ranks.rank
            indices = range(len(data))[start : start + size]
            # Under FSDP, a rank with nothing left must still run the model.
            batch = self._batch(name, indices or range(1))
            outputs = self._forward(batch, subnet)
            part: Record = {"start": start}
            if "loss" in outputs:  # an embedder's single texts have none
                part["loss"] = outputs.pop("loss")
                part["nll"] = outputs.pop("nll", part["loss"])
            part["targets"] = int(model.count_targets(batch).sum())
            if outputs:
                part["logits"] = stacked(list(outputs.values()))
                labels = [batch[key] for key in model.label_names if key in batch]
                part["labels"] = stacked(labels) if labels else torch.empty(0)
            if indices:
                parts.append(part)
        for part in parts:  # only now, so that a GPU was never waited for
            for key in part.keys() & {"loss", "nll", "logits"}:
                part[key] = part[key].float().cpu()
            if "logits" in part:
                part["logits"], part["labels"] = model.scored(part["logits"], part["labels"])
        return sorted(ranks.gather(parts), key=lambda part: part["start"])

    def _score(self, parts: list[Record], metrics: Metrics | None) -> dict[str, float]:
        if not (targets := sum(part["targets"] for part in parts)):
            raise InputError("the validation data has no token to predict")
        if "loss" not in parts[0]:
            return self._score_vectors(concatenated([part["logits"] for part in parts]), metrics)
        loss, nll = (
            sum(float(part[key]) * part["targets"] for part in parts) / targets
            for key in ("loss", "nll")
        )
        if self._model.is_language_model:
            return {"loss": loss, "perplexity": math.exp(min(nll, 700))}
        if metrics is None or not math.isfinite(loss):
            return {"loss": loss}
        labels = torch.cat([part["labels"] for part in parts]).numpy()
        return {**metrics(concatenated([part["logits"] for part in parts]), labels), "loss": loss}

    def _score_vectors(self, vectors: np.ndarray, metrics: Metrics | None) -> dict[str, float]:
        if not np.isfinite(vectors).all():
            return {"loss": math.nan}
        if metrics is None or "loss" not in (scores := dict(metrics(vectors, np.empty(0)))):
            raise InputError("an embedder's single texts need metrics that give a loss")
        return {key: x for key, x in scores.items() if key != "loss"} | {"loss": scores["loss"]}
