"""Trains a supernet on one of the tasks."""

import os
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import torch
import transformers

from ..data.examples import Dataset
from ..data.options import DataOptions
from ..data.splitting import Split, earlier_split, is_held_out, split_file
from ..errors import InputError, say
from ..evaluation.dev_set import score_warnings
from ..loading.detection import task_of
from ..loading.options import Comparison, RunOptions
from ..loading.sources import IN_MEMORY, Source, on_disk, space_of
from ..models.loading import find_weights
from ..models.supernet import Supernet
from ..settings import given
from ..spaces import Architecture, Space, load_subnet
from ..storage.locations import anchored, relocated
from ..storage.model_files import SETTINGS_FILE, SPACE_FILE, WEIGHTS_FILE
from ..storage.run_files import check_is_free, files_of_run, stored_settings
from ..tasks import TASKS, load_task, task_class
from ..tasks.base.task import Loaded, Task
from ..training.config import LAST, TrainingConfig
from ..training.recipe import with_recipe
from ..training.trainer import Trainer
from ..types import Record, RecordLike

_SUBNETS_ALONE = 10
_NEVER_INHERITED = ("output_dir", "overwrite", "resume")
_START, _PRETRAINED = "model_name_or_path", "use_pretrained_supertransformer"
# What a run stores beside its options, with the defaults.
_NOTED = {"task": None, _START: "bert-base-uncased", "tokenizer_name": None, _PRETRAINED: True}
_NOTED |= {"teacher": None, "architecture": None}


class TrainResult(NamedTuple):
    """What `train` returns."""

    path: Path
    steps: int
    seconds: float
    stopped_early: bool
    best_step: int
    scores: dict[str, float]  # at that step
    constant: dict[str, float]  # the best that a model which ignores its input scores
    comparison: Record | None
    warnings: list[str]


@torch.inference_mode(False)  # whatever the caller's notebook has set
def train(
    source: Source | None,
    options: RunOptions,
    config: TrainingConfig | None = None,
    *,
    teacher: Source | None = None,
    pretrained: bool | None = None,
    architecture: RecordLike | None = None,
    comparison: Comparison | None = None,
    on_save: Callable[[Path], object] | None = None,
) -> TrainResult:
    """Trains a copy of `source`, or of the task's usual model, into `config.output_dir`.

    With `pretrained=False`, the weights start at random. `architecture` holds HAT's keys for a
    translation model. A resumed run keeps whatever is not given again.
    """
    asked = given(options, comparison, config)
    needs_tokenizer = "tokenizer_name" not in asked
    with on_disk(source, needs_tokenizer) as start, on_disk(teacher) as teacher_name:
        named = {_START: start, "teacher": teacher_name, _PRETRAINED: pretrained}
        asked |= {key: value for key, value in named.items() if value is not None}
        if start and not asked.get("resume") and "task" not in asked:
            asked |= {"task": task} if (task := task_of(start, DataOptions.of(asked))) else {}
        flags, resumed = _completed(asked, architecture or {})
        split = _complete_data(flags, asked, is_resumed=resumed is not None)
        with split.blaming_the_source() if split else nullcontext():
            return _train(flags, resumed, on_save, asks_length="max_seq_length" in asked)


def _completed(asked: Record, architecture: RecordLike) -> tuple[Record, Path | None]:
    """Lays what was asked over a resumed run's settings, and those over the task's defaults."""
    stored, resumed = {}, None
    if resume := asked.get("resume"):
        output_dir = asked.get("output_dir", TrainingConfig.output_dir)
        resumed = Path(output_dir if resume == LAST else resume)
        resumed = resumed / LAST if (resumed / LAST).is_dir() else resumed
        stored = relocated(stored_settings(resumed), resumed)
    has_new_epochs = asked.get("num_epochs", stored.get("num_epochs")) != stored.get("num_epochs")
    dropped = (*_NEVER_INHERITED, "max_steps") if has_new_epochs else _NEVER_INHERITED
    task = (stored | asked).get("task")
    flags = {**_NOTED, **(task_class(task).defaults if task in TASKS else {})}
    flags |= {"corpus_order": "by_epoch"} if len(DataOptions.of(asked).shards) > 1 else {}
    flags |= {"max_tokens": 0} if "per_gpu_train_batch_size" in asked else {}
    flags |= {key: value for key, value in stored.items() if key not in dropped} | asked
    flags["architecture"] = {**stored.get("architecture", {}), **architecture}
    return flags, resumed if stored else None


def _complete_data(flags: Record, asked: Record, is_resumed: bool) -> Split | None:
    """Adds columns to `flags`. Without validation data, it holds out rows of the first file."""
    data, config = DataOptions.of(flags), TrainingConfig.of(flags)
    if not asked.get("train_file") or flags["task"] is None:
        return None
    if not (task := load_task(flags["task"], data)).reads_user_files:
        return None
    first, *rest = data.train_file
    if not is_resumed:  # which keeps the columns that it began with
        flags |= task.adopt_columns(Path(first), needs_label=True)
    is_from_a_split = is_held_out(data.validation_file or "")
    has_validation = "validation_file" in asked or (data.validation_file and not is_from_a_split)
    if data.data_dir or has_validation:
        return None
    if not config.overwrite and not config.resume:
        check_is_free(config.output_dir)
    with TemporaryDirectory() as scratch:
        layout, split = task.row_layout(file := task.as_file(Path(first), Path(scratch))), None
        if is_from_a_split:
            split = earlier_split(file, layout, Path(str(data.validation_file)).parents[1])
        if split is None:
            home = Path(config.output_dir)
            split = split_file(file, layout, held_out=["validation"], seed=config.seed, home=home)
            say(str(split._replace(source=Path(first))))
    split = split._replace(source=Path(first))
    training, validation = map(str, split.files.values())
    flags |= {"train_file": (training, *rest), "validation_file": validation}
    return split


def _train(
    flags: Record, resumed: Path | None, on_save: Callable[[Path], object] | None, asks_length: bool
) -> TrainResult:
    config, options = TrainingConfig.of(flags), DataOptions.of(flags)
    comparison = Comparison.of(flags)
    if flags["task"] is None:
        raise InputError("name the task, as in RunOptions(task='text')")
    if not config.overwrite and not config.resume:
        check_is_free(config.output_dir)
    task = load_task(flags["task"], options, config.max_seq_length, flags["architecture"])
    if options.source_model == IN_MEMORY:  # found again below, among the models that were passed
        task.options = options = replace(options, source_model=None)
    has_lost_teacher = flags["teacher"] == IN_MEMORY and flags[_START] != IN_MEMORY
    needs_teacher = has_lost_teacher or not flags["teacher"]
    if flags[_PRETRAINED] and needs_teacher and task.learns_from_teacher():
        flags["teacher"] = flags[_START]
    if not options.source_model and task.compares_with_source():
        task.options = options = replace(options, source_model=flags["teacher"] or flags[_START])
    _check_outlasts_the_run("the source_model", options.source_model, config)
    if resumed is not None and (resumed / WEIGHTS_FILE).exists():
        model, tokenizer, new = task.load_trained(str(resumed), tokenizer_name=None)
    else:
        _check_outlasts_the_run("the model", flags[_START], config)
        model, tokenizer, new = _untrained(flags, task, config.seed)
        message = f"Loaded {flags[_START]}" + (f"; new weights: {', '.join(new)}" if new else "")
        is_loaded = flags[_START] and flags[_PRETRAINED]
        say(message if is_loaded else f"Starting from random weights: {model.full_subnet}")
    task.choose_length(model, tokenizer, "max_seq_length" in flags, asks_length)
    if "max_seq_length" not in flags:
        flags["typical_length"] = task.typical_length
    default_space = str(resumed / SPACE_FILE) if resumed else "default"
    space = space_of(model, flags.get("space") or default_space, folder=None)
    compared = _subnets_to_compare(comparison, space, model, config.seed)
    corpora, dev_sets = task.train_data(tokenizer), task.dev_sets(tokenizer)
    say(", ".join(f"{name}: {len(data)} examples" for name, data in corpora.items()))
    chosen = flags | {"max_seq_length": task.max_length}
    if resumed is None and flags["task"] != "translation":  # which has its own recipe
        chosen = _with_recipe(chosen, model, space, corpora, has_new_weights=bool(new))
    config = TrainingConfig.of(chosen)
    if "label2id" in task.model_options() or (model.reads_images and model.class_names):
        labels = list(model.config.id2label.values())
        say(f"Classes: {', '.join(labels[:20])}" if len(labels) > 1 else "Predicting a value")
    _check_outlasts_the_run("the teacher", teacher := flags["teacher"], config)
    noted = {key: flags[key] for key in _NOTED} | asdict(comparison) | asdict(options)
    noted |= {"typical_length": flags["typical_length"]} if "typical_length" in flags else {}
    noted = {key: IN_MEMORY if str(x).endswith(IN_MEMORY) else x for key, x in noted.items()}

    trainer = Trainer(
        model,
        config,
        corpora,
        {name: dev.data for name, dev in dev_sets.items()},
        space=space,
        metrics={name: dev.metrics for name, dev in dev_sets.items()},
        tokenizer=tokenizer,
        teacher=teacher and task.load_teacher(str(find_weights(teacher)), tokenizer),
        on_save=on_save,
        notes=anchored(noted),
    )
    results, table, dev = trainer.train(), None, next(iter(dev_sets.values()))
    if compared:
        alone = comparison.train_subtransformers_from_scratch
        table = trainer.compare_subnets(
            compared,
            finetune=bool(comparison.finetune_subnets or comparison.subnet_files),
            untrained=_untrained(flags, task, config.seed).model if alone else None,
            epochs=comparison.finetune_epochs,
        )
    scores = {key: value for key, value in results["best"].items() if key not in ("step", "epoch")}
    return TrainResult(
        path=Path(config.output_dir),
        steps=results["steps"],
        seconds=results["seconds"],
        stopped_early=results["stopped_early"],
        best_step=results["best"]["step"],
        scores=scores,
        constant=dev.constant,
        comparison=table,
        warnings=score_warnings(scores, dev),
    )


def _with_recipe(
    flags: Record,
    model: Supernet,
    space: Space,
    corpora: Mapping[str, Dataset],
    has_new_weights: bool,
) -> Record:
    is_run = Path(flags[_START], SETTINGS_FILE).exists()  # or a sorted model
    chosen = with_recipe(
        flags,
        model,
        space,
        corpora,
        ranks=int(os.environ.get("WORLD_SIZE", "1")),
        is_pretrained=flags[_PRETRAINED],
        knows_the_task=not has_new_weights,
        is_sorted=is_run and not has_new_weights,
    )
    if added := [f"--{key} {value}" for key, value in chosen.items() if key not in flags]:
        say(f"The recipe adds {' '.join(added)}")
    return chosen


def _untrained(flags: RecordLike, task: Task, seed: int) -> Loaded:
    if (name := flags[_START]) is not None and Path(name, SETTINGS_FILE).exists():
        name = str(find_weights(name))
    transformers.set_seed(seed)
    return task.load_start(name, flags[_PRETRAINED], flags["tokenizer_name"])


def _check_outlasts_the_run(what: str, name: str | None, config: TrainingConfig) -> None:
    if name == IN_MEMORY:
        raise InputError(f"{what} of the run was one in memory; pass it again")
    if name is not None and Path(name, SETTINGS_FILE).exists():
        weights = (find_weights(name) / WEIGHTS_FILE).resolve()
        if weights in files_of_run(Path(config.output_dir).resolve()):
            raise InputError(f"{what} {name} would be replaced; choose another --output_dir")


def _subnets_to_compare(
    comparison: Comparison, space: Space, model: Supernet, seed: int
) -> list[Architecture]:
    """Returns the subnets to train afterwards. They are checked now, not hours later."""
    named = [model.checked(load_subnet(path)) for path in comparison.subnet_files]
    default = _SUBNETS_ALONE if comparison.train_subtransformers_from_scratch and not named else 0
    return named + space.sample_distinct(comparison.finetune_subnets or default, seed)
