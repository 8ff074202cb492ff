"""The recipe: sort, choose a shape by its fit, distil around that shape, and search."""

import copy
import math
import random
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple, cast

import torch
from safetensors.torch import load_file, save_file

from ..bars import bar
from ..files import replacing
from ..models.importance import order_by_scores
from ..models.model_files import WEIGHTS_FILE
from ..models.nesting import dropping_order, unit_scores
from ..models.refitting import put_back, refitted
from ..models.stack import StackSupernet
from ..spaces import SearchSpace, Space, Subnet
from ..training.config import TrainingConfig
from ..types import Batch, Record, Tokenizer
from .clock import Clock
from .lessons import Lessons, Varied
from .pacing import PacedTrainer, seconds_trained
from .racing import Judge, race, teaching
from .shapes import Outline, Shapes, spread
from .state import ORDER_FILE, RUN, State

# Each stage's share of the budget, and for those that read text, what a token costs them in
# forward passes of the source.
SHARES = {"timing": 0.03, "settling": 0.015, "judging": 0.005, "testing": 0.02}
SHARES |= {"sorting": 0.04, "layers": 0.03, "shapes": 0.08, "fitting": 0.04}
_PASSES = {"sorting": 6, "layers": 0.8, "shapes": 2.8, "fitting": 2.8, "testing": 1.7}
_MOST_TOKENS = {"sorting": 16_000, "layers": 4000, "judging": 8000, "testing": 100_000}
_LEAST_TOKENS, _MOST_FITTED_TOKENS, _BATCH_TOKENS = 512, 32_000, 512

FASTEST, SLOWEST = 1.6, 0.6  # the trained range, as multiples of the target's speed
_OTHERS, _POLISH = 0.25, 0.8  # the share of updates for other subnets, until the polish begins
_TRIED_SHAPES, _TRIED_LAYERS, _CAUTION = 4, 4, 1.5
_UPDATES, _MOST_PASSES, _MOST_PASSES_AS_IS = 2500, 100, 8


class Choice(NamedTuple):
    """`subnet` is a shape of the source. A fit is a model of that shape alone."""

    subnet: Subnet
    model: StackSupernet
    is_fit: bool = False

    @property
    def parts(self) -> tuple[StackSupernet, Subnet]:
        return self.model, self.model.full_subnet if self.is_fit else self.subnet


def learning_rate(model: StackSupernet) -> float:
    """Adam moves each weight by about this much. A wider layer sums more such moves."""
    sizes = [own.matrices[0].detach().std() for block in model.blocks() for own in block.weights()]
    return min(
        4e-3 * float(torch.stack(sizes).median()) * (384 / model.config.hidden_size) ** 1.5, 1e-3
    )


@dataclass
class Recipe:
    source: StackSupernet
    tokenizer: Tokenizer
    training: Lessons
    validation: Lessons
    shapes: Shapes
    clock: Clock
    state: State
    effort: float  # the seconds of which each stage has its share

    def seconds(self, stage: str) -> float:
        return SHARES[stage] * self.effort

    def tokens(self, stage: str, times: int = 1) -> float:
        """As many as the stage has time to read so many times."""
        tokens = self.seconds(stage) / (times * _PASSES.get(stage, 1) * self.pace)
        return min(max(tokens, _LEAST_TOKENS), _MOST_TOKENS.get(stage, _MOST_FITTED_TOKENS))

    @cached_property
    @torch.no_grad()
    def pace(self) -> float:
        """The seconds that the source takes for a token."""
        (batch,), times = self.training.batches(_BATCH_TOKENS, _BATCH_TOKENS), []
        for _ in range(3):
            start = time.perf_counter()
            next(iter(self.source(**batch, **self.source.scoring_options(batch)).values())).cpu()
            times.append(time.perf_counter() - start)
        return min(times) / int(batch["attention_mask"].sum())

    @cached_property
    def judge(self) -> Judge:
        return Judge(self.source, self.validation.batches(self.tokens("judging"), _BATCH_TOKENS))

    def sort(self) -> None:
        """Puts the source's best heads and neurons first, which leaves its outputs as they are."""
        if not (file := self.state.folder / ORDER_FILE).exists():
            self.state.announce("Sorting heads and neurons")
            batches = self.training.batches(self.tokens("sorting"), 2 * _BATCH_TOKENS)
            scores, turning = unit_scores(self.source, bar("Sorting", batches))
            with replacing(file) as draft:
                save_file({"turning": turning, **{str(n): x for n, x in enumerate(scores)}}, draft)
            self.state.keep()
        stored = load_file(file)
        self._by_turning = stored.pop("turning").argsort(descending=True, stable=True).tolist()
        order_by_scores(self.source, [stored[str(n)] for n in range(len(stored))], None).apply(
            self.source
        )

    def best_shape(self, limit: float) -> tuple[Subnet, list[int], float]:
        """The one that is nearest to the source once it is fitted, with an order of the layers that
        begins with its own, and its gap. A fine-tuned model may do best without its last layers,
        which only a fit shows."""
        shapes, first_layers = self.shapes, [*range(self.shapes.full.num_layers)]
        sizes = self._within(shapes.outlines(first_layers), limit) or shapes.anchors()[:1]
        sizes = spread(sizes, _TRIED_SHAPES + len(shapes.key_heads) - 1)
        orders = [self._dropping(self.source, first_layers, sizes[0].num_layers)]
        orders += [] if self.source.predicts_words else [first_layers]
        tried = {}
        for order in orders:
            for own in sizes:
                outline = Outline(
                    tuple(sorted(order[: own.num_layers])), shapes.outline_of(own).key_heads
                )
                tried[shapes.subnet(outline, own.ffn_sizes[0])] = order
        batches = self.training.batches(self.tokens("shapes", len(tried)), 2 * _BATCH_TOKENS)
        gaps = {own: self.gap(self._fitted(own, batches)) for own in bar("Trying shapes", tried)}
        best = min(gaps, key=gaps.__getitem__)
        return best, tried[best], gaps[best]

    def settled(self, subnet: Subnet, order: Sequence[int], limit: float) -> Subnet:
        return self.clock.settled(subnet, order, limit, self.seconds("settling"))

    def fit(self, subnet: Subnet) -> Choice:
        batches = self.training.batches(self.tokens("fitting"), 2 * _BATCH_TOKENS)
        return self._fitted(subnet, batches)

    def gap(self, choice: Choice) -> float:
        return self.judge.mean_gap(*choice.parts)

    def plan(self, limit: float) -> None:
        """Settles the shape to train for, and the space around it, in which no subnet is deeper."""
        self.state.announce("Choosing a shape")
        subnet, order, _ = self.best_shape(limit)
        subnet, shapes = self.settled(subnet, order, limit), self.shapes
        kept, least = [*shapes.outline_of(subnet).layers], limit / FASTEST
        smaller = self._within(shapes.outlines(kept), least)
        order = self._dropping(
            self.source, kept, min((x.num_layers for x in smaller), default=shapes.depths[0])
        )
        outlines = [*shapes.outlines(order)]
        around = (shapes.subnet(outline, size) for outline in outlines for size in shapes.ffn_sizes)
        near = [own for own in around if least <= self.clock.share(own) <= limit / SLOWEST]
        space = SearchSpace.of([subnet, *near, *self._within(outlines, least)])
        self.state.keep(subnet=subnet.to_dict(), layers=order, space=space.to_dict())

    def distil(
        self, subnet: Subnet, space: Space, reserve: float, config: Record, notes: Record
    ) -> None:
        """From the subnet's fit, until only the `reserve` of the budget is left."""
        state, run, model = self.state, self.state.folder / RUN, copy.deepcopy(self.source)
        if not (has_begun := bool(seconds_trained(run))):
            state.announce(f"Fitting {subnet}")
            put_back(self.fit(subnet).model, subnet, model)
            state.keep(lessons=self._lessons_in(state.left - reserve, subnet))
        size, passes = state.get("lessons")
        # Few words are seen often, and the table is much of what an update would have to touch.
        model.body.word_table.weight.requires_grad_(False)
        model.uses_dropout = False
        most = _MOST_PASSES_AS_IS if model.predicts_words else _MOST_PASSES
        steps = most * math.ceil(len(self.training) / size)
        config = (
            config
            | teaching(model)
            | {
                "output_dir": run,
                "resume": has_begun,
                "max_steps": steps,
                "eval_steps": steps,
                "per_gpu_train_batch_size": size,
                "learning_rate": learning_rate(self.source),
                # Without a norm on it, a stream's few huge channels would be all that counts.
                "distill_hidden_weight": 0.0 if model.family.pre_norm else 3.0,
            }
        )

        def choose(passed: float, rng: random.Random) -> Subnet:
            is_other = passed < _POLISH and rng.random() < _OTHERS
            return cast(Subnet, space.sample(rng)) if is_other else subnet

        state.announce(f"Distilling into {space.size} subnets around it")
        trainer = _Distiller(
            *(state.left - reserve, choose, model, TrainingConfig.of(config)),
            *(Varied(self.training, passes), self.validation),
            space=space,
            tokenizer=self.tokenizer,
            teacher=self.source,
            notes=notes,
            on_save=lambda _: state.keep(),
        )
        trainer.judge_by(lambda: self.gap(Choice(subnet, model)))
        trainer.train()
        state.keep(is_trained=True)

    @cached_property
    def supernet(self) -> StackSupernet:
        model = copy.deepcopy(self.source)
        model.load_state_dict(load_file(self.state.folder / RUN / "last" / WEIGHTS_FILE))
        return model

    def search(self, space: Space, limit: float) -> Choice:
        """The best of the trained subnets that is predicted to be within the limit."""
        subnets = cast(list[Subnet], space.extremes())
        within = [own for own in subnets if self.clock.measured(own) <= limit] or subnets[:1]
        widest = {self.shapes.outline_of(own): own for own in within}
        gap = partial(self.judge.gap, self.supernet)
        return Choice(race(widest.values(), gap, len(self.judge.batches)), self.supernet)

    def _fitted(self, subnet: Subnet, batches: Sequence[Batch]) -> Choice:
        return Choice(subnet, refitted(self.source, subnet, batches, _CAUTION), True)

    def _within(self, outlines: Iterable[Outline], limit: float) -> list[Subnet]:
        return self.shapes.at_the_limit(outlines, lambda own: self.clock.share(own) <= limit)

    def _dropping(self, model: StackSupernet, layers: list[int], least: int) -> list[int]:
        """Every layer is tried if there is time, and else those that turn the stream least."""
        shapes, fixed = self.shapes, [] if model.family.has_first_norm else [0]
        free = [layer for layer in self._by_turning if layer in layers and layer not in fixed]
        trials = max(sum(range(least + 1, len(layers) + 1)), 1)
        tokens = self.tokens("layers", trials)
        tried = len(free) if tokens > _LEAST_TOKENS else _TRIED_LAYERS

        def gap(kept: list[int]) -> float:
            outline = Outline((*fixed, *kept), shapes.key_heads[-1])
            subnet = shapes.subnet(outline, shapes.ffn_sizes[-1])
            return self.judge.mean_gap(model, subnet, round(tokens / _BATCH_TOKENS))

        return fixed + dropping_order(free, least - len(fixed), tried, gap)

    def _lessons_in(self, seconds: float, subnet: Subnet) -> tuple[int, int]:
        """The rows of a batch, and the passes of variations that there is time for."""
        share = subnet.bulk / self.shapes.full.bulk
        tokens, lessons = max(seconds, 0) / (self.pace * (1 + 3.3 * share)), self.training
        passes = min(round(tokens / (len(lessons) * lessons.mean_length)), _MOST_PASSES)
        return lessons.rows_in(min(max(tokens / _UPDATES, 320), 8192)), max(passes - 1, 0)


class _Distiller(PacedTrainer):
    def judge_by(self, gap: Callable[[], float]) -> None:
        """The lessons' labels mean nothing, so the validation loss is the gap to the source."""
        self._evaluate = lambda _: {"loss": gap()}  # type: ignore[assignment]
