"""The shape of a translation supernet, under HAT's names. Each field is also a flag."""

from dataclasses import dataclass
from typing import Any

from ...errors import InputError
from ...limits import MAX_FFN_SIZE, MAX_LAYERS, MAX_POSITIONS, MAX_WIDTH
from ...settings import Settings, setting
from ...spaces.hat_format import underscored
from ...types import Record, RecordLike

_BASE = {"encoder_embed_dim": 512, "encoder_ffn_embed_dim": 2048}
_BASE |= {"encoder_attention_heads": 8, "decoder_attention_heads": 8}


def _both(**settings: int) -> Record:
    return {f"{side}_{key}": v for side in ("encoder", "decoder") for key, v in settings.items()}


_BIG = _both(embed_dim=1024, ffn_embed_dim=4096, attention_heads=16) | {"dropout": 0.3}
ARCHITECTURES: dict[str, Record] = {
    "transformersuper": {},
    "transformersuper_wmt_en_de": {},
    "transformersuper_wmt_en_fr": {},
    "transformersuper_iwslt_de_en": _both(embed_dim=512, ffn_embed_dim=1024, attention_heads=4),
    "transformersuper_vaswani_wmt_en_de_big": _BIG,
    "transformersuper_vaswani_wmt_en_fr_big": _BIG | {"dropout": 0.1},
    "transformersuper_wmt_en_de_big": _BIG | {"attention_dropout": 0.1},
    "transformersuper_wmt_en_de_big_t2t": _BIG
    | _both(normalize_before=True)
    | {"attention_dropout": 0.1, "activation_dropout": 0.1},
}
# Where one of these is on, HAT computes something that this model does not.
UNSUPPORTED = (
    *("encoder_learned_pos", "decoder_learned_pos", "no_token_positional_embeddings"),
    *("adaptive_softmax_cutoff", "adaptive_input", "vocab_original_scaling"),
)
REGULARISERS = ("dropout", "attention_dropout", "activation_dropout", "label_smoothing")


def _size(help: str, most: int = MAX_WIDTH) -> Any:
    return setting(None, f"{help}; by default the arch's", 1, most)


@dataclass(frozen=True, kw_only=True)
class HatOptions(Settings):
    arch: str = setting("transformersuper", "gives the default sizes", choices=tuple(ARCHITECTURES))
    encoder_embed_dim: int | None = _size("the encoder's width")
    decoder_embed_dim: int | None = _size("the decoder's width")
    encoder_ffn_embed_dim: int | None = _size("the encoder's FFN size", MAX_FFN_SIZE)
    decoder_ffn_embed_dim: int | None = _size("the decoder's FFN size", MAX_FFN_SIZE)
    encoder_attention_heads: int | None = _size("the encoder's heads")
    decoder_attention_heads: int | None = _size("the decoder's heads")
    encoder_layers: int = setting(6, "the encoder's depth", 1, MAX_LAYERS)
    decoder_layers: int = setting(6, "the decoder's depth", 1, MAX_LAYERS)
    qkv_dim: int | None = setting(
        None, "the attention's width; by default the model's", 1, MAX_WIDTH
    )
    encoder_normalize_before: bool = setting(False, "a pre-norm encoder")
    decoder_normalize_before: bool = setting(False, "a pre-norm decoder")
    share_all_embeddings: bool = setting(False, "one table for encoder, decoder and output")
    share_decoder_input_output_embed: bool = setting(False, "one table for decoder and output")
    activation_fn: str = setting("relu", "of the FFNs", choices=("relu", "gelu"))
    max_source_positions: int = setting(1024, "the longest source", 2, MAX_POSITIONS)
    max_target_positions: int = setting(1024, "the longest target", 2, MAX_POSITIONS)
    dropout: float = setting(0.1, "of embeddings and sublayers", 0, 1)
    attention_dropout: float = setting(0.0, "of attention weights", 0, 1)
    activation_dropout: float = setting(0.0, "inside the FFNs", 0, 1)
    label_smoothing: float = setting(0.1, "of the loss", 0, 1)

    @classmethod
    def from_hat(cls, settings: RecordLike) -> "HatOptions":
        """Reads a YAML file's keys or a checkpoint's arguments, which also hold a recipe."""
        settings = {key: v for key, v in underscored(settings).items() if v is not None}
        for key in UNSUPPORTED:
            if settings.get(key):
                flag = key.replace("_", "-")
                raise InputError(f"the model has {flag}, which eHAT does not support")
        if settings.get("relu_dropout") and not settings.get("activation_dropout"):
            settings["activation_dropout"] = settings["relu_dropout"]
        settings = ARCHITECTURES.get(str(settings.get("arch")), {}) | settings
        return cls.of(settings)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, default in _BASE.items():
            object.__setattr__(self, name, getattr(self, name) or default)
        for size in "embed_dim", "ffn_embed_dim":
            value = getattr(self, f"decoder_{size}") or getattr(self, f"encoder_{size}")
            object.__setattr__(self, f"decoder_{size}", value)
