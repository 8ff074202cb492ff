"""What each update does: its examples, subnet and learning rate.

All are functions of the step alone, so ranks agree without talking, and any step can be the first.
"""

import math
import random
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from ..spaces import SearchSpace, Subnet
from .config import TrainingConfig


class MicroBatch(NamedTuple):
    indices: Sequence[int]
    weight: float  # on its mean loss, so that the mean over ranks is the update's mean loss


class Plan:
    def __init__(
        self, config: TrainingConfig, space: SearchSpace, examples: int, rank: int, ranks: int
    ) -> None:
        self._config, self._space = config, space
        self._examples, self._rank, self._ranks = examples, rank, ranks
        self._per_pass = config.per_gpu_train_batch_size * ranks
        self._per_update = self._per_pass * config.gradient_accumulation_steps
        self.steps_per_epoch = math.ceil(examples / self._per_update)
        self.steps = config.max_steps or math.ceil(config.num_epochs * self.steps_per_epoch)

    def subnet(self, step: int) -> Subnet:
        return self._space.sample(random.Random(f"subnet {self._config.seed} {step}"))

    def learning_rate(self, step: int) -> float:
        warmup, peak = self._config.warmup_steps, self._config.learning_rate
        if step < warmup:
            return peak * step / warmup
        return peak * (self.steps - step) / (self.steps - warmup)

    def micro_batches(self, step: int) -> list[MicroBatch]:
        epoch, place = divmod(step, self.steps_per_epoch)
        order = _shuffled(self._examples, self._config.seed, epoch)
        update = order[place * self._per_update : (place + 1) * self._per_update]
        batches = []
        for start in range(0, len(update), self._per_pass):
            own = update[start : start + self._per_pass][self._rank :: self._ranks]
            # A rank with nothing left must still join the reduction, so it runs at weight 0.
            batches.append(MicroBatch(own or update[:1], len(own) * self._ranks / len(update)))
        return batches


@lru_cache(maxsize=1)
def _shuffled(examples: int, seed: int, epoch: int) -> list[int]:
    return random.Random(f"order {seed} {epoch}").sample(range(examples), examples)
