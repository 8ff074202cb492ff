"""What queries attend to: packed keys and values, or padded ones in a cache."""

from typing import NamedTuple

from torch import Tensor

from ehat_kernels import Offsets

from .sizes import SizeLike


class Keys(NamedTuple):
    k: Tensor
    v: Tensor
    mask: Tensor | None
    offsets: Offsets | Tensor | None = None  # if packed
    length: SizeLike | None = None  # that is in use, if padded


class KVCache(NamedTuple):
    """One layer's buffers of [rows, tokens, width], as they will be once `slots` are filled."""

    filled: Keys
    slots: Tensor

    def append(self, new: Keys) -> Keys:
        self.filled.k.index_copy_(1, self.slots, new.k)
        self.filled.v.index_copy_(1, self.slots, new.v)
        return self.filled
