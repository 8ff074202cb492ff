"""Teaches a fitted student the source's answers, and keeps the best that it ever was."""

import copy
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory

from safetensors.torch import load_file

from ..distillation.augmentation import ImageViews
from ..distillation.divergence import temperature_for
from ..distillation.teacher import TeacherCache
from ..distillation.transfer_set import MOST_PASSES, PASSES_AS_IS, TransferSampler
from ..errors import notify
from ..storage.model_files import WEIGHTS_FILE
from ..training.checkpoints.resuming import progress_of
from ..training.config import TrainingConfig
from ..training.loop import Diverged
from ..training.recipe import learning_rate, learning_rate_scales
from ..training.timed_schedule import Phase, TimedSchedule
from ..training.trainer import Trainer
from ..types import Example, Record, Tokenizer
from .recipes import Recipe, recipe_for
from .shaping.stages import Stages, Student
from .state import TargetRun

_UPDATES, _LEAST_TOKENS, _MOST_TOKENS = 2500, 512, 8192  # that are aimed at, and of each
_STUDENT_PASSES = 3.3  # that its part of an update costs
_LEAST_TRIAL_SECONDS = 10.0


@dataclass
class Distillation:
    """Trains students on the source's outputs, for a given time."""

    stages: Stages
    config: Record  # keys of `TrainingConfig`
    tokenizer: Tokenizer | None
    notes: Callable[[], Record]  # for the run's settings
    augment: Callable[[int], Example] | None
    resumed_at: int | None = None  # the step at which a finished run was taken up again

    @cached_property
    def recipe(self) -> Recipe:
        return recipe_for(self.stages.source)

    def train(self, student: Student, run: TargetRun, seconds: float) -> Student:
        """Trains in the run's folder, from its checkpoint if it has one."""
        state = self.stages.state
        folder = state.folder / run.folder
        if not run.phase:
            size, passes = self._batch_and_passes(student, seconds)
            step, earlier, settings, _ = progress_of(folder)
            size = settings.get("per_gpu_train_batch_size", size)
            run.phase = {"size": size, "passes": passes, "step": step, "seconds": earlier}
            state.keep()
        is_new = not (student.is_trained or student.run)
        if is_new and self.is_worth_a_trial(student, seconds):
            self.stages.prepare_for_training(student)
        self.resumed_at = run.phase["step"] if run.is_trained else None
        try:
            self._trainer(student, folder, run.phase, seconds, is_trial=False).train()
        except Diverged as error:
            notify(f"training has ended early, and its best weights are kept: {error}")
        student.model.load_state_dict(load_file(folder / "best" / WEIGHTS_FILE))
        return student._replace(model=student.model.eval(), is_trained=True, run=run.folder)

    def trial(self, student: Student, seconds: float) -> tuple[float, Student]:
        """A copy's divergence after so long, and that copy. No run keeps it."""
        copied = student._replace(model=copy.deepcopy(student.model))
        size, passes = self._batch_and_passes(student, seconds)
        phase = {"size": size, "passes": passes, "step": 0, "seconds": 0.0}
        with TemporaryDirectory() as folder, suppress(Diverged):
            done = self._trainer(copied, Path(folder), phase, seconds, is_trial=True).train()
            return done["best"]["loss"], copied._replace(model=copied.model.eval())
        return math.inf, student

    def is_worth_a_trial(self, student: Student, seconds: float) -> bool:
        """Whether a trial gets enough updates."""
        tokens = self.recipe.least_trial_updates * _LEAST_TOKENS
        needed = tokens * self.stages.pace * (1 + self._cost_of(student))
        return seconds >= max(needed, _LEAST_TRIAL_SECONDS)

    def _cost_of(self, student: Student) -> float:
        """The student's part of an update, in forward passes of the source."""
        share = student.subnet.approx_work / self.stages.shapes.full.approx_work
        return _STUDENT_PASSES * share

    def _trainer(
        self, student: Student, folder: Path, phase: Record, seconds: float, is_trial: bool
    ) -> Trainer:
        stages, model, recipe = self.stages, student.model, self.recipe
        # Few words are seen often, and the table is much of what an update would have to touch.
        model.get_input_embeddings().requires_grad_(model.reads_images)
        model.uses_dropout = False
        model.match_layers(student.subnet, full := stages.source.full_subnet)
        if model.is_encoder_decoder and student.subnet.stack_units()[0] == full.stack_units()[0]:
            model.stacks[0].requires_grad_(False)  # a whole encoder has nothing to make up for
        most_passes = PASSES_AS_IS if model.is_language_model else MOST_PASSES  # it is not varied
        sampler = TransferSampler(
            stages.training,
            size=phase["size"],
            passes=phase["passes"],
            seed=self.config["seed"],
            augment=self.augment,
        )
        passes = PASSES_AS_IS if is_trial else most_passes
        steps = phase["step"] + passes * sampler.batches_per_pass
        config = self.config | {
            "output_dir": folder,
            "resume": bool(progress_of(folder).settings),
            "max_steps": steps,
            "eval_steps": steps,
            "per_gpu_train_batch_size": phase["size"],
            "learning_rate": recipe.rate_share * learning_rate(stages.source),
            "adam_beta1": recipe.adam_beta1,
            "distill_weight": 1.0,
            "distill_hidden_weight": recipe.hidden_weight,
            "distill_temperature": temperature_for(model),
        }
        updates = max(phase["passes"] * sampler.batches_per_pass, 1)
        views = ImageViews(sampler.batches_per_pass, self.config["seed"])
        timed = Phase(
            seconds,
            first_step=phase["step"],
            earlier_seconds=phase["seconds"],
            draws=sampler.draws,
            view=views if recipe.has_views else None,
            validates=not is_trial,
            peak=min(updates / recipe.full_rate_updates, 1) ** 0.5,
        )
        # A GPU has little memory to spare, and its graphs keep a teacher's outputs in one place.
        caches = phase["passes"] > 1 and stages.source.device.type == "cpu" and not recipe.has_views
        matched = (x.first_state + n for x in model.stacks for n in x.teacher_layers.values())
        layers = {*matched} if recipe.hidden_weight else ()
        return Trainer(
            model,
            TrainingConfig.of(config),
            sampler,
            stages.validation,
            schedule=partial(TimedSchedule, phase=timed),
            evaluator=lambda _: {"loss": stages.divergence(model)},  # the labels mean nothing
            teacher_cache=TeacherCache(sampler.batches_per_pass, layers) if caches else None,
            learning_rate_scales=learning_rate_scales(model) if recipe.scales_rates else None,
            space="full",
            tokenizer=self.tokenizer,
            teacher=stages.source,
            notes=None if is_trial else self.notes(),
            on_save=lambda _: stages.state.keep(),
        )

    def _batch_and_passes(self, student: Student, seconds: float) -> tuple[int, float]:
        """The rows of a batch, and the passes that there is time for. The teacher reads the first,
        and those that are augmented."""
        stages, examples, cost = self.stages, self.stages.training, self._cost_of(student)
        tokens = len(examples) * examples.mean_length
        effort = max(seconds, 0) / (stages.pace * tokens)  # in passes of the source
        cached_passes = 0 if self.recipe.has_views else PASSES_AS_IS - 1
        passes = max(effort / (1 + cost), (effort - 1) / cost)
        passes = min(passes, (effort + cached_passes) / (1 + cost), MOST_PASSES)
        size = min(max(passes * tokens / _UPDATES, _LEAST_TOKENS), _MOST_TOKENS)
        return examples.rows_in(size), passes
