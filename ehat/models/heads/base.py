"""What several heads share, and the backbone alone, as transformers' `AutoModel` gives it."""

from typing import NoReturn

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPooling

import ehat_kernels as ek

from ...errors import InputError
from ...spaces import Subnet
from ...types import Config
from ..inputs import as_inputs
from ..layers.parts import find, place
from ..layers.sizes import Sizes
from ..single_stack import SingleStackSupernet


class LabelledHead(SingleStackSupernet):
    """A head with one output for each of the config's labels."""

    _shared_with_teacher = ("vocab_size", "num_labels")

    @property
    def class_names(self) -> list[str]:
        names = [str(name) for _, name in sorted(self.config.id2label.items())]
        return names if len(names) > 1 else []  # a single output is a value, and no class

    @property
    def _is_multi_label(self) -> bool:
        return self.config.problem_type == "multi_label_classification"


class Headless(SingleStackSupernet):
    """The backbone, with the pooler where the family's base model has one."""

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
    """The supernet without a head. Its states are as wide as the subnet, and zero at padding."""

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
    ) -> BaseModelOutputWithPooling | tuple[Tensor, ...]:
        sizes = self.sizes_for(subnet)
        inputs = as_inputs(input_ids, attention_mask, token_type_ids, position_ids, inputs_embeds)
        rows = self.backbone(inputs, sizes, "all", None, output_hidden_states)
        states, pooled, width = rows.padded(rows.x, inputs.mask, fill=0), None, sizes.hidden_size
        if path := self.family.pooler:
            pooled = torch.tanh(find(self, path)(states[:, 0], width, in_features=width))
        out = BaseModelOutputWithPooling(states, pooled, rows.hidden_states)
        return self._returned(out, return_dict)

    @property
    def output_names(self) -> list[str]:
        return ["last_hidden_state"]

    def collate_labels(self, *_: object) -> NoReturn:
        raise InputError("a SupernetModel has no loss to train by; choose a class with a head")
