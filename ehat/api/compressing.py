"""One call from a user's model to a faster one."""

import os
import time
from dataclasses import asdict
from pathlib import Path

import torch
import transformers

from ..compressing.distilling import learning_rate
from ..compressing.pacing import PacedTrainer, seconds_trained
from ..compressing.settings import Target
from ..compressing.state import LEARNED, State, check_is_free
from ..errors import notify, say
from ..exporting.onnx_files import check_installed
from ..files import PathLike
from ..folders import claimed
from ..models.loading import find_weights
from ..settings import given
from ..tasks import TASK_DEFAULTS, load_task
from ..tasks.noise import score_doubts
from ..tasks.splitting import Split
from ..training.config import TrainingConfig
from ..training.launch import uses_gpu
from ..training.locations import anchored
from ..types import Record
from .compression import Compression, CompressResult
from .data import held_out
from .job import Job, Problems, read_job
from .material import Material
from .options import RunOptions
from .run import Run
from .sources import Source, on_disk

_TRAINING: Record = {"early_stopping_patience": 0, "max_grad_norm": 1.0}
_TRAINING |= {"adam_beta2": 0.99, "adam_epsilon": 1e-8}
_LEARNING_SHARE, _LEARNING_EPOCHS, _LEARNING_BATCH = 0.3, 4, 16


def compress(
    source: Source,
    data: PathLike,
    output_dir: PathLike,
    target: Target | None = None,
    options: RunOptions | None = None,
    *,
    minutes: float = 20.0,
    seed: int = 42,
    overwrite: bool = False,
) -> CompressResult:
    """Cuts `source` to the `target` on the texts of `data`, within so many `minutes`.

    The same call continues after a kill. Another target in the same folder needs no training.
    """
    settings = target or Target(), options, minutes, seed, overwrite
    return compress_since(time.perf_counter(), source, data, output_dir, *settings)


def compress_since(
    started: float,
    source: Source,
    data: PathLike,
    output_dir: PathLike,
    target: Target,
    options: RunOptions | None,
    minutes: float,
    seed: int,
    overwrite: bool,
) -> CompressResult:
    """For the command, whose budget also pays for importing the libraries."""
    asked, problems = given(options), Problems()
    needed = {"a model": source, "--data": data, "--output_dir": output_dir}
    if missing := [name for name, value in needed.items() if value is None]:
        problems.append(f"give {' and '.join(missing)}")
    if not 0 < minutes < 1e6:
        problems.append(f"minutes must be above 0, not {minutes}")
    if os.environ.get("WORLD_SIZE", "1") != "1":
        problems.append("compress runs in one process, without a launcher")
    if unused := asked.keys() & {"data_dir", "train_file", "validation_file", "space"}:
        problems.append(f"compress chooses its own {' and '.join(sorted(unused))}")
    with problems.noted():
        if target.runtime == "onnx":
            check_installed()
    with problems.noted():
        if output_dir is not None:
            check_is_free(Path(output_dir), target.name, [source, asked.get("tokenizer_name")])
    with on_disk(source, "tokenizer_name" not in asked) as name:
        job = read_job(name, None if data is None else Path(data), asked, problems)
        problems.check()
        assert job is not None and name is not None
        say(str(job))
        with claimed(folder := Path(output_dir), "compressing"):
            # A tagger's plain texts are split like any others.
            kind = (
                "text" if job.flags["task"] == "tag" and not job.has_labels else job.flags["task"]
            )
            parts, options = ["validation", "testing"], RunOptions.of(job.flags)
            split = held_out(kind, options, Path(data), parts, seed, folder, job.must_learn)
            return _compress(
                name, job, split, target, State(folder, minutes, started, overwrite), seed
            )


def _compress(
    name: str, job: Job, split: Split, target: Target, state: State, seed: int
) -> CompressResult:
    flags = job.flags | {"mixed_precision": "no"}
    state.check_same(
        model=Path(name).resolve().name,
        split=split.files["training"].parents[1].name,
        task=repr(sorted(item for item in job.flags.items() if item[0] != "cpu")),
        any_shape=target.any_shape,
    )
    cpu = bool(flags.get("cpu"))
    config = _TRAINING | {"seed": seed, "cpu": cpu}
    has_bf16 = uses_gpu(cpu) and torch.cuda.is_bf16_supported(including_emulation=False)
    config["mixed_precision"] = "bf16" if has_bf16 else "no"  # some models overflow in fp16
    with split.blaming_the_source():
        if job.must_learn:
            _learn(name, job, split.files, state, config)
            flags.pop("tokenizer_name", None)
        run = Run(state.folder / LEARNED if job.must_learn else name, RunOptions.of(flags))
        return Compression(Material(run, job, split, seed), name, state, target, config).result()


def _learn(name: str, job: Job, files: dict[str, Path], state: State, config: Record) -> None:
    """An ordinary run at full size, whose best model is then the source."""
    if state.get("has_learned"):
        return
    state.announce("Learning the task")
    named = {"train_file": [files["training"]], "validation_file": files["validation"]}
    options = RunOptions.of(TASK_DEFAULTS.get(job.flags["task"], {}) | job.flags | named)
    task = load_task(job.flags["task"], options, options.max_seq_length)
    is_chosen = "max_seq_length" in job.flags
    transformers.set_seed(config["seed"])
    model, tokenizer, _ = task.load_start(str(find_weights(name)), True, options.tokenizer_name)
    task.choose_length(model, tokenizer, is_chosen, is_chosen)
    dev = next(iter(task.dev_sets(tokenizer).values()))
    config = config | {"output_dir": state.folder / LEARNED, "max_seq_length": task.max_length}
    config |= {"resume": bool(seconds_trained(state.folder / LEARNED))}
    config |= {"num_epochs": _LEARNING_EPOCHS, "per_gpu_train_batch_size": _LEARNING_BATCH}
    config |= {"learning_rate": learning_rate(model) / 2}
    done = PacedTrainer(
        *(_LEARNING_SHARE * state.budget - state.spent, None, model, TrainingConfig.of(config)),
        *(task.train_data(tokenizer), dev.data),
        space="full",
        metrics=dev.metrics,
        tokenizer=tokenizer,
        notes=anchored(asdict(options)),
        on_save=lambda _: state.keep(),
    ).train()
    for doubt in score_doubts(done["best"], dev):
        notify(f"warning: {doubt}; the model needs more rows or more --minutes to learn the task")
    state.keep(has_learned=True)
