"""Puts a run together: its data, its steps, its folder and its loop."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import torch

from ..data.collate import Collator
from ..data.examples import Dataset, Examples
from ..distillation.teacher import TeacherCache, check_teacher
from ..errors import InputError
from ..evaluation.evaluator import Evaluator, Metrics
from ..limits import MAX_LISTED_SUBNETS
from ..models.checkpoints.tokenizer_files import save_tokenizer
from ..models.supernet import CHANNELS_KEY, Supernet
from ..spaces import Architecture, SearchSpace, Space
from ..storage.files import PathLike, read_ehat_json, write_json
from ..storage.locations import HOME_KEY
from ..storage.model_files import SETTINGS_FILE, SPACE_FILE, STATE_FILE, save_settings
from ..storage.run_files import check_is_free
from ..types import Record, Tokenizer
from . import comparison
from .checkpoints.progress import Progress
from .checkpoints.resuming import find_checkpoint, fingerprint, read_progress, weights_fingerprint
from .checkpoints.run_folder import RunFolder
from .checkpoints.snapshot import Snapshot
from .config import LAST, TrainingConfig
from .launch import make_accelerator, prepare_model
from .loop import Diverged, Loop
from .reporting import Reporter
from .schedule import Schedule, ScheduleFactory
from .steps.eager import make_optimizer
from .steps.graph_inputs import configured_capacity
from .steps.tiers import TIMED_STEPS, Tier
from .stopping import stop_requests
from .train_step import TrainStep
from .updates import Updates

WATCHED_SUBNETS = 25


class Trainer:
    """Trains a supernet with new subnets of `space` at each update.

    A data set is a sequence of unpadded examples: `input_ids`, the model's labels, and optionally
    `token_type_ids`. An image's has `image` or `pixel_values` instead of the ids. `train_data` may
    be several corpora by name, and `eval_data` several sets.
    `metrics(logits, labels)` scores a whole set; it may also be given for each by name. Its first
    score picks `best/`; without any, the loss does. The scores of later dev sets end in `_NAME`,
    after their set. `on_save` is called on the main rank with each new `last/`. `notes` are kept in
    `run.json`, and a resumed run must have the same.

    `schedule` and the arguments after it are for `ehat compress`, and are not public.
    """

    def __init__(
        self,
        model: Supernet,
        config: TrainingConfig,
        train_data: Dataset | Mapping[str, Dataset],
        eval_data: Dataset | Mapping[str, Dataset],
        *,
        space: Space | PathLike = "default",
        metrics: Metrics | Mapping[str, Metrics | None] | None = None,
        tokenizer: "Tokenizer | None" = None,
        teacher: Supernet | None = None,
        on_save: Callable[[Path], object] | None = None,
        notes: Record | None = None,
        schedule: ScheduleFactory = Schedule,
        evaluator: Callable[[Architecture], dict[str, float]] | None = None,
        teacher_cache: TeacherCache | None = None,
        learning_rate_scales: Mapping[str, float] | None = None,
    ) -> None:
        self._corpora, self._dev_sets = _named(train_data, "train"), _named(eval_data, "eval")
        if space == "default" and (checkpoint := find_checkpoint(config)):
            space = checkpoint / SPACE_FILE
        if not isinstance(space, Space):
            space = model.load_space(space)
        if len(space.to_dict().get("subnets", ())) > MAX_LISTED_SUBNETS:
            raise InputError(f"a run can store a list of at most {MAX_LISTED_SUBNETS} subnets")
        space.check_fits(model.full_subnet)
        for subnet in space.extremes():
            model.checked(subnet)
        if teacher is not None:
            config = replace(config, distill=True)
            check_teacher(teacher, model, matches_states=config.distill_hidden_weight > 0)
        model.check_examples([data[0] for data in self._corpora.values()], teacher is not None)
        _widen(model)
        self.model, self.config, self.space = model, config, space
        self._metrics, self._tokenizer, self._teacher = metrics, tokenizer, teacher
        self._on_save, self._notes = on_save, notes or {}

        self._accelerator = accelerator = make_accelerator(config)
        prepare_model(model, config, accelerator)
        sets = [*self._corpora.values(), *self._dev_sets.values()]
        longest = min(max(_longest(data, config) for data in sets), config.max_seq_length)
        self._step = TrainStep(
            model,
            make_optimizer(model, config, learning_rate_scales or {}),
            space,
            max_grad_norm=config.max_grad_norm,
            cuda_graphs=config.cuda_graphs,
            accelerator=accelerator,
            capacity=partial(configured_capacity, replace(config, max_seq_length=longest)),
        )
        self._steps = self._step.steps
        self._ranks = ranks = self._step.ranks
        self._schedule = schedule(config, space, self._corpora, ranks.rank, ranks.world_size)
        collate = Collator(model, tokenizer, config.mlm_probability)
        sharpest = teacher if teacher is not None and model.reads_images else model
        self._updates = Updates(
            config,
            self._schedule,
            self._step,
            corpora=self._corpora,
            collate=Collator(model, tokenizer, config.mlm_probability, sharpest.input_format),
            teacher=teacher,
            teacher_cache=teacher_cache,
        )
        scored = {
            name: (data, metrics.get(name) if isinstance(metrics, Mapping) else metrics)
            for name, data in self._dev_sets.items()
        }
        self._evaluate = evaluator or Evaluator(
            model, scored, self._steps.predict, collate, config.per_gpu_eval_batch_size, ranks
        )

    @property
    def is_main_process(self) -> bool:
        return self._ranks.is_main

    def evaluate(self, subnet: Architecture | None = None) -> dict[str, float]:
        """The metrics and the loss over all of `eval_data`; by default of the largest subnet."""
        with self._step.on_tier():
            return self._evaluate(subnet or self.space.largest)

    @torch.enable_grad()
    def train(self) -> Record:
        """Writes the run to `config.output_dir`, and returns what `results.json` holds. The model
        is left with its last weights. Ctrl-C or SIGTERM saves, and raises `KeyboardInterrupt`."""
        config, ranks, run = self.config, self._ranks, RunFolder(self.config.output_dir)
        settings, reporter = self._settings(), Reporter(self._accelerator, run)
        try:
            checkpoint, progress = ranks.on_main(partial(self._open, run, settings))
            self.model.train()
            tier = self._step.tier or self._settle_tier(progress, reporter)
            if checkpoint is not None:
                self._steps.restore(Snapshot.read(checkpoint, progress.loss_scaler))
                if channels := read_ehat_json(checkpoint / "config.json", CHANNELS_KEY):
                    setattr(self.model.config, CHANNELS_KEY, channels[CHANNELS_KEY])
                reporter.say(f"Resuming from {checkpoint}, at step {progress.step}.")
            elif config.resume:
                reporter.say(f"{run.path} has no checkpoint yet, so the run starts at step 0.")
            first_step, save = progress.step, partial(self._save, run, settings, progress)
            if checkpoint not in (None, run.path / LAST):
                save(())  # so that a plain resume finds where this run began
            with (
                self._step.on_tier(),
                stop_requests(may_insist=ranks.world_size == 1) as stop,
                reporter.opened(settings, first_step, self._schedule.steps),
            ):
                loop = Loop(
                    config=config,
                    schedule=self._schedule,
                    progress=progress,
                    updates=self._updates,
                    evaluate=self._evaluate,
                    reporter=reporter,
                    ranks=ranks,
                    save=save,
                    watched=self._watched(),
                    stop_requested=stop,
                )
                loop.run()
            metric, best = next(iter(progress.best.items()), (None, progress.last))
            results = {
                "steps": progress.step,
                "seconds": progress.seconds,
                "resumed_from_step": first_step if config.resume else None,
                "stopped_early": loop.has_stopped_early,
                "metric": metric,
                "best": best,
                "last": progress.last,
                "best_by_metric": progress.best,
                "seen": progress.seen,
                "tier": tier.name,
            }
            ranks.on_main(partial(run.write_results, results))
            if ranks.sum([stop.is_set()])[0]:  # it came too late to cut this run short
                raise KeyboardInterrupt
        finally:
            run.close()
        return results

    def compare_subnets(
        self,
        subnets: Sequence[Architecture],
        *,
        finetune: bool = True,
        untrained: Supernet | None = None,
        epochs: float | None = None,
    ) -> Record:
        """After `train`: scores each subnet as inherited from `best/`, after fine-tuning a fresh
        copy of it, and after training it alone from the weights of `untrained`.

        Each such run lasts `epochs`: by default 10, or the supernet's `max_steps` if it has any.
        """
        return comparison.compare(
            subnets,
            model_class=self.model.unsharded_class(),
            config=self.config,
            make_trainer=self._for_subnet,
            ranks=self._ranks,
            finetune=finetune,
            untrained=untrained,
            epochs=epochs,
        )

    def _settle_tier(self, progress: Progress, reporter: Reporter) -> Tier:
        step, updates, first = self._step, self._updates, progress.step
        stored = Tier(**progress.tier) if progress.tier else None
        can_replay = step.can_replay
        if (tier := step.take_known_tier(stored)) is None:
            reporter.say("Checking and timing the GPU's two tiers.")
            span = max(self._schedule.steps - first, 1)
            timed = [first + span * number // TIMED_STEPS for number in range(TIMED_STEPS)]
            tier = step.try_tiers(
                updates.first_batch(first),
                self._schedule.subnets(timed[-1])[-1],
                [partial(updates.rehearse, number) for number in timed],
            )
            progress.tier = {"name": tier.name, "reason": tier.reason, "card": tier.card}
        if not tier.is_fault and (can_replay or step.device.type != "cpu"):
            reporter.say(f"Now {tier}.")
        return tier

    def _for_subnet(self, model: Supernet, config: TrainingConfig) -> "Trainer":
        return Trainer(
            model,
            config,
            self._corpora,
            self._dev_sets,
            space="full",
            metrics=self._metrics,
            tokenizer=self._tokenizer,
            notes=self._notes,
        )

    def _watched(self) -> dict[Architecture, int]:
        if not self.config.eval_random_subtransformers:
            return {}
        watched = SearchSpace.of(self.space.sample_distinct(WATCHED_SUBNETS, self.config.seed))
        file = Path(self.config.output_dir, "random-subnets.json")
        self._ranks.on_main(partial(watched.save, file))
        length = self._notes.get("typical_length", self.config.max_seq_length)
        return {subnet: self.model.count_flops(subnet, length) for subnet in watched}

    def _settings(self) -> Record:
        """What `run.json` holds: all that a resumed run must share with this one."""
        return {
            **self._notes,
            **asdict(self.config),
            HOME_KEY: str(Path(self.config.output_dir).resolve()),
            "precision": self._accelerator.mixed_precision,
            "device": self._accelerator.device.type,
            "teacher_weights": self._teacher and weights_fingerprint(self._teacher),
            "ranks": self._ranks.world_size,
            "update_size": self._schedule.groups_per_update,
            "model_shape": f"{self.model.count_parameters(self.model.full_subnet)} parameters",
            "search_space": f"hash {self.space.digest()}",
            "training_data": [fingerprint(data, self.model) for data in self._corpora.values()],
            "validation_data": [fingerprint(data, self.model) for data in self._dev_sets.values()],
        }

    def _open(self, run: RunFolder, settings: Record) -> tuple[Path | None, Progress]:
        run.open()
        checkpoint = find_checkpoint(self.config)
        progress = Progress() if checkpoint is None else read_progress(checkpoint, settings)
        progress.plan_for(self._schedule.steps)
        if not (continues := checkpoint == run.path / LAST):
            if not self.config.overwrite:
                check_is_free(run.path, is_resumed=bool(self.config.resume))
            run.start_anew(settings)
            progress.last = {}  # the validations so far, and their checkpoints, are another run's
            progress.forget_best()
        write_json(run.path / SETTINGS_FILE, settings)
        self.space.save(run.path / SPACE_FILE)
        run.rewind(progress.log_bytes if continues else 0)
        return checkpoint, progress

    def _save(
        self, run: RunFolder, settings: Record, progress: Progress, bests: Sequence[str]
    ) -> None:
        snapshot = self._steps.snapshot()
        if not self._ranks.on_main(snapshot.is_finite):
            raise Diverged("the weights or their moments are not finite", progress.step)

        def write(folder: Path) -> None:
            snapshot.write(folder)
            self.model.save_description(folder, next(iter(snapshot.weights.values())).dtype)
            if self._tokenizer is not None:
                save_tokenizer(self._tokenizer, folder)
            self.space.save(folder / SPACE_FILE)
            progress.log_bytes, progress.loss_scaler = run.log_bytes, snapshot.loss_scaler
            write_json(folder / STATE_FILE, asdict(progress))
            save_settings(folder, settings)

        keep = self.config.save_total_limit
        self._ranks.on_main(partial(run.save, write, bests, step=progress.step, keep=keep))
        if self._on_save is not None and self.is_main_process:
            self._on_save(run.path / LAST)


def _widen(model: Supernet) -> None:
    """Converts 16-bit weights to fp32, since a usual update is smaller than their last digit."""
    if any(p.element_size() == 2 for p in model.parameters() if p.requires_grad):
        message = f"the model's weights are {model.dtype}, and become float32 to be trained; "
        warnings.warn(message + "mixed_precision computes in 16 bits", stacklevel=3)
        model.to(torch.float32)


def _longest(data: Dataset, config: TrainingConfig) -> int:
    """The length that a GPU's graphs need room for: no more than the examples', where known."""
    if isinstance(data, Examples):
        return -(-int(data.lengths.max()) // 16) * 16
    return config.max_seq_length


def _named(data: Dataset | Mapping[str, Dataset], name: str) -> dict[str, Dataset]:
    named = dict(data) if isinstance(data, Mapping) else {name: data}
    for dataset in named.values() or [[]]:
        if not hasattr(dataset, "__len__"):
            remedy = "for a large text file, use ehat.TextBlocks"
            raise InputError(f"{name}_data has no length; {remedy}")
        if len(dataset) == 0:
            raise InputError(f"{name}_data has 0 examples, and needs at least 1")
    return named
