"""Gradients in one flat buffer, and the update that consumes them without a host read."""

from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import chain

import torch
from torch import Tensor

import ehat_kernels as ek
from ehat_kernels.plans import WeightBuffers, lending

from ...models.supernet import Supernet
from ...ranks import Ranks
from ...types import Record
from .eager import StepSettings, parameters_of
from .reduction import Grads, Reduction

# GradScaler's defaults
_INITIAL_SCALE, _GROWTH, _BACKOFF, _GROWTH_INTERVAL = 65536.0, 2.0, 0.5, 2000


def trained_parameters(model: Supernet, optimizer: torch.optim.Optimizer) -> dict[str, Tensor]:
    optimized = {*map(id, parameters_of(optimizer))}
    named = model.named_parameters()
    return {name: p for name, p in named if p.requires_grad and id(p) in optimized}


class FlatUpdate:
    """A model's gradient buffer, loss scale and optimizer step. The linear kernels add straight
    into the buffer, and read the layers' weights from 16-bit copies, cast once for each update.

    A graph runs on `aliases` of the parameters. No autograd graph that the user has kept, from
    another stream, can hang on to them and abort the capture."""

    def __init__(
        self,
        model: Supernet,
        optimizer: torch.optim.Optimizer,
        settings: StepSettings,
        ranks: Ranks,
    ) -> None:
        trained = trained_parameters(model, optimizer)
        self.optimizer, self._ranks, self._max_grad_norm = optimizer, ranks, settings.max_grad_norm
        self._parameters = parameters = [*trained.values()]
        self.aliases = {name: p.detach().requires_grad_() for name, p in trained.items()}
        lengths = [-(-p.numel() // 8) * 8 for p in parameters]  # each starts on 16 bytes
        self.buffer = parameters[0].new_zeros(sum(lengths))
        pieces = zip(self.buffer.split(lengths), parameters, strict=True)
        self._grads = [piece[: p.numel()].view_as(p) for piece, p in pieces]
        self._reduction = Reduction(self.buffer, lengths) if ranks.world_size > 1 else None

        in_layers = {id(p) for layer in model.blocks() for p in layer.parameters()}
        self._lent, self._numbers = dict[int, WeightBuffers](), dict[int, int]()  # by tensors' ids
        self._cast_sources, self._cast_copies = list[Tensor](), list[Tensor]()
        for number, (p, alias) in enumerate(zip(parameters, self.aliases.values(), strict=True)):
            self._numbers[id(p)] = self._numbers[id(alias)] = number
            if p.dim() != 2 or not p.is_contiguous():
                continue
            cast_copy = None
            if id(p) in in_layers and settings.autocast not in (None, p.dtype):
                self._cast_sources.append(p.detach())
                self._cast_copies.append(cast_copy := torch.empty_like(p, dtype=settings.autocast))
            buffers = WeightBuffers(self._grads[number], cast_copy)
            self._lent[id(p)] = self._lent[id(alias)] = buffers

        device, self._scales_loss = self.buffer.device, settings.autocast == torch.float16
        self.loss_scale = torch.tensor(_INITIAL_SCALE if self._scales_loss else 1.0, device=device)
        self._good_steps = torch.zeros((), dtype=torch.int32, device=device)
        self._rates = [torch.zeros((), device=device) for _ in optimizer.param_groups]
        self._first_options = self._options()
        self._captured_state: dict[int, Tensor] = {}  # by their ids

    def scaler_state(self) -> Record:
        """The loss scale and its count of good steps, under the names that `GradScaler` uses."""
        state = {"scale": float(self.loss_scale), "_growth_tracker": int(self._good_steps)}
        return state if self._scales_loss else {}

    def restore_scaler(self, state: Record) -> None:
        if self._scales_loss and state:
            self.loss_scale.fill_(state["scale"])
            self._good_steps.fill_(state.get("_growth_tracker", 0))

    def cast_weights(self) -> None:
        """Refreshes the 16-bit copies. That belongs before an update's first pass, and not in the
        update before it: a user may write to a weight between the two, which nothing would show."""
        if self._cast_copies:
            torch._foreach_copy_(self._cast_copies, self._cast_sources)

    def lending(self) -> AbstractContextManager[None]:
        """Lends the buffer and the copies to the kernels, for a pass and its `add_gradient`."""
        return lending(self._lent)

    def add_gradient(self, loss: Tensor, *, of_aliases: bool, reduces: bool) -> frozenset[int]:
        """Adds to the buffer, and returns the numbers of the parameters that the loss uses. If it
        `reduces`, the ranks begin to sum the buffer meanwhile."""
        leaves = [*self.aliases.values()] if of_aliases else self._parameters
        used = sorted(self._numbers[key] for key in self._numbers.keys() & _leaf_ids(loss))
        if self._scales_loss:
            loss = loss * self.loss_scale
        if self._ranks.world_size > 1:  # which makes the sum over the ranks their mean
            loss = loss / self._ranks.world_size
        inputs = [leaves[number] for number in used]
        if reduces and self._reduction:
            with self._reduction.overlapping(leaves, used, self._add):
                torch.autograd.grad(loss, inputs, allow_unused=True)
        else:
            pairs = zip(used, torch.autograd.grad(loss, inputs, allow_unused=True), strict=True)
            self._add({number: grad for number, grad in pairs if grad is not None})
        return frozenset(used)

    def _add(self, grads: Grads) -> None:
        if grads:
            torch._foreach_add_([self._grads[number] for number in grads], [*grads.values()])

    def reduce(self, used: frozenset[int]) -> frozenset[int]:
        """Ends the sum over the ranks, and returns the parameters that any of them has used."""
        if self._reduction is None:
            return used
        self._reduction.finish()
        counts = self._ranks.sum([number in used for number in range(len(self._grads))])
        return frozenset(number for number, count in enumerate(counts) if count)

    def copy_gradients(self) -> dict[str, Tensor]:
        return {name: grad.clone() for name, grad in zip(self.aliases, self._grads, strict=True)}

    def can_capture(self) -> bool:
        """Whether a graph can replay the update: it misses hooks, and all changes but the rates."""
        optimizer = self.optimizer
        is_hooked = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
        is_plain = type(optimizer) is ek.SlicedAdamW and not is_hooked
        return is_plain and self._options() == self._first_options

    def _options(self) -> list[list[object]]:
        names = "betas", "eps", "weight_decay", "active_only"
        return [[group.get(name) for name in names] for group in self.optimizer.param_groups]

    def has_its_state(self) -> bool:
        """Whether the optimizer still holds the tensors that the updates' graphs write to."""
        return self._captured_state.keys() <= {*map(id, self._state())}

    def _state(self) -> Iterator[Tensor]:
        return chain.from_iterable(map(dict.values, self.optimizer.state.values()))

    def upload_rates(self) -> None:
        for rate, group in zip(self._rates, self.optimizer.param_groups, strict=True):
            rate.fill_(group["lr"])

    def apply_at_uploaded_rates(self, used: Collection[int]) -> None:
        groups = self.optimizer.param_groups
        rates = [group["lr"] for group in groups]
        try:
            for group, rate in zip(groups, self._rates, strict=True):
                group["lr"] = rate
            self.apply(used)
            self._captured_state = {id(x): x for x in self._state()}
        finally:
            for group, rate in zip(groups, rates, strict=True):
                group["lr"] = rate

    def apply(self, used: Collection[int]) -> None:
        """Clips, updates the used parameters unless the gradient overflowed, and zeroes it."""
        divisor = found_inf = None
        if self._scales_loss or self._max_grad_norm:
            norm = torch.linalg.vector_norm(self.buffer, dtype=torch.float32) / self.loss_scale
            divisor, found_inf = self.loss_scale, (~norm.isfinite()).float()
            if self._max_grad_norm:
                divisor = divisor * ((norm + 1e-6) / self._max_grad_norm).clamp(min=1)
        with self._as_grads(used):
            self._step(divisor, found_inf)
        if self._scales_loss and found_inf is not None:
            torch._amp_update_scale_(
                self.loss_scale, self._good_steps, found_inf, _GROWTH, _BACKOFF, _GROWTH_INTERVAL
            )

    def _step(self, divisor: Tensor | None, found_inf: Tensor | None) -> None:
        """Steps the optimizer and zeroes the gradient, which `SlicedAdamW` does in one kernel. For
        any other, this waits for the device to learn of an fp16 overflow, as `GradScaler` does."""
        if type(optimizer := self.optimizer) is ek.SlicedAdamW:
            vars(optimizer).update(grad_scale=divisor, found_inf=found_inf)
            try:
                optimizer.step(zero_grads=True)
            finally:
                del vars(optimizer)["grad_scale"], vars(optimizer)["found_inf"]
            return
        if divisor is not None:
            self.buffer.div_(divisor)
        if not (self._scales_loss and found_inf):
            self.optimizer.step()
        self.buffer.zero_()

    @contextmanager
    def _as_grads(self, used: Collection[int]) -> Iterator[None]:
        for number, (parameter, grad) in enumerate(zip(self._parameters, self._grads, strict=True)):
            parameter.grad = grad if number in used else None
        try:
            yield
        finally:
            for parameter in self._parameters:
                parameter.grad = None


def _leaf_ids(loss: Tensor) -> Iterator[int]:
    nodes = [loss.grad_fn] if loss.grad_fn else []
    seen = {*nodes}
    while nodes:
        if not (edges := (node := nodes.pop()).next_functions):
            yield id(getattr(node, "variable", None))
        for source, _ in edges:
            if source is not None and source not in seen:
                seen.add(source)
                nodes.append(source)
