"""How far a run has come. Its checkpoints store this."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ...errors import InputError
from ...evaluation.evaluator import is_better
from ...storage.run_files import best_folder
from ...types import Record, RecordLike


@dataclass
class Progress:
    """A run's counts and validations so far. The fields are the keys of `training_state.json`."""

    step: int = 0
    planned_steps: int = 0
    seconds: float = 0.0
    seen: dict[str, dict[str, int]] = field(default_factory=dict)  # examples and tokens, by corpus
    unlogged_loss: float = 0.0  # summed over the updates since `logged_step`
    logged_step: int = 0
    log_bytes: int = 0  # of metrics.jsonl
    last: Record = field(default_factory=dict)  # the latest validation
    best: dict[str, Record] = field(default_factory=dict)  # by metric, the main one first
    validations_since_best: int = 0
    loss_scaler: Record = field(default_factory=dict)
    tier: Record = field(default_factory=dict)  # what a GPU's trial chose

    def count(self, corpus: str, examples: int, tokens: int) -> None:
        seen = self.seen.setdefault(corpus, {"examples": 0, "tokens": 0})
        seen["examples"] += examples
        seen["tokens"] += tokens

    def validated(self, record: RecordLike, metrics: Sequence[str]) -> list[str]:
        """Takes in a validation, and returns the folders for which it is a new best."""
        for metric in metrics:
            if metric not in record:
                known = ", ".join(key for key in record if key not in ("step", "epoch"))
                raise InputError(f"best_metrics names {metric!r}, but the metrics are {known}")
        self.last, folders = dict(record), []
        for number, metric in enumerate(metrics):
            best = self.best.get(metric)
            if best is None or is_better(metric, record[metric], best[metric]):
                self.best[metric] = self.last
                folders.append(best_folder(metric) if number else "best")
        self.validations_since_best = 0 if "best" in folders else self.validations_since_best + 1
        return folders

    def plan_for(self, steps: int) -> None:
        """Notes the run's length. A run that is extended gets its whole patience again."""
        if steps < min(self.step, self.planned_steps):
            raise InputError(
                f"the run has made {self.step} updates, so it cannot end after {steps}"
            )
        if steps > self.planned_steps:
            self.validations_since_best = 0
        self.planned_steps = steps

    def forget_best(self) -> None:
        self.best, self.validations_since_best = {}, 0
