"""The body alone, as transformers' `AutoModel` gives it."""

from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPooling

import ehat_kernels as ek

from ...errors import InputError
from ...spaces import Subnet
from ...types import Config
from ..layers.parts import find, place
from ..layers.sizes import Sizes
from ..single_stack import SingleStackSupernet


class Headless(SingleStackSupernet):
    """It holds the pooler where the family's base model has one."""

    auto_class = ""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        if path := self.family.pooler:
            place(self, path, ek.SlicedLinear(config.hidden_size, config.hidden_size))

    def head_channels(self) -> list[tuple[Tensor, int]]:
        return [(find(self, path).weight, 1)] if (path := self.family.pooler) else []

    def _head_costs(self, hidden: int, length: int) -> tuple[int, int]:
        return ((hidden + 1) * hidden, hidden * hidden) if self.family.pooler else (0, 0)


class SupernetModel(Headless):
    """Its states are as wide as the subnet, and zero at padding."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.post_init()

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        *,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        subnet: Subnet | Sizes | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
    ) -> Any:
        sizes = self.sizes_for(subnet)
        inputs = self._tokens(
            input_ids, attention_mask, token_type_ids, position_ids, inputs_embeds
        )
        rows = self._encode(inputs, sizes, "all", None, output_hidden_states)
        states, pooled, width = rows.padded(rows.x, inputs.mask, 0), None, sizes.hidden_size
        if path := self.family.pooler:
            pooled = torch.tanh(find(self, path)(states[:, 0], width, in_features=width))
        out = BaseModelOutputWithPooling(states, pooled, rows.hidden_states)
        return self._returned(out, return_dict)

    @property
    def output_names(self) -> list[str]:
        return ["last_hidden_state"]

    def collate_labels(self, *_: object) -> Any:
        raise InputError("a SupernetModel has no loss to train by; choose a class with a head")
