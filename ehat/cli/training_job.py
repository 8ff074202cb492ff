"""Carries out `ehat train`."""

import argparse
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import transformers

from ..compat import hat_flags
from ..errors import InputError
from ..models.model_files import SETTINGS_FILE, SPACE_FILE, WEIGHTS_FILE
from ..models.supernet import Supernet
from ..spaces import Architecture, SearchSpace, Space, load_subnet
from ..spaces.catalogue import parse_subnet
from ..tasks import DataOptions, load_task
from ..tasks.evaluation import describe
from ..tasks.noise import score_doubts
from ..tasks.task import DevSet, Loaded, Task
from ..training.config import TrainingConfig
from ..training.locations import anchored
from ..training.run_files import files_of_run
from ..training.trainer import Trainer
from .tables import print_comparison
from .trained import find_weights, fit_length

_SUBNETS_ALONE = 10
_NOTED = (
    *("task", "model_name_or_path", "tokenizer_name", "use_pretrained_supertransformer", "teacher"),
    *("architecture", "finetune_subnets", "subnet_files", "finetune_epochs"),
    "train_subtransformers_from_scratch",
)


def train(
    args: argparse.Namespace, config: TrainingConfig, options: DataOptions, resumed: Path | None
) -> None:
    task = load_task(args.task, options, config.max_seq_length, args.architecture)
    on_save = None if args.save_hook is None else _hook(args.save_hook)
    if resumed is not None and (resumed / WEIGHTS_FILE).exists():
        loaded = task.load_trained(str(resumed), None)
    else:
        _check_outlasts_the_run("the model", args.model_name_or_path, config)
        loaded = _untrained(args, task, announce=True)
    (model, tokenizer, _), config = loaded, fit_length(args, config, task, loaded, True)
    space = _space(args, model, resumed)
    compared = _subnets_to_compare(args, space, model)
    corpora, dev_sets = task.train_data(tokenizer), task.dev_sets(tokenizer)
    _say(", ".join(f"{name}: {len(data)} examples" for name, data in corpora.items()))
    if "label2id" in task.model_options():
        labels = model.config.id2label.values()
        _say(
            f"Classes: {', '.join(list(labels)[:20])}" if len(labels) > 1 else "Predicting a value"
        )

    trainer = Trainer(
        model,
        config,
        corpora,
        {name: dev.data for name, dev in dev_sets.items()},
        space=space,
        metrics={name: dev.metrics for name, dev in dev_sets.items()},
        tokenizer=tokenizer,
        teacher=args.teacher and _teacher(args.teacher, task, tokenizer, config),
        on_save=on_save,
        notes=anchored({key: getattr(args, key) for key in _NOTED} | asdict(options)),
    )
    results = trainer.train()
    _summarise(results, next(iter(dev_sets.values())), config)
    if compared:
        alone = args.train_subtransformers_from_scratch
        table = trainer.compare_subnets(
            compared,
            finetune=bool(args.finetune_subnets or args.subnet_files),
            untrained=_untrained(args, task, announce=False).model if alone else None,
            epochs=args.finetune_epochs,
        )
        if trainer.is_main_process:
            print_comparison(table)


def _say(text: str) -> None:
    if os.environ.get("RANK", "0") == "0":
        print(text, flush=True)


def _untrained(args: argparse.Namespace, task: Task, announce: bool) -> Loaded:
    name, pretrained = args.model_name_or_path, args.use_pretrained_supertransformer
    if name is not None and Path(name, SETTINGS_FILE).exists():
        name = str(find_weights(name))
    transformers.set_seed(args.seed)
    loaded = task.load_start(name, pretrained, args.tokenizer_name)
    if announce and pretrained and name:
        new = ", ".join(loaded.new_weights)
        _say(f"Loaded {name}" + f"; new weights: {new}" * bool(new))
    elif announce:
        _say(f"Starting from random weights: {loaded.model.full_subnet}")
    return loaded


def _teacher(name: str, task: Task, tokenizer: Any, config: TrainingConfig) -> Supernet:
    _check_outlasts_the_run("the teacher", name, config)
    return task.load_teacher(str(find_weights(name)), tokenizer)


def _check_outlasts_the_run(what: str, name: str | None, config: TrainingConfig) -> None:
    if name is None or not Path(name, SETTINGS_FILE).exists():
        return
    weights = (find_weights(name) / WEIGHTS_FILE).resolve()
    if weights in files_of_run(Path(config.output_dir).resolve()):
        raise InputError(f"{what} {name} would be replaced; choose another --output_dir")


def _space(args: argparse.Namespace, model: Supernet, resumed: Path | None) -> Space:
    flags = [
        key for key in ("space", "subnet", "limit_subtransformer_choices") if getattr(args, key)
    ]
    if len(flags) > 1:
        raise InputError(f"--{flags[0]} and --{flags[1]} both choose the search space")
    if args.subnet:
        return SearchSpace.of([load_subnet(args.subnet)])
    if (keys := hat_flags.subnet_keys(args)) and not flags:
        return SearchSpace.of([parse_subnet(keys, "the subtransformer's settings")])
    if args.train_subtransformer and not flags and not resumed:
        raise InputError("train-subtransformer needs a subnet, as --sub_configs or --subnet")
    name = "default-limited" if args.limit_subtransformer_choices else args.space
    return model.load_space(name or (resumed / SPACE_FILE if resumed else "default"))


def _subnets_to_compare(
    args: argparse.Namespace, space: Space, model: Supernet
) -> list[Architecture]:
    """Checked before the supernet is trained, not hours later."""
    if args.finetune_subnets < 0:
        raise InputError(f"finetune_subnets must be at least 0, not {args.finetune_subnets}")
    if args.finetune_epochs is not None and not 0 < args.finetune_epochs < float("inf"):
        raise InputError(f"finetune_epochs must be finite and above 0, not {args.finetune_epochs}")
    given = [load_subnet(path) for path in args.subnet_files]
    for subnet in given:
        model.checked(subnet)
    default = _SUBNETS_ALONE if args.train_subtransformers_from_scratch and not given else 0
    return given + space.sample_distinct(args.finetune_subnets or default, args.seed)


def _hook(command: str) -> Callable[[Path], None]:
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise InputError(f"cannot read the save_hook {command!r}: {error}") from None
    if not words or shutil.which(words[0]) is None:
        raise InputError(f"the save_hook {command!r} does not start with a program")

    def run(checkpoint: Path) -> None:
        if status := subprocess.run([*words, str(checkpoint)], check=False).returncode:
            print(f"ehat: the save_hook ended with status {status}; going on", file=sys.stderr)

    return run


def _summarise(results: dict[str, Any], dev: DevSet, config: TrainingConfig) -> None:
    best = {key: value for key, value in results["best"].items() if key not in ("step", "epoch")}
    ending = ", and stopped early" if results["stopped_early"] else ""
    _say(f"Made {results['steps']} updates in {results['seconds']:.0f} s{ending}.")
    _say(f"Best, at step {results['best']['step']}: {describe(best)}")
    _say(f"The run is in {config.output_dir}")
    if metric := next(iter(dev.constant), None):
        _say(f"A constant answer scores {metric} {dev.constant[metric]:.4f}.")
    for doubt in score_doubts(best, dev):
        _say(
            f"Warning: {doubt}. Random subnets from the first step, as in the original recipe, "
            f"undo most of a model's pretraining. For a recipe that keeps it, see "
            f"examples/mrpc.yaml and docs/recipes.md."
        )
