"""A checkpoint's `generation_config.json`. Each entry is followed, harmless, or refused."""

from contextlib import suppress
from dataclasses import fields

from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel

from ...errors import InputError
from ...storage.files import PathLike
from ...types import Record, RecordLike
from .settings import GenerationSettings
from .token_rules import TokenRules

_SAMPLING = {"temperature": 1.0, "top_k": 50, "top_p": 1.0}  # with transformers' defaults
FOLLOWED = {*(spec.name for spec in fields(GenerationSettings)), "eos_token_id", "pad_token_id"}
FOLLOWED |= {"max_length", *(spec.name for spec in fields(TokenRules))}
# They change how fast a text comes, or what is returned beside it.
_HARMLESS = {
    *("transformers_version", "bos_token_id", "decoder_start_token_id", "return_dict_in_generate"),
    *("use_cache", "cache_implementation", "cache_config", "max_cache_len", "prefill_chunk_size"),
    *("compile_config", "disable_compile", "low_memory", "remove_invalid_values"),
    *("output_attentions", "output_hidden_states", "output_scores", "output_logits"),
    *("num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold"),
    *("assistant_lookbehind", "target_lookbehind"),
}
_OFF_AT_ONE = {"encoder_repetition_penalty", "typical_p", "num_beam_groups"}


def read_generation_config(
    name: PathLike, hub: RecordLike, implied: GenerationConfig | None = None
) -> GenerationConfig | None:
    """The checkpoint's generation config, if any. Old ones keep it in `config.json`, where it lies
    over what the config's class has `implied`."""
    with suppress(OSError):
        return GenerationConfig.from_pretrained(name, **hub)
    stated, _ = PreTrainedConfig.get_config_dict(name, **hub)
    known = vars(GenerationConfig()).keys() - _HARMLESS - {"eos_token_id", "pad_token_id"}
    old = {key: v for key, v in stated.items() if key in known and v is not None}
    return GenerationConfig(**(implied.to_diff_dict() if implied else {}) | old) if old else implied


def with_defaults(
    keywords: RecordLike, config: GenerationConfig | None, stops_early: bool = True
) -> Record:
    """The keywords of `generate`, and for those not given what the config says."""
    stated = {} if config is None else vars(config)
    known = vars(GenerationConfig()).keys() - _HARMLESS if stated else set()
    stored = {k: v for k, v in stated.items() if k in known and k[0] != "_" and v is not None}
    for key, value in stored.items():
        if key not in FOLLOWED and (value != 1 if key in _OFF_AT_ONE else value):
            raise InputError(
                f"the model's generation config has {key}={value!r}, which eHAT does not support; "
                f"remove it from generation_config.json to decode without"
            )
    if keywords.get("num_beams", 1) > 1:
        stored.pop("do_sample", None)
    if "num_beams" in keywords or keywords.get("do_sample"):
        stored.pop("num_beams", None)
    stored.setdefault("early_stopping", stops_early and stored.get("num_beams", 1) == 1)
    if stored.get("do_sample") and keywords.get("do_sample", True):
        stored = _SAMPLING | stored
    elif not keywords.get("do_sample"):
        stored = {key: value for key, value in stored.items() if key not in _SAMPLING}
    settings = {key: value for key, value in stored.items() if key in FOLLOWED} | dict(keywords)
    if settings.get("max_new_tokens"):
        settings.pop("max_length", None)
    if "min_new_tokens" in settings:
        settings.pop("min_length", None)
    return settings


def end_tokens(model: PreTrainedModel) -> list[int]:
    """The ids at which generation stops."""
    stated = getattr(model.generation_config, "eos_token_id", None)
    stated = model.config.eos_token_id if stated is None else stated
    return [] if stated is None else stated if isinstance(stated, list) else [stated]
