"""The optimal brain surgeon (OBS; Hassibi and Stork, 1993), for whole heads and runs of neurons
as in ZipLM."""

import torch
from torch import Tensor

_STEPS = 48  # in which an FFN's neurons go


def weighted_by_effect(projection: Tensor, gradients: Tensor) -> Tensor:
    """The projection into coordinates in which all errors move the model's outputs alike."""
    values, vectors = torch.linalg.eigh(gradients.double())
    return (vectors * values.clamp(min=0).sqrt()).T.float() @ projection


def survival(weight: Tensor, covariance: Tensor, unit_size: int) -> Tensor:
    """Ranks the units of `unit_size` adjacent inputs by how many others go before each. The next to
    go is the one that is missed least once the rest have made up for it."""
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(covariance))
    left = torch.arange(len(covariance) // unit_size, device=weight.device)
    ranks, at_once = torch.zeros_like(left), -(-len(left) // _STEPS)
    while len(left):
        count = len(left)
        blocks = inverse.view(count, unit_size, count, unit_size).diagonal(0, 0, 2).permute(2, 0, 1)
        columns = weight.T.reshape(count, unit_size, -1)
        solved = columns / blocks if unit_size == 1 else _solve_each(blocks, columns)
        going, staying = (solved * columns).sum((1, 2)).argsort().tensor_split([at_once])
        ranks[left[going]] = len(ranks) - count + torch.arange(len(going), device=left.device)
        gone, kept = (_inputs_of(units, unit_size) for units in (going, staying))
        coupling = inverse[gone][:, kept]
        shift = torch.linalg.solve(inverse[gone][:, gone], coupling)
        weight = weight[:, kept].addmm_(weight[:, gone], shift, alpha=-1)
        inverse = inverse[kept].index_select(1, kept).addmm_(coupling.T, shift, alpha=-1)
        left = left[staying]
    return ranks.cpu()


def input_losses(weight: Tensor, covariance: Tensor, order: Tensor) -> Tensor:
    """What each input in the `order` is worth, beside all that come before it. Keeping the first n,
    refitted, loses the sum of the others'."""
    order = order.to(weight.device)
    factor = torch.linalg.cholesky(covariance[order].index_select(1, order))
    return (weight[:, order] @ factor).square().sum(0).cpu()


def _solve_each(matrices: Tensor, columns: Tensor) -> Tensor:
    """Solves one by one: after `set_num_threads`, MKL's batched LU fails from some 150 rows up."""
    return torch.stack([*map(torch.linalg.solve, matrices, columns)])


def _inputs_of(units: Tensor, size: int) -> Tensor:
    return (units[:, None] * size + torch.arange(size, device=units.device)).flatten()
