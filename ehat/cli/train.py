"""Train a supernet, with a new subnet at each step.

Example: ehat train --task mrpc --data_dir glue/MRPC --output_dir runs
"""

import argparse
from contextlib import ExitStack, nullcontext
from dataclasses import fields
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..spaces import SearchSpace
from ..spaces.search_space import NAMES
from ..tasks import TASKS, load_task
from ..training.config import TrainingConfig
from ..training.run_folder import check_is_free
from .flags import add_flag, add_settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flag(parser, "config", None, "a YAML file of flags, which the command line overrides")
    add_flag(parser, "task", "mrpc", "the run is written to OUTPUT_DIR/TASK", choices=list(TASKS))
    add_flag(parser, "data_dir", None, "a folder with train.tsv and dev.tsv, instead of the hub")
    add_flag(parser, "model_name_or_path", "bert-base-uncased", "a Hugging Face BERT checkpoint")
    add_flag(parser, "space", "default", f"a search space file, or one of {', '.join(NAMES)}")
    add_flag(parser, "backend", None, "auto, torch, cpu, triton or cuda, instead of EHAT_BACKEND")
    add_settings(parser, TrainingConfig)


def run(args: argparse.Namespace) -> int:
    settings = {spec.name: getattr(args, spec.name) for spec in fields(TrainingConfig)}
    settings["output_dir"] = str(Path(args.output_dir, args.task))
    config = TrainingConfig(**settings)
    check_is_free(config.output_dir, config.overwrite)

    import ehat_kernels as ek

    try:
        with ek.use_backend(args.backend) if args.backend else nullcontext():
            _train(args, config)
    except ek.BackendError as error:
        raise InputError(str(error)) from error
    return 0


def _train(args: argparse.Namespace, config: TrainingConfig) -> None:
    import datasets
    import transformers

    from ..training.trainer import Trainer, describe

    datasets.disable_progress_bars()
    transformers.logging.disable_progress_bar()
    task = load_task(args.task)
    data_dir = None if args.data_dir is None else Path(args.data_dir)
    texts = task.read(data_dir)

    transformers.set_seed(config.seed)
    model, tokenizer = _load_model(args.model_name_or_path, task.labels)
    if config.max_seq_length > (limit := model.body.max_length):
        raise InputError(f"max_seq_length is {config.max_seq_length}, but the model takes {limit}")
    space = SearchSpace.load(args.space, model.full_subnet)
    data = task.encode(texts, tokenizer, config.max_seq_length)
    notes = {key: getattr(args, key) for key in ("task", "model_name_or_path")}
    trainer = Trainer(
        model,
        config,
        data["train"],
        data["validation"],
        space=space,
        metrics=task.metrics,
        tokenizer=tokenizer,
        notes=notes | {"data_dir": data_dir and str(data_dir.resolve())},
    )
    results = trainer.train()
    if trainer.is_main_process:
        best = dict(results["best"])
        step, _ = best.pop("step"), best.pop("epoch")
        print(f"Made {results['steps']} updates in {results['seconds']:.0f} s.")
        print(f"Best, at step {step}: {describe(best)}. The run is in {config.output_dir}")


def _load_model(name: str, labels: tuple[str, ...]) -> tuple[Any, Any]:
    import torch
    import transformers
    from safetensors import SafetensorError

    from ..models.classification import SupernetForSequenceClassification

    if Path(name, "run.json").exists():
        raise InputError(f"{name} is a run; give its best/ or last/ folder as the model")
    with ExitStack() as quietly:
        # The library's table of unused pretraining heads looks like an error, and is none.
        quietly.callback(transformers.logging.set_verbosity, transformers.logging.get_verbosity())
        transformers.logging.set_verbosity_error()
        try:
            model, report = SupernetForSequenceClassification.from_pretrained(
                name,
                id2label=dict(enumerate(labels)),
                label2id={label: number for number, label in enumerate(labels)},
                dtype=torch.float32,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
            tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        except (OSError, ValueError, SafetensorError) as error:
            raise InputError(f"cannot load the model {name}: {error}") from error
    new = sorted({*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])})
    if lost := [key for key in new if "classifier" not in key and "pooler" not in key]:
        raise InputError(
            f"{name} lacks {len(lost)} weights that its config needs, such as {lost[0]}"
        )
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise InputError(f"{name} has no tokenizer files, such as tokenizer.json or vocab.txt")
    print(f"Loaded {name}" + (f"; new weights: {', '.join(new)}" if new else ""))
    return model, tokenizer
