"""A supernet with an encoder and a decoder, under any head."""

import math
from collections.abc import Mapping, Sequence
from typing import cast

from torch import Tensor, nn

import ehat_kernels as ek

from ...errors import InputError, SubnetError
from ...spaces import Architecture, Space, TranslationSubnet
from ...spaces.translation_spaces import NAMED_SPACES
from ...storage.files import PathLike
from ...types import Config, RecordLike
from ..backbones.base import wants_states
from ..checkpoints.configs import check_parameter_count, check_supported
from ..checkpoints.export_spec import ExportSpec, export_config, stock_spec
from ..checkpoints.hub import stored_tensors
from ..families import TWO_STACKS
from ..family import ACTIVATIONS
from ..inputs import check_matrix, per_token
from ..layers.captured import CapturedOutputs
from ..layers.layer import LayerExtras
from ..layers.packing import Memory, Read, Rows
from ..layers.parts import find, place
from ..layers.sizes import DropoutRates, HostSize, LayerSizes, ModelCounts, Sizes, TwoStackSizes
from ..layers.sublayers import dropped
from ..supernet import Supernet
from .family import DECODER, SIDES, TwoStackFamily
from .memory import joined_outputs
from .stack import Stack


class TwoStackSupernet(Supernet):
    """The base class of the heads that go on a `TwoStackFamily`."""

    is_encoder_decoder = True
    # Copies of the token table, and constants that old checkpoints store.
    _keys_to_ignore_on_load_unexpected = [  # noqa: RUF012
        r"(^|\.)(embed_tokens|lm_head)\.weight$",
        r"coder\.(version|embed_positions\.weight)$",
        r"\.EncDecAttention\.relative_attention_bias\.weight$",
    ]

    def __init__(self, config: Config) -> None:
        self.check_model_type(config)
        family = TWO_STACKS[config.model_type]
        check_supported(config, **{family.activation: list(ACTIVATIONS)}, **family.supported)
        super().__init__(config)
        self.base_model_prefix, self._shape = family.prefix, family.shape(config)
        check_parameter_count(self._costs(self._shape, length=0).all_parameters)
        tables = self._add_tables()
        for side in SIDES:
            stack = Stack(config, family, self._shape, side, tables.get(side, {}))
            place(self, family.path(side), stack)

    def _add_tables(self) -> Mapping[str, Mapping[str, nn.Module]]:
        """Adds the token table that both stacks share. Returns those that lie in a stack."""
        config = self.config
        padding = config.pad_token_id if self.family.has_padding_token else None
        table = ek.SlicedEmbedding(config.vocab_size, self._shape.encoder_width, padding)
        place(self, self.family.path("shared"), table)
        return {}

    @property
    def family(self) -> TwoStackFamily:
        return TWO_STACKS[self.config.model_type]

    @property
    def stacks(self) -> Sequence[Stack]:
        return [find(self, self.family.path(side)) for side in SIDES]

    @property
    def full_subnet(self) -> TranslationSubnet:
        return self._shape

    @property
    def max_length(self) -> int:
        return min(stack.max_length for stack in self.stacks)

    def get_input_embeddings(self) -> ek.SlicedEmbedding:
        return find(self, self.family.path("shared"))

    @property
    def _target_table(self) -> ek.SlicedEmbedding:
        return self.get_input_embeddings()

    @property
    def start_token(self) -> int:
        """What the decoder reads first."""
        token = getattr(self.config, "decoder_start_token_id", None)
        if not isinstance(token, int):
            raise InputError(
                "the model's config has no decoder_start_token_id, with which its decoder begins"
            )
        return token

    @classmethod
    def renamed_weights(cls, config: Config, name: PathLike, hub: RecordLike) -> dict[str, str]:
        """A checkpoint may store the token table under any one of its names."""
        if (family := TWO_STACKS.get(config.model_type)) is None:
            return {}
        shared, *copies = _table_names(family)
        if stored_tensors(name, [shared, "shared.weight"], hub):
            return {}
        stored = next((key for key in copies if stored_tensors(name, [key], hub)), None)
        return {f"^{stored}$": shared} if stored else {}

    def tied_outputs(self) -> dict[str, Tensor]:
        _, *copies = _table_names(self.family)
        return dict.fromkeys(copies[:2], self.get_input_embeddings().weight)

    def load_space(self, name_or_path: PathLike = "default") -> Space:
        if (make := NAMED_SPACES.get(str(name_or_path))) and not self.family.regrouped_width:
            return make(self._shape)
        return super().load_space(name_or_path)

    def checked(self, subnet: object) -> TranslationSubnet:
        shape, full = cast(TranslationSubnet, super().checked(subnet)), self._shape
        if (width_of := self.family.regrouped_width) is None:
            widths = {shape.encoder_width, shape.decoder_width}
            if widths != {full.encoder_width} or max(shape.attended_layers) > 1:
                raise SubnetError(
                    f"a {self.config.model_type} subnet keeps the width {full.encoder_width} on "
                    f"both sides, and attends to the encoder's last layer alone"
                )
            return shape
        for side, layers in zip(SIDES, shape.stack_units(), strict=True):
            width = width_of(self.config, side)
            if wrong := [n for *heads, _ in layers.values() for n in heads if width % n]:
                raise SubnetError(f"{wrong[0]} heads do not divide the attention width {width}")
        return shape

    def sizes_for(self, subnet: object) -> TwoStackSizes:
        return cast(TwoStackSizes, super().sizes_for(subnet))

    def sizes_of(self, subnet: Architecture, with_dropout: bool) -> TwoStackSizes:
        """The subnet's sizes. Dropout shrinks with the width, except on attention weights."""
        assert isinstance(subnet, TranslationSubnet)
        drops = with_dropout and self.uses_dropout
        return TwoStackSizes(*(self._stack_sizes(subnet, side, drops) for side in SIDES))

    def _dropout_keys(self, side: str) -> Mapping[str, str]:
        return self.family.dropout

    def _stack_sizes(self, subnet: TranslationSubnet, side: str, with_dropout: bool) -> Sizes:
        config, family, width = self.config, self.family, getattr(subnet, f"{side}_width")
        keys = self._dropout_keys(side) if with_dropout else {}
        rates = DropoutRates(**{role: float(getattr(config, key)) for role, key in keys.items()})
        share = width / getattr(self._shape, f"{side}_width")
        units, layers = subnet.stack_units()[SIDES.index(side)], {}
        rows = zip(units.items(), family.dims(config, subnet, side), strict=True)
        for position, ((number, (heads, *cross_heads, _)), dims) in enumerate(rows):
            layers[number] = LayerSizes(
                num_heads=heads,
                attention_width=dims.attention,
                ffn_size=dims.ffn,
                attention_dropout=rates.attention,
                ffn_dropout=rates.ffn * share,
                output_dropout=rates.output * share,
                activation_dropout=rates.activation * share,
                cross_heads=sum(cross_heads),
                cross_width=dims.cross,
                attended_layers=subnet.attended_layers[position] if cross_heads else 0,
                head_size=0 if family.regrouped_width else HostSize(dims.attention // heads),
            )
        scale = math.sqrt(width) if family.scales_embeddings(config) else 0.0
        return Sizes(width, rates.embedding * share, rates.head * share, layers, scale)

    def _mask(self, ids: Tensor, mask: Tensor | None, side: str = "") -> Tensor:
        check_matrix(f"{side}input_ids", ids)
        return per_token(ids, f"{side}attention_mask", mask) != 0

    def _check_no_states(self, output_hidden_states: bool | None) -> None:
        if wants_states(self.config, output_hidden_states):
            raise InputError("an encoder-decoder has no output_hidden_states")

    def _encode(
        self,
        ids: Tensor,
        mask: Tensor | None,
        sizes: TwoStackSizes,
        captured: CapturedOutputs | None = None,
    ) -> dict[int, Memory]:
        """What each decoder layer attends to."""
        (encoder, _), size = self.stacks, sizes.encoder
        x, batch = encoder.pack(self.get_input_embeddings(), ids, self._mask(ids, mask), size)
        counts = {n: layer.attended_layers for n, layer in sizes.decoder.layers.items()}
        distinct = dict.fromkeys(counts.values())
        reads_earlier = any((n if isinstance(n, int) else n.capacity) > 1 for n in distinct)
        # Only a model that was cut from its teacher matches the encoder's states too.
        shown = captured if captured and (captured.is_teacher or encoder.teacher_layers) else None
        rows = encoder.run_packed(x, batch, size, shown, with_states=reads_earlier)
        outputs = [*(rows.hidden_states or ())[1:-1], dropped(rows.x, size.head_dropout)]
        joined = {n: joined_outputs(outputs, batch.packing, size.hidden_size, n) for n in distinct}
        return {number: joined[count] for number, count in counts.items()}

    def _decode(
        self,
        ids: Tensor,
        mask: Tensor,
        memories: Mapping[int, Memory],
        sizes: Sizes,
        captured: CapturedOutputs | None,
        read: Read = "all",
    ) -> Rows:
        _, decoder = self.stacks
        x, batch = decoder.pack(self._target_table, ids, mask, sizes, read)
        sources = {number: LayerExtras(memory) for number, memory in memories.items()}
        rows = decoder.run_packed(x, batch, sizes, captured, extras=sources)
        return rows._replace(x=dropped(rows.x, sizes.head_dropout))

    def _resize_config(self, config: Config, subnet: Architecture) -> None:
        self.family.resize(config, cast(TranslationSubnet, subnet))

    def export_spec(self) -> ExportSpec:
        config, family = export_config(self), self.family
        layout = {
            side: (family.path(f"{side}.{family.stack['layers']}"), table.layout()[0])
            for side in SIDES
            if (table := family.layer(config, side))
        }
        spec = stock_spec(config, layout, self.auto_class, mixins=[])
        generation_config = getattr(self, "generation_config", None)
        return spec._replace(generation_config=generation_config, source_files=self.source_files)

    def _head_costs(self, width: int, length: int) -> tuple[int, int]:
        """The head's parameters and multiply-adds."""
        raise NotImplementedError

    def _token_parameters(self, subnet: TranslationSubnet) -> int:
        return self.config.vocab_size * subnet.encoder_width

    def _costs(self, subnet: Architecture, length: int) -> ModelCounts:
        """The costs of a source and a target that are both so long."""
        assert isinstance(subnet, TranslationSubnet)
        config, family, tables = self.config, self.family, self._token_parameters(subnet)
        parameters, head_macs = self._head_costs(subnet.decoder_width, length)
        macs = length * (subnet.encoder_width + subnet.decoder_width)
        for side, keys in family.keys.items():
            table, roles = family.layer(config, side), family.roles(config, side)
            width = getattr(subnet, f"{side}_width")
            for number, dims in enumerate(family.dims(config, subnet, side)):
                attended = subnet.attended_layers[number] if side == DECODER else 0
                parameters += table.count_parameters(dims)
                macs += table.count_macs(dims, length, attended)
            parameters += table.norm_tensors * width * sum(x.endswith("norm") for x in roles)
            if "positions" in roles:
                tables += (family.first_position + getattr(config, str(keys.max_length))) * width
            if "head_bias" in roles:
                heads = max(getattr(subnet, f"{side}_heads"))
                tables += config.relative_attention_num_buckets * heads
        return ModelCounts(parameters, tables, macs, head_macs)


def _table_names(family: TwoStackFamily) -> list[str]:
    paths = "shared", *(f"{side}.embed_tokens" for side in SIDES)
    return [*(f"{family.path(path)}.weight" for path in paths), "lm_head.weight"]
