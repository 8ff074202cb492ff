"""Chooses how a run trains on a GPU: by replaying eHAT's kernels, or eagerly on torch's libraries.

Neither is trusted. Both must first give the gradient that torch's operators give, and then
the faster one trains.
"""

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

import ehat_kernels as ek

from ...models.supernet import Supernet
from ...spaces import Architecture
from ...types import Batch
from .graphed import GraphSteps

REPLAY, LIBRARY, WITHOUT_TRITON = "replay", "library", "library:torch"
LEAST_GAIN = 1.1  # of replay, which takes more memory and overlaps no reduction
MOST_FLOPS = 5e12  # of a pass that could still be waiting for Python
TIMED_STEPS = 4


class Tier(NamedTuple):
    """The way in which a run trains, and why."""

    name: str  # `REPLAY`, or the back end of an eager run
    reason: str
    card: str = ""
    is_fault: bool = False

    def __str__(self) -> str:
        method = "by graph replay" if self.name == REPLAY else f"on the {self.name} back end"
        return f"training {method}, because {self.reason}"


def card_of(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def agreed(tiers: Sequence[Tier]) -> Tier:
    """The tier for all ranks: their most cautious after a fault, and otherwise the first's."""
    faults = [tier for tier in tiers if tier.is_fault]
    return max(faults, key=lambda tier: tier.name == WITHOUT_TRITON, default=tiers[0])


@dataclass
class Trial:
    """Checks and times both tiers. It changes no weight or moment, and waits for no other rank."""

    model: Supernet
    steps: GraphSteps
    batch: Batch
    subnets: Sequence[Architecture]  # on which the batch's gradient is checked, the largest first
    passes: Sequence[Callable[[], None]]  # which are timed

    def run(self) -> Tier:
        try:
            return self._choose()._replace(card=card_of(self.model.device))
        except RuntimeError as error:
            error.add_note(f"To train without eHAT's GPU kernels, pass --backend {WITHOUT_TRITON}.")
            raise

    def _choose(self) -> Tier:
        try:
            mismatch = self._gradient_check()
        except torch.OutOfMemoryError:
            self.steps.discard_gradient()
            return Tier(LIBRARY, "there is no memory to check the other tier")
        if fault := self._attempt(lambda: _check_adamw(self.model.device) or mismatch(LIBRARY)):
            return Tier(WITHOUT_TRITON, f"with eHAT's kernels {fault}", is_fault=True)
        if obstacle := self.steps.obstacle(self.batch):
            return Tier(LIBRARY, obstacle)
        if (flops := _flops(self.model, self.batch, self.subnets[0])) > MOST_FLOPS:
            return Tier(LIBRARY, f"a pass has {flops / 1e12:.0f} TFLOP")
        seconds: dict[str, float] = {}
        fault = self._attempt(lambda: mismatch(REPLAY))
        if fault := fault or self._attempt(lambda: seconds.update(self._time_tiers())):
            return Tier(LIBRARY, f"under replay {fault}", is_fault=True)
        if not self.steps.has_graphs:  # it has warned already
            return Tier(LIBRARY, "a capture failed")
        replay, library = (1e3 * seconds[name] / len(self.passes) for name in (REPLAY, LIBRARY))
        reason = f"a batch takes {replay:.1f} ms replayed and {library:.1f} ms on the library"
        return Tier(REPLAY if library >= LEAST_GAIN * replay else LIBRARY, reason)

    def _attempt(self, work: Callable[[], str | None]) -> str | None:
        """What went wrong, if anything. A fault that has poisoned the GPU's context is raised."""
        try:
            return work()
        except Exception as error:
            self.steps.discard_gradient()
            _wait_for(self.model.device)
            return f"{type(error).__name__} is raised: {str(error).strip()[:200]}"

    def _gradient_check(self) -> Callable[[str], str | None]:
        """A function that names a tier's worst gradient, if any is wrong. Against fp32, a tier may
        err by four times what torch's operators do in the run's dtype, plus 2% of a tensor's norm.
        A wrong kernel is off by far more."""
        steps = self.steps
        autocast, steps.autocast = steps.autocast, None
        try:
            exact = self._gradient(WITHOUT_TRITON)
        finally:
            steps.autocast = autocast
        names, sizes = list(exact), _norms([*exact.values()])

        def errors(tier: str) -> Tensor:
            got = self._gradient(tier)
            return _norms([got[name].sub_(exact[name]) for name in names])

        # Some gradients, such as the keys' bias's, are nothing but rounding.
        allowed = 0.02 * sizes + 1e-4 * sizes[1:].norm()
        allowed += 0 if autocast is None else 4 * errors(WITHOUT_TRITON)

        def mismatch(tier: str) -> str | None:
            off = errors(tier)
            is_wrong = allowed.isfinite() & ~(off <= allowed)
            if not is_wrong.any():
                return None
            worst = int((off / allowed).nan_to_num(torch.inf).where(is_wrong, 0).argmax())
            return f"{names[worst]} is off by {float(off[worst] / sizes[worst]):.0%}"

        return mismatch

    def _gradient(self, tier: str) -> dict[str, Tensor]:
        """The first batch's loss and gradients, without dropout."""
        with self._on(tier):
            for _ in range(2 if tier == REPLAY else 1):  # a graph's first run is not a replay
                for subnet in self.subnets:
                    self.steps.probe(self.batch, subnet)
                loss, grads = self.steps.take_gradient()
        return {"the loss": loss} | {f"the gradient of {name}": g for name, g in grads.items()}

    def _time_tiers(self) -> dict[str, float]:
        """Each tier's seconds in the faster of two rounds, after one that compiles and captures."""
        rounds: dict[str, list[float]] = {REPLAY: [], LIBRARY: []}
        for tier in [REPLAY, LIBRARY] * 3:
            with self._on(tier):
                rounds[tier].append(timed(self._rehearse, self.model.device))
            self.steps.discard_gradient()
        return {tier: min(seconds[1:]) for tier, seconds in rounds.items()}

    def _rehearse(self) -> None:
        for run_pass in self.passes:
            run_pass()

    def _on(self, tier: str) -> AbstractContextManager[None]:
        self.steps.replays = tier == REPLAY
        return ek.use_backend("auto" if tier == REPLAY else tier)


def timed(work: Callable[[], None], device: torch.device) -> float:
    _wait_for(device)
    start = time.perf_counter()
    work()
    _wait_for(device)
    return time.perf_counter() - start


def _wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _norms(tensors: list[Tensor]) -> Tensor:
    return torch.stack([torch.linalg.vector_norm(x, dtype=torch.float32) for x in tensors]).cpu()


def _flops(model: Supernet, batch: Batch, subnet: Architecture) -> int:
    """The FLOPs of a forward and a backward pass over the batch."""
    lengths = model.input_format.token_mask(batch).sum(1)
    mean_length = max(int(lengths.float().mean()), 1)
    return 3 * len(lengths) * model.count_flops(subnet, mean_length, output_layer=True)


def _check_adamw(device: torch.device) -> str | None:
    """What is wrong with AdamW's kernel, if anything. It is the one that no gradient tests."""
    results = []
    for backend in LIBRARY, WITHOUT_TRITON:
        weight = torch.nn.Parameter(torch.linspace(-1, 1, 10_001, device=device))
        weight.grad = grad = weight.detach().mul(9).cos()
        with ek.use_backend(backend):
            ek.SlicedAdamW([weight], lr=0.1).step(zero_grads=True)
        results.append(torch.cat([weight.detach(), grad]))
    return None if torch.allclose(results[0], results[1], atol=1e-5) else "AdamW's update is wrong"
