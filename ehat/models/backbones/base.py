"""Layers as a family's table describes them. A subclass adds the embeddings of its inputs."""

from collections.abc import Sequence

from torch import Tensor, nn

from ...spaces import Subnet
from ...types import Config
from ..checkpoints.configs import check_parameter_count
from ..families import FAMILIES
from ..family import Family
from ..layers.layer import Layer
from ..layers.layer_stack import LayerStack
from ..layers.parts import Dims, find, make_norm, place
from ..layers.sizes import ModelCounts, SizeLike


def wants_states(config: Config, asked: bool | None) -> bool:
    return bool(config.output_hidden_states if asked is None else asked)


def layer_dims(subnet: Subnet) -> list[Dims]:
    rows = zip(subnet.layer_shapes(), subnet.group_sizes(), subnet.layer_head_sizes(), strict=True)
    return [
        Dims(subnet.hidden_size, width, ffn_size, group=group, head=head_size)
        for (_, _, width, ffn_size), group, head_size in rows
    ]


class Backbone(LayerStack):
    """All of a model but its head, under its checkpoints' names."""

    fixed_embedding_size: int | None = None

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config, family = config, FAMILIES[config.model_type]
        self.full_subnet = family.shape(config)
        layers = range(self.full_subnet.num_layers)
        self._layer_configs = [family.layer_config(config, n) for n in layers]
        self.rotaries = [*dict.fromkeys(x.rotary for x in self._layer_configs if x.rotary)]

    def _add_parts(self) -> None:
        """Ends a subclass's constructor, once `costs` can be asked."""
        check_parameter_count(self.costs(self.full_subnet, length=0).all_parameters)
        for role, path in self.family.backbone.items():
            if (part := self._built(role)) is not None:
                place(self, path, part)

    def _built(self, role: str) -> nn.Module | None:
        """The module of a role, or None where the config has no such part."""
        family, full = self.family, self.full_subnet
        if role != "layers":
            return self._new_norm(full.hidden_size)
        layers = nn.ModuleList()
        for layer_config, dims in zip(self._layer_configs, layer_dims(full), strict=True):
            units = [dims.attention // dims.head, dims.ffn]
            layers.append(Layer(self.config, family.layer, layer_config, dims, units))
        return layers

    def _new_norm(self, width: int) -> nn.Module:
        return make_norm(self.family.layer.norm, width, self._layer_configs[0].norm_eps)

    @property
    def family(self) -> Family:
        return FAMILIES[self.config.model_type]

    @property
    def blocks(self) -> Sequence[Layer]:
        return find(self, self.family.backbone["layers"])

    def stream_norms(self) -> list[nn.LayerNorm | nn.RMSNorm]:
        """All the norms that the hidden states pass through."""
        roles = ["final_norm"] if self.fixed_embedding_size else ["embedding_norm", "final_norm"]
        outer = [find(self, path) for role, path in self.family.backbone.items() if role in roles]
        sublayers = (sublayer for layer in self.blocks for sublayer in layer.weights())
        inner = (norm for sublayer in sublayers for norm in (sublayer.norm, sublayer.output_norm))
        return [*(norm for norm in inner if isinstance(norm, nn.LayerNorm | nn.RMSNorm)), *outer]

    def embedding_channels(self) -> list[tuple[Tensor, int]]:
        """The embeddings' parameters that lie along the hidden channels, with that dimension."""
        raise NotImplementedError

    def finish(self, x: Tensor, width: SizeLike, rows: SizeLike | None = None) -> Tensor:
        path = self.family.backbone.get("final_norm")
        whole = {"full_width": self.full_subnet.hidden_size} if self.family.rescales_norms else {}
        return x if path is None else find(self, path)(x, width=width, rows=rows, **whole)

    def costs(self, subnet: Subnet, length: int) -> ModelCounts:
        """The costs of the layers and the final norm, to which a subclass adds."""
        family, layers, hidden = self.family, layer_dims(subnet), subnet.hidden_size
        norms = hidden * (("final_norm" in family.backbone) - (not family.has_first_norm))
        in_layers = sum(map(family.layer.count_parameters, layers))
        macs = sum(family.layer.count_macs(dims, length) for dims in layers)
        return ModelCounts(
            parameters=family.layer.norm_tensors * norms + in_layers,
            tables=0,
            macs=length * norms + macs,
        )
