"""A translation model's config, and what follows from it."""

from dataclasses import asdict
from typing import Any

from transformers import PreTrainedConfig
from transformers.models.auto import AutoConfig

from ...errors import InputError
from ...spaces import hat_format
from ...spaces.search_space import parse_space
from ...types import Record, RecordLike
from .options import HatOptions

BOS, PAD, EOS, UNK = range(4)


class HatConfig(PreTrainedConfig):
    """The fields of `HatOptions`, the two vocabularies' sizes, and `ehat_space`."""

    model_type = "ehat_translation"

    def __init__(
        self, vocab_size: int = 4, source_vocab_size: int | None = None, **settings: Any
    ) -> None:
        options = asdict(HatOptions.from_hat(settings))
        tokens: Record = {"bos_token_id": BOS, "pad_token_id": PAD, "eos_token_id": EOS}
        super().__init__(**settings | options | tokens)
        self.vocab_size, self.source_vocab_size = vocab_size, source_vocab_size or vocab_size


AutoConfig.register(HatConfig.model_type, HatConfig, exist_ok=True)


def hat_config(
    settings: RecordLike, vocab_size: int, source_vocab_size: int | None, source: str
) -> HatConfig:
    try:
        options = asdict(HatOptions.from_hat(settings))
    except InputError as error:
        raise InputError(f"{source}: {error}") from None
    config = HatConfig(vocab_size, source_vocab_size, **options)
    settings = hat_format.underscored(settings)
    choices = {key: v for key, v in settings.items() if key in hat_format.SPACE_KEYS and v}
    # A subtransformer's checkpoint holds HAT's default choices, which mean nothing there.
    if choices and not settings.get("train_subtransformer"):
        config.ehat_space = parse_space(choices, source).to_dict()
    return config
