"""HAT's encoder-decoder (Wang et al., 2020)."""

from collections.abc import Mapping
from pathlib import Path
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import initialization

from ...errors import InputError
from ...remote_code import modeling_hat
from ...spaces import Architecture, Space, TranslationSubnet
from ...spaces.search_space import parse_space
from ...storage.files import PathLike, read_settings
from ...types import Config, RecordLike
from ..checkpoints.export_spec import ExportSpec, export_config, remote_code_spec
from ..hat.checkpoint import read_hat_checkpoint
from ..hat.config import EOS, PAD, HatConfig, hat_config
from ..hat.family import TokenEmbedding
from ..inputs import check_matrix
from ..labels import IGNORED_LABEL
from ..two_stacks.family import DECODER, ENCODER
from ..two_stacks.stack import Stack
from .seq2seq import SupernetForSeq2SeqLM


class SupernetForTranslation(SupernetForSeq2SeqLM):
    """The SuperTransformer. Ids 0 to 3 are the start, padding, end and unknown tokens. Padding may
    be on either side, and its id as a label is left out."""

    config_class, model_types = HatConfig, [HatConfig.model_type]
    banned_tokens, always_ends, stops_early, default_beams = (PAD,), True, True, 5
    start_token = EOS
    _keys_to_ignore_on_load_unexpected = []  # noqa: RUF012
    encoder: Stack
    decoder: Stack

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

    def _add_tables(self) -> Mapping[str, Mapping[str, nn.Module]]:
        """A table that the stacks share lies in the encoder."""
        config, widths = self.config, (self._shape.encoder_width, self._shape.decoder_width)
        if not config.share_all_embeddings:
            return {
                ENCODER: {"embed_tokens": TokenEmbedding(config.source_vocab_size, widths[0], PAD)},
                DECODER: {"embed_tokens": TokenEmbedding(config.vocab_size, widths[1], PAD)},
            }
        if config.vocab_size != config.source_vocab_size:
            raise InputError("share-all-embeddings needs one vocabulary for both languages")
        return {ENCODER: {"embed_tokens": TokenEmbedding(config.vocab_size, max(widths), PAD)}}

    def _add_head(self) -> None:
        config = self.config
        if not config.share_all_embeddings and not config.share_decoder_input_output_embed:
            self.decoder.embed_out = nn.Parameter(torch.empty_like(self._target_table.weight))

    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if (table := module._parameters.get("embed_out")) is not None:
            initialization.normal_(table, std=table.size(1) ** -0.5)

    def _token_parameters(self, subnet: TranslationSubnet) -> int:
        config, source, target = self.config, subnet.encoder_width, subnet.decoder_width
        if config.share_all_embeddings:
            return config.vocab_size * max(source, target)
        tables = 1 if config.share_decoder_input_output_embed else 2
        return config.source_vocab_size * source + tables * config.vocab_size * target

    def get_input_embeddings(self) -> TokenEmbedding:
        return self.encoder.embed_tokens  # type: ignore[return-value]

    @property
    def _target_table(self) -> TokenEmbedding:
        return getattr(self.decoder, "embed_tokens", self.get_input_embeddings())

    @property
    def output_weight(self) -> Tensor:
        return getattr(self.decoder, "embed_out", self._target_table.weight)

    @property
    def _label_smoothing(self) -> float:
        return self.config.label_smoothing

    @classmethod
    def renamed_weights(cls, config: Config, name: PathLike, hub: RecordLike) -> dict[str, str]:
        return {}

    def tied_outputs(self) -> dict[str, Tensor]:
        return {}

    def load_space(self, name_or_path: PathLike = "default") -> Space:
        """Loads a space. The default is the one that its config or checkpoint named, if any."""
        if name_or_path != "default":
            return super().load_space(name_or_path)
        choices = getattr(self.config, "ehat_space", None)
        return parse_space(choices, "the model") if choices else super().load_space("full")

    def _mask(self, ids: Tensor, mask: Tensor | None, side: str = "") -> Tensor:
        check_matrix(f"{side}input_ids", ids)
        return ids != PAD if mask is None else super()._mask(ids, mask, side)

    def _counted(self, labels: Tensor) -> Tensor:
        return labels.where(labels != PAD, IGNORED_LABEL)

    def _shifted(self, labels: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        previous = F.pad(labels[:, :-1], (1, 0), value=IGNORED_LABEL)
        ids = previous.where(previous != IGNORED_LABEL, EOS).where(labels != IGNORED_LABEL, PAD)
        return ids, self._mask(ids, mask, "decoder_")

    def _resize_config(self, config: Config, subnet: Architecture) -> None:
        """The other keys stay, since the sinusoids are still as wide as the supernet's."""
        assert isinstance(subnet, TranslationSubnet)
        config.ehat_shape, config.ehat_space = subnet.extracted().to_dict(), None

    def export_spec(self) -> ExportSpec:
        config = modeling_hat.HatConfig(**export_config(self).to_dict())
        if not hasattr(config, "ehat_shape"):  # a supernet, which no other library needs to load
            return ExportSpec(type(self), config, {})
        config.auto_map = {"AutoConfig": "modeling_hat.HatConfig"}
        kind = modeling_hat.HatForTranslation
        return remote_code_spec(kind, config, head=self.auto_class, module=modeling_hat)
