"""Reads and checks a model's config, before anything of the sizes that it states is allocated."""

from collections.abc import Sequence
from typing import Any

from transformers import PreTrainedConfig
from transformers.models.auto import CONFIG_MAPPING, AutoConfig

from ... import limits
from ...errors import InputError
from ...storage.files import PathLike
from ...types import Config, Record, RecordLike
from ..families import FAMILIES, SEQ2SEQ_MODELS, TWO_STACKS

HUB_KEYWORDS = ("cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token")
_EXPORTED_CODE = ("modeling_subnet.", "modeling_hat.")
_LARGEST = {
    **dict.fromkeys(("hidden_size", "n_embed", "type_vocab_size"), limits.MAX_WIDTH),
    "num_attention_heads": limits.MAX_WIDTH + 1,  # one more than the width marks an export
    "num_hidden_layers": limits.MAX_LAYERS,
    **dict.fromkeys(("max_position_embeddings", "seq_length"), limits.MAX_POSITIONS),
    **dict.fromkeys(("vocab_size", "source_vocab_size"), limits.MAX_VOCAB_SIZE),
    "num_labels": limits.MAX_CLASSES,
}


def read_config(name: PathLike, **keywords: Any) -> Any:
    """`AutoConfig.from_pretrained`, checked first: it would name each of any number of labels."""
    stated, _ = PreTrainedConfig.get_config_dict(name, **hub_keywords(keywords))
    check_sizes(stated | keywords, stated.get("model_type"))
    _check_is_stock(stated, name)
    return AutoConfig.from_pretrained(name, **keywords)


def _check_is_stock(stated: RecordLike, name: PathLike) -> None:
    if (kind := stated.get("model_type")) and kind not in FAMILIES | TWO_STACKS:
        raise InputError(
            f"the model type is {kind!r}, which eHAT lacks, so it cannot take {name}. Its "
            f"families are {', '.join([*FAMILIES, *SEQ2SEQ_MODELS])}"
        )
    for key in "quantization_config", "pruned_heads":
        if stated.get(key):
            raise InputError(f"the model has {key}, which eHAT does not support")
    for loader, code in (stated.get("auto_map") or {}).items():
        if loader != "AutoTokenizer" and not str(code).startswith(_EXPORTED_CODE):
            raise InputError(
                f"the model's auto_map names code of its own, {code}, which eHAT lacks"
            )


def hub_keywords(keywords: RecordLike) -> Record:
    return {key: keywords[key] for key in HUB_KEYWORDS if key in keywords}


def check_sizes(settings: RecordLike, model_type: object) -> None:
    largest = dict(_LARGEST)
    if family := FAMILIES.get(str(model_type)):
        aliases = CONFIG_MAPPING[model_type].attribute_map
        largest |= {aliases.get(key, key): most for key, most in _LARGEST.items()}
        largest |= {family.ffn_size: limits.MAX_FFN_SIZE} if family.ffn_size else {}
        largest |= {family.embedding_size: limits.MAX_WIDTH} if family.embedding_size else {}
        if "types" not in family.backbone:  # of which DeBERTa states 0
            del largest["type_vocab_size"]
        if family.rotary:  # which needs no table
            del largest["max_position_embeddings"]
            largest |= dict.fromkeys(("head_dim", "num_key_value_heads"), limits.MAX_WIDTH)
    for keys in TWO_STACKS[str(model_type)].keys.values() if model_type in SEQ2SEQ_MODELS else ():
        largest |= {keys.depth: limits.MAX_LAYERS, keys.ffn_size: limits.MAX_FFN_SIZE}
        widths = keys.width, keys.heads, "d_kv", "relative_attention_num_buckets"
        largest |= dict.fromkeys(widths, limits.MAX_WIDTH)
        largest["relative_attention_max_distance"] = limits.MAX_POSITIONS
    for key, most in largest.items():
        value = settings.get(key)
        if value is not None and not (hasattr(value, "__index__") and 1 <= value <= most):
            raise InputError(f"the model's {key} is {value!r}, but eHAT takes 1 to {most:,}")


def check_parameter_count(count: int) -> None:
    if count > limits.MAX_PARAMETERS:
        raise InputError(
            f"the model has {count:,} parameters, but the limit is {limits.MAX_PARAMETERS:,}"
        )


def check_supported(config: Config, **supported: Sequence[object]) -> None:
    for key, values in supported.items():
        if getattr(config, key, values[0]) not in values:
            raise InputError(f"the model's {key} is {getattr(config, key)!r}, not one of {values}")
