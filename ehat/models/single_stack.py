"""A supernet with one stack of layers: a family's backbone under a task's head."""

from collections.abc import Sequence
from typing import ClassVar, Self, cast

from torch import Tensor, nn

import ehat_kernels as ek

from ..errors import InputError, SubnetError
from ..spaces import Architecture, Space, Subnet
from ..spaces.grouped import Traits
from ..spaces.listed import stock_space
from ..spaces.search_space import load_space
from ..storage.files import PathLike
from ..types import Config, Example
from .agreement import AgreementMetric
from .backbone import Backbone, make_norm
from .checkpoints.configs import check_supported
from .checkpoints.export_spec import ExportSpec, export_config, stock_spec
from .families import FAMILIES
from .family import ACTIVATIONS, GATES, LAYER_ORDER_KEY, Family
from .input_format import TextFormat
from .layers.layer import Layer
from .layers.parts import find, place
from .layers.sizes import DropoutRates, ModelCounts, SizeLike, Sizes, sizes_of
from .supernet import ROTATION_KEY, Supernet

_MASKED_LM_HEADS = [family.masked_lm_head for family in FAMILIES.values() if family.masked_lm_head]


class SingleStackSupernet(Supernet):
    """The base class of the heads that go on a `Backbone`."""

    model_types: ClassVar[Sequence[str]] = list(FAMILIES)
    labels_each_token: ClassVar[bool] = False
    hidden_distillation_weight: ClassVar[float] = 1.0  # that suits its outputs' loss
    uses_dropout = True  # unlike its config's rates, this is never saved
    # Tied output layers, and the constant masks and positions that old checkpoints store.
    _keys_to_ignore_on_load_unexpected = [  # noqa: RUF012
        r"\.decoder\.(weight|bias)$",
        r"^lm_head\.weight$",
        r"\.(position_ids|rotary_emb\.inv_freq)$",
        *(rf"^{head.tied}\.weight$" for head in _MASKED_LM_HEADS),
        r"\.attn\.(attention\.)?(masked_)?bias$",
    ]

    def __init__(self, config: Config) -> None:
        if config.model_type not in self.model_types:
            raise InputError(
                f"the model type is {config.model_type!r}, but {type(self).__name__} takes "
                f"{', '.join(self.model_types)}"
            )
        family, is_tied = FAMILIES[config.model_type], getattr(config, "tie_word_embeddings", True)
        if self.is_language_model and not is_tied and not family.may_untie:
            raise InputError(
                f"the model has tie_word_embeddings off, but eHAT ties a {config.model_type}"
            )
        is_gated = family.layer.linears.keys() & {"gate", "gate_up"}
        activations = {family.activation: list(GATES if is_gated else ACTIVATIONS)}
        check_supported(config, is_encoder_decoder=[False], add_cross_attention=[False])
        check_supported(config, is_causal=[family.is_causal, None], **activations)
        check_supported(config, **family.supported)
        super().__init__(config)
        self.base_model_prefix = family.prefix
        self.add_module(family.prefix, Backbone(config))

    @property
    def backbone(self) -> Backbone:
        return getattr(self, self.base_model_prefix)

    @property
    def family(self) -> Family:
        return FAMILIES[self.config.model_type]

    @property
    def full_subnet(self) -> Subnet:
        return self.backbone.full_subnet

    @property
    def max_length(self) -> int:
        return self.backbone.max_length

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

    @property
    def agreement(self) -> AgreementMetric:
        """How its answers are compared with those of the model that it was cut from."""
        raise NotImplementedError

    def placeholder_labels(self, example: Example) -> Example:
        """Labels that let a forward pass run on an example which only a teacher will label."""
        return {}

    def blocks(self, subnet: Architecture | None = None) -> Sequence[Layer]:
        shapes = cast(Subnet, subnet or self.full_subnet).layer_shapes()
        return [self.backbone.blocks[shape.layer] for shape in shapes]

    def get_input_embeddings(self) -> nn.Embedding:
        return self.backbone.token_embedding

    def set_input_embeddings(self, table: nn.Embedding) -> None:  # type: ignore[override]
        """Takes over the table's weight, as `resize_token_embeddings` needs."""
        embedding = self.backbone.token_embedding
        embedding.weight, embedding.num_embeddings = table.weight, table.num_embeddings

    def export_spec(self) -> ExportSpec:
        spec = stock_spec(export_config(self), self.family, self.auto_class, self._export_mixins())
        generation_config = getattr(self, "generation_config", None)
        return spec._replace(generation_config=generation_config, source_files=self.source_files)

    def _export_mixins(self) -> list[type]:
        """The classes of `modeling_subnet.py` that make transformers' answer as this head does."""
        return []

    def _head_costs(self, hidden: int, length: int) -> tuple[int, int]:
        """The head's parameters and multiply-adds."""
        raise NotImplementedError

    def _costs(self, subnet: Architecture, length: int) -> ModelCounts:
        assert isinstance(subnet, Subnet)
        backbone = self.backbone.costs(subnet, length)
        head, macs = self._head_costs(subnet.hidden_size, length)
        return backbone._replace(parameters=backbone.parameters + head, head_macs=macs)

    def sizes_for(self, subnet: object) -> Sizes:
        return cast(Sizes, super().sizes_for(subnet))

    def sizes_of(self, subnet: Architecture, with_dropout: bool) -> Sizes:
        rates = DropoutRates()
        if with_dropout and self.uses_dropout:
            rates = self.family.dropout_rates(self.config, self.auto_class)
        return sizes_of(cast(Subnet, subnet), self.full_subnet, rates)

    def _resize_config(self, config: Config, subnet: Architecture) -> None:
        self.family.resize(config, cast(Subnet, subnet))

    def load_space(self, name_or_path: PathLike = "default") -> Space:
        if self.family.has_grouped_queries:
            traits = Traits(
                layer_order=getattr(self.config, LAYER_ORDER_KEY, None),
                cuts_channels=bool(getattr(self.config, ROTATION_KEY, None)),
                heads_fill_width=self.heads_must_fill_width,
            )
            return load_space(name_or_path, self.full_subnet, traits=traits)
        if name_or_path == "stock":
            return stock_space(
                self.full_subnet,
                ffn_follows_width=self.family.ffn_size is None,
                nearest_layers=self.stock_layers,
                refused_width=self.backbone.fixed_embedding_size,
            )
        return super().load_space(name_or_path)

    @property
    def heads_must_fill_width(self) -> bool:
        """Whether they must, for every server to load an ordinary checkpoint of it."""
        if not self.family.has_grouped_queries or self.family.heads_must_fill_width:
            return True
        return self.is_embedder and not self.family.embedder_may_drop_heads

    def stock_layers(self, wanted: Sequence[int], among: Sequence[int] | None = None) -> list[int]:
        """The layers nearest to those wanted, and as many, that an ordinary checkpoint can keep."""
        among = range(self.full_subnet.num_layers) if among is None else among
        return self.family.stock_layers(self.config, sorted(wanted), among) or sorted(wanted)

    def checked(self, subnet: object) -> Architecture:
        shape = cast(Subnet, super().checked(subnet))
        if rotaries := self.backbone.rotaries:
            for layer, heads, width, _ in shape.layer_shapes():
                if width != heads * (size := rotaries[0].head_size):
                    raise SubnetError(
                        f"layer {layer}'s heads have the size {width // heads}, but rotary "
                        f"positions need the model's own: give head_sizes of {size}"
                    )
        if shape.hidden_size == self.backbone.fixed_embedding_size:
            raise SubnetError(
                f"the hidden size {shape.hidden_size} is the embeddings' too, at which "
                f"transformers' class has no projection between them; choose another"
            )
        if self.family.is_causal and 0 in shape.num_heads:
            raise SubnetError("a causal model needs a head in each layer, for its cache")
        if not self.family.has_first_norm and shape.layers and shape.layers[0]:
            kind = self.config.model_type
            raise SubnetError(f"a {kind} subnet must keep layer 0, which has no norm")
        return shape

    def extract(self, subnet: Architecture | None, shares_embedding: bool) -> Self:
        model = super().extract(subnet, shares_embedding)
        if self.family.rescales_norms:  # its norms' scaling for the channels that were cut
            boost = (self.config.hidden_size / model.config.hidden_size) ** 0.5
            for norm in model.backbone.stream_norms():
                norm.weight.detach().mul_(boost)
        return model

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

    def head_channels(self) -> list[tuple[Tensor, int]]:
        """The head's parameters that lie along the hidden channels, each with that dimension."""
        raise NotImplementedError
