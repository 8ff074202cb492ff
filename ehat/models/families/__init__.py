"""The families with one stack of layers, by model type. HAT's two stacks are in `../hat/`."""

from importlib import import_module

from ..family import Family

_FILES = ["bert", "roberta", "distilbert", "mpnet", "gpt2", "gpt_neo", "bloom"]
_FILES += ["llama", "mistral", "qwen2", "qwen3", "modernbert", "electra", "camembert"]
_TABLES: list[Family] = [import_module(f".{name}", __name__).FAMILY for name in _FILES]
FAMILIES = {name: family for family in _TABLES for name in family.model_types}
ENCODERS = [name for name, family in FAMILIES.items() if not family.is_causal]
DECODERS = [name for name, family in FAMILIES.items() if family.is_causal]
# Those for which transformers has heads of the usual kind on every token.
WITH_TOKEN_TASKS = [name for name, family in FAMILIES.items() if family.supports_token_tasks]
