"""A training step for a user's loop. The trainer's loop runs the same."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial

import torch
from accelerate import Accelerator, DistributedType
from accelerate.optimizer import AcceleratedOptimizer
from torch import Tensor

import ehat_kernels as ek

from .. import graphs
from ..errors import InputError
from ..models.layers.hooks import has_hooks, is_hooked
from ..models.supernet import Supernet
from ..ranks import Ranks
from ..spaces import Architecture, Space
from ..storage.files import PathLike
from ..types import Batch
from .launch import uses_fsdp
from .steps.eager import AUTOCAST, AcceleratedSteps, EagerSteps, StepSettings
from .steps.flat_update import trained_parameters
from .steps.graph_inputs import Capacity, GrowingCapacity
from .steps.graphed import GraphSteps
from .steps.sharded import DeepSpeedSteps, FsdpSteps
from .steps.tiers import REPLAY, TIMED_STEPS, Tier, Trial, agreed, card_of

Steps = EagerSteps | GraphSteps
_UNSHARDED = (DistributedType.NO, DistributedType.MULTI_GPU, DistributedType.MULTI_CPU)


class TrainStep:
    """Forward, backward and the optimizer's update, as `loss = step(batch, subnet)`.

    On a GPU, the first call checks both tiers against torch's operators and keeps the faster: graph
    replay for the subnets of `space`, or the libraries. `tier` then says which. A CPU runs eagerly.

    `autocast` is bfloat16 or float16, whose loss is scaled. Every `accumulation_steps` calls, the
    mean gradient is clipped to `max_grad_norm`, the optimizer steps at the learning rates that its
    groups have then, and the gradients are cleared. With an `accelerator`, its ranks average them.
    `capacity` gives the rows and the length of a graph's buffers for a batch; by default they grow.
    """

    def __init__(
        self,
        model: Supernet,
        optimizer: torch.optim.Optimizer,
        space: Space | PathLike = "default",
        *,
        autocast: torch.dtype | None = None,
        max_grad_norm: float = 0.0,
        accumulation_steps: int = 1,
        cuda_graphs: bool = True,
        accelerator: Accelerator | None = None,
        capacity: Capacity | None = None,
    ) -> None:
        if not isinstance(model, Supernet):
            raise InputError(
                f"TrainStep takes one of eHAT's supernets, unwrapped, not a {type(model).__name__}"
            )
        if isinstance(optimizer, AcceleratedOptimizer):
            raise InputError("TrainStep takes the optimizer itself, without accelerator.prepare")
        if not isinstance(accumulation_steps, int) or accumulation_steps < 1:
            raise InputError(f"accumulation_steps must be at least 1, not {accumulation_steps}")
        if not max_grad_norm >= 0:
            raise InputError(f"max_grad_norm must be at least 0, not {max_grad_norm}")
        self.model, self.optimizer = model, optimizer
        self.space = space if isinstance(space, Space) else model.load_space(space)
        self.space.check_fits(model.full_subnet)
        self.ranks = _ranks_of(accelerator)
        self.tier: Tier | None = None
        self._settings = StepSettings(_precision(autocast, accelerator), max_grad_norm)
        self._accumulation_steps, self._accumulated = accumulation_steps, 0
        self._accelerator, self._cuda_graphs = accelerator, cuda_graphs
        self._capacity = capacity or GrowingCapacity()

    def __call__(self, batch: Mapping[str, Tensor], subnet: Architecture | None = None) -> Tensor:
        """Takes the model's keywords, with labels, and returns their loss without waiting. If a
        pass raises an error, the gradient of the update in hand is dropped."""
        batch, subnet = _checked(batch), self.model.checked(subnet)
        if isinstance(self.steps, GraphSteps) and self.steps.is_outdated():
            self._start_anew()
        count = self._accumulation_steps
        try:
            if self.tier is None and self.take_known_tier() is None:
                subnets = [subnet, *self.space.sample_distinct(TIMED_STEPS - 1, seed=0)]
                rehearse = partial(self.accumulate, batch, weight=1.0, last=False)
                self.try_tiers(batch, subnet, [partial(rehearse, timed) for timed in subnets])
            self.accumulate(batch, subnet, 1 / count, last=self._accumulated + 1 == count)
        except BaseException:
            self._accumulated = 0
            self.steps.discard_gradient()
            raise
        self._accumulated = (self._accumulated + 1) % count
        loss = self.steps.take_loss()
        return loss if count == 1 else loss * count

    @property
    def has_updated(self) -> bool:
        """Whether the last call ended an update, after which a scheduler steps."""
        return self.tier is not None and self._accumulated == 0

    @cached_property
    def steps(self) -> Steps:
        """What runs the passes, chosen at first use for the device and the back end of that time.
        Its methods must be called `on_tier`."""
        self._asked_for = ek.active_backend(self.device, resolve=False)
        model, optimizer, accelerator = self.model, self.optimizer, self._accelerator
        if not trained_parameters(model, optimizer):
            raise InputError(
                "the optimizer holds none of the model's parameters that need gradients"
            )
        if accelerator is not None:
            model.to(accelerator.device)
        parts = model, optimizer, self._settings
        if self._cuda_graphs and _suits_graphs(model):
            if (obstacle := graphs_obstacle(model, optimizer, accelerator)) is None:
                steps = GraphSteps(*parts, self.space, self._capacity, self.ranks)
                steps.replays = self._asked_for != "auto"  # which replays nothing before its trial
                return steps
            if self.ranks.is_main:
                warnings.warn(f"running without CUDA graphs, because {obstacle}", stacklevel=1)
        if accelerator is None:
            return EagerSteps(*parts)
        if accelerator.distributed_type == DistributedType.DEEPSPEED:
            return DeepSpeedSteps(*parts, accelerator)
        return (FsdpSteps if uses_fsdp(accelerator) else AcceleratedSteps)(*parts, accelerator)

    @property
    def device(self) -> torch.device:
        return self._accelerator.device if self._accelerator else self.model.device

    def accumulate(self, batch: Batch, subnet: Architecture, weight: float, last: bool) -> None:
        """Adds `weight` times the batch's gradient. After the `last` batch, makes the update."""
        with self.on_tier():
            self.steps.accumulate(batch, subnet, weight, last)

    def on_tier(self) -> AbstractContextManager[None]:
        """Selects the tier's back end for the length of a block."""
        if self.tier is not None and self.tier.name.startswith("library"):
            return ek.use_backend(self.tier.name)
        return nullcontext()

    @property
    def can_replay(self) -> bool:
        return isinstance(self.steps, GraphSteps) and self.steps.has_graphs

    def take_known_tier(self, stored: Tier | None = None) -> Tier | None:
        """Settles on a tier, or returns None if that takes a trial. A resumed run keeps its
        `stored` tier on the same kind of card, since each tier draws other dropout masks."""
        can_replay, is_here = self.can_replay, stored and stored.card == card_of(self.device)
        if self._asked_for != "auto":
            name = REPLAY if can_replay else self._asked_for
            return self._take(Tier(name, f"{self._asked_for} was named"))
        if stored and is_here and (can_replay or stored.name != REPLAY):
            return self._take(Tier(stored.name, f"at the run's start {stored.reason}"))
        if can_replay:
            return None
        name = ek.active_backend(self.device)
        return self._take(Tier("auto" if name in ("cuda", "triton") else name, "graphs are off"))

    def try_tiers(
        self, batch: Batch, subnet: Architecture, passes: Sequence[Callable[[], None]]
    ) -> Tier:
        """Checks the batch's gradient on this subnet and the largest, and times the `passes`."""
        assert isinstance(self.steps, GraphSteps)
        # The largest comes first, so that a graph which will not fit fails now and not later.
        subnets = [*dict.fromkeys([self.space.largest, subnet])]
        trial = Trial(self.model, self.steps, batch, subnets=subnets, passes=passes)
        tier = agreed(self.ranks.gather([trial.run()]))
        if tier.is_fault and self.ranks.is_main:
            warnings.warn(str(tier), stacklevel=3)
        return self._take(tier)

    def _take(self, tier: Tier) -> Tier:
        if isinstance(self.steps, GraphSteps):
            self.steps.use_graphs(tier.name == REPLAY)
        self.tier = tier
        return tier

    def _start_anew(self) -> None:
        """Drops the steps, whose graphs hold addresses and never see a hook."""
        if self._accumulated:
            raise InputError(
                "the model's weights or hooks, or the optimizer's state, were replaced in the "
                "middle of an update; do that after a call for which has_updated is true"
            )
        del self.steps
        self.tier = None


def _suits_graphs(model: Supernet) -> bool:
    # A graph's aliases would miss checkpointing's second forward pass.
    if any(layer.gradient_checkpointing for layer in model.blocks()):
        return False
    return graphs.has_graphs(model.device) and ek.active_backend(model.device) != "torch"


def graphs_obstacle(
    model: Supernet, optimizer: torch.optim.Optimizer, accelerator: Accelerator | None
) -> str | None:
    """Why a GPU must run a plain loop, if so."""
    if accelerator is not None and (kind := accelerator.distributed_type) not in _UNSHARDED:
        return f"{kind.value} moves parameters between steps"
    parameters = trained_parameters(model, optimizer).values()
    if any(map(has_hooks, parameters)) or any(map(is_hooked, model.modules())):
        return "a replay would not call the model's hooks"
    if len({(parameter.device, parameter.dtype) for parameter in parameters}) > 1:
        return "the trained parameters differ in dtype or device"
    return None


def _ranks_of(accelerator: Accelerator | None) -> Ranks:
    if accelerator is not None:
        return Ranks(accelerator.process_index, accelerator.num_processes)
    distributed = torch.distributed
    is_launched = distributed.is_available() and distributed.is_initialized()
    if is_launched and (count := distributed.get_world_size()) > 1:
        raise InputError(f"to average the gradients of {count} ranks, pass an accelerator")
    return Ranks(rank=0, world_size=1)


def _precision(autocast: torch.dtype | None, accelerator: Accelerator | None) -> torch.dtype | None:
    if autocast is not None and autocast not in AUTOCAST.values():
        raise InputError(f"autocast is torch.bfloat16, torch.float16 or None, not {autocast!r}")
    if accelerator is None:
        return autocast
    if autocast not in (None, mixed := AUTOCAST.get(accelerator.mixed_precision)):
        raise InputError(
            f"autocast is {autocast}, but the accelerator's mixed_precision is "
            f"{accelerator.mixed_precision}"
        )
    return mixed


def _checked(batch: Mapping[str, Tensor | None]) -> Batch:
    if not isinstance(batch, Mapping):
        raise InputError(f"a batch maps the model's keywords to tensors, unlike a {type(batch)}")
    for key, values in batch.items():
        if values is not None and not isinstance(values, Tensor):
            raise InputError(
                f"the batch's {key} is a {type(values).__name__}, not a tensor; give a tokenizer "
                f'return_tensors="pt", and drop the columns that the model does not take'
            )
    return {key: values for key, values in batch.items() if values is not None}
