"""All that training changes in a model and its optimizer, whole and on the CPU, however it is
sharded among the ranks."""

from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.optim import Optimizer

from ...errors import InputError
from ...pruning.importance import Reordering
from ...storage.files import FORMAT_VERSION
from ...storage.model_files import OPTIMIZER_FILE, WEIGHTS_FILE
from ...types import Record

MOMENTS = ("exp_avg", "exp_avg_sq")


class Snapshot(NamedTuple):
    """A model's weights, with its optimizer's and its loss scaler's state."""

    weights: dict[str, Tensor]
    optimizer: dict[str, Tensor]  # NAME/step and NAME/MOMENT of each weight that has been updated
    loss_scaler: Record

    @classmethod
    def read(cls, folder: Path, loss_scaler: Record) -> "Snapshot":
        weights = read_tensors(folder / WEIGHTS_FILE, action="resume from")
        optimizer = read_tensors(folder / OPTIMIZER_FILE, action="resume from")
        return cls(weights, optimizer, loss_scaler)

    def write(self, folder: Path) -> None:
        version = {"format_version": str(FORMAT_VERSION)}
        try:
            save_file(self.weights, folder / WEIGHTS_FILE, metadata={"format": "pt"})
            save_file(self.optimizer, folder / OPTIMIZER_FILE, metadata=version)
        except SafetensorError as error:
            raise OSError(str(error)) from error

    def is_finite(self) -> bool:
        tensors = [*self.weights.values(), *self.optimizer.values()]
        return all(bool(torch.stack(x.aminmax()).isfinite().all()) for x in tensors if x.numel())

    def reordered(self, reordering: Reordering) -> "Snapshot":
        weights, optimizer = dict(self.weights), dict(self.optimizer)
        for name, dim, order in reordering.moves:
            weights[name] = weights[name].index_select(dim, order)
            for key in optimizer.keys() & {f"{name}/{moment}" for moment in MOMENTS}:
                optimizer[key] = optimizer[key].index_select(dim, order)
        return self._replace(weights=weights, optimizer=optimizer)


def read_tensors(file: Path, action: str = "read") -> dict[str, Tensor]:
    try:
        return load_file(file)
    except (SafetensorError, OSError) as error:
        raise InputError(f"cannot {action} {file}: {error}") from error


def _whole(x: Tensor) -> Tensor:
    return (x.full_tensor() if hasattr(x, "full_tensor") else x).detach().cpu().contiguous()


def _assign(target: Tensor, whole: Tensor) -> None:
    if hasattr(target, "device_mesh") and hasattr(target, "placements"):  # a DTensor
        from torch.distributed.tensor import distribute_tensor

        whole = distribute_tensor(whole, target.device_mesh, target.placements, src_data_rank=None)
    target.copy_(whole)


@torch.no_grad()
def take_snapshot(model: nn.Module, optimizer: Optimizer, loss_scaler: Record) -> Snapshot:
    """Gathers the state. Tensors that are already whole and on the CPU are not copied."""
    parameters = dict(model.named_parameters())
    state = {
        f"{name}/{key}": _whole(value)
        for name, parameter in parameters.items()
        for key, value in optimizer.state.get(parameter, {}).items()
    }
    weights = {name: _whole(p) for name, p in parameters.items()}
    return Snapshot(weights | buffers_of(model), state, loss_scaler)


def buffers_of(model: nn.Module) -> dict[str, Tensor]:
    """What a checkpoint holds beside the parameters, as BART's bias of the logits."""
    return {name: _whole(x) for name, x in model.named_buffers()}


@torch.no_grad()
def restore_snapshot(model: nn.Module, optimizer: Optimizer, snapshot: Snapshot) -> None:
    """Writes the state back in place, because graphs hold the tensors' addresses."""
    for name, parameter in model.named_parameters():
        _assign(parameter, snapshot.weights[name])
        if f"{name}/step" not in snapshot.optimizer:
            optimizer.state.pop(parameter, None)
            continue
        state = optimizer.state[parameter]
        if not state:
            state["step"] = torch.zeros((), dtype=torch.float32, device=parameter.device)
            state |= {moment: torch.zeros_like(parameter) for moment in MOMENTS}
        for key, value in state.items():
            _assign(value, snapshot.optimizer[f"{name}/{key}"])
