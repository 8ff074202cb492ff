"""Steps under FSDP2 and DeepSpeed, which spread the training state over the ranks."""

from contextlib import AbstractContextManager, nullcontext

import torch
from accelerate import Accelerator

from ...errors import InputError
from ...models.supernet import Supernet
from ..checkpoints.snapshot import MOMENTS, Snapshot, buffers_of
from .eager import AcceleratedSteps


def shard(model: Supernet, accelerator: Accelerator) -> None:
    """Shards each block with FSDP2, which must precede the optimizer. Accelerate's wrapping would
    also make a unit of the token embedding, which a tied output layer reads from outside it."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    for parameter in model.parameters():
        torch.distributed.broadcast(parameter.detach(), 0)
    mesh = init_device_mesh(accelerator.device.type, (accelerator.num_processes,))
    # T5's first layer holds a table that all the others read, so it stays in the outer unit.
    tables = {stack.head_bias for stack in model.stacks}
    for unit in *(x for x in model.blocks() if tables.isdisjoint(x.parameters())), model:
        fully_shard(unit, mesh=mesh)


class FsdpSteps(AcceleratedSteps):
    """The steps of a model that `shard` has spread over the ranks."""

    def snapshot(self) -> Snapshot:
        self._wrapped.reshard()  # a forward pass without a backward leaves the root gathered
        return super().snapshot()

    def restore(self, snapshot: Snapshot) -> None:
        self._wrapped.reshard()
        super().restore(snapshot)

    def _prepare(self) -> tuple[torch.nn.Module, torch.optim.Optimizer]:
        if not hasattr(self._model, "reshard"):
            raise InputError("under FSDP, train with ehat.Trainer, which shards the model")
        return self._model, self._accelerator.prepare_optimizer(self._optimizer)

    def _reducing(self, last: bool) -> AbstractContextManager[object]:
        return nullcontext()  # after every pass, so that whole gradients are never kept


class DeepSpeedSteps(AcceleratedSteps):
    """Steps under ZeRO, whose engine clips and updates inside the last backward pass. DeepSpeed's
    checkpoints are pickles, so the state is read and written tensor by tensor."""

    def snapshot(self) -> Snapshot:
        from deepspeed import utils as zero

        self._relink()
        weights, state = buffers_of(self._model), {}
        step = next((entry["step"] for entry in self._inner.state.values() if entry), None)
        for name, parameter in self._model.named_parameters():
            whole = zero.safe_get_full_fp32_param(parameter)
            weights[name] = (parameter.detach().float() if whole is None else whole).cpu()
            if step is not None and parameter.requires_grad:
                state[f"{name}/step"] = step.cpu().clone()
                for moment in MOMENTS:
                    value = zero.safe_get_full_optimizer_state(parameter, moment)
                    state[f"{name}/{moment}"] = value.cpu()
        engine = self._wrapped
        scaler = {"scale": engine.optimizer.cur_scale} if engine.fp16_enabled() else {}
        return Snapshot(weights, state, scaler)

    @torch.no_grad()
    def restore(self, snapshot: Snapshot) -> None:
        from deepspeed import utils as zero

        steps = [value for key, value in snapshot.optimizer.items() if key.endswith("/step")]
        for group in self._inner.param_groups if steps else ():
            for flat in group["params"]:
                moments = {moment: torch.zeros_like(flat) for moment in MOMENTS}
                self._inner.state[flat] = {"step": max(steps).to(flat.device, copy=True), **moments}
        self._relink()
        for name, parameter in self._model.named_parameters():
            weight = snapshot.weights[name].to(parameter.device)
            parameter.copy_(weight)
            if parameter.requires_grad:
                zero.safe_set_full_fp32_param(parameter, weight)
            for moment in MOMENTS if f"{name}/step" in snapshot.optimizer else ():
                value = snapshot.optimizer[f"{name}/{moment}"].to(parameter.device)
                zero.safe_set_full_optimizer_state(parameter, value, moment)
        if "scale" in snapshot.loss_scaler:
            self._wrapped.optimizer.cur_scale = snapshot.loss_scaler["scale"]

    @property
    def _inner(self) -> torch.optim.Optimizer:
        return self._wrapped.optimizer.optimizer

    def _relink(self) -> None:
        """Maps each parameter to its piece of the moments again. ZeRO does so only once, and then
        misses all groups but the first."""
        if any(self._inner.state.values()):
            self._wrapped.optimizer._hp_optimizer_states_linked = False
            self._wrapped.optimizer._lazy_init_hp_params_optimizer_state()

    def _prepare(self) -> tuple[torch.nn.Module, torch.optim.Optimizer]:
        config = self._accelerator.state.deepspeed_plugin.deepspeed_config
        zero = config.get("zero_optimization", {})
        if zero.get("stage") not in (1, 2):
            raise InputError(f"DeepSpeed must use ZeRO stage 1 or 2, not {zero.get('stage')}")
        if zero.get("offload_optimizer", {}).get("device", "none") != "none":
            raise InputError("DeepSpeed's offloaded optimizer is not supported")
        # The loop weights the batches and says where an update ends, so their size is of no matter.
        config["gradient_accumulation_steps"] = config["train_micro_batch_size_per_gpu"] = 1
        config["train_batch_size"] = self._accelerator.num_processes
        config["gradient_clipping"] = self._settings.max_grad_norm
        return super()._prepare()

    def _reducing(self, last: bool) -> AbstractContextManager[object]:
        self._accelerator.sync_gradients = last
        return nullcontext()

    def _update(self) -> None:
        pass
