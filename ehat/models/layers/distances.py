"""A learned bias for each head and bucket of distances, as in T5 (Raffel et al., 2020)."""

import math
from functools import cache

import torch
from torch import Tensor, nn


class DistanceTable(nn.Embedding):
    """The bias by bucket. It is read whole and never called, so a hook on it is refused."""

    forward = nn.Module.forward


def bias_by_distance(table: Tensor, reach: int, looks_ahead: bool) -> Tensor:
    """Each head's bias for a key from `reach` places before its query to as many after."""
    return table.T.index_select(1, _buckets(len(table), reach, looks_ahead, table.device))


@cache
def _buckets(count: int, reach: int, looks_ahead: bool, device: torch.device) -> Tensor:
    """Each distance's bucket. Near ones have one each, and the others share ever wider ones."""
    with torch.inference_mode(False):
        ahead = torch.arange(-reach, reach + 1, device="cpu")
        each_way = count // 2 if looks_ahead else count
        distance, exact = ahead.abs() if looks_ahead else (-ahead).clamp(min=0), each_way // 2
        steps = (distance.clamp(min=exact) / exact).log() / math.log(reach / exact)
        far = (exact + (steps * (each_way - exact)).long()).clamp(max=each_way - 1)
        bucket = distance.where(distance < exact, far)
        return (bucket + each_way * (ahead > 0) * looks_ahead).to(device)
