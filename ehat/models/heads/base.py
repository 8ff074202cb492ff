"""What the heads on text share, and the backbone alone, as transformers' `AutoModel` gives it."""

from collections.abc import Sequence
from typing import ClassVar, NoReturn

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPooling

import ehat_kernels as ek

from ...errors import InputError
from ...spaces import Subnet
from ...types import Config
from ..backbones.deberta import DebertaBackbone
from ..backbones.text import TextBackbone
from ..families import FAMILIES, TEXT_MODELS
from ..input_format import TextFormat
from ..inputs import as_inputs
from ..layers.parts import find, make_norm, place
from ..layers.sizes import SizeLike, Sizes
from ..single_stack import SingleStackSupernet

_MASKED_LM_HEADS = [family.masked_lm_head for family in FAMILIES.values() if family.masked_lm_head]


class TextSupernet(SingleStackSupernet):
    """The base class of the heads that read token ids."""

    model_types: ClassVar[Sequence[str]] = TEXT_MODELS
    labels_each_token: ClassVar[bool] = False
    # Tied output layers, and the constant masks and positions that old checkpoints store.
    _keys_to_ignore_on_load_unexpected = [  # noqa: RUF012
        r"\.decoder\.(weight|bias)$",
        r"^lm_head\.weight$",
        r"\.(position_ids|rotary_emb\.inv_freq)$",
        *(rf"^{head.tied}\.weight$" for head in _MASKED_LM_HEADS),
        r"\.attn\.(attention\.)?(masked_)?bias$",
    ]

    def _new_backbone(self, config: Config) -> TextBackbone:
        return (DebertaBackbone if "distances" in self.family.backbone else TextBackbone)(config)

    @property
    def backbone(self) -> TextBackbone:
        return getattr(self, self.base_model_prefix)

    @property
    def input_format(self) -> TextFormat:
        return TextFormat(
            vocab_size=self.config.vocab_size,
            max_length=self.max_length,
            pad_id=self.config.pad_token_id,
            token_types=self.backbone.token_types,
            exports_types=not self.is_embedder,
            labels="per_token" if self.labels_each_token or self.is_language_model else "per_text",
        )

    def get_input_embeddings(self) -> nn.Embedding:
        return self.backbone.token_embedding

    def set_input_embeddings(self, table: nn.Embedding) -> None:  # type: ignore[override]
        """Takes over the table's weight, as `resize_token_embeddings` needs."""
        embedding = self.backbone.token_embedding
        embedding.weight, embedding.num_embeddings = table.weight, table.num_embeddings

    def _add_transform(self) -> None:
        if paths := self.family.transform:
            hidden, eps = self.config.hidden_size, self.family.layer_config(self.config).norm_eps
            place(self, paths.dense, ek.SlicedLinear(hidden, hidden, bias=False))
            place(self, paths.norm, make_norm("gain", hidden, eps))

    def _transformed(self, x: Tensor, width: SizeLike, rows: SizeLike | None = None) -> Tensor:
        if (paths := self.family.transform) is None:
            return x
        x = find(self, paths.dense)(x, width, activation="gelu", in_features=width, rows=rows)
        return find(self, paths.norm)(x, width=width, rows=rows)

    def _first_readers(self, *outputs: nn.Module) -> list[tuple[Tensor, int]]:
        """`head_channels` for a head of these linears, behind any transform."""
        readers = [find(self, paths.dense)] if (paths := self.family.transform) else outputs
        return [(reader.get_parameter("weight"), 1) for reader in readers]

    def _transform_size(self, hidden: int) -> int:
        """The transform's parameters, which are also its multiply-adds for one row."""
        return (hidden + 1) * hidden if self.family.transform else 0


class Headless(TextSupernet):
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
