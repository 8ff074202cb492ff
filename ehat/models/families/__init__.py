"""The families by model type: those with one stack of layers, and those with two."""

from importlib import import_module

from ..family import Family
from ..hat import family as hat
from ..two_stacks import bart, marian, t5

_FILES = ["bert", "roberta", "distilbert", "mpnet", "gpt2", "gpt_neo", "bloom"]
_FILES += ["llama", "mistral", "qwen2", "qwen3", "modernbert", "electra", "camembert"]
_FILES += ["deberta", "gemma3", "phi3", "vit", "dinov2"]
_TABLES: list[Family] = [import_module(f".{name}", __name__).FAMILY for name in _FILES]
FAMILIES = {name: family for family in _TABLES for name in family.model_types}
IMAGE_MODELS = [name for name, family in FAMILIES.items() if family.reads_images]
TEXT_MODELS = [name for name in FAMILIES if name not in IMAGE_MODELS]
ENCODERS = [name for name in TEXT_MODELS if not FAMILIES[name].is_causal]
DECODERS = [name for name, family in FAMILIES.items() if family.is_causal]
# Those for which transformers has heads of the usual kind on every token.
WITH_TOKEN_TASKS = [name for name in TEXT_MODELS if FAMILIES[name].supports_token_tasks]

TWO_STACKS = {x.model_type: x for x in (t5.FAMILY, bart.FAMILY, marian.FAMILY, hat.FAMILY)}
# Those that transformers has too, and whose heads a subnet keeps whole.
SEQ2SEQ_MODELS = [name for name, family in TWO_STACKS.items() if not family.regrouped_width]
