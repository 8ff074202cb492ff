"""One call from a user's model to a faster one."""

import os
import time
from dataclasses import asdict
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import transformers

from ..compression.compressor import Compressor
from ..compression.data import CompressionData
from ..compression.delivery import CompressResult, Origin
from ..compression.latency import on_idle_cores
from ..compression.seq2seq_data import Seq2SeqData
from ..compression.settings import Target
from ..compression.state import LEARNED, CompressionState, check_is_free
from ..data.splitting import Split, earlier_split, split_file, stored_split
from ..errors import InputError, say
from ..evaluation.dev_set import score_warnings
from ..exporting.onnx_files import check_installed
from ..loading.job import Job, Problems, read_job
from ..loading.loaded_model import LoadedModel
from ..loading.options import RunOptions
from ..loading.sources import Source, on_disk, origin_of
from ..loading.texts import Texts, in_a_file
from ..models.loading import find_weights, stored_dtype
from ..searching import journal
from ..settings import given
from ..storage.files import PathLike, sha256_of
from ..storage.folders import claimed, finish_writing
from ..storage.locations import anchored
from ..storage.model_files import is_hashed, replaceable_model
from ..storage.run_files import stored_settings
from ..tasks import load_task, task_class
from ..tasks.base.task import Task
from ..training.checkpoints.resuming import progress_of
from ..training.config import TrainingConfig
from ..training.launch import has_bf16, uses_gpu
from ..training.recipe import learning_rate
from ..training.timed_schedule import Phase, TimedSchedule
from ..training.trainer import Trainer
from ..types import Record

_ADAM = {"adam_beta2": 0.99, "adam_epsilon": 1e-8}
_TRAINING: Record = {"early_stopping_patience": 0, "max_grad_norm": 1.0, **_ADAM}
_LEARNING_SHARE, _LEARNING_EPOCHS, _LEARNING_BATCH = 0.3, 4, 16
_BYTES_PER_MINUTE, _LEAST_BYTES = 4e6, 2e6  # of text, since tokenising takes time too


def compress(
    source: Source,
    data: Texts,
    output_dir: PathLike,
    target: Target | None = None,
    options: RunOptions | None = None,
    *,
    minutes: float = 20.0,
    seed: int = 42,
    overwrite: bool = False,
    started: float | None = None,
) -> CompressResult:
    """Cuts `source` to the `target` on the texts or images of `data`, within so many `minutes`.

    The same call continues after a kill. Another target in the same folder needs no training, and
    more `minutes` than the folder has had train further. They count from `started`, a reading of
    `time.perf_counter`, or else from the call.
    """
    started, target = started or time.perf_counter(), target or Target()
    asked, problems = given(options), Problems()
    test_file = asked.pop("validation_file", None)
    needed = {"a model": source, "--data": data, "--output_dir": output_dir}
    if missing := [name for name, value in needed.items() if value is None]:
        problems.append(f"give {' and '.join(missing)}")
    if not isinstance(target, Target):
        raise InputError(f"the target must be a Target, such as Target(speedup=2), not {target!r}")
    if not 0 < minutes < 1e6:
        problems.append(f"minutes must be above 0, not {minutes}")
    if os.environ.get("WORLD_SIZE", "1") != "1":
        problems.append("compress runs in one process, without a launcher")
    if unused := asked.keys() & {"data_dir", "train_file", "space"}:
        problems.append(f"compress chooses its own {' and '.join(sorted(unused))}")
    if target.serve_on == "gpu" and not uses_gpu(bool(asked.get("cpu"))):
        problems.append("--serve_on gpu needs a GPU to time on, and to train on")
    with problems.noted():
        if target.runtime == "onnx":
            check_installed()
    with problems.noted():
        if output_dir is not None:
            check_is_free(Path(output_dir), target.name, [source, asked.get("tokenizer_name")])
            _check_may_deliver(Path(output_dir), target.name, overwrite)
    needs_tokenizer = "tokenizer_name" not in asked
    with on_disk(source, needs_tokenizer) as name, in_a_file(data, name) as file:
        job, test = read_job(name, file, asked, problems), None
        if job and test_file:
            flags = asked | {"task": job.flags["task"]}
            if test_job := read_job(name, Path(test_file), flags, problems):
                test = Path(test_file), test_job._replace(needs_labels=test_job.has_labels)
        if job and target.trim_vocabulary and not task_class(job.flags["task"]).may_trim_vocabulary:
            problems.append(
                "--trim_vocabulary takes classifiers, taggers, rerankers and embedders of text"
            )
        if job and target.num_beams and job.flags["task"] != "seq2seq":
            problems.append("--num_beams is for encoder-decoders that write text")
        if target.trim_vocabulary and asked.get("candidate_labels"):
            problems.append("--trim_vocabulary would drop the words of other --candidate_labels")
        problems.check()
        assert job is not None and name is not None and file is not None
        say(str(job))
        card = origin_of(source) or name
        origin = Origin(name, card=card, dtype=stored_dtype(name), has_learned=job.must_learn)
        with (
            claimed(folder := Path(output_dir), "compressing"),
            on_idle_cores(),
            torch.inference_mode(False),  # which also enables gradients
        ):
            state = CompressionState(folder, minutes, started, overwrite)
            with state.at_work():
                return _compress(origin, job, file, test, target, state, seed)


def _check_may_deliver(folder: Path, name: str, overwrite: bool) -> None:
    """Checks the target's folders. Only hashes show that an export is still as eHAT wrote it."""
    finish_writing(folder / name)
    replaceable_model(folder / name, overwrite or is_hashed(folder / name))
    journal.check_is_free(folder / f"search-{name}", may_have_search=True)


def _compress(
    origin: Origin,
    job: Job,
    file: Path,
    test: tuple[Path, Job] | None,
    target: Target,
    state: CompressionState,
    seed: int,
) -> CompressResult:
    flags = job.flags | {"mixed_precision": "no"}
    task, cpu = load_task(job.file_task, RunOptions.of(job.flags)), bool(flags.get("cpu"))
    with TemporaryDirectory() as scratch:
        listed = partial(task.as_file, scratch=Path(scratch))
        state.check_same(
            model=Path(origin.name).resolve().name,
            task=repr(sorted(item for item in job.flags.items() if item[0] != "cpu")),
            validation_file=test and sha256_of(listed(test[0], split="validation"))[:16],
        )
        split = _split(job, task, listed(file), file, state, seed, has_test=test is not None)
    config = _TRAINING | {"seed": seed, "cpu": cpu}
    config["mixed_precision"] = "bf16" if has_bf16(cpu) else "no"  # some models overflow in fp16
    with split.blaming_the_source():
        if job.must_learn:
            _learn(origin.name, job, split.files, state, config)
            flags.pop("tokenizer_name", None)
        source = state.folder / LEARNED if job.must_learn else origin.name
        parts = LoadedModel(source, RunOptions.of(flags)), job, split, seed, test
        if flags["task"] == "seq2seq":
            data: CompressionData = Seq2SeqData(*parts, num_beams=target.num_beams)
        else:
            data = CompressionData(*parts)
        return Compressor(data, origin, state, target, config).result()


def _split(
    job: Job,
    task: Task,
    file: Path,
    source: Path,
    state: CompressionState,
    seed: int,
    has_test: bool,
) -> Split:
    """Splits the file, unless the folder has the parts that its work began with."""
    inputs, stored = state.get("inputs"), None
    if state.has_work and "split" in inputs:
        stored = state.folder / Path(inputs["split"]).name
    split = stored and stored_split(file, stored)
    if stored and "data" not in inputs:  # only the rows can tell
        runs = (stored_settings(state.folder / run.folder) for run in state.runs.values())
        split = earlier_split(file, task.row_layout(file), stored)
        if not split or any(run.get("seed", seed) != seed for run in runs):
            raise state.differs_in("split")
    state.check_same(data=sha256_of(file)[:16], seed=seed)
    if not split:
        layout = task.row_layout(file)
        split = split_file(
            file,
            layout if job.must_learn else layout._replace(label_columns=()),
            held_out=["validation"] if has_test else ["validation", "testing"],
            seed=seed,
            home=state.folder,
            most_bytes=max(_BYTES_PER_MINUTE * state.minutes, _LEAST_BYTES),
        )
        say(str(split._replace(source=source)))
    state.check_same(split=split.files["training"].parents[1].name)
    return split._replace(source=source)


def _learn(
    name: str, job: Job, files: dict[str, Path], state: CompressionState, config: Record
) -> None:
    """Fine-tunes at full size in an ordinary run, whose best model is then the source."""
    if state.get("has_learned"):
        return
    state.announce("Learning the task")
    named = {"train_file": [files["training"]], "validation_file": files["validation"]}
    options = RunOptions.of({**task_class(job.flags["task"]).defaults, **job.flags, **named})
    task = load_task(job.flags["task"], options, options.max_seq_length)
    is_chosen = "max_seq_length" in job.flags
    transformers.set_seed(config["seed"])
    start, tokenizer_name = str(find_weights(name)), options.tokenizer_name
    model, tokenizer, _ = task.load_start(start, pretrained=True, tokenizer_name=tokenizer_name)
    task.choose_length(model, tokenizer, is_chosen, is_demanded=is_chosen)
    dev = next(iter(task.dev_sets(tokenizer).values()))
    config = config | {"output_dir": state.folder / LEARNED, "max_seq_length": task.max_length}
    config |= {"resume": bool(progress_of(state.folder / LEARNED).seconds)}
    config |= {"num_epochs": _LEARNING_EPOCHS, "per_gpu_train_batch_size": _LEARNING_BATCH}
    config |= {"learning_rate": learning_rate(model) / 2}
    results = Trainer(
        model,
        TrainingConfig.of(config),
        task.train_data(tokenizer),
        dev.data,
        schedule=partial(TimedSchedule, phase=Phase(_LEARNING_SHARE * state.budget - state.spent)),
        space="full",
        metrics=dev.metrics,
        tokenizer=tokenizer,
        notes=anchored(asdict(options) | {"typical_length": task.typical_length}),
        on_save=lambda _: state.keep(),
    ).train()
    advice = "the model needs more rows, or more --minutes and --overwrite, to learn the task"
    warnings = [f"{warning}; {advice}" for warning in score_warnings(results["best"], dev)]
    state.keep(has_learned=True, warnings=warnings)
