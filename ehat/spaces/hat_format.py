"""Subnets and spaces as HAT's YAML files and checkpoints spell them."""

from collections.abc import Collection, Mapping

from ..errors import SubnetError
from ..storage.files import check_keys
from ..types import Record, RecordLike
from .architecture import whole_number, whole_numbers
from .translation import DECODER_LISTS, ENCODER_LISTS, TranslationSubnet

_LISTS = {
    "encoder_self_attention_heads": "encoder_heads",
    "encoder_ffn_embed_dim": "encoder_ffn_sizes",
    "decoder_self_attention_heads": "decoder_heads",
    "decoder_ffn_embed_dim": "decoder_ffn_sizes",
    "decoder_ende_attention_heads": "cross_heads",
    "decoder_arbitrary_ende_attn": "attended_layers",
}
SUBNET_KEYS = {f"{key}_all_subtransformer": name for key, name in _LISTS.items()}
SPACE_KEYS = {f"{key}_choice": name for key, name in _LISTS.items()}
for _side in "encoder", "decoder":
    SUBNET_KEYS[f"{_side}_embed_dim_subtransformer"] = f"{_side}_width"
    SUBNET_KEYS[f"{_side}_layer_num_subtransformer"] = f"{_side}_layers"
    SPACE_KEYS[f"{_side}_embed_choice"] = f"{_side}_widths"
    SPACE_KEYS[f"{_side}_layer_num_choice"] = f"{_side}_layers"

# These show a file to be one of HAT's.
FILE_KEYS = {"arch", "evo_iter", "feature_norm", "lat_dataset_path", *SPACE_KEYS, *SUBNET_KEYS}
_ATTENDED = {-1: 1, 1: 2, 2: 3}


def underscored(settings: RecordLike) -> Record:
    return {str(key).replace("-", "_"): value for key, value in settings.items()}


def has_keys(settings: RecordLike, keys: Collection[str]) -> bool:
    return any(key in keys for key in underscored(settings))


def space_arguments(settings: RecordLike, source: str) -> Record:
    """`TranslationSpace`'s keywords, from a supertransformer's file, which also holds a recipe."""
    return _renamed(underscored(settings), SPACE_KEYS, source)


def subnet_arguments(settings: RecordLike, source: str) -> Record:
    """`TranslationSubnet`'s keywords. HAT's search writes lists as long as the supernet, of which
    only the first entries count."""
    check_keys(settings := underscored(settings), source, known=SUBNET_KEYS)
    sizes = _renamed(settings, SUBNET_KEYS, source)
    try:
        for side, names in ("encoder", ENCODER_LISTS), ("decoder", DECODER_LISTS):
            depth = whole_number(f"the {side}'s layer count", sizes.pop(f"{side}_layers"))
            for name in names:
                sizes[name] = whole_numbers(name, sizes[name])[:depth]
                if len(sizes[name]) < depth:
                    raise SubnetError(f"{name} has {len(sizes[name])} entries for {depth} layers")
    except SubnetError as error:
        raise SubnetError(f"{source}: {error}") from None
    return sizes


def subnet_settings(subnet: TranslationSubnet) -> Record:
    """The keys and values of a subtransformer's file."""
    codes, sizes = {count: code for code, count in _ATTENDED.items()}, subnet.to_dict()
    sizes["attended_layers"] = [codes[count] for count in subnet.attended_layers]
    sizes |= {f"{side}_layers": len(sizes[f"{side}_heads"]) for side in ("encoder", "decoder")}
    return {key.replace("_", "-"): sizes[name] for key, name in SUBNET_KEYS.items()}


def _renamed(settings: Record, keys: Mapping[str, str], source: str) -> Record:
    for key in keys:
        if key not in settings:
            raise SubnetError(f"{source} lacks the key {key.replace('_', '-')!r}")
    sizes = {name: settings[key] for key, name in keys.items()}
    codes = sizes["attended_layers"]
    if not isinstance(codes, list | tuple) or not all(code in [*_ATTENDED] for code in codes):
        raise SubnetError(f"{source}: arbitrary-ende-attn takes a list of -1, 1 and 2, not {codes}")
    return sizes | {"attended_layers": [_ATTENDED[code] for code in codes]}
