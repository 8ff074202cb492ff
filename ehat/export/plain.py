"""The class that holds an extracted subnet without eHAT: a stock one, or a modelling file's."""

import copy
from pathlib import Path
from typing import Any, NamedTuple

import transformers

from ..models.causal_lm import SupernetForCausalLM
from ..models.classification import (
    SupernetForClassificationAndRegression,
    SupernetForSequenceClassification,
)
from ..models.masked_lm import SupernetForMaskedLM
from ..models.question_answering import SupernetForQuestionAnswering
from ..models.stack import DECODERS
from ..models.supernet import Supernet
from ..models.translation import SupernetForTranslation
from . import modeling_hat, modeling_subnet

_HEADS = {
    SupernetForSequenceClassification: ("SequenceClassification", "SEQUENCE_CLASSIFICATION"),
    SupernetForQuestionAnswering: ("QuestionAnswering", "QUESTION_ANSWERING"),
    SupernetForMaskedLM: ("MaskedLM", "MASKED_LM"),
    SupernetForCausalLM: ("CausalLM", "CAUSAL_LM"),
}


class Plain(NamedTuple):
    kind: Any
    config: Any
    loader: str  # the name of transformers' Auto class
    files: dict[str, str]  # the modelling file, if one is needed

    def holding(self, subnet_model: Supernet) -> Any:
        weights = dict(subnet_model.state_dict())
        config = copy.deepcopy(self.config)
        model = self.kind.from_pretrained(None, config=config, state_dict=weights)
        return model.to(subnet_model.device, subnet_model.dtype)


def plain_twin(subnet_model: Supernet) -> Plain:
    config = copy.deepcopy(subnet_model.config)
    vars(config).pop("auto_map", None)
    config._attn_implementation = None  # each plain class picks its own
    config.dtype = subnet_model.dtype
    if isinstance(subnet_model, SupernetForTranslation):
        config = modeling_hat.HatConfig(**config.to_dict())
        config.auto_map = {"AutoConfig": "modeling_hat.HatConfig"}
        return _remote(modeling_hat.HatForTranslation, config, "Seq2SeqLM", modeling_hat)

    head, table = next(names for kind, names in _HEADS.items() if isinstance(subnet_model, kind))
    stock = getattr(transformers, f"MODEL_FOR_{table}_MAPPING")[type(config)]
    needs = {
        modeling_subnet.PooledByMask: head == "SequenceClassification"
        and config.model_type in DECODERS,
        modeling_subnet.WithValue: isinstance(subnet_model, SupernetForClassificationAndRegression),
        modeling_subnet.Reshaped: hasattr(config, "ehat_shape"),
    }
    if not (parts := [part for part, is_needed in needs.items() if is_needed]):
        config.architectures = [stock.__name__]
        return Plain(stock, config, f"AutoModelFor{head}", {})
    # It keeps the stock name, by which pipelines know what it can do.
    name, bases = stock.__name__, ", ".join(part.__name__ for part in parts)
    kind = type(name, (*parts, stock), {"__module__": modeling_subnet.__name__})
    definition = f"\n\nclass {name}({bases}, transformers.{stock.__name__}):\n    pass\n"
    config.auto_map = {}
    return _remote(kind, config, head, modeling_subnet, definition)


def _remote(kind: Any, config: Any, head: str, module: Any, definition: str = "") -> Plain:
    file, loader = Path(module.__file__), f"AutoModelFor{head}"
    config.architectures = [kind.__name__]
    config.auto_map[loader] = f"{file.stem}.{kind.__name__}"
    return Plain(kind, config, loader, {file.name: file.read_text("utf-8") + definition})
