"""Train a supernet, with new subnets at each step.

Example: ehat train --config examples/mrpc.yaml --data_dir glue/MRPC --output_dir runs
"""

import argparse
import shlex
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path

from ..data.options import DataOptions
from ..errors import InputError, is_main_rank, notify, say
from ..loading.options import Comparison, RunOptions
from ..spaces import SearchSpace, Space, load_subnet
from ..spaces.subnet_files import parse_subnet
from ..tasks import TASKS
from ..training.config import LAST, RECIPE_KEYS, TrainingConfig
from . import hat_flags
from .flags import add_common_flags, add_flag, add_settings, chosen_backend, options_from


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_common_flags(parser)
    data = parser.add_argument_group("data")
    add_flag(
        data,
        "task",
        "mrpc",
        "the run goes to OUTPUT_DIR/TASK; with your own files, the model's",
        choices=list(TASKS),
    )
    add_settings(data, DataOptions)

    model = parser.add_argument_group("model")
    add_flag(model, "model_name_or_path", "bert-base-uncased", "a checkpoint or run to start from")
    add_settings(model, RunOptions, only=["tokenizer_name", "space"])
    add_flag(model, "use_pretrained_supertransformer", True, "0 starts from random weights")
    add_flag(model, "limit_subtransformer_choices", False, "use the limited form of the space")
    add_flag(model, "subnet", None, "a subnet file: train only that one")
    add_flag(model, "teacher", None, "a trained model or run to distil from")

    group = parser.add_argument_group("training")
    add_flag(group, "resume", None, "continue the run, or another's save", nargs="?", const=LAST)
    add_settings(group, TrainingConfig, leave_out=["resume"], chosen_later=RECIPE_KEYS)
    add_flag(group, "save_hook", None, "a command to run after each save, with last/ added")
    add_settings(parser.add_argument_group("comparing subnets afterwards"), Comparison)
    hat_flags.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    hat_flags.translate(args)
    args.task = _task(args)
    options = options_from(args, RunOptions, task=args.task, space=_space(args))
    config = options_from(args, TrainingConfig, output_dir=Path(args.output_dir, args.task))
    comparison, given = options_from(args, Comparison), {key: vars(args)[key] for key in args.given}
    with chosen_backend(args):
        from ..api.train import train
        from ..evaluation.evaluator import describe
        from .tables import print_comparison

        done = train(
            given.get("model_name_or_path"),
            options,
            config,
            teacher=args.teacher,
            pretrained=given.get("use_pretrained_supertransformer"),
            architecture=hat_flags.architecture(args),
            comparison=comparison,
            on_save=None if args.save_hook is None else _hook(args.save_hook),
        )
    ending = ", and stopped early" * done.stopped_early
    say(f"Made {done.steps} updates in {done.seconds:.0f} s{ending}.")
    say(f"Best, at step {done.best_step}: {describe(done.scores)}\nThe run is in {done.path}")
    if metric := next(iter(done.constant), None):
        say(f"A constant answer scores {metric} {done.constant[metric]:.4f}.")
    for warning in done.warnings:
        say(f"Warning: {warning}.")
    if done.comparison and is_main_rank():
        print_comparison(done.comparison)
    return 0


def _task(args: argparse.Namespace) -> str:
    """A user's own model and file have the model's task, and not the default."""
    if "task" in args.given or "model_name_or_path" not in args.given or not args.train_file:
        return args.task
    from ..loading.detection import task_of

    if (task := task_of(args.model_name_or_path, options_from(args, DataOptions))) is None:
        raise InputError(f"{args.model_name_or_path} does not say its task; give --task")
    return task


def _space(args: argparse.Namespace) -> str | Space | None:
    if args.limit_subtransformer_choices and args.space in ("default", "ehat") and not args.subnet:
        return f"{args.space}-limited"
    flags = [key for key in ("space", "subnet", "limit_subtransformer_choices") if vars(args)[key]]
    if len(flags) > 1:
        raise InputError(f"--{flags[0]} and --{flags[1]} both choose the search space")
    if args.subnet:
        return SearchSpace.of([load_subnet(args.subnet)])
    if (keys := hat_flags.subnet_keys(args)) and not flags:
        return SearchSpace.of([parse_subnet(keys, "the subtransformer's settings")])
    if args.train_subtransformer and not flags and not args.resume:
        raise InputError("train-subtransformer needs a subnet, as --sub_configs or --subnet")
    return "default-limited" if args.limit_subtransformer_choices else args.space


def _hook(command: str) -> Callable[[Path], None]:
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise InputError(f"cannot read the save_hook {command!r}: {error}") from None
    if not words or shutil.which(words[0]) is None:
        raise InputError(f"the save_hook {command!r} does not start with a program")

    def run(checkpoint: Path) -> None:
        if status := subprocess.run([*words, str(checkpoint)], check=False).returncode:
            notify(f"the save_hook ended with status {status}; going on")

    return run
