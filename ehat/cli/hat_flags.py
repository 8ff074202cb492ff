"""HAT's flags and YAML keys, and what they mean here."""

import argparse
import re
from collections.abc import Callable, Iterable
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING

from ..data.options import DataOptions
from ..errors import InputError, notify
from ..models.hat.options import UNSUPPORTED, HatOptions
from ..spaces import Space
from ..spaces.hat_format import FILE_KEYS, SPACE_KEYS, SUBNET_KEYS
from ..spaces.search_space import parse_space
from ..types import Record
from .flags import Flags, add_flag, add_settings, options_from, values_of

if TYPE_CHECKING:
    from ..models.supernet import Supernet


def _single(text: str) -> str:
    """Unwraps a list of one value. fairseq allows a list with a value for each epoch."""
    if "," in (value := text.strip("[] ")):
        raise ValueError("it must be one value for the whole run")
    return value


def _renamed(name: str, kind: Callable[[str], object]) -> Callable[[str], Record]:
    return lambda text: {name: kind(text)}


def _only(*allowed: str) -> Callable[[str], Record]:
    def check(text: str) -> Record:
        if text not in allowed:
            raise ValueError(f"eHAT has only {' and '.join(allowed)}")
        return {}

    return check


def _betas(text: str) -> Record:
    first, second = map(float, re.split(r"\s*,\s*", text.strip("()[] ")))
    return {"adam_beta1": first, "adam_beta2": second}


# For each of HAT's flags, a function from its text to the values of eHAT's flags.
_MEANINGS: dict[str, Callable[[str], Record]] = {
    "save_dir": _renamed("output_dir", str),
    "max_sentences": lambda text: {"per_gpu_train_batch_size": int(text), "max_tokens": 0},
    "update_freq": _renamed("gradient_accumulation_steps", lambda text: int(_single(text))),
    "max_epoch": lambda text: {"num_epochs": float(text)} if float(text) else {},
    "max_update": _renamed("max_steps", int),
    "warmup_updates": _renamed("warmup_steps", int),
    "lr_scheduler": _renamed("lr_scheduler_type", lambda text: text.replace("fixed", "constant")),
    "min_lr": _renamed("stop_min_lr", lambda text: max(float(text), 0)),
    "clip_norm": _renamed("max_grad_norm", float),
    "adam_betas": _betas,
    "adam_eps": _renamed("adam_epsilon", float),
    "relu_dropout": _renamed("activation_dropout", float),
    "keep_last_epochs": _renamed("save_total_limit", lambda text: max(int(text), 0)),
    "validate_interval": _renamed("eval_epochs", int),
    "save_interval_updates": _renamed("save_steps", int),
    "log_interval": _renamed("logging_steps", int),
    "optimizer": _only("adam"),
    "criterion": lambda text: (
        {"label_smoothing": 0.0}
        if text == "cross_entropy"
        else _only("label_smoothed_cross_entropy", "cross_entropy")(text)
    ),
}
_RATES = ("lr", "max_lr")  # whose meaning depends on the schedule
ARCHITECTURE = {*(spec.name for spec in fields(HatOptions)), *SPACE_KEYS, *UNSUPPORTED}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    note = "HAT's other flags work too: its *-choice lists, --max-update, --lr and so on"
    group = parser.add_argument_group("translation", note)
    add_model_flags(group)
    add_flag(group, "train_subtransformer", False, "train only the subnet of --sub_configs")
    for name in *_MEANINGS, *_RATES:
        group.add_argument(f"--{name}", help=argparse.SUPPRESS)
    add_size_flags(group, SUBNET_KEYS)


def add_model_flags(group: Flags) -> None:
    add_settings(group, HatOptions)
    for name in UNSUPPORTED:
        group.add_argument(f"--{name}", nargs="?", const=True, type=_is_on, help=argparse.SUPPRESS)
    add_size_flags(group, SPACE_KEYS)


def add_size_flags(group: Flags, names: Iterable[str]) -> None:
    for name in names:
        is_list = name.endswith(("_choice", "_all_subtransformer"))
        options: Record = {"nargs": "+", "default": ()} if is_list else {}
        group.add_argument(f"--{name}", type=int, help=argparse.SUPPRESS, **options)


def _is_on(text: str) -> bool:
    return text.lower() not in ("0", "false", "no")


def translate(args: argparse.Namespace) -> None:
    """Sets eHAT's flags from HAT's. The command line overrides a file, under either name."""
    if args.given & FILE_KEYS and "task" not in args.given:
        args.task = "translation"
    names = [name for name in (*_MEANINGS, *_RATES) if name in args.given]
    for name in sorted(names, key=lambda name: name in _RATES):
        text = getattr(args, name)
        try:
            meaning = _rate(args, name) if name in _RATES else _MEANINGS[name](text)
        except ValueError as error:
            raise InputError(f"{name.replace('_', '-')} is {text}: {error}") from None
        for key, value in meaning.items():
            if name in args.typed or key not in args.typed:
                setattr(args, key, value)
                args.given.add(key)
    if args.typed & {"num_epochs", "max_epoch"} and not args.typed & {"max_steps", "max_update"}:
        args.max_steps = 0  # a file's count of updates would override the epochs
    if "per_gpu_train_batch_size" in args.typed and "max_tokens" not in args.typed:
        args.max_tokens, args.given = 0, args.given | {"max_tokens"}


def _rate(args: argparse.Namespace, name: str) -> Record:
    rate, is_cosine = float(_single(getattr(args, name))), args.lr_scheduler_type == "cosine"
    if name == "lr":
        return {"final_learning_rate" if is_cosine and args.max_lr else "learning_rate": rate}
    if not is_cosine:
        notify("max-lr has no effect, since the schedule is not cosine")
    return {"learning_rate": rate} if is_cosine else {}


def architecture(args: argparse.Namespace) -> Record:
    """The flags that were given for the model's shape, its dropout and its space."""
    values = values_of(args, sorted(ARCHITECTURE & args.given))
    if values and args.task != "translation":
        raise InputError(f"--{min(values)} is only for the task translation")
    return values


def space(args: argparse.Namespace) -> str | Space | None:
    choices = {key: getattr(args, key) for key in SPACE_KEYS if key in args.given}
    return parse_space(choices, "the settings") if choices else args.space


def new_model(args: argparse.Namespace) -> "Supernet":
    """Builds the model that the flags describe, for `--vocab_size` or the data's vocabulary."""
    from ..data.readers.parallel_files import find_sides
    from ..models.hat.config import hat_config
    from ..models.heads.translation import SupernetForTranslation

    args.task, options = args.task or "translation", options_from(args, DataOptions)
    if not (shape := architecture(args)):
        raise InputError("name a run or a model, or give one of HAT's files as --configs")
    target = source = args.vocab_size
    if target is None:
        if not options.shards or not any(Path(options.shards[0]).glob("*.idx")):
            raise InputError(
                "the latency depends on the vocabulary: give --vocab_size, or binarised data"
            )
        source, target = map(len, find_sides(options, "*")[0].dictionaries())
    return SupernetForTranslation(hat_config(shape, target, source, "the settings"))
