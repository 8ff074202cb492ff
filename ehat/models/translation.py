"""HAT's encoder-decoder (Wang et al., 2020)."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.utils import ModelOutput

import ehat_kernels as ek

from ..errors import InputError, SubnetError
from ..files import PathLike, read_settings
from ..spaces import Space, TranslationSubnet, hat_files
from ..spaces.catalogue import parse_space
from ..spaces.subnet import LayerShape
from .block import Block, Memory, block_macs, block_parameters
from .decoder import CachedDecoder, Source
from .generation import Generating, Start
from .hat import EOS, PAD, HatConfig, HatStack, WordTable, attention_width, joined_outputs
from .hat_checkpoint import read_hat_checkpoint
from .hat_options import HatOptions
from .labels import IGNORED_LABEL, as_token_labels
from .packing import PackedBatch
from .sizes import LayerSizes, SizeLike, Sizes, TranslationSizes
from .supernet import Supernet, beside, check_matrix
from .trace import Trace
from .word_output import WordOutput, wants_logits


@dataclass
class TranslationOutput(ModelOutput):
    """`loss` is smoothed, and `nll`, which only evaluation gives, is not. Both are means."""

    loss: Tensor | None = None
    logits: Tensor | None = None
    nll: Tensor | None = None


class SupernetForTranslation(Generating, Supernet):
    """Ids 0 to 3 are the start, padding, end and unknown tokens. Padding may be on either side."""

    config_class = HatConfig
    token_labels = "target"
    default_new_tokens, banned_tokens, always_ends = 200, (PAD,), True

    def __init__(self, config: Any) -> None:
        if not isinstance(config, HatConfig):
            raise InputError(f"the model type is {config.model_type!r}, which does not translate")
        if config.share_all_embeddings and config.vocab_size != config.source_vocab_size:
            raise InputError("share-all-embeddings needs one vocabulary for both languages")
        super().__init__(config)
        self._shape = _shape_of(config)
        self.checked(self._shape)
        self.encoder = HatStack(config, self._shape, "encoder")
        self.decoder = HatStack(config, self._shape, "decoder")
        self.post_init()

    @classmethod
    def from_hat_config(
        cls, path: PathLike, *, vocab_size: int, source_vocab_size: int | None = None
    ) -> Self:
        """A new model, from a supertransformer's YAML file or a `common.yml`."""
        return cls(hat_config(read_settings(path), vocab_size, source_vocab_size, str(path)))

    @classmethod
    def from_hat_checkpoint(cls, path: PathLike) -> Self:
        settings, weights = read_hat_checkpoint(Path(path))
        words = (len(weights[f"{side}.embed_tokens.weight"]) for side in ("decoder", "encoder"))
        with torch.device("meta"):
            model = cls(hat_config(settings, next(words), next(words), str(path)))
        if model.config.share_all_embeddings:
            del weights["decoder.embed_tokens.weight"]
        try:
            model.load_state_dict({name: x.float() for name, x in weights.items()}, assign=True)
        except RuntimeError as error:
            raise InputError(f"the weights of {path} do not fit its own args: {error}") from None
        return model.eval()

    @property
    def full_subnet(self) -> TranslationSubnet:
        return self._shape

    @property
    def max_length(self) -> int:
        return min(self.encoder.max_length, self.decoder.max_length)

    @property
    def max_prompt_length(self) -> int:
        return self.encoder.max_length

    def blocks(self, subnet: TranslationSubnet | None = None) -> Sequence[Block]:
        subnet = subnet or self._shape
        encoder = self.encoder.layers[: len(subnet.encoder_heads)]
        return [*encoder, *self.decoder.layers[: len(subnet.decoder_heads)]]

    def load_space(self, name_or_path: PathLike = "default") -> Space:
        """The default is the space that the model's HAT config or checkpoint named, if any."""
        if name_or_path != "default":
            return super().load_space(name_or_path)
        choices = getattr(self.config, "ehat_space", None)
        return parse_space(choices, "the model") if choices else super().load_space("full")

    def get_input_embeddings(self) -> WordTable:
        return self.encoder.embed_tokens

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        decoder_input_ids: Tensor | None = None,
        decoder_attention_mask: Tensor | None = None,
        *,
        labels: Tensor | None = None,
        subnet: TranslationSubnet | TranslationSizes | None = None,
        output_logits: bool | None = None,
        num_examples: SizeLike | None = None,
        trace: Trace | None = None,
        return_dict: bool | None = None,
    ) -> Any:
        """Labels of -100 or of the padding id are left out. Without `decoder_input_ids`, the labels
        are shifted behind an end token. In training with labels there are no logits, unless
        `output_logits`."""
        sizes = self.sizes_for(subnet)
        if labels is not None:
            check_matrix("labels", labels)
            labels = labels.where(labels != PAD, IGNORED_LABEL)
        if decoder_input_ids is None:
            decoder_input_ids = _shifted(labels)
        ids, mask = decoder_input_ids, _mask(decoder_input_ids, decoder_attention_mask, "decoder_")
        if len(ids) != len(input_ids):
            raise InputError(f"there are {len(input_ids)} sources, but {len(ids)} targets")
        memories = self._encode(input_ids, attention_mask, sizes)

        own, decoder = sizes.decoder, self.decoder
        batch = PackedBatch(mask, "all", own.hidden_size, decoder.max_length)
        packing = batch.packing
        x = decoder.embed(
            self._target_table, ids.take(batch.places), batch.positions(), own, packing.rows
        )
        for number, layer in own.layers.items():
            if trace is not None and number:
                trace.states[number] = x, packing.offsets
            x = decoder.layers[number](x, packing, own, layer, None, memories[number])
        x = decoder.finish(x, width=own.hidden_size, rows=packing.rows)
        if trace is not None:
            trace.states[len(decoder.layers)] = x, packing.offsets

        words = WordOutput(batch.read_rows(x), own.hidden_size, self._output_weight)
        loss = nll = None
        if labels is not None:
            labels = beside(ids, "labels", labels, 0).where(mask, IGNORED_LABEL)
            loss = words.loss(labels, trace, self.config.label_smoothing)
            with torch.no_grad():
                nll = None if self.training else words.loss(labels)
        logits = words.logits(mask) if wants_logits(output_logits, labels, self.training) else None
        return self._returned(TranslationOutput(loss, logits, nll), return_dict)

    def read_sources(
        self, input_ids: Tensor, attention_mask: Tensor | None, subnet: Any
    ) -> CachedDecoder:
        """Runs the encoder, and returns a decoder that is ready to start."""
        sizes, stack = self.sizes_of(self.checked(subnet), with_dropout=False), self.decoder
        memories = self._encode(input_ids, attention_mask, sizes)
        sources = {n: _source(stack.layers[n], memory) for n, memory in memories.items()}

        def logits(x: Tensor) -> Tensor:
            return ek.sliced_linear(stack.finish(x), self._output_weight)

        embed = partial(stack.embed, self._target_table, sizes=sizes.decoder)
        return CachedDecoder(stack.layers, sizes.decoder, embed, logits, stack.max_length, sources)

    def start_decoding(
        self, input_ids: Tensor, attention_mask: Tensor | None, subnet: Any, beams: int, steps: int
    ) -> Start:
        decoder = self.read_sources(input_ids, attention_mask, subnet)
        starts = input_ids.new_full((len(input_ids), 1), EOS)
        steps = min(steps, self.decoder.max_length)
        first = decoder.start(starts, starts == EOS, beams, steps)
        return Start(decoder, first, [steps] * len(starts), starts)

    def count_targets(self, batch: Mapping[str, Tensor]) -> Tensor:
        return ((batch["labels"] != IGNORED_LABEL) & (batch["labels"] != PAD)).sum(1)

    def checked_labels(self, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return as_token_labels(batch["labels"], self.config.vocab_size)

    def checked(self, subnet: Any) -> TranslationSubnet:
        subnet = super().checked(subnet)
        decoder_heads = *subnet.decoder_heads, *subnet.cross_heads
        for side, counts in ("encoder", subnet.encoder_heads), ("decoder", decoder_heads):
            width = attention_width(self.config, side)
            if wrong := [count for count in counts if width % count]:
                raise SubnetError(f"{wrong[0]} heads do not divide the attention width {width}")
        return subnet

    @property
    def _target_table(self) -> WordTable:
        return getattr(self.decoder, "embed_tokens", self.encoder.embed_tokens)

    @property
    def _output_weight(self) -> Tensor:
        return getattr(self.decoder, "embed_out", self._target_table.weight)

    def _encode(
        self, input_ids: Tensor, attention_mask: Tensor | None, sizes: TranslationSizes
    ) -> dict[int, Memory]:
        """What each decoder layer attends to."""
        own, encoder = sizes.encoder, self.encoder
        batch = PackedBatch(
            _mask(input_ids, attention_mask, ""), "all", own.hidden_size, encoder.max_length
        )
        ids, packing, outputs = input_ids.take(batch.places), batch.packing, []
        x = encoder.embed(encoder.embed_tokens, ids, batch.positions(), own, packing.rows)
        for number, layer in own.layers.items():
            outputs.append(x := encoder.layers[number](x, packing, own, layer))
        outputs[-1] = encoder.finish(x, width=own.hidden_size, rows=packing.rows)
        counts: dict[int, Any] = {
            n: layer.attended_layers for n, layer in sizes.decoder.layers.items()
        }
        joined = {
            k: joined_outputs(outputs, packing, own.hidden_size, k)
            for k in dict.fromkeys(counts.values())
        }
        return {number: joined[count] for number, count in counts.items()}

    def sizes_of(self, subnet: TranslationSubnet, with_dropout: bool) -> TranslationSizes:
        """Dropout shrinks with the width, except on attention weights."""
        config = self.config

        def stack(side: str, *cross: Sequence[int]) -> Sizes:
            width, heads, ffn_sizes = (
                getattr(subnet, f"{side}_{n}") for n in ("width", "heads", "ffn_sizes")
            )
            share = with_dropout * width / getattr(self._shape, f"{side}_width")
            rate, inner = config.dropout * share, attention_width(config, side)
            rates = (
                float(config.attention_dropout * with_dropout),
                rate,
                config.activation_dropout * share,
            )
            layers = {
                number: LayerSizes(count, inner, ffn_size, *rates, *more)
                for number, (count, ffn_size, *more) in enumerate(
                    zip(heads, ffn_sizes, *cross, strict=True)
                )
            }
            return Sizes(width, rate, rate, 0.0, layers, math.sqrt(width))

        return TranslationSizes(
            stack("encoder"), stack("decoder", subnet.cross_heads, subnet.attended_layers)
        )

    def _resize_config(self, config: Any, subnet: TranslationSubnet) -> None:
        config.ehat_shape, config.ehat_space = subnet.to_dict(), None

    def _layer_shapes(self, subnet: TranslationSubnet, side: str) -> list[LayerShape]:
        inner = attention_width(self.config, side)
        return [LayerShape(0, 0, inner, size) for size in getattr(subnet, f"{side}_ffn_sizes")]

    def _count_parameters(self, subnet: TranslationSubnet, embeddings: bool) -> int:
        config, e, d = self.config, subnet.encoder_width, subnet.decoder_width
        count = sum(block_parameters(e, shape) for shape in self._layer_shapes(subnet, "encoder"))
        for shape in self._layer_shapes(subnet, "decoder"):
            cross = shape.attention_width * (2 * d + 2 * e + 3) + 3 * d
            count += block_parameters(d, shape) + cross
        count += 2 * e * config.encoder_normalize_before + 2 * d * config.decoder_normalize_before
        if not embeddings:
            return count
        if config.share_all_embeddings:
            return count + config.vocab_size * max(e, d)
        target_tables = 1 if config.share_decoder_input_output_embed else 2
        return count + config.source_vocab_size * e + target_tables * config.vocab_size * d

    def _count_macs(self, subnet: TranslationSubnet, length: int, output_layer: bool) -> int:
        n, e, d = length, subnet.encoder_width, subnet.decoder_width
        macs = n * (e + d) + sum(block_macs(e, s, n) for s in self._layer_shapes(subnet, "encoder"))
        for shape, k in zip(
            self._layer_shapes(subnet, "decoder"), subnet.attended_layers, strict=True
        ):
            inner = shape.attention_width
            macs += block_macs(d, shape, n) + 2 * n * inner * (d + k * e + k * n) + n * (d + inner)
        return macs + output_layer * n * d * self.config.vocab_size


def hat_config(
    settings: Mapping[str, Any], vocab_size: int, source_vocab_size: int | None, source: str
) -> HatConfig:
    try:
        options = asdict(HatOptions.from_hat(settings))
    except InputError as error:
        raise InputError(f"{source}: {error}") from None
    config = HatConfig(vocab_size, source_vocab_size, **options)
    choices = {
        k: v for k, v in hat_files.underscored(settings).items() if k in hat_files.SPACE_KEYS and v
    }
    # A subtransformer's checkpoint holds HAT's default choices, which mean nothing there.
    if choices and not hat_files.underscored(settings).get("train_subtransformer"):
        config.ehat_space = parse_space(choices, source).to_dict()
    return config


def _shape_of(config: Any) -> TranslationSubnet:
    if hasattr(config, "ehat_shape"):
        return TranslationSubnet(**config.ehat_shape)
    encoder, decoder = config.encoder_layers, config.decoder_layers
    return TranslationSubnet(
        encoder_width=config.encoder_embed_dim,
        encoder_heads=[config.encoder_attention_heads] * encoder,
        encoder_ffn_sizes=[config.encoder_ffn_embed_dim] * encoder,
        decoder_width=config.decoder_embed_dim,
        decoder_heads=[config.decoder_attention_heads] * decoder,
        decoder_ffn_sizes=[config.decoder_ffn_embed_dim] * decoder,
        cross_heads=[config.decoder_attention_heads] * decoder,
        attended_layers=[1] * decoder,
    )


def _mask(ids: Tensor, given: Tensor | None, side: str) -> Tensor:
    check_matrix(f"{side}input_ids", ids)
    return ids != PAD if given is None else beside(ids, f"{side}attention_mask", given, 1) != 0


def _shifted(labels: Tensor | None) -> Tensor:
    if labels is None:
        raise InputError("a translation needs decoder_input_ids or labels")
    previous = F.pad(labels[:, :-1], (1, 0), value=IGNORED_LABEL)
    return previous.where(previous != IGNORED_LABEL, EOS).where(labels != IGNORED_LABEL, PAD)


def _source(block: Block, memory: Memory) -> Source:
    """Projects the packed memory once, and pads it for the decoding steps."""
    weights, biases = block.sublayers()[1].arguments()
    offsets, rows, key_mask = memory.packing
    assert key_mask is not None
    slots = offsets[:-1, None] + torch.arange(int(offsets.diff().max()), device=offsets.device)
    is_inside = slots < offsets[1:, None]
    slots = slots.where(is_inside, 0).long()
    keys, values = (
        ek.sliced_linear(memory.x, weights[i], biases[i], in_features=memory.width, rows=rows)[
            slots
        ]
        for i in (1, 2)
    )
    return Source(keys, values, key_mask[slots] & is_inside)
