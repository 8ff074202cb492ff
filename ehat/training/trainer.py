"""The one training loop."""

import math
import time
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from accelerate.utils import gather_object, set_seed
from tqdm.auto import tqdm

from ..errors import InputError
from ..files import PathLike
from ..models.classification import classification_loss
from ..models.supernet import Supernet
from ..spaces import SearchSpace, Subnet
from ..tasks.collate import Batch, Example, collate
from ..tasks.task import Metrics
from . import capture
from .config import TrainingConfig
from .graph_steps import GraphSteps
from .plan import Plan
from .run_folder import RunFolder, check_is_free
from .steps import EagerSteps, Steps


class Trainer:
    """Trains a supernet with a new subnet of `space` at each update.

    Data sets are sequences of unpadded examples: `input_ids`, `labels`, and optionally
    `token_type_ids`. After each epoch the space's largest subnet is scored on `eval_data` by
    `metrics(logits, labels)`. The first metric picks `best/`; without any, the loss does. `notes`
    are kept in the run's `run.json`.
    """

    def __init__(
        self,
        model: Supernet,
        config: TrainingConfig,
        train_data: Sequence[Example],
        eval_data: Sequence[Example],
        *,
        space: SearchSpace | PathLike = "default",
        metrics: Metrics | None = None,
        tokenizer: Any = None,
        notes: dict[str, Any] | None = None,
    ) -> None:
        for name, data in ("train_data", train_data), ("eval_data", eval_data):
            if len(data) == 0:
                raise InputError(f"{name} has 0 examples, and needs at least 1")
        self.model, self.config = model, config
        if isinstance(space, SearchSpace):
            space.check_fits(model.full_subnet)
            self.space = space
        else:
            self.space = SearchSpace.load(space, model.full_subnet)
        self._train_data, self._eval_data = train_data, eval_data
        self._metrics, self._tokenizer, self._notes = metrics, tokenizer, notes or {}
        self._accelerator = _make_accelerator(config)
        self._rank, self._ranks = self._accelerator.process_index, self._accelerator.num_processes
        self._steps = self._choose_steps()

    @property
    def is_main_process(self) -> bool:
        return bool(self._accelerator.is_main_process)

    def train(self) -> dict[str, Any]:
        """Writes the run to `config.output_dir`, and returns what `results.json` holds."""
        config, is_main = self.config, self.is_main_process
        check_is_free(config.output_dir, config.overwrite)
        self._accelerator.wait_for_everyone()
        run = RunFolder(config.output_dir, is_main)
        run.start(self._notes | asdict(config), self.space)
        set_seed(config.seed)
        plan = Plan(config, self.space, len(self._train_data), self._rank, self._ranks)
        best: dict[str, Any] = {}
        best_rank, logged, started = -math.inf, 0, time.perf_counter()

        self.model.train()
        with tqdm(total=plan.steps, unit="step", disable=not is_main) as bar:
            for step in range(1, plan.steps + 1):
                lr = self._update(plan, step - 1)
                bar.update()
                ends_epoch = step % plan.steps_per_epoch == 0 or step == plan.steps
                progress = {"step": step, "epoch": step / plan.steps_per_epoch}
                if ends_epoch or step % config.logging_steps == 0:
                    loss, logged = self._mean_loss(step - logged, step), step
                    run.log(progress | {"train_loss": loss, "learning_rate": lr})
                    bar.set_postfix(loss=f"{loss:.4f}")
                if ends_epoch:
                    scores = self.evaluate()
                    _check_finite(scores["loss"], "validation", step)
                    run.log(progress | scores)
                    if is_main:
                        bar.write(f"epoch {progress['epoch']:.3g}: {describe(scores)}")
                    run.save("last", self.model, self._tokenizer)
                    rank = next(iter(scores.values())) if self._metrics else -scores["loss"]
                    if not best or rank > best_rank:
                        best, best_rank = progress | scores, rank
                        run.save("best", self.model, self._tokenizer)
                    run.discard_previous()

        seconds = time.perf_counter() - started
        results = {"steps": plan.steps, "seconds": seconds, "best": best, "last": progress | scores}
        run.finish(results)
        self._accelerator.wait_for_everyone()
        return results

    def evaluate(self, subnet: Subnet | None = None) -> dict[str, float]:
        """The metrics and the loss over all of `eval_data`; by default of the largest subnet."""
        subnet = subnet or self.space.largest
        subnet.check_fits(self.model.full_subnet)  # also on a rank that gets no batch
        size, everything = self.config.per_gpu_eval_batch_size, range(len(self._eval_data))
        starts = range(self._rank * size, len(everything), self._ranks * size)
        was_training, parts = self.model.training, []
        self.model.eval()
        try:
            for start in starts:
                batch = self._batch(self._eval_data, everything[start : start + size])
                labels = batch.pop("labels")
                parts.append((start, self._steps.predict(batch, subnet), labels))
        finally:
            self.model.train(was_training)
        parts = gather_object([(start, logits.float().cpu(), y) for start, logits, y in parts])
        _, all_logits, all_labels = zip(*sorted(parts, key=lambda part: part[0]), strict=True)
        return self._score(torch.cat(all_logits), torch.cat(all_labels))

    def _choose_steps(self) -> Steps:
        accelerator = self._accelerator
        recorder = capture.recorder_for(accelerator) if self.config.cuda_graphs else None
        if recorder is None:
            return EagerSteps(accelerator, self.model, self.config)
        return GraphSteps(accelerator, self.model, self.config, self.space, recorder)

    def _score(self, logits: torch.Tensor, labels: torch.Tensor) -> dict[str, float]:
        scores = self._metrics(logits.numpy(), labels.numpy()) if self._metrics else {}
        scores = {name: float(value) for name, value in scores.items()}
        return scores | {"loss": classification_loss(logits, labels).item()}

    def _update(self, plan: Plan, step: int) -> float:
        subnet, lr, batches = plan.subnet(step), plan.learning_rate(step), plan.micro_batches(step)
        for number, (indices, weight) in enumerate(batches, 1):
            batch = self._batch(self._train_data, indices)
            self._steps.accumulate(batch, subnet, weight, lr, last=number == len(batches))
        return lr

    def _mean_loss(self, updates: int, step: int) -> float:
        loss = self._accelerator.reduce(self._steps.take_loss(), "mean").item() / updates
        _check_finite(loss, "training", step)
        return loss

    def _batch(self, data: Sequence[Example], indices: Sequence[int]) -> Batch:
        # Hugging Face data sets fetch many rows much faster than one row many times.
        fetch = getattr(data, "__getitems__", None)
        examples = fetch(list(indices)) if fetch else [data[i] for i in indices]
        return collate(examples, self.model.config)


def describe(scores: dict[str, float]) -> str:
    return ", ".join(f"{name} {value:.4f}" for name, value in scores.items())


def _check_finite(loss: float, kind: str, step: int) -> None:
    if not math.isfinite(loss):
        raise InputError(f"the {kind} loss is {loss} at step {step}; try a lower learning_rate")


def _make_accelerator(config: TrainingConfig) -> Accelerator:
    precision = config.mixed_precision
    on_gpu = torch.cuda.is_available() and not config.cpu
    if precision == "auto":
        precision = "fp16" if on_gpu else "no"
    if precision == "fp16" and not on_gpu:
        raise InputError("mixed_precision fp16 needs a GPU; on a CPU, choose bf16 or no")
    # A shallow subnet leaves the last layers without gradients.
    skipping = DistributedDataParallelKwargs(find_unused_parameters=True)
    return Accelerator(mixed_precision=precision, cpu=not on_gpu, kwargs_handlers=[skipping])
