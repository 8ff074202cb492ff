"""Translate or continue each line of a file or of standard input, with any subnet.

Example: ehat generate runs/translation --input test.de --output test.en
"""

import argparse
import io
import json
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, TextIO, cast

from ..errors import InputError, notify
from ..iteration import batched
from ..loading.options import RunOptions
from ..models.decoding.settings import GenerationSettings
from ..storage.files import replacing
from ..training.config import TrainingConfig
from . import flags
from .flags import add_flag

if TYPE_CHECKING:
    from ..loading.loaded_model import LoadedModel
    from ..models.decoding.generation import GenerativeSupernet

_BATCHES_AT_ONCE = 16  # that are read, so that lines of like length can share one
_LINE_BREAKS = "\n\r\v\f\x1c\x1d\x1e\x85\u2028\u2029"
_ESCAPES = {ord(char): char.encode("unicode_escape").decode() for char in _LINE_BREAKS}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flag(parser, "input", None, "a text file, instead of standard input")
    add_flag(parser, "output", None, "a text file, instead of standard output")
    add_flag(parser, "json", False, "write JSON lines with the input and the output")
    chat = "put each line through the chat template; by default, if a Llama-style model has one"
    add_flag(parser, "chat", None, chat, type=bool)
    add_flag(parser, "seed", 42, "for sampling")
    flags.add_run_flags(parser, *flags.LANGUAGE_FLAGS, *flags.DEVICE_FLAGS)
    flags.add_decoding_flags(parser)


def run(args: argparse.Namespace) -> int:
    flags.check_output_flag(args)
    seed = TrainingConfig(seed=args.seed).seed
    with flags.chosen_backend(args), ExitStack() as files:
        import torch

        from ..loading.loaded_model import LoadedModel

        loaded, out = LoadedModel(args.run, flags.options_from(args, RunOptions)), sys.stdout
        if args.chat is None and loaded.task.is_for_chat(loaded.model, loaded.tokenizer):
            args.chat = True
            notify("each line goes through the chat template; --chat 0 continues it instead")
        loaded.prompts([""], args.chat)  # refuses other tasks before waiting for input
        flags.check_output_flag(args, loaded.data_files)
        torch.manual_seed(seed)
        if args.output:
            draft = files.enter_context(replacing(args.output))
            out = files.enter_context(draft.open("w", encoding="utf-8"))
        refused = _write_results(args, loaded, out)
    return int(refused > 0)


def _lines(path: str | None) -> Iterator[str]:
    from ..data.readers.text_files import lines_of, open_text

    with ExitStack() as files:
        file = sys.stdin if path is None else files.enter_context(open_text(Path(path), "\n"))
        if path is None and isinstance(file, io.TextIOWrapper):
            file.reconfigure(encoding="utf-8-sig", errors="strict", newline="\n")
        name = path or "standard input"
        try:
            yield from lines_of(file, name)
        except UnicodeDecodeError as error:
            raise InputError(f"{name} is not UTF-8 text ({error.reason})") from None


def _write_results(args: argparse.Namespace, loaded: "LoadedModel", out: TextIO) -> int:
    """Writes a line for each line. Returns how many were too long, and so got an empty one."""
    decoding = flags.options_from(args, GenerationSettings)
    generate = loaded.generator(loaded.subnet(args.subnet), decoding)
    limit = cast("GenerativeSupernet", loaded.model).max_prompt_length
    is_typed, refused = args.input is None and sys.stdin.isatty(), 0
    size = 1 if is_typed else _BATCHES_AT_ONCE * loaded.options.per_gpu_eval_batch_size
    for numbered in batched(enumerate(_lines(args.input), 1), size):
        numbers, lines = zip(*numbered, strict=True)
        prompts = loaded.prompts(lines, args.chat)
        for number, prompt in zip(numbers, prompts, strict=True):
            if len(prompt) > limit:
                count = f"line {number} has {len(prompt)} tokens or more"
                notify(f"{count}, but the model takes {limit}; its result is left empty")
                prompt.clear()
                refused += 1
        for line, text in zip(lines, generate(prompts), strict=True):
            record = {"input": line, "output": text}
            print(json.dumps(record) if args.json else text.translate(_ESCAPES), file=out)
        out.flush()
    return refused
