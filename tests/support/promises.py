"""What users rely on: the documented names with their arguments, and what stored files hold."""

import inspect
import pkgutil
import re

import torch

import ehat
import ehat_kernels
from ehat.cli import build_parsers

from .runs import ROOT

STORED = ROOT / "tests/stored"
API_PAGE = (ROOT / "docs/reference/api.md").read_text()
MODELS = {
    "text/best": ehat.SupernetForSequenceClassification,
    "export": ehat.SupernetForSequenceClassification,
    "clm/best": ehat.SupernetForCausalLM,
    "translation/best": ehat.SupernetForTranslation,
}
_PRIVATE_ARGUMENTS = {"self", "captured", "num_examples"}
_PRIVATE_KEYWORDS = {"capacity", "schedule", "evaluator", "teacher_cache", "started"}


def arguments_of(name):
    """Of a dotted public name, or the flags of a command. A star marks what is only a keyword."""
    if name.startswith("ehat "):
        actions = build_parsers()[1][name.removeprefix("ehat ")]._actions
        return [flag for x in actions for flag in x.option_strings if x.dest != "help"]
    member = pkgutil.resolve_name(name.replace(".", ":", 1))
    if not callable(member) or (inspect.isclass(member) and issubclass(member, Exception)):
        return []
    return [
        f"*{key}" if parameter.kind >= parameter.VAR_POSITIONAL else key
        for key, parameter in inspect.signature(member).parameters.items()
        if key not in _PRIVATE_ARGUMENTS
        and not (parameter.kind == parameter.KEYWORD_ONLY and key in _PRIVATE_KEYWORDS)
    ]


def documented_names():
    """The commands, the public names, and those of their members that the API's page shows."""
    yield from (f"ehat {command}" for command in build_parsers()[1])
    members = sorted(set(re.findall(r"`([a-z_]+)`", API_PAGE)))
    for package in ehat, ehat_kernels:
        for name in package.__all__:
            yield f"{package.__name__}.{name}"
            for member in members:
                attribute = getattr(getattr(package, name), member, None)
                home = getattr(getattr(attribute, "fget", attribute), "__module__", "")
                if home.startswith("ehat") and home != "ehat.settings":
                    yield f"{package.__name__}.{name}.{member}"


@torch.no_grad()
def logits_of(folder, name):
    model, ids = MODELS[name].from_pretrained(folder / name), torch.tensor([[5, 7, 6, 2]])
    more = {"decoder_input_ids": ids} if model.is_encoder_decoder else {}
    return model(input_ids=ids, **more).logits.flatten()[-8:].tolist()
