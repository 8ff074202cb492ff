"""One update: its batches, its subnets and their teacher."""

import copy
import hashlib
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, groupby, islice

import torch
from torch import Tensor

from ..data.collate import Collator
from ..data.examples import Dataset, fetch
from ..data.sampling import Draw
from ..distillation.loss import DistillationLoss, DistillationSettings
from ..distillation.teacher import TeacherCache
from ..iteration import batched
from ..models.single_stack import SingleStackSupernet
from ..models.supernet import CHANNELS_KEY, Supernet
from ..pruning import importance
from ..spaces import Architecture
from ..types import Batch
from .config import TrainingConfig
from .schedule import Schedule
from .train_step import TrainStep

_IMPORTANCE_BATCH = 8  # fixed, so that the order does not depend on how the work is shared
_FILLER = [Draw(0, 0, 0)]  # for a rank that has no examples left
_Drawn = tuple[list[Draw], Batch]


class Updates:
    """Makes a run's updates, as its schedule says. It must be called on the `train_step`'s tier."""

    def __init__(
        self,
        config: TrainingConfig,
        schedule: Schedule,
        train_step: TrainStep,
        *,
        corpora: Mapping[str, Dataset],
        collate: Collator,
        teacher: Supernet | None,
        teacher_cache: TeacherCache | None,
    ) -> None:
        self._model = model = train_step.model
        self._steps, self._optimizer = train_step.steps, train_step.optimizer
        self._config, self._schedule, self._ranks = config, schedule, train_step.ranks
        self._names, self._corpora = [*corpora], [*corpora.values()]
        self._collate, self._teacher_cache = collate, teacher_cache
        self._reader = ThreadPoolExecutor(1) if model.input_format.is_bulky else None
        self._ahead: dict[int, Future[list[_Drawn]]] = {}
        sorts = bool(config.importance_examples)
        self._sorts_channels = sorts and importance.cuts_channels(model, schedule.space)
        self._aligns_teacher = (
            isinstance(teacher, SingleStackSupernet)
            and config.distill_hidden_weight > 0
            and (self._sorts_channels or not importance.has_same_channels(teacher, model))
        )
        teacher = copy.deepcopy(teacher) if self._aligns_teacher else teacher
        self._teacher = None if teacher is None else teacher.to(model.device).eval()

    def make(self, step: int) -> dict[str, list[int]]:
        """Makes an update. Returns the examples and tokens that all ranks read, by corpus."""
        config, model = self._config, self._model
        if config.importance_examples and step == config.full_size_steps:
            snapshot = self._steps.snapshot()
            reordering = self._ranks.on_main(lambda: self._importance(snapshot.weights))
            self._steps.restore(snapshot.reordered(reordering))
            if reordering.channels is not None:
                setattr(model.config, CHANNELS_KEY, reordering.channels)
        # Hidden states are compared channel by channel.
        if self._aligns_teacher and isinstance(teacher := self._teacher, SingleStackSupernet):
            importance.match_channels(teacher, model)
        _seed_dropout(config.seed, step, model.device)

        seen, parts = [0] * (2 * len(self._corpora)), []
        for draws, batch in self._batches(step):
            lengths = model.input_format.token_mask(batch).sum(1).tolist()
            for draw, length in zip(draws, lengths, strict=False):
                seen[2 * draw.corpus] += 1
                seen[2 * draw.corpus + 1] += length
            parts.append((batch, int(model.count_targets(batch).sum()) if draws else 0))
        total, *all_seen = self._ranks.sum([sum(targets for _, targets in parts), *seen])

        for place, (batch, targets) in enumerate(parts, 1):
            # The reduction takes the mean over ranks, and each loss is a mean over its targets.
            weight = targets * self._ranks.world_size / max(total, 1)
            self._passes(step, batch, weight, ends_update=place == len(parts))
        return dict(zip(self._names, batched(map(int, all_seen), 2), strict=True))

    def _batches(self, step: int) -> list[_Drawn]:
        """An update's batches. The next one's images are decoded while this one runs."""

        def collated(batches: list[list[Draw]]) -> list[_Drawn]:
            # A rank with nothing left must still join the reduction, so it runs at weight 0.
            return [(draws, self._batch(draws or _FILLER)) for draws in batches]

        ahead, self._ahead = self._ahead.get(step), {}
        batches = ahead.result() if ahead else collated(self._schedule.batches(step))
        if self._reader is not None and step + 1 < self._schedule.steps:
            self._ahead[step + 1] = self._reader.submit(collated, self._schedule.batches(step + 1))
        return batches

    def first_batch(self, step: int) -> Batch:
        return self._batch(self._schedule.batches(step)[0] or _FILLER)

    def rehearse(self, step: int) -> None:
        """Runs the passes over an update's first batch, without the update."""
        self._passes(step, self.first_batch(step), weight=1.0, ends_update=False)

    def take_loss(self) -> float:
        """The sum of the updates' losses since the previous call. This waits for the device."""
        return self._ranks.sum([float(self._steps.take_loss())])[0] / self._ranks.world_size

    def _batch(self, draws: Sequence[Draw]) -> Batch:
        examples = [
            example
            for corpus, group in groupby(draws, lambda draw: draw.corpus)
            for example in fetch(self._corpora[corpus], [draw.example for draw in group])
        ]
        return self._collate(examples, [(self._config.seed, *draw) for draw in draws])

    def _passes(self, step: int, batch: Batch, weight: float, ends_update: bool) -> None:
        subnets, lr = self._schedule.subnets(step), self._schedule.learning_rate(step)
        for group in self._optimizer.param_groups:
            group["lr"] = lr * group["lr_scale"]
        batch = self._schedule.view(step, batch)
        distillation = self._distillation(batch, subnets)
        for number, subnet in enumerate(subnets, 1):
            last = ends_update and number == len(subnets)
            self._steps.accumulate(batch, subnet, weight / len(subnets), last, distillation)

    def _distillation(self, batch: Batch, subnets: list[Architecture]) -> DistillationLoss | None:
        """The batch's distillation loss. This runs the teacher, unless the first subnet is it."""
        config, teacher, cache = self._config, self._teacher, self._teacher_cache
        largest = self._schedule.space.largest
        if not config.distill or (teacher is None and subnets == [largest]):
            return None
        settings = DistillationSettings(
            weight=config.distill_weight,
            temperature=config.distill_temperature,
            hidden_weight=config.distill_hidden_weight,
            # A pre-norm stream grows a hundredfold, and is read only through norms.
            is_relative=self._model.pre_norm and bool(self._model.stacks[-1].teacher_layers),
        )
        cached = cache.get(batch) if cache else None
        loss = DistillationLoss(settings, self._model.count_targets(batch), cached, subnets)
        if teacher is None and subnets[0] != largest:
            self._steps.run_teacher(batch, self._model, largest, loss)
        elif teacher is not None and cached is None:
            self._steps.run_teacher(batch, teacher, teacher.full_subnet, loss)
            if cache and loss.teacher:
                cache.put(batch, loss.teacher)
        return loss

    def _importance(self, weights: dict[str, Tensor]) -> importance.Reordering:
        """The order by importance. It is found on a copy in fp32, as the model may be sharded."""
        with torch.device("meta"):
            unsharded = self._model.unsharded_class()(copy.deepcopy(self._model.config))
        unsharded.load_state_dict(weights, assign=True)
        unsharded.to(self._model.device).eval()
        order = self._schedule.order
        groups = (order.group(0, place) for place in range(order.epoch_sizes[0]))
        draws = islice(chain.from_iterable(groups), self._config.importance_examples)
        batches = map(self._batch, batched(draws, _IMPORTANCE_BATCH))
        losses = map(unsharded.importance_loss, batches)
        return importance.order_by_importance(unsharded, losses, with_channels=self._sorts_channels)


def _seed_dropout(seed: int, step: int, device: torch.device) -> None:
    """Makes the masks depend on the step alone, so that a checkpoint needs no generator's state."""
    digest = hashlib.blake2b(f"dropout {seed} {step}".encode(), digest_size=7).digest()
    number = int.from_bytes(digest)
    torch.default_generator.manual_seed(number)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(number)
