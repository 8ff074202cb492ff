"""The table that describes a family of models with one stack. `families/` holds one for each."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ..spaces import Subnet
from ..types import Config
from .layers.parts import LayerTable
from .layers.rotary import Rotary, head_size
from .layers.sizes import DropoutRates, SizeLike
from .layers.sublayers import AttentionOptions, LayerConfig

ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}
RESOLUTION_KEY = "ehat_resolution"  # in a config: the side of what its image processor makes
LAYER_ORDER_KEY = "ehat_layer_order"  # in a config: the layers, the most important first


class Classifier(NamedTuple):
    """The paths of a classifier's head, and how it pools."""

    output: str
    bias: bool = True
    pooler: str | None = None  # a square linear before it
    activation: Callable[[Tensor], Tensor] = torch.tanh
    drops_before_pooler: bool = False
    pooling: str | None = None  # a config's key, if that may ask for the tokens' mean
    reads_patches: bool = False  # their mean, beside an image's class token


class Transform(NamedTuple):
    """A square linear, GELU and a norm, with no biases, which every head begins with."""

    dense: str
    norm: str


class MaskedLmHead(NamedTuple):
    """What a masked LM has between its layers and the token embedding."""

    bias: str  # the module that holds the output's
    dense: str
    norm: str
    tied: str  # transformers' output layer
    activation: str | None = None  # by default the FFN's


def resolution_of(config: Config) -> int:
    return getattr(config, RESOLUTION_KEY, config.image_size)


@dataclass(frozen=True, kw_only=True)
class Family:
    """How a family's checkpoints name their weights and settings, and how its layers differ."""

    model_types: tuple[str, ...]
    prefix: str
    # Paths below the prefix, in the order of the parameters. The roles are layers, and tokens or
    # patches; and where the family has them positions, types, embedding_norm, final_norm,
    # embedding_projection, head_bias, and those of `backbones/deberta.py`.
    backbone: Mapping[str, str]
    layer: LayerTable
    # Paths in the whole model.
    classifier: Classifier
    masked_lm_head: MaskedLmHead | None = None
    pooler: str | None = None  # the base model's
    transform: Transform | None = None
    span_output: str = "qa_outputs"

    is_causal: bool = False
    pre_norm: bool = False
    has_padding_token: bool = True  # which gets no gradient
    # A token's column in the batch, its count of non-padding ids, or that of real tokens before it.
    positions: Literal["column", "after_padding", "real_tokens"] = "column"
    window: Callable[[Config, int], int | None] = lambda config, layer: None  # of local attention
    attention_scale: Callable[[Config], float | None] = lambda config: None  # 1 / sqrt(head size)
    scales_embeddings: bool = False  # by the root of the hidden size
    resampling: Literal["bilinear", "bicubic"] = "bilinear"  # of images, by its usual processor
    # From the table `head_bias` (or any weight), the heads in use, and the most keys there can be.
    relative_bias: Callable[[Tensor, SizeLike, int], Tensor] | None = None
    rotary: Callable[[Config, int], Rotary] | None = None
    has_grouped_queries: bool = False  # so its config states key heads and a head size
    may_untie: bool = False  # its output layer from the token embedding
    supports_token_tasks: bool = True  # transformers has its tagger and question answerer
    uses_chat_template: bool = False  # in `ehat generate`, by default
    gguf_architecture: str | None = None  # llama.cpp's name for it
    # What a loader needs of a checkpoint whose heads have a size of their own.
    heads_must_divide_width: bool = False  # transformers' config refuses any other count
    heads_must_fill_width: bool = False  # llama.cpp and vLLM derive the head size from the width
    embedder_may_drop_heads: bool = False  # unlike with others, TEI reads its head size
    learning_rate_share: float = 1.0  # of the rate that suits others with such weights
    has_first_norm: bool = True  # without, the first layer reads the embedding's norm
    max_positions: Callable[[Config], int] = lambda config: config.max_position_embeddings
    # Rewrites the other keys that state a config's hidden size.
    keep_width: Callable[[Config], None] = lambda config: None
    # Rewrites a config's lists that have an entry for each layer.
    keep_layers: Callable[[Config, Sequence[int]], None] = lambda config, layers: None
    # Where layers differ in kind, some servers allow only some patterns. This picks from `among`
    # as many layers as are `wanted`, in such a pattern, or none if there is none.
    served_layers: Callable[[Config, Sequence[int], Sequence[int]], list[int]] = (
        lambda config, wanted, among: [*wanted]
    )
    config_needs_pattern: bool = False  # in transformers 4, so that any other is no stock model

    # The config's keys. Of a rate's several, the first that is not None counts.
    ffn_size: str | None = "intermediate_size"  # without one, it is 4 times the hidden size
    ffn_size_is_ratio: bool = False  # to the hidden size
    embedding_size: str | None = None  # of the tables, if that may differ from the hidden size
    activation: str = "hidden_act"  # or the activation itself
    norm_eps: str | float = "layer_norm_eps"
    # By the fields of `DropoutRates`, or by a head. A number is the rate itself.
    dropout: Mapping[str, str | Sequence[str | float]]
    supported: Mapping[str, Sequence[object]] = field(default_factory=dict)
    check: Callable[[Config], None] = lambda config: None  # what `supported` cannot state
    other_keys: Sequence[str] = ()  # that are followed, though its config's class has no such field

    def shape(self, config: Config) -> Subnet:
        resolution = resolution_of(config) if self.reads_images else None
        if hasattr(config, "ehat_shape"):
            return Subnet(**config.ehat_shape, resolution=resolution)
        depth, hidden = config.num_hidden_layers, config.hidden_size
        ffn_size = (getattr(config, self.ffn_size) if self.ffn_size else None) or 4 * hidden
        ffn_size *= hidden if self.ffn_size_is_ratio else 1
        sizes = hidden, [config.num_attention_heads] * depth, [ffn_size] * depth
        if not self.has_grouped_queries:
            return Subnet(*sizes, resolution=resolution)
        key_heads = [config.num_key_value_heads] * depth
        return Subnet(*sizes, head_sizes=[head_size(config)] * depth, key_heads=key_heads)

    def fixed_embedding_size(self, config: Config) -> int | None:
        """The width of tables that are projected to the hidden size. Subnets never cut those."""
        size = getattr(config, self.embedding_size) if self.embedding_size else config.hidden_size
        return None if size == config.hidden_size else size

    @property
    def reads_images(self) -> bool:
        return "patches" in self.backbone

    @property
    def keeps_head_size(self) -> bool:
        """Whether its positions need the heads that it was trained with."""
        return self.rotary is not None or "distances" in self.backbone

    @property
    def rescales_norms(self) -> bool:
        """Whether cut channels count as zeros, as in RMSNorm, so they may be ordered and cut."""
        return self.layer.norm.endswith("rms")

    @property
    def may_rotate(self) -> bool:
        """Whether its stream may be rotated, which a gain on what a sublayer adds would forbid."""
        return self.rescales_norms and self.may_untie and not self.layer.has_output_norms

    def stock_ffn_size(self, hidden_size: int, wanted: int) -> int:
        """The FFN size nearest to that `wanted` which transformers' config can state."""
        if self.ffn_size is None:
            return 4 * hidden_size
        step = hidden_size if self.ffn_size_is_ratio else 1
        return max(wanted // step, 1) * step

    def layer_config(self, config: Config, layer: int = 0) -> LayerConfig:
        eps = getattr(config, self.norm_eps) if isinstance(self.norm_eps, str) else self.norm_eps
        scale = self.attention_scale(config)
        options = AttentionOptions(self.is_causal, window=self.window(config, layer), scale=scale)
        return LayerConfig(
            activation=ACTIVATIONS[getattr(config, self.activation, self.activation)],
            norm_eps=eps,
            pre_norm=self.pre_norm,
            attention_options=options,
            rotary=self.rotary(config, layer) if self.rotary else None,
            input_is_normed=layer == 0 and not self.has_first_norm,
        )

    def dropout_rates(self, config: Config, head: str) -> DropoutRates:
        rates = []
        for role in DropoutRates._fields:
            keys = self.dropout.get(head if role == "head" else role, ())
            keys = [keys] if isinstance(keys, str) else keys
            stated = (getattr(config, key, None) if isinstance(key, str) else key for key in keys)
            rates.append(next((rate for rate in stated if rate is not None), 0.0))
        return DropoutRates(*rates)

    def resize(self, config: Config, subnet: Subnet) -> None:
        """Makes `config` describe a model of the subnet's shape: a stock one where it is one."""
        kept = [shape.layer for shape in subnet.layer_shapes()]
        is_whole = len(kept) == config.num_hidden_layers and not hasattr(config, "ehat_shape")
        has_pattern = is_whole or bool(self.served_layers(config, kept, kept))
        has_stock_layers = has_pattern or not self.config_needs_pattern
        self.keep_layers(config, kept)
        if order := getattr(config, LAYER_ORDER_KEY, None):
            setattr(config, LAYER_ORDER_KEY, [kept.index(n) for n in order if n in kept])
        size = head_size(config) if self.rotary else None
        if self.embedding_size and not self.fixed_embedding_size(config):
            setattr(config, self.embedding_size, subnet.hidden_size)
        config.hidden_size, config.num_hidden_layers = subnet.hidden_size, subnet.num_layers
        self.keep_width(config)
        if self.reads_images and subnet.resolution not in (None, resolution_of(config)):
            config.update(dict.fromkeys(("image_size", RESOLUTION_KEY), subnet.resolution))
        stock_ffn_size = self.stock_ffn_size(subnet.hidden_size, max(subnet.ffn_sizes))
        if self.ffn_size:
            unit = subnet.hidden_size if self.ffn_size_is_ratio else 1
            setattr(config, self.ffn_size, stock_ffn_size // unit)
        uniform = len(set(subnet.num_heads)) == 1 and set(subnet.ffn_sizes) == {stock_ffn_size}
        heads, groups = subnet.num_heads[0], set(subnet.group_sizes())
        if self.has_grouped_queries:
            is_refused = self.heads_must_divide_width and subnet.hidden_size % heads
            fits = len(groups) == 1 and not is_refused
        else:
            fits = subnet.head_sizes is None
        if is_stock := uniform and fits and has_stock_layers:
            config.__dict__.pop("ehat_shape", None)
        else:
            config.ehat_shape = replace(subnet, layers=None, resolution=None).to_dict()
            # The stock model refuses this count. Otherwise it might load, with the wrong heads.
            heads, groups = 1 if self.has_grouped_queries else subnet.hidden_size + 1, {1}
        config.num_attention_heads = heads
        if self.has_grouped_queries:
            config.num_key_value_heads = heads // min(groups)
        if self.has_grouped_queries or (size and not is_stock):
            config.head_dim = size
