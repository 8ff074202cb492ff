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
from ..spaces.hat_format import SUBNET_KEYS
from ..spaces.subnet_files import parse_subnet
from ..tasks import TASKS
from ..training.config import LAST, RECIPE_KEYS, TrainingConfig
from . import hat_flags
from .flags import add_common_flags, add_flag, add_settings, chosen_backend, options_from, values_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_common_flags(parser)
    data = parser.add_argument_group("data")
    help = "the run goes to OUTPUT_DIR/TASK; with your own files, the model's"
    add_flag(data, "task", "mrpc", help, choices=list(TASKS))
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


def run(args: argparse.Namespace) -> None:
    hat_flags.translate(args)
    args.task = _task(args)
    options = options_from(args, RunOptions, task=args.task, space=_space(args))
    config = options_from(args, TrainingConfig, output_dir=Path(args.output_dir, args.task))
    comparison, given_flags = options_from(args, Comparison), values_of(args, args.given)
    with chosen_backend(args):
        from ..api.train import train
        from ..evaluation.evaluator import describe
        from .tables import print_comparison

        result = train(
            given_flags.get("model_name_or_path"),
            options,
            config,
            teacher=args.teacher,
            pretrained=given_flags.get("use_pretrained_supertransformer"),
            architecture=hat_flags.architecture(args),
            comparison=comparison,
            on_save=None if args.save_hook is None else _hook(args.save_hook),
        )
    ending = ", and stopped early" if result.stopped_early else ""
    say(f"Made {result.steps} updates in {result.seconds:.0f} s{ending}.")
    say(f"Best, at step {result.best_step}: {describe(result.scores)}\nThe run is in {result.path}")
    if metric := next(iter(result.constant), None):
        say(f"A constant answer scores {metric} {result.constant[metric]:.4f}.")
    for warning in result.warnings:
        say(f"Warning: {warning}.")
    if result.comparison and is_main_rank():
        print_comparison(result.comparison)


def _task(args: argparse.Namespace) -> str:
    """Returns the task. For a user's model and file it is the model's, and not the default."""
    if "task" in args.given or "model_name_or_path" not in args.given:
        return args.task
    from ..loading.detection import reads_images, task_of

    if not args.train_file and not reads_images(args.model_name_or_path):
        return args.task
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
    sizes = values_of(args, [key for key in SUBNET_KEYS if key in args.given])
    if sizes and not flags:
        return SearchSpace.of([parse_subnet(sizes, "the subtransformer's settings")])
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
