"""An FFN that stands for dropped ones trades its last neurons for their first.

A sorted FFN does most of its work in its first neurons, and the stream changes little from one
layer to the next. So the neighbours' best neurons are worth more than its own worst.
"""

from collections.abc import Collection, Mapping
from itertools import takewhile

import torch
from torch import Tensor

from ..spaces.architecture import Place

_DECAY = 0.6  # of an FFN's share of the neurons, against that of the one before it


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
