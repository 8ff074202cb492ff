"""HAT's encoder-decoder (Wang et al., 2020)."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.utils import ModelOutput

import ehat_kernels as ek
from ehat_kernels.plans import Keys, Steps

from ...errors import InputError, SubnetError
from ...remote_code import modeling_hat
from ...spaces import Architecture, Space, TranslationSubnet
from ...spaces.search_space import parse_space
from ...storage.files import PathLike, read_settings
from ...types import Batch, Config, Example
from ..backbones.base import wants_states
from ..checkpoints.configs import check_parameter_count
from ..checkpoints.export_spec import ExportSpec, export_config, remote_code_spec
from ..decoding.decoder import CachedDecoder
from ..decoding.generation import Caches, GenerativeSupernet, Start, cache_shapes
from ..hat.checkpoint import read_hat_checkpoint
from ..hat.config import EOS, PAD, HatConfig, attention_width, hat_config, shape_of
from ..hat.stacks import HatStack, TokenEmbedding, costs_of, joined_outputs
from ..input_format import TextFormat
from ..inputs import check_matrix, per_token
from ..labels import IGNORED_LABEL, token_labels
from ..layers.captured import CapturedOutputs
from ..layers.layer import Layer, LayerExtras
from ..layers.packing import Memory, Tokens
from ..layers.sizes import LayerSizes, ModelCounts, SizeLike, Sizes, TranslationSizes
from ..layers.sublayers import CrossAttention
from .lm_output import LmOutput, wants_logits


@dataclass
class TranslationOutput(ModelOutput):
    """A translator's mean losses: `loss` is smoothed, and `nll`, only in evaluation, is not."""

    loss: Tensor | None = None
    logits: Tensor | None = None
    nll: Tensor | None = None


class SupernetForTranslation(GenerativeSupernet):
    """HAT's SuperTransformer. Ids 0 to 3 are the start, padding, end and unknown tokens. Padding
    may be on either side."""

    config_class = HatConfig
    auto_class, is_encoder_decoder = "Seq2SeqLM", True
    default_new_tokens, banned_tokens, always_ends = 200, (PAD,), True

    def __init__(self, config: Config) -> None:
        if not isinstance(config, HatConfig):
            raise InputError(f"the model type is {config.model_type!r}, which does not translate")
        if config.share_all_embeddings and config.vocab_size != config.source_vocab_size:
            raise InputError("share-all-embeddings needs one vocabulary for both languages")
        super().__init__(config)
        self._shape = shape_of(config)
        check_parameter_count(self.count_parameters(self._shape))
        self.encoder = HatStack(config, self._shape, side="encoder")
        self.decoder = HatStack(config, self._shape, side="decoder")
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
        vocab_size = len(weights["decoder.embed_tokens.weight"])
        source_vocab_size = len(weights["encoder.embed_tokens.weight"])
        with torch.device("meta"):
            model = cls(hat_config(settings, vocab_size, source_vocab_size, str(path)))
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

    @property
    def input_format(self) -> TextFormat:
        return TextFormat(
            vocab_size=self.config.source_vocab_size,
            max_length=self.max_length,
            pad_id=PAD,
            labels="target_text",
            target_vocab_size=self.config.vocab_size,
        )

    def extract(self, subnet: Architecture | None, shares_embedding: bool) -> Self:
        """Never shares the token embedding, since that may be the output layer too."""
        return super().extract(subnet, shares_embedding=False)

    def blocks(self, subnet: Architecture | None = None) -> Sequence[Layer]:
        shape = cast(TranslationSubnet, subnet or self._shape)
        encoder = self.encoder.blocks[: len(shape.encoder_heads)]
        return [*encoder, *self.decoder.blocks[: len(shape.decoder_heads)]]

    def load_space(self, name_or_path: PathLike = "default") -> Space:
        """Loads a space. The default is the one that its HAT config or checkpoint named, if any."""
        if name_or_path != "default":
            return super().load_space(name_or_path)
        choices = getattr(self.config, "ehat_space", None)
        return parse_space(choices, "the model") if choices else super().load_space("full")

    def get_input_embeddings(self) -> TokenEmbedding:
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
        captured: CapturedOutputs | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
    ) -> TranslationOutput | tuple[Tensor, ...]:
        """Labels of -100 or of the padding id are left out. Without `decoder_input_ids`, the labels
        are shifted behind an end token. In training with labels there are no logits, unless
        `output_logits`."""
        sizes = cast(TranslationSizes, self.sizes_for(subnet))
        if wants_states(self.config, output_hidden_states):
            raise InputError("a translation model has no output_hidden_states")
        if labels is not None:
            check_matrix("labels", labels)
            labels = labels.where(labels != PAD, IGNORED_LABEL)
        if decoder_input_ids is None:
            decoder_input_ids = _shifted(labels)
        ids, mask = decoder_input_ids, _mask(decoder_input_ids, decoder_attention_mask, "decoder_")
        if len(ids) != len(input_ids):
            raise InputError(f"there are {len(input_ids)} sources, but {len(ids)} targets")
        memories = self._encode(input_ids, attention_mask, sizes)

        x, batch = self.decoder.pack(self._target_table, ids, mask, sizes.decoder)
        sources = {number: LayerExtras(memory) for number, memory in memories.items()}
        rows = self.decoder.run_packed(x, batch, sizes.decoder, captured, extras=sources)

        output = LmOutput(rows, sizes.decoder.hidden_size, self._output_weight)
        loss = nll = None
        if labels is not None:
            labels = per_token(ids, "labels", labels).where(mask, IGNORED_LABEL)
            loss = output.loss(labels, captured, self.config.label_smoothing)
            with torch.no_grad():
                nll = None if self.training else output.loss(labels)
        logits = output.logits(mask) if wants_logits(output_logits, labels, self.training) else None
        return self._returned(TranslationOutput(loss, logits, nll), return_dict)

    def read_sources(
        self, input_ids: Tensor, attention_mask: Tensor | None, subnet: Architecture | None
    ) -> CachedDecoder:
        """Runs the encoder, and returns a decoder that is ready to start."""
        sizes, stack = self.sizes_of(self.checked(subnet), with_dropout=False), self.decoder
        memories = self._encode(input_ids, attention_mask, sizes)
        layers, embed = sizes.decoder.layers, partial(stack.embed, self._target_table)
        sources = [_source(stack.blocks[n], layers[n], x) for n, x in memories.items()]
        return CachedDecoder(self, stack, sizes.decoder, embed, self._output_weight, sources)

    def start_decoding(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None,
        subnet: Architecture | None,
        beams: int,
        steps: int,
    ) -> Start:
        decoder = self.read_sources(input_ids, attention_mask, subnet)
        starts = input_ids.new_full((len(input_ids), 1), EOS)
        steps = min(steps, self.decoder.max_length)
        first = decoder.start(starts, starts == EOS, beams, steps)
        return Start(decoder, first, [steps] * len(starts), starts)

    def count_targets(self, batch: Mapping[str, Tensor]) -> Tensor:
        return ((batch["labels"] != IGNORED_LABEL) & (batch["labels"] != PAD)).sum(1)

    def collate_labels(self, examples: Sequence[Example], batch: Batch) -> Batch:
        return token_labels(examples, "labels", self.max_length, classes=self.config.vocab_size)

    def caches(self) -> Caches:
        width, shape = attention_width(self.config, "decoder"), self._shape
        past = cache_shapes("past", ((heads, width) for heads in shape.decoder_heads))
        memory = cache_shapes("memory", ((heads, width) for heads in shape.cross_heads))
        return Caches(past, memory)

    def export_spec(self) -> ExportSpec:
        config = modeling_hat.HatConfig(**export_config(self).to_dict())
        if not hasattr(config, "ehat_shape"):  # a supernet, which no other library needs to load
            return ExportSpec(type(self), config, {})
        config.auto_map = {"AutoConfig": "modeling_hat.HatConfig"}
        kind = modeling_hat.HatForTranslation
        return remote_code_spec(kind, config, head=self.auto_class, module=modeling_hat)

    def checked(self, subnet: object) -> TranslationSubnet:
        subnet = cast(TranslationSubnet, super().checked(subnet))
        decoder_heads = *subnet.decoder_heads, *subnet.cross_heads
        for side, counts in ("encoder", subnet.encoder_heads), ("decoder", decoder_heads):
            width = attention_width(self.config, side)
            if wrong := [count for count in counts if width % count]:
                raise SubnetError(f"{wrong[0]} heads do not divide the attention width {width}")
        return subnet

    @property
    def _target_table(self) -> TokenEmbedding:
        return getattr(self.decoder, "embed_tokens", self.encoder.embed_tokens)

    @property
    def _output_weight(self) -> Tensor:
        return getattr(self.decoder, "embed_out", self._target_table.weight)

    def _encode(
        self, input_ids: Tensor, attention_mask: Tensor | None, sizes: TranslationSizes
    ) -> dict[int, Memory]:
        """What each decoder layer attends to."""
        encoder, width = self.encoder, sizes.encoder.hidden_size
        mask = _mask(input_ids, attention_mask)
        x, batch = encoder.pack(encoder.embed_tokens, input_ids, mask, sizes.encoder)
        rows = encoder.run_packed(x, batch, sizes.encoder, with_states=True)
        _, *states = rows.hidden_states or ()
        counts = {n: layer.attended_layers for n, layer in sizes.decoder.layers.items()}
        distinct = dict.fromkeys(counts.values())
        joined = {count: joined_outputs(states, batch.packing, width, count) for count in distinct}
        return {number: joined[count] for number, count in counts.items()}

    def sizes_of(self, subnet: Architecture, with_dropout: bool) -> TranslationSizes:
        """The subnet's sizes. Dropout shrinks with the width, except on attention weights."""
        assert isinstance(subnet, TranslationSubnet)
        sides = (self._stack_sizes(subnet, side, with_dropout) for side in ("encoder", "decoder"))
        return TranslationSizes(*sides)

    def _stack_sizes(self, subnet: TranslationSubnet, side: str, with_dropout: bool) -> Sizes:
        config = self.config
        width, *lists = (getattr(subnet, f"{side}_{n}") for n in ("width", "heads", "ffn_sizes"))
        lists += [subnet.cross_heads, subnet.attended_layers] if side == "decoder" else []
        share = width / getattr(self._shape, f"{side}_width") if with_dropout else 0.0
        rate, inner = config.dropout * share, attention_width(config, side)
        on_weights = float(config.attention_dropout) if with_dropout else 0.0
        rates = on_weights, rate, rate, config.activation_dropout * share
        layers = {
            number: LayerSizes(heads, inner, ffn_size, *rates, *cross)
            for number, (heads, ffn_size, *cross) in enumerate(zip(*lists, strict=True))
        }
        return Sizes(width, rate, head_dropout=0.0, layers=layers, embedding_scale=math.sqrt(width))

    def _resize_config(self, config: Config, subnet: Architecture) -> None:
        config.ehat_shape, config.ehat_space = subnet.to_dict(), None

    def _costs(self, subnet: Architecture, length: int) -> ModelCounts:
        return costs_of(self.config, cast(TranslationSubnet, subnet), length)


def _mask(ids: Tensor, mask: Tensor | None, side: str = "") -> Tensor:
    check_matrix(f"{side}input_ids", ids)
    return ids != PAD if mask is None else per_token(ids, f"{side}attention_mask", mask) != 0


def _shifted(labels: Tensor | None) -> Tensor:
    if labels is None:
        raise InputError("a translation needs decoder_input_ids or labels")
    previous = F.pad(labels[:, :-1], (1, 0), value=IGNORED_LABEL)
    return previous.where(previous != IGNORED_LABEL, EOS).where(labels != IGNORED_LABEL, PAD)


def _source(layer: Layer, size: LayerSizes, memory: Memory) -> Keys:
    """Projects the packed memory once, and pads it for the decoding steps."""
    operands = layer.operands(size, Tokens(0), LayerExtras(memory))
    k, v, key_mask, offsets, _ = CrossAttention(Steps(), layer.layer_config, operands).keys()
    assert isinstance(offsets, ek.Offsets), "the encoder runs eagerly"
    starts = offsets.values
    slots = starts[:-1, None] + torch.arange(max(offsets.lengths), device=starts.device)
    is_inside = slots < starts[1:, None]
    slots = slots.where(is_inside, 0).long()
    return Keys(k[slots], v[slots], is_inside if key_mask is None else key_mask[slots] & is_inside)
