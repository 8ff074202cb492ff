"""Teaches the supernet the source's answers, from the chosen shape's fit and mostly on it."""

import copy
import random
from collections.abc import Callable
from typing import Any

import torch

from ..models.refitting import put_back
from ..models.stack import StackSupernet
from ..spaces import Architecture, Space, Subnet
from ..training.config import TrainingConfig
from ..training.train_step import TrainStep
from ..types import Record, Tokenizer
from .lessons import MOST_PASSES, PASSES_AS_IS, Course
from .pacing import PacedTrainer, Syllabus, seconds_trained
from .racing import teaching
from .recipe import Choice, Recipe
from .remembering import RememberingStep
from .state import RUN

_OTHERS, _POLISH = 0.1, 0.8  # the share of updates for other subnets, until the polish begins
_UPDATES, _LEAST_TOKENS, _MOST_TOKENS = 2500, 512, 8192  # that are aimed at, and of each
_STUDENT_PASSES = 3.3  # that its part of an update costs


def learning_rate(model: StackSupernet) -> float:
    """Adam moves each weight by about this much. A wider layer sums more such moves."""
    sizes = [own.matrices[0].detach().std() for block in model.blocks() for own in block.weights()]
    typical = float(torch.stack(sizes).median())
    return min(4e-3 * typical * (384 / model.config.hidden_size) ** 1.5, 1e-3)


def distil(
    recipe: Recipe,
    space: Space,
    reserve: float,
    config: Record,
    tokenizer: Tokenizer,
    notes: Record,
) -> None:
    """Until only the `reserve` of the budget is left."""
    state, model = recipe.state, copy.deepcopy(recipe.source)
    run, subnet = state.folder / RUN, Subnet(**state.get("subnet"))
    if not (has_begun := bool(seconds_trained(run))):
        state.announce(f"Fitting {subnet}")
        put_back(recipe.fit(subnet).model, subnet, model)
        state.keep(lessons=_lessons_in(state.left - reserve, recipe, subnet))
    size, passes = state.get("lessons")
    # Few words are seen often, and the table is much of what an update would have to touch.
    model.body.word_table.weight.requires_grad_(False)
    model.uses_dropout = False
    course = Course(recipe.training, size, passes, config["seed"])
    # A language model's text is not varied, and it forgets at the rate that suits the others.
    most, share = (PASSES_AS_IS, 0.5) if model.predicts_words else (MOST_PASSES, 1)
    steps, rate = most * course.batches_per_pass, share * learning_rate(recipe.source)
    own = {"output_dir": run, "resume": has_begun, "max_steps": steps, "eval_steps": steps}
    own |= {"per_gpu_train_batch_size": size, "learning_rate": rate}
    # Without a norm on it, a stream's few huge channels would be all that counts.
    own["distill_hidden_weight"] = 0.0 if model.family.pre_norm else 3.0
    layers = {*recipe.shapes.outline_of(subnet).layers, recipe.shapes.full.num_layers}

    def choose(passed: float, rng: random.Random) -> Architecture:
        return space.sample(rng) if passed < _POLISH and rng.random() < _OTHERS else subnet

    state.announce(f"Distilling into it, and into {space.size - 1} subnets around it")
    trainer = _Distiller(
        course.batches_per_pass if passes > 1 else 0,
        layers if own["distill_hidden_weight"] else set(),
        state.left - reserve,
        Syllabus(course.draws, choose),
        model,
        TrainingConfig.of(config | teaching(model) | own),
        course,
        recipe.validation,
        space=space,
        tokenizer=tokenizer,
        teacher=recipe.source,
        notes=notes,
        on_save=lambda _: state.keep(),
    )
    trainer.judge_by(lambda: recipe.gap(Choice(subnet, model)))
    trainer.train()
    state.keep(is_trained=True)


def _lessons_in(seconds: float, recipe: Recipe, subnet: Subnet) -> tuple[int, float]:
    """The rows of a batch, and the passes that there is time for. The teacher reads the first, and
    those that are varied."""
    cost, lessons = _STUDENT_PASSES * subnet.bulk / recipe.shapes.full.bulk, recipe.training
    tokens = len(lessons) * lessons.mean_length
    effort = max(seconds, 0) / (recipe.pace * tokens)  # in passes of the source
    passes = max(effort / (1 + cost), (effort - 1) / cost)
    passes = min(passes, (effort + PASSES_AS_IS - 1) / (1 + cost), MOST_PASSES)
    size = min(max(passes * tokens / _UPDATES, _LEAST_TOKENS), _MOST_TOKENS)
    return lessons.rows_in(size), passes


class _Distiller(PacedTrainer):
    def __init__(self, kept_batches: int, layers: set[int], *args: Any, **options: Any) -> None:
        self._kept = kept_batches, layers
        super().__init__(*args, **options)

    def _make_step(self, *args: Any, **options: Any) -> TrainStep:
        """A GPU has little memory to spare, and its graphs keep a teacher's trace in one place."""
        if self._accelerator.device.type != "cpu":
            return super()._make_step(*args, **options)
        return RememberingStep(*self._kept, *args, **options)

    def judge_by(self, gap: Callable[[], float]) -> None:
        """The lessons' labels mean nothing, so the validation loss is the gap to the source."""
        self._evaluate = lambda _: {"loss": gap()}  # type: ignore[assignment]
