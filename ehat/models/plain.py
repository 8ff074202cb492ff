"""The class that holds an extracted subnet without eHAT: a stock one, or a modelling file's."""

import copy
from pathlib import Path
from typing import Any, NamedTuple

import transformers

from ..remote_code import modeling_hat, modeling_subnet
from .heads.causal_lm import SupernetForCausalLM
from .heads.classification import (
    SupernetForClassificationAndRegression,
    SupernetForSequenceClassification,
)
from .heads.masked_lm import SupernetForMaskedLM
from .heads.question_answering import SupernetForQuestionAnswering
from .heads.translation import SupernetForTranslation
from .stack import DECODERS
from .supernet import Supernet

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
    generation_config: Any = None

    def save(self, folder: Path) -> None:
        """All but the weights."""
        self.config.save_pretrained(folder)
        for name, code in self.files.items():
            (folder / name).write_text(code, encoding="utf-8")
        if self.generation_config is not None:  # its own saving refuses settings that loading takes
            self.generation_config.to_json_file(folder / "generation_config.json")

    def holding(self, subnet_model: Supernet) -> Any:
        weights = dict(subnet_model.state_dict())
        config = copy.deepcopy(self.config)
        model = self.kind.from_pretrained(None, config=config, state_dict=weights)
        return model.to(subnet_model.device, subnet_model.dtype)


def pools_by_pad_id(model: Supernet) -> bool:
    """Whether it is a GPT classifier that the stock class runs rightly, also on batches."""
    config, pad = model.config, model.config.pad_token_id
    is_gpts = isinstance(model, SupernetForSequenceClassification) and config.model_type in DECODERS
    has_pad = pad is not None and 0 <= pad < config.vocab_size
    return is_gpts and has_pad and not config.ehat_reads_end_token


def plain_twin(subnet_model: Supernet) -> Plain:
    config = copy.deepcopy(subnet_model.config)
    for key in "auto_map", "custom_pipelines":
        vars(config).pop(key, None)
    config.chunk_size_feed_forward = 0  # it only saves memory, and fails on other lengths
    config._attn_implementation = None  # each plain class picks its own
    config.dtype = subnet_model.dtype
    if isinstance(subnet_model, SupernetForTranslation):
        config = modeling_hat.HatConfig(**config.to_dict())
        if not hasattr(config, "ehat_shape"):  # a supernet, which no other library needs to load
            return Plain(None, config, "", {})
        config.auto_map = {"AutoConfig": "modeling_hat.HatConfig"}
        return _remote(modeling_hat.HatForTranslation, config, "Seq2SeqLM", modeling_hat)

    head, table = next(names for kind, names in _HEADS.items() if isinstance(subnet_model, kind))
    stock = getattr(transformers, f"MODEL_FOR_{table}_MAPPING")[type(config)]
    needs = {
        modeling_subnet.WithValue: isinstance(subnet_model, SupernetForClassificationAndRegression),
        modeling_subnet.PooledByMask: head == "SequenceClassification"
        and config.model_type in DECODERS
        and not pools_by_pad_id(subnet_model),
        modeling_subnet.Reshaped: hasattr(config, "ehat_shape"),
    }
    generation = getattr(subnet_model, "generation_config", None)
    if not (parts := [part for part, is_needed in needs.items() if is_needed]):
        config.architectures = [stock.__name__]
        return Plain(stock, config, f"AutoModelFor{head}", {}, generation)
    # It keeps the stock name, by which pipelines know what it can do.
    name, bases = stock.__name__, ", ".join(part.__name__ for part in parts)
    kind = type(name, (*parts, stock), {"__module__": modeling_subnet.__name__})
    definition = f"\n\nclass {name}({bases}, transformers.{stock.__name__}):\n    pass\n"
    config.auto_map = {}
    if head == "SequenceClassification":
        pipeline = {"impl": "modeling_subnet.TextPipeline", "pt": [f"AutoModelFor{head}"]}
        config.custom_pipelines = {"text-classification": pipeline}
    return _remote(kind, config, head, modeling_subnet, definition)._replace(
        generation_config=generation
    )


def _remote(kind: Any, config: Any, head: str, module: Any, definition: str = "") -> Plain:
    file, loader = Path(module.__file__), f"AutoModelFor{head}"
    config.architectures = [kind.__name__]
    config.auto_map[loader] = f"{file.stem}.{kind.__name__}"
    return Plain(kind, config, loader, {file.name: file.read_text("utf-8") + definition})
