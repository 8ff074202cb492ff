"""A trained model, opened with its task, its data and its space."""

import random
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields, replace
from functools import cached_property, partial
from pathlib import Path

import torch
from torch import Tensor

from ..data.collate import Collator
from ..data.examples import fetch
from ..distillation.transfer_set import TransferSet
from ..errors import InputError
from ..evaluation.dev_set import DevSet
from ..evaluation.evaluator import Evaluator, plain_forward, stacked
from ..models.decoding.batches import generate_all
from ..models.decoding.defaults import with_defaults
from ..models.decoding.generation import GenerativeSupernet
from ..models.decoding.settings import GenerationSettings
from ..models.loading import find_weights, stored_dtype
from ..models.single_stack import SingleStackSupernet
from ..models.supernet import Supernet
from ..settings import given
from ..spaces import Architecture, load_subnet
from ..storage.files import PathLike
from ..storage.locations import relocated
from ..storage.run_files import stored_settings
from ..tasks import TASKS, load_task, task_class
from ..training.launch import uses_gpu
from ..training.steps.eager import AUTOCAST
from ..types import Batch, Example, Prediction, Record
from .detection import evident_task
from .options import RunOptions
from .outputs import data_files
from .sources import IN_MEMORY, Source, on_disk, space_of

SubnetLike = Architecture | PathLike
"""A subnet, its file, or the word largest or smallest."""

_INHERITED = {spec.name for spec in fields(RunOptions)} - {
    *("train_file", "problem_type", "vocab_size"),  # which only training uses
    *("mixed_precision", "cpu", "tokenizer_name"),
}
_TASK_SETTINGS = (
    *("task", "text_columns", "label_column", "assin_target", "doc_stride"),
    *("source_lang", "target_lang", "label_columns", "prompt_name", "prefix"),
)
_FILES = {"data_dir", "validation_file"}
_CALIBRATION_TOKENS = 512  # in a batch, all of whose activations are held


class LoadedModel:
    """A trained model with its task, data and space. The caller's options override the run's, and
    those the task's. `keeps_length` holds on to the default, where a model would read more."""

    def __init__(
        self, source: Source, options: RunOptions | None, keeps_length: bool = False
    ) -> None:
        asked = given(options)
        with on_disk(source, needs_tokenizer="tokenizer_name" not in asked) as name:
            weights = find_weights(str(name))
            stored = relocated(stored_settings(weights), weights)
            task = asked.get("task") or stored.get("task") or evident_task(weights)
            if task not in TASKS:
                raise InputError(f"{weights} does not say what its task is; give --task")
            settings = {**task_class(task).defaults, **_inherited(stored, asked, task), **asked}
            self.options = options = RunOptions.of(settings | {"task": task})
            self.task = load_task(task, options, options.max_seq_length)
            self.stored_dtype = stored_dtype(str(weights))
            model, self.tokenizer, _ = self.task.load_trained(str(weights), options.tokenizer_name)
        is_demanded = "max_seq_length" in asked
        if not is_demanded:
            self.task.usual_length = stored.get("typical_length", self.task.usual_length)
        # A run's file may have had columns that it did not read.
        self._finds_columns = "seed" not in stored
        if options.validation_file and "validation_file" in asked:
            self.find_columns(Path(options.validation_file), model, needs_label=True)
        self.has_chosen_length = is_chosen = (
            keeps_length or is_demanded or "max_seq_length" in stored
        )
        self.task.choose_length(model, self.tokenizer, is_chosen, is_demanded)
        self.model, self.space = model, space_of(model, options.space, weights)
        self.data_files = data_files(stored)
        stored_files = () if "data_dir" in asked else stored.get("train_file", ())
        self.train_file = options.train_file or stored_files

        on_gpu, precision = uses_gpu(options.cpu), options.mixed_precision or "auto"
        if precision == "auto":
            precision = stored.get("precision", "no")
            needs_gpu = precision == "fp16" or stored.get("device", "cpu") != "cpu"
            precision = "no" if needs_gpu and not on_gpu else precision
        self.autocast = AUTOCAST.get(precision)
        self.forward = plain_forward(model.to("cuda" if on_gpu else "cpu").eval(), self.autocast)
        self.collate = Collator(model, self.tokenizer, options.mlm_probability)
        if name == str(source):
            print(f"Loaded {weights}", file=sys.stderr)

    @classmethod
    def of(cls, source: "Source | LoadedModel", options: RunOptions | None) -> "LoadedModel":
        return source if isinstance(source, LoadedModel) else cls(source, options)

    def find_columns(self, path: Path, model: Supernet, needs_label: bool) -> None:
        """Detects the file's columns that neither the caller nor the run has named."""
        if self._finds_columns or self.task.finds_columns_in_each_file:
            self.task.adopt_columns(path, needs_label, model.class_names)

    def subnet(self, name: SubnetLike) -> Architecture:
        if name in ("largest", "smallest"):
            name = getattr(self.space, str(name))
        return self.model.checked(name if isinstance(name, Architecture) else load_subnet(name))

    @cached_property
    def dev_sets(self) -> dict[str, DevSet]:
        return self.task.dev_sets(self.tokenizer)

    @property
    def first_dev_set(self) -> DevSet:
        return next(iter(self.dev_sets.values()))

    def input_files(self) -> list[Path]:
        """Returns the run's data files and the validation data's, which is read to find them."""
        return [*self.task.files_found, *self.data_files] if self.dev_sets else []

    def task_settings(self) -> Record:
        """What eHAT's commands need to know of an export."""
        settings = {key: getattr(self.options, key) for key in _TASK_SETTINGS}
        settings["max_seq_length"] = self.task.max_length
        return settings | {"typical_length": self.task.typical_length}

    def evaluator(self, keep_batches: bool = False) -> Evaluator:
        sets = {name: (dev.data, dev.metrics) for name, dev in self.dev_sets.items()}
        model, size = self.model, self.options.per_gpu_eval_batch_size
        return Evaluator(model, sets, self.forward, self.collate, size, keep_batches=keep_batches)

    def predictions(self, path: Path, subnet: Architecture) -> Iterator[Prediction]:
        def logits(examples: Sequence[Example]) -> Tensor:
            outputs = self.forward(self.model.served_format(subnet).collate(examples), subnet)
            return stacked([*outputs.values()]).float().cpu()

        self.find_columns(path, self.model, needs_label=False)
        return self.task.predict(path, self.tokenizer, logits, self.options.per_gpu_eval_batch_size)

    def single_stack(self, activity: str) -> SingleStackSupernet:
        if not isinstance(self.model, SingleStackSupernet):
            raise InputError(f"{activity} takes no encoder-decoder")
        return self.model

    def calibration_batches(self, count: int) -> list[Batch]:
        """Returns batches of `count` sequences, drawn evenly from the files that were named, or
        else the run's. The user's own files need no labels."""
        model = self.single_stack("calibration")
        if self.train_file and self.task.reads_user_files and not model.is_language_model:
            self.find_columns(Path(self.train_file[0]), model, needs_label=False)
            corpora = [self.task.inputs(Path(file), self.tokenizer) for file in self.train_file]
        else:
            options = replace(self.options, train_file=self.train_file)
            task = load_task(self.task.name, options, self.task.max_length)
            is_chosen = self.has_chosen_length or not isinstance(model, GenerativeSupernet)
            task.fit_length(model, self.tokenizer, is_chosen)
            corpora = [*task.train_data(self.tokenizer).values()]
        rng, total, examples = random.Random(0), sum(map(len, corpora)), list[Example]()
        for corpus in corpora:
            share = min(-(-count * len(corpus) // total), len(corpus))
            examples += fetch(corpus, rng.sample(range(len(corpus)), share))
        if not examples:
            return []
        transfer_set = TransferSet(examples, model, Collator(model, self.tokenizer), seed=0)
        return transfer_set.batches(tokens=1e18, size=_CALIBRATION_TOKENS)

    def prompts(self, lines: Sequence[str], chat: bool) -> list[list[int]]:
        return (self.task.encode_chats if chat else self.task.encode_prompts)(lines, self.tokenizer)

    def generator(
        self, subnet: Architecture, decoding: GenerationSettings | None
    ) -> Callable[[list[list[int]]], list[str]]:
        """Returns a function from prompts to texts. It refuses wrong settings before any input."""
        model, settings = self.model, given(decoding)
        settings["num_return_sequences"] = 1
        if not settings.get("do_sample") and (beams := getattr(model, "default_beams", 1)) > 1:
            settings.setdefault("num_beams", beams)
        GenerationSettings.of(with_defaults(settings, getattr(model, "generation_config", None)))

        def texts(prompts: list[list[int]]) -> list[str]:
            assert isinstance(model, GenerativeSupernet)
            generate = partial(model.generate, subnet=subnet, **settings)
            device, batch_size = model.device, self.options.per_gpu_eval_batch_size
            with torch.autocast(device.type, self.autocast, enabled=self.autocast is not None):
                outputs = generate_all(generate, prompts, batch_size, device)
            return [self.task.decode_result(ids, self.tokenizer) for ids in outputs]

        return texts

    def generated_scores(
        self, subnet: Architecture, decoding: GenerationSettings | None
    ) -> tuple[dict[str, float], str | None]:
        if not self.task.generated_metrics:
            return {}, None
        scores = self.task.score_generated(self.tokenizer, self.generator(subnet, decoding))
        return scores, scores.pop("bleu_signature")


def _inherited(stored: Record, asked: Record, task: str) -> Record:
    """Returns the run's options that still hold. Other data, or another task, drops its files."""
    keys = _INHERITED & stored.keys()
    if asked.keys() & _FILES or task != stored.get("task"):
        keys -= _FILES
    if "split" in asked:
        keys.discard("validation_file")
    if stored.get("source_model") == IN_MEMORY:
        keys.discard("source_model")
    return {key: stored[key] for key in keys}
