"""What each update does: its examples, subnets and learning rate.

All are functions of the step alone, so ranks agree without talking, and any step can be the first.
"""

import math
import random
from collections.abc import Mapping

from ..errors import InputError
from ..spaces import SearchSpace, Subnet
from ..tasks.examples import Dataset
from .config import TrainingConfig
from .order import Draw, Order
from .schedules import SCHEDULES, Moment


class Plan:
    def __init__(
        self,
        config: TrainingConfig,
        space: SearchSpace,
        corpora: Mapping[str, Dataset],
        rank: int,
        ranks: int,
    ) -> None:
        self._config, self.space, self._rank, self._ranks = config, space, rank, ranks
        self.order = Order(corpora, config.corpus_weights, config.max_tokens, config.seed)
        self._per_pass = ranks * (1 if config.max_tokens else config.per_gpu_train_batch_size)
        self.groups_per_update = self._per_pass * config.gradient_accumulation_steps
        self.steps_per_epoch = math.ceil(self.order.groups_per_epoch / self.groups_per_update)
        self.steps = config.max_steps or math.ceil(
            round(config.num_epochs * self.steps_per_epoch, 9)
        )
        ratio = config.warmup_ratio
        self._warmup = config.warmup_steps if ratio is None else math.ceil(ratio * self.steps)
        if config.full_size_steps >= self.steps and not config.max_steps:
            raise InputError(
                f"full_size_steps is {config.full_size_steps}, so none of the run's {self.steps} "
                f"updates would train a subnet"
            )

    def subnets(self, step: int) -> list[Subnet]:
        """The largest comes first, so that it can teach the others."""
        config, space = self._config, self.space
        if step < config.full_size_steps:
            return [space.largest]
        rng = random.Random(f"subnet {config.seed} {step}")
        sampled = [space.sample(rng) for _ in range(config.random_subnets)]
        if config.sampling == "sandwich":
            return list(dict.fromkeys([space.largest, space.smallest, *sampled]))
        return sampled

    def learning_rate(self, step: int) -> float:
        config = self._config
        if step < self._warmup:
            return config.learning_rate * step / self._warmup
        now = Moment(step, self._warmup, self.steps, config.num_cycles)
        return config.learning_rate * SCHEDULES[config.lr_scheduler_type](now)

    def batches(self, step: int) -> list[list[Draw]]:
        """This rank's. All ranks have equally many, but at an epoch's end some may be empty."""
        epoch, place = divmod(step, self.steps_per_epoch)
        places = range(self.order.groups_per_epoch)[place * self.groups_per_update :]
        update = places[: self.groups_per_update]
        passes = (update[i : i + self._per_pass] for i in range(0, len(update), self._per_pass))
        return [
            [
                draw
                for own in shared[self._rank :: self._ranks]
                for draw in self.order.group(epoch, own)
            ]
            for shared in passes
        ]
