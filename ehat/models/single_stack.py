"""A supernet with one stack of layers: a family's backbone under a task's head."""

from collections.abc import Sequence
from typing import Self, cast

from torch import Tensor

from ..errors import InputError, SubnetError
from ..spaces import Architecture, Space, Subnet
from ..spaces.grouped import Traits
from ..spaces.listed import stock_space
from ..spaces.search_space import load_space
from ..storage.files import PathLike
from ..types import Config
from .backbones.base import Backbone
from .checkpoints.configs import check_supported
from .checkpoints.export_spec import ExportSpec, export_config, stock_spec
from .families import FAMILIES
from .family import ACTIVATIONS, LAYER_ORDER_KEY, Family
from .layers.parts import OffsetRMSNorm
from .layers.sizes import DropoutRates, ModelCounts, Sizes, sizes_of
from .supernet import ROTATION_KEY, Supernet


class SingleStackSupernet(Supernet):
    """The base class of the heads that go on a `Backbone`."""

    def __init__(self, config: Config) -> None:
        self.check_model_type(config)
        family, is_tied = FAMILIES[config.model_type], getattr(config, "tie_word_embeddings", True)
        if self.is_language_model and not is_tied and not family.may_untie:
            raise InputError(
                f"the model has tie_word_embeddings off, but eHAT ties a {config.model_type}"
            )
        activations = {family.activation: list(ACTIVATIONS)}
        check_supported(config, is_encoder_decoder=[False], add_cross_attention=[False])
        check_supported(config, is_causal=[family.is_causal, None], **activations)
        check_supported(config, **family.supported)
        family.check(config)
        super().__init__(config)
        self.base_model_prefix = family.prefix
        self.add_module(family.prefix, self._new_backbone(config))

    def _new_backbone(self, config: Config) -> Backbone:
        raise NotImplementedError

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
    def stacks(self) -> Sequence[Backbone]:
        return [self.backbone]

    @property
    def learning_rate_share(self) -> float:
        return self.family.learning_rate_share

    def export_spec(self) -> ExportSpec:
        layout = self.family.backbone["layers"], *self.family.layer.layout()
        spec = stock_spec(export_config(self), layout, self.auto_class, self._export_mixins())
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
        sizes = sizes_of(shape := cast(Subnet, subnet), self.full_subnet, rates)
        if self.family.scales_embeddings:
            return sizes._replace(embedding_scale=shape.hidden_size**0.5)
        return sizes

    def _resize_config(self, config: Config, subnet: Architecture) -> None:
        self.family.resize(config, cast(Subnet, subnet))

    def load_space(self, name_or_path: PathLike = "default") -> Space:
        if self.family.has_grouped_queries:
            traits = Traits(
                layer_order=getattr(self.config, LAYER_ORDER_KEY, None),
                cuts_channels=bool(getattr(self.config, ROTATION_KEY, None)),
                heads_fill_width=self.heads_must_fill_width,
                nearest_layers=self.stock_layers,
            )
            return load_space(name_or_path, self.full_subnet, traits=traits)
        if name_or_path == "stock":
            return stock_space(
                self.full_subnet,
                nearest_ffn_size=self.family.stock_ffn_size,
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
        return self.family.served_layers(self.config, sorted(wanted), among) or sorted(wanted)

    def checked(self, subnet: object) -> Architecture:
        shape = cast(Subnet, super().checked(subnet))
        if self.family.keeps_head_size:
            size = self.full_subnet.layer_head_sizes()[0]
            kind = "rotary" if self.family.rotary else "relative"
            for layer, heads, width, _ in shape.layer_shapes():
                if width != heads * size:
                    raise SubnetError(
                        f"layer {layer}'s heads have the size {width // heads}, but {kind} "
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
                offset = boost - 1 if isinstance(norm, OffsetRMSNorm) else 0
                norm.weight.detach().mul_(boost).add_(offset)
        return model

    def head_channels(self) -> list[tuple[Tensor, int]]:
        """The head's parameters that lie along the hidden channels, each with that dimension."""
        raise NotImplementedError
