"""Reads and checks a model's config, before anything of the sizes that it states is allocated."""

from collections.abc import Mapping, Sequence
from typing import Any

from transformers import AutoConfig, PreTrainedConfig

from .. import limits
from ..errors import InputError
from ..files import PathLike

HUB_KEYWORDS = ("cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token")
_OWN_CODE = ("modeling_subnet.", "modeling_hat.")
_LARGEST = {
    **dict.fromkeys(("hidden_size", "n_embd", "type_vocab_size"), limits.MAX_WIDTH),
    # One more than the width marks an extracted subnet.
    **dict.fromkeys(("num_attention_heads", "n_head", "num_heads"), limits.MAX_WIDTH + 1),
    **dict.fromkeys(("num_hidden_layers", "n_layer", "num_layers"), limits.MAX_LAYERS),
    **dict.fromkeys(("intermediate_size", "n_inner"), limits.MAX_FFN_SIZE),
    **dict.fromkeys(("max_position_embeddings", "n_positions"), limits.MAX_POSITIONS),
    **dict.fromkeys(("vocab_size", "source_vocab_size"), limits.MAX_WORDS),
    "num_labels": limits.MAX_CLASSES,
}


def read_config(name: PathLike, **keywords: Any) -> Any:
    """`AutoConfig.from_pretrained`, which would build a name for each of any number of labels."""
    stated, _ = PreTrainedConfig.get_config_dict(name, **hub_keywords(keywords))
    check_sizes(stated | keywords)
    _check_is_stock(stated)
    return AutoConfig.from_pretrained(name, **keywords)


def _check_is_stock(stated: Mapping[str, Any]) -> None:
    for key in "quantization_config", "pruned_heads":
        if stated.get(key):
            raise InputError(f"the model has {key}, which eHAT does not support")
    for loader, code in (stated.get("auto_map") or {}).items():
        if loader != "AutoTokenizer" and not str(code).startswith(_OWN_CODE):
            raise InputError(
                f"the model's auto_map names code of its own, {code}, which eHAT lacks"
            )


def hub_keywords(keywords: Mapping[str, Any]) -> dict[str, Any]:
    return {key: keywords[key] for key in HUB_KEYWORDS if key in keywords}


def check_sizes(settings: Mapping[str, Any]) -> None:
    for key, most in _LARGEST.items():
        value = settings.get(key)
        if value is not None and not (hasattr(value, "__index__") and 1 <= value <= most):
            raise InputError(f"the model's {key} is {value!r}, but eHAT takes 1 to {most:,}")


def check_parameter_count(count: int) -> None:
    if count > limits.MAX_PARAMETERS:
        raise InputError(
            f"the model has {count:,} parameters, but the limit is {limits.MAX_PARAMETERS:,}"
        )


def check_supported(config: Any, **supported: Sequence[Any]) -> None:
    for key, values in supported.items():
        if getattr(config, key, values[0]) not in values:
            raise InputError(f"the model's {key} is {getattr(config, key)!r}, not one of {values}")
