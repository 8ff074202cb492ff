"""What users rely on: the public signatures and flags, and what stored files hold."""

import inspect
import re

import torch

import ehat
import ehat_kernels
from ehat.cli import build_parsers

from .runs import ROOT

STORED = ROOT / "tests/stored"
API_PAGE = (ROOT / "docs/api.md").read_text()
MODELS = {
    "text/best": ehat.SupernetForSequenceClassification,
    "export": ehat.SupernetForSequenceClassification,
    "clm/best": ehat.SupernetForCausalLM,
    "translation/best": ehat.SupernetForTranslation,
}
_PRIVATE_ARGUMENTS = {"self", "captured", "num_examples"}
_PRIVATE_KEYWORDS = {"capacity"}  # of TrainStep


def arguments_of(member):
    """As Python writes them, with a star before those that are only keywords."""
    if not callable(member) or (inspect.isclass(member) and issubclass(member, Exception)):
        return []
    parameters = inspect.signature(member).parameters.values()
    return [
        "* " * (one.kind == one.KEYWORD_ONLY) + str(one.replace(annotation=one.empty))
        for one in parameters
        if one.name not in _PRIVATE_ARGUMENTS
        and not (one.kind == one.KEYWORD_ONLY and one.name in _PRIVATE_KEYWORDS)
    ]


def signatures():
    found, documented = {}, sorted(set(re.findall(r"`([a-z_]+)`", API_PAGE)))
    for package in ehat, ehat_kernels:
        for name in package.__all__:
            value = getattr(package, name)
            found[f"{package.__name__}.{name}"] = arguments_of(value)
            for member in documented:
                own = getattr(value, member, None)
                home = getattr(getattr(own, "fget", own), "__module__", "")
                if home.startswith("ehat") and home != "ehat.settings":
                    found[f"{package.__name__}.{name}.{member}"] = arguments_of(own)
    return found


def flags():
    return {
        f"ehat {command}": [
            f"{name}={action.default!r}"
            for action in parser._actions
            for name in action.option_strings
            if action.dest != "help"
        ]
        for command, parser in build_parsers()[1].items()
    }


@torch.no_grad()
def logits_of(folder, name):
    model, ids = MODELS[name].from_pretrained(folder / name), torch.tensor([[5, 7, 6, 2]])
    more = {"decoder_input_ids": ids} if model.is_encoder_decoder else {}
    return model(input_ids=ids, **more).logits.flatten()[-8:].tolist()
