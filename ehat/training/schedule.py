"""What each update does: its examples, subnets and learning rate.

All are functions of the step alone, so ranks agree without talking, and any step can be the first.
"""

import math
import random
from collections.abc import Callable, Mapping

from ..data.examples import Dataset
from ..data.sampling import Draw, Mixture, RoundRobin
from ..errors import InputError
from ..spaces import Architecture, Space
from ..types import Batch
from .config import TrainingConfig
from .lr_schedules import SCHEDULES, Position


class Schedule:
    """The usual schedule, whose length and learning rates are the config's."""

    how_to_continue = "Continue with --resume."

    def __init__(
        self,
        config: TrainingConfig,
        space: Space,
        corpora: Mapping[str, Dataset],
        rank: int,
        ranks: int,
    ) -> None:
        self._config, self.space, self._rank, self._ranks = config, space, rank, ranks
        self.order = (
            RoundRobin(corpora, config.max_tokens, config.seed)
            if config.corpus_order == "by_epoch"
            else Mixture(corpora, config.corpus_weights, config.max_tokens, config.seed)
        )
        self._per_pass = ranks * (1 if config.max_tokens else config.per_gpu_train_batch_size)
        self.groups_per_update = self._per_pass * config.gradient_accumulation_steps
        self._epoch_steps = [-(-size // self.groups_per_update) for size in self.order.epoch_sizes]
        self.steps = self._scheduled = config.max_steps or self._steps_in(config.num_epochs)
        ratio = config.warmup_ratio
        self._warmup = config.warmup_steps if ratio is None else math.ceil(ratio * self.steps)
        if config.stop_min_lr:
            decay = range(self._warmup + 1, self.steps)
            low = (step for step in decay if self.learning_rate(step) <= config.stop_min_lr)
            self.steps = next(low, self.steps)
        if config.full_size_steps >= self.steps and not config.max_steps:
            raise InputError(
                f"full_size_steps is {config.full_size_steps}, so none of the run's {self.steps} "
                f"updates would train a subnet"
            )

    def subnets(self, step: int) -> list[Architecture]:
        """An update's subnets. The sandwich rule adds the largest and the smallest to the sampled
        ones. The largest comes first, so that it can teach the others (in-place distillation)."""
        config, space = self._config, self.space
        if step < config.full_size_steps:
            return [space.largest]
        rng = random.Random(f"subnet {config.seed} {step}")
        sampled = [space.sample(rng) for _ in range(config.random_subnets)]
        if config.sampling == "sandwich":
            return list(dict.fromkeys([space.largest, space.smallest, *sampled]))
        return sampled

    def learning_rate(self, step: int) -> float:
        config, peak = self._config, self._config.learning_rate
        if step < self._warmup:
            return config.warmup_init_lr + (peak - config.warmup_init_lr) * step / self._warmup
        now = Position(step, warmup=self._warmup, steps=self._scheduled, cycles=config.num_cycles)
        floor = config.final_learning_rate
        return floor + (peak - floor) * SCHEDULES[config.lr_scheduler_type](now)

    def validates_after(self, steps: int) -> bool:
        if self._config.eval_steps:
            rest: float = steps % self._config.eval_steps
        else:
            rest = self.epochs_after(steps) % self._config.eval_epochs
        return steps > 0 and (rest == 0 or steps >= self.steps)

    def saves_after(self, steps: int) -> bool:
        return bool(self._config.save_steps) and steps % self._config.save_steps == 0

    def view(self, step: int, batch: Batch) -> Batch:
        """What the subnets and their teacher read of a batch."""
        return batch

    def before_update(self, step: int, seconds: float) -> None:
        """Lets a schedule adapt as it goes. `seconds` are the run's, up to its last save."""

    def after_validation(self, loss: float) -> None:
        """Lets a schedule adapt to the largest subnet's loss."""

    def epochs_after(self, steps: int) -> float:
        epoch, place = self._locate(steps)
        return epoch + place / self._epoch_steps[epoch % len(self._epoch_steps)]

    def batches(self, step: int) -> list[list[Draw]]:
        """This rank's batches. All ranks have equally many; at an epoch's end some may be empty."""
        (epoch, place), sizes = self._locate(step), self.order.epoch_sizes
        places = range(sizes[epoch % len(sizes)])[place * self.groups_per_update :]
        update = places[: self.groups_per_update]
        passes = (update[i : i + self._per_pass] for i in range(0, len(update), self._per_pass))
        shares = (shared[self._rank :: self._ranks] for shared in passes)
        return [[draw for i in share for draw in self.order.group(epoch, i)] for share in shares]

    def _locate(self, step: int) -> tuple[int, int]:
        """An update's epoch, and its place in it."""
        rounds, place = divmod(step, sum(self._epoch_steps))
        epoch = 0
        while place >= self._epoch_steps[epoch]:
            place, epoch = place - self._epoch_steps[epoch], epoch + 1
        return rounds * len(self._epoch_steps) + epoch, place

    def _steps_in(self, epochs: float) -> int:
        rounds, epoch = divmod(int(epochs), len(self._epoch_steps))
        whole = rounds * sum(self._epoch_steps) + sum(self._epoch_steps[:epoch])
        return whole + math.ceil(round(epochs % 1 * self._epoch_steps[epoch], 6))


ScheduleFactory = Callable[[TrainingConfig, Space, Mapping[str, Dataset], int, int], Schedule]
"""Takes the arguments of `Schedule`, of which only the trainer knows the rank."""
