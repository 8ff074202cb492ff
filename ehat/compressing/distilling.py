"""Teaches the supernet the source's answers, from the chosen shape's fit and mostly on it."""

import copy
import math
import random
from collections.abc import Callable

import torch

from ..models.refitting import put_back
from ..models.stack import StackSupernet
from ..spaces import Architecture, Space, Subnet
from ..training.config import TrainingConfig
from ..types import Record, Tokenizer
from .lessons import Varied
from .pacing import PacedTrainer, seconds_trained
from .racing import teaching
from .recipe import Choice, Recipe
from .state import RUN

_OTHERS, _POLISH = 0.25, 0.8  # the share of updates for other subnets, until the polish begins
_UPDATES, _LEAST_TOKENS, _MOST_TOKENS = 2500, 320, 8192  # that are aimed at, and of each
_MOST_PASSES, _MOST_PASSES_AS_IS = 100, 8  # a language model's text is not varied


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
    most = _MOST_PASSES_AS_IS if model.predicts_words else _MOST_PASSES
    steps = most * math.ceil(len(recipe.training) / size)
    own = {"output_dir": run, "resume": has_begun, "max_steps": steps, "eval_steps": steps}
    own |= {"per_gpu_train_batch_size": size, "learning_rate": learning_rate(recipe.source)}
    # Without a norm on it, a stream's few huge channels would be all that counts.
    own["distill_hidden_weight"] = 0.0 if model.family.pre_norm else 3.0

    def choose(passed: float, rng: random.Random) -> Architecture:
        return space.sample(rng) if passed < _POLISH and rng.random() < _OTHERS else subnet

    state.announce(f"Distilling into it, and into {space.size - 1} subnets around it")
    trainer = _Distiller(
        state.left - reserve,
        choose,
        model,
        TrainingConfig.of(config | teaching(model) | own),
        Varied(recipe.training, passes),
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


def _lessons_in(seconds: float, recipe: Recipe, subnet: Subnet) -> tuple[int, int]:
    """The rows of a batch, and the passes of variations that there is time for."""
    share, lessons = subnet.bulk / recipe.shapes.full.bulk, recipe.training
    tokens = max(seconds, 0) / (recipe.pace * (1 + 3.3 * share))
    passes = min(round(tokens / (len(lessons) * lessons.mean_length)), _MOST_PASSES)
    size = min(max(tokens / _UPDATES, _LEAST_TOKENS), _MOST_TOKENS)
    return lessons.rows_in(size), max(passes - 1, 0)


class _Distiller(PacedTrainer):
    def judge_by(self, gap: Callable[[], float]) -> None:
        """The lessons' labels mean nothing, so the validation loss is the gap to the source."""
        self._evaluate = lambda _: {"loss": gap()}  # type: ignore[assignment]
