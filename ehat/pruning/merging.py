"""An FFN that stands for dropped ones trades its last neurons for their first.

A sorted FFN does most of its work in its first neurons, and the stream changes little from one
layer to the next. So the neighbours' best neurons are worth more than its own worst.
"""

from collections.abc import Collection, Mapping, Sequence
from itertools import takewhile

import torch
from torch import Tensor

from ..spaces.architecture import Place

_DECAY = 0.6  # of an FFN's share of the neurons, against that of the one before it
_CROWDING = 2.0  # of a layer's influence, for each neighbour that has gone


def merged_ffns(
    ffn: Place, whole: Mapping[Place, int], kept: Collection[Place]
) -> dict[Place, int]:
    """The sizes of this FFN, and of the dropped ones before the next sublayer that is kept."""
    later = (place for place in whole if place.stack == ffn.stack and place > ffn)
    dropped = takewhile(lambda place: place not in kept, later)
    return {place: whole[place] for place in (ffn, *dropped) if place.sublayer == ffn.sublayer}


def neuron_slots(sizes: Mapping[Place, int], width: int) -> dict[Place, Tensor]:
    """Where the first neurons of each FFN go in the merged one. They alternate, so that it is
    sorted too, and can be cut further."""
    ranks = [torch.arange(1, size + 1) / _DECAY**n for n, size in enumerate(sizes.values())]
    owners = torch.arange(len(sizes)).repeat_interleave(torch.tensor([*sizes.values()]))
    owners = owners[torch.cat(ranks).argsort(stable=True)[:width]]
    return {place: (owners == n).nonzero()[:, 0] for n, place in enumerate(sizes)}


def spaced_layers(influence: Sequence[float]) -> list[int]:
    """The layers, with the first to be dropped last. Dropped ones lie apart where they can, since
    two FFNs merge far better than five. The first layer has nothing to merge into."""
    dropped = list[int]()

    def worth(layer: int) -> float:
        return influence[layer] * _CROWDING ** sum(abs(layer - other) == 1 for other in dropped)

    while left := [layer for layer in range(1, len(influence)) if layer not in dropped]:
        dropped.append(min(left, key=worth))
    return [0, *reversed(dropped)]
