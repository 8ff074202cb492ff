"""Flags that take dashes or underscores, or come from a YAML file."""

import argparse
import os
from argparse import Action, ArgumentParser, Namespace
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import fields
from itertools import pairwise
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

from ..errors import InputError, notify
from ..loading.options import RunOptions
from ..loading.outputs import check_output
from ..models.decoding.settings import GenerationSettings
from ..settings import Settings, is_list, value_type
from ..spaces import hat_format
from ..storage.files import read_settings
from ..types import Record

Kind = TypeVar("Kind", bound=Settings)
Flags: TypeAlias = argparse._ActionsContainer  # a parser, or one of its groups

LANGUAGE_FLAGS = ("data_dir", "source_lang", "target_lang", "prefix")  # a vocabulary may lie there
_PROMPT_FLAGS = ("query_prompt", "document_prompt", "prompt_name")
_TEXT_FLAGS = ("text_columns", "labels", "assin_target", "doc_stride")
_LABEL_FLAGS = ("label_column", "label_columns", "skip_labels")
_TARGET_FLAGS = ("mlm_probability", "source_model", "candidates")
INPUT_FLAGS = (*LANGUAGE_FLAGS, *_TEXT_FLAGS, *_PROMPT_FLAGS)
SCORING_FLAGS = (*INPUT_FLAGS, "validation_file", "split", *_LABEL_FLAGS, *_TARGET_FLAGS)
DEVICE_FLAGS = ("per_gpu_eval_batch_size", "mixed_precision", "cpu")
_MODEL_PATHS = ("run", "subnet", "space", "tokenizer_name", "source_model")
_DATA_PATHS = ("input", "validation_file")

# HAT's names for flags of any command. Those that need more than renaming are in `hat_flags`.
_ALIASES = {
    "data": "data_dir",
    "beam": "num_beams",
    "lenpen": "length_penalty",
    "lat_dataset_path": "output",
    "lat_dataset_size": "samples",
    "latiter": "repeats",
    "latcpu": "cpu",
    "evo_configs": "config",
    "latency_constraint": "latency_ms",
}
_LISTS_AS_TEXT = ("adam_betas", "lr", "update_freq")  # HAT's, which `hat_flags` takes apart
_BOOLEANS = ("0", "1", "false", "true")


def add_flag(parser: Flags, name: str, default: object, help: str, **options: Any) -> Action:
    """Adds `--name`, whose type follows from its default."""
    if isinstance(default, bool) or options.get("type") is bool:
        options |= {"type": boolean, "nargs": "?", "const": True, "metavar": "0|1"}
    elif isinstance(default, tuple):
        options["nargs"] = "*"
    elif default is not None:
        options["type"] = type(default)
    if "choices" not in options:
        options.setdefault("metavar", "N" if options.get("type") in (int, float) else "NAME")
    if default is not None and default != ():
        help += f" (default: {default})"
    return parser.add_argument(f"--{name}", default=default, help=help, **options)


def add_settings(
    parser: Flags,
    settings: type[Settings],
    leave_out: Collection[str] = (),
    only: Collection[str] = (),
    chosen_later: Collection[str] = (),
) -> None:
    """Adds a flag for each field of a dataclass. Those `chosen_later` show no fixed default."""
    for spec in fields(settings):
        if spec.name not in leave_out and (not only or spec.name in only):
            options = {"type": value_type(spec)}
            # For a list, argparse would hold the empty default against the choices.
            if spec.metadata["choices"] and not is_list(spec):
                options["choices"] = spec.metadata["choices"]
            action = add_flag(parser, spec.name, spec.default, spec.metadata["help"], **options)
            if spec.name in chosen_later:
                action.help = f"{spec.metadata['help']} (default: by the model and the data)"


def add_common_flags(parser: Flags) -> None:
    parser.add_argument(
        *("--config", "--configs", "--sub_configs"),
        action="append",
        metavar="FILE",
        help="a YAML file of flags, ours or HAT's; later files and the command line override it",
    )
    backends = "auto, torch, cpu, triton, cuda or library"
    add_flag(parser, "backend", None, f"{backends}, instead of EHAT_BACKEND")


def add_run_flags(parser: Flags, *names: str, one_subnet: bool = True) -> None:
    """Adds RUN, and those of `RunOptions` that the command `names`. The run supplies the others."""
    help = "a run, whose best/ is used, or a saved model"
    parser.add_argument("run", metavar="RUN", nargs=None if one_subnet else "?", help=help)
    if one_subnet:
        add_flag(parser, "subnet", "largest", "a subnet file, or largest or smallest")
    add_common_flags(parser)
    always = "task", "space", "tokenizer_name", "max_seq_length"
    known = parser.add_argument_group("what a run already knows")
    add_settings(known, RunOptions, only=[*always, *names], chosen_later=["max_seq_length"])


def add_decoding_flags(parser: Flags) -> None:
    group = parser.add_argument_group("decoding")
    add_flag(group, "num_beams", None, "1 is greedy; by default 5 to translate, else 1", type=int)
    add_settings(group, GenerationSettings, leave_out=["num_beams", "num_return_sequences"])


def values_of(args: Namespace, names: Iterable[str]) -> Record:
    return {name: getattr(args, name) for name in names}


def options_from(args: Namespace, kind: type[Kind], **overrides: object) -> Kind:
    """Builds options from only the flags that were given, so that a run can supply the others."""
    return kind.of(values_of(args, args.given) | overrides, whole=False)


def check_output_flag(args: Namespace, also: Iterable[Path] = ()) -> None:
    named = (getattr(args, flag, None) for flag in (*_MODEL_PATHS, *_DATA_PATHS))
    check_output(args.output, [*named, *(args.config or ()), *also])


def print_warnings(warnings: Iterable[str]) -> None:
    for warning in warnings:
        notify(f"warning: {warning}")


@contextmanager
def chosen_backend(args: Namespace) -> Iterator[None]:
    """Applies `--backend`, and turns its errors and a lack of memory into an `InputError`."""
    import torch
    import transformers

    import ehat_kernels as ek

    transformers.logging.disable_progress_bar()
    try:
        with ek.use_backend(args.backend) if args.backend else nullcontext():
            yield
    except ek.BackendError as error:
        raise InputError(str(error)) from error
    except (MemoryError, RuntimeError) as error:
        # torch's allocator for the CPU has no exception of its own.
        kinds = MemoryError, torch.OutOfMemoryError
        if not isinstance(error, kinds) and "can't allocate memory" not in str(error):
            raise
        raise InputError("out of memory; try a smaller batch, length or model") from error


def boolean(text: str) -> bool:
    return bool(_BOOLEANS.index(text.lower()) % 2)


def parse(
    parser: ArgumentParser, commands: Mapping[str, ArgumentParser], argv: Sequence[str]
) -> Namespace:
    """Parses a command line whose own flags override those of its `--config` files. `typed` names
    the flags of the command line, and `given` those of the files too."""
    command, *typed = argv or ["--help"]
    subparser = commands.get(command, parser)
    flags = {action.dest for action in subparser._actions}
    typed = list(_with_switches_closed([_underscored(word, flags) for word in typed], subparser))
    args, from_files = parser.parse_args([command, *typed]), list[str]()
    for file in getattr(args, "config", None) or ():
        # The flag after them ends a list, which would otherwise swallow a positional argument.
        from_files += [*_arguments_in_file(file, args), f"--config={file}"]
    args = parser.parse_args([command, *from_files, *typed])
    args.typed = _flags_in(typed) & vars(args).keys()
    args.given = _flags_in(from_files + typed) & vars(args).keys()
    return args


def _flags_in(words: Iterable[str]) -> set[str]:
    return {word[2:].partition("=")[0] for word in words if word.startswith("--")}


def _with_switches_closed(words: list[str], parser: ArgumentParser) -> Iterator[str]:
    """Gives each bare switch its value, or `--onnx runs/mrpc` would take the run for 0 or 1."""
    for word, following in pairwise([*words, ""]):
        is_switch = word.startswith("--") and isinstance(parser.get_default(word[2:]), bool)
        yield f"{word}=1" if is_switch and following.lower() not in _BOOLEANS else word


def _arguments_in_file(file: str, args: Namespace) -> Iterator[str]:
    settings = read_settings(file)
    for key, value in settings.items():
        name = _canonical_name(str(key), vars(args))
        if name not in args or name in ("command", "config", "run"):
            if not hat_format.has_keys(settings, hat_format.FILE_KEYS):
                raise InputError(f"{file} has the key {key!r}, which is not a flag of the command")
            notify(f"{file}: the key {key} has no meaning here")
            continue
        if name in _LISTS_AS_TEXT:
            value = str(value)
        takes_list = isinstance(getattr(args, name), list | tuple)
        items = value if takes_list and isinstance(value, list) else [value]
        if any(isinstance(item, list | dict) for item in items):
            raise InputError(f"{file}: {key} cannot take this {type(value).__name__}")
        if takes_list and any(isinstance(item, bool) or item is None for item in items):
            raise InputError(f"{file}: put the words of {key} in quotes")
        if name == "resume" and isinstance(value, bool):
            yield from ["--resume"] if value else []
        elif value is False and not isinstance(getattr(args, name), bool):
            yield f"--{name}=no"  # YAML reads the word as a boolean
        elif value is not None:
            words = [os.path.expanduser(str(item)) for item in items]  # noqa: PTH111
            yield from [f"--{name}", *words] if takes_list else [f"--{name}={words[0]}"]


def _underscored(word: str, flags: Collection[str]) -> str:
    name, equals, value = word.partition("=")
    return f"--{_canonical_name(name[2:], flags)}{equals}{value}" if word.startswith("--") else word


def _canonical_name(name: str, flags: Collection[str]) -> str:
    name = name.replace("-", "_")
    return name if name in flags else _ALIASES.get(name, name)
