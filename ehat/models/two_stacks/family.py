"""The table that describes a family of encoder-decoders."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from ...spaces import TranslationSubnet
from ...types import Config
from ..family import ACTIVATIONS, Classifier
from ..layers.parts import Dims, LayerTable
from ..layers.sublayers import AttentionOptions, LayerConfig

SIDES = ENCODER, DECODER = "encoder", "decoder"


class StackKeys(NamedTuple):
    """The config's keys for one stack. Both stacks may have the same."""

    width: str
    depth: str
    heads: str
    ffn_size: str
    max_length: str | None = None  # relative positions have no limit


@dataclass(frozen=True, kw_only=True)
class TwoStackFamily:
    """How a family's checkpoints name their weights and settings, and how its stacks differ."""

    model_type: str
    prefix: str = ""
    # Paths below a stack, in the order of the parameters. The roles are layers, and where the
    # family has them positions, embedding_norm, head_bias and, with pre-norm, final_norm.
    stack: Mapping[str, str]
    layer: Callable[[Config, str], LayerTable]
    classifier: Classifier | None = None
    has_output_bias: bool = False
    has_padding_token: bool = True  # whose embedding gets no gradient
    is_tied: Callable[[Config], bool] = lambda config: True
    scales_output: Callable[[Config], bool] = lambda config: False  # by 1 / sqrt(width)
    scales_embeddings: Callable[[Config], bool] = lambda config: False  # by sqrt(width)

    pre_norm: Callable[[Config, str], bool] = lambda config, side: False
    attention_scale: float | None = None  # by default 1 / sqrt(head size)
    # Any number of heads regroups this width. Without it, a subnet keeps its first heads whole.
    regrouped_width: Callable[[Config, str], int] | None = None
    first_position: int = 0  # the row of the table, or of the sinusoids, that the first token reads
    sinusoids: Callable[[int, int], Tensor] | None = None  # of so many rows and channels
    skips_padding: bool = False  # in counting positions

    keys: Mapping[str, StackKeys]
    restate_depths: Callable[[Config], None] = lambda config: None  # in the config's other keys
    head_size: str | None = None  # without a key for it, the heads fill the width
    activation: str
    norm_eps: str | float = 1e-5
    dropout: Mapping[str, str]  # by the fields of `DropoutRates`
    supported: Mapping[str, Sequence[object]] = field(default_factory=dict)
    other_keys: Sequence[str] = ()  # that change nothing, though its config's class lacks them

    def path(self, name: str) -> str:
        return f"{self.prefix}.{name}" if self.prefix else name

    def shape(self, config: Config) -> TranslationSubnet:
        if hasattr(config, "ehat_shape"):
            return TranslationSubnet(**config.ehat_shape)
        sizes = {}
        for side, keys in self.keys.items():
            width, depth, heads, ffn_size = (getattr(config, str(key)) for key in keys[:4])
            sizes[f"{side}_width"] = width
            sizes |= {f"{side}_heads": [heads] * depth, f"{side}_ffn_sizes": [ffn_size] * depth}
        return TranslationSubnet(**sizes, cross_heads=sizes["decoder_heads"])

    def attention_width(self, config: Config, side: str, heads: int) -> int:
        if self.regrouped_width:
            return self.regrouped_width(config, side)
        if self.head_size:
            return heads * getattr(config, self.head_size)
        keys = self.keys[side]
        return heads * (getattr(config, keys.width) // getattr(config, keys.heads))

    def dims(self, config: Config, subnet: TranslationSubnet, side: str) -> list[Dims]:
        """The widths of each of the subnet's layers on that side."""
        width, layers = getattr(subnet, f"{side}_width"), []
        for *heads, ffn_size in subnet.stack_units()[SIDES.index(side)].values():
            own, *cross = (self.attention_width(config, side, count) for count in heads)
            layers.append(Dims(width, own, ffn_size, source=subnet.encoder_width, cross=sum(cross)))
        return layers

    def layer_config(self, config: Config, side: str) -> LayerConfig:
        eps = getattr(config, self.norm_eps) if isinstance(self.norm_eps, str) else self.norm_eps
        options = AttentionOptions(causal=side == DECODER, scale=self.attention_scale)
        activation = ACTIVATIONS[getattr(config, self.activation)]
        return LayerConfig(activation, eps, self.pre_norm(config, side), options)

    def roles(self, config: Config, side: str) -> dict[str, str]:
        pre_norm = self.pre_norm(config, side)
        return {role: path for role, path in self.stack.items() if role != "final_norm" or pre_norm}

    def resize(self, config: Config, subnet: TranslationSubnet) -> None:
        """Makes `config` describe a model of the subnet's shape: a stock one where it is one."""
        wanted = dict[str, set[int]]()
        for keys, layers in zip(self.keys.values(), subnet.stack_units(), strict=True):
            setattr(config, keys.depth, len(layers))
            if not self.head_size:
                wanted.setdefault(keys.heads, set()).add(getattr(config, keys.heads))
            for *heads, ffn_size in layers.values():
                wanted.setdefault(keys.heads, set()).update(heads)
                wanted.setdefault(keys.ffn_size, set()).add(ffn_size)
        self.restate_depths(config)
        if all(len(values) == 1 for values in wanted.values()):
            config.__dict__.pop("ehat_shape", None)
            config.update({key: values.pop() for key, values in wanted.items()})
        else:
            config.ehat_shape = subnet.extracted().to_dict()
