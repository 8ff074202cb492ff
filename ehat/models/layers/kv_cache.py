"""The keys and values that decoding keeps."""

from typing import NamedTuple

from torch import Tensor

from ehat_kernels.plans import Keys


class KVCache(NamedTuple):
    """One layer's buffers of [rows, tokens, width], as they will be once `slots` are filled."""

    filled: Keys
    slots: Tensor
