"""Works out what a model is for and how to read the user's file, without loading the model."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from ..data.columns import WORDS, find_columns
from ..data.data_file import check_is_file, data_file
from ..data.options import DataOptions
from ..data.readers import squad_files
from ..data.readers.chat_records import holds_conversations
from ..data.readers.image_folders import read_images
from ..data.readers.table import has_columns
from ..data.readers.tag_files import is_conll, outer_tags_column
from ..data.readers.text_files import holds_lines
from ..errors import InputError
from ..models.loading import find_weights, stored_config
from ..tasks import TASKS, load_task, task_class
from ..types import Record
from .detection import evident_task

_MAY_BE_A_START = (None, "mlm", "clm", "embed")


class Job(NamedTuple):
    """The task of a compression, and how its file is read."""

    flags: Record  # the user's, with the task and the columns
    must_learn: bool  # the task, for which the model has no trained head
    has_labels: bool
    needs_labels: bool  # to learn by, or because the user has named them

    @property
    def file_task(self) -> str:
        """The task that knows the file's layout. A tagger's plain texts are like any others."""
        return "text" if self.flags["task"] == "tag" and not self.has_labels else self.flags["task"]

    def __str__(self) -> str:
        task = self.flags["task"] + (", which the model learns first" if self.must_learn else "")
        sentences = [f"The task is {task}."]
        if texts := self.flags.get("text_columns"):
            sentences.append(f"Texts: {' and '.join(map(repr, texts))}.")
            if "label_column" in self.flags:
                sentences.append(f"Labels: {self.flags['label_column']!r}.")
        return " ".join(sentences if self.has_labels else [*sentences, "There are no labels."])


class Problems(list[str]):
    """Errors in the input, gathered so that one message names them all."""

    @contextmanager
    def noted(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self.append(str(error))

    def check(self) -> None:
        if len(self) > 1:
            raise InputError("\n- ".join(["there are several problems:", *self]))
        if self:
            raise InputError(self[0])


def read_job(
    source: str | None, data: Path | None, asked: Record, problems: Problems
) -> Job | None:
    """Returns the job for a model and a file, or else adds to the `problems`."""
    model_task, is_known, tags = None, False, []
    if source is not None:
        with problems.noted():
            model_task, is_known = evident_task(weights := find_weights(source)), True
            config = stored_config(str(weights)) if model_task == "tag" else None
            tags = [*config.id2label.values(), *asked.get("labels", ())] if config else []
    if (task := asked.get("task") or model_task) and not task_class(task).reads_user_files:
        taken = ", ".join(name for name in TASKS if task_class(name).reads_user_files)
        problems.append(
            f"compress takes the tasks {taken}; for others, use ehat train, search and export"
        )
    elif data is not None and (task or is_known or not data.is_dir()):  # which may hold images
        with problems.noted():
            if task and task_class(task).model_class.reads_images:
                return _image_job(task, model_task, data, asked)
            if task == "seq2seq" or asked.get("candidate_labels"):
                return _job_of_texts(str(task), model_task, data, asked)
            return _job(model_task if is_known else "text", data, asked, tags)
    return None


def _image_job(task: str, model_task: str | None, data: Path, asked: Record) -> Job:
    rows = read_images(data, asked.get("label_column", "label"))
    has_labels = task == "image" and any(row.label for row in rows)
    must_learn, names_labels = task == "image" and task != model_task, "label_column" in asked
    if (must_learn or names_labels) and task == "image" and not has_labels:
        why = "the model has no classes yet" if must_learn else "--label_column asks for them"
        raise InputError(f"the images of {data} have no labels, but {why}")
    return Job(asked | {"task": task}, must_learn, has_labels, must_learn or names_labels)


def _job_of_texts(task: str, model_task: str | None, data: Path, asked: Record) -> Job:
    """The job of a model that is given single texts, and makes its own targets or pairs."""
    if task != model_task or (asked.get("candidate_labels") and task != "text"):
        wanted = "an encoder-decoder that writes text"
        wanted = "a classifier of entailment" if asked.get("candidate_labels") else wanted
        raise InputError(f"the model must be {wanted}, but its task is {model_task}")
    check_is_file(data)
    flags = asked | {"task": task}
    flags |= load_task(task, DataOptions.of(flags)).missing_columns(data, False, ())
    if len(flags.get("text_columns", ())) > 1:
        raise InputError(f"{data} has pairs of texts; name the model's input with --text_columns")
    has_labels = task == "seq2seq" and "label_column" in flags and data_file(data).is_table
    return Job(flags, False, has_labels, needs_labels=has_labels and "label_column" in asked)


def _job(model_task: str | None, data: Path, asked: Record, tags: list[str]) -> Job:
    check_is_file(data)
    task = asked.get("task") or (None if model_task in _MAY_BE_A_START else model_task)
    flags, label_task = dict(asked), None  # the task that the file has labels for
    is_table, is_squad = data_file(data).is_table, data_file(data).format == "squad"
    text_columns = asked.get("text_columns", ())
    is_chat = (task or model_task) == "clm" and holds_conversations(data, text_columns)
    may_answer = task in ("squad", "squad_v2", None) and model_task != "embed"
    if is_squad or (may_answer and squad_files.has_answers(data)):
        answered = [bool(question.answers) for question in squad_files.read_questions(data)]
        label_task = "squad" if all(answered) else "squad_v2" if any(answered) else None
        if label_task and task == "squad" and "task" not in asked:
            task = label_task
    elif is_conll(data, tags):
        label_task = "tag"
        if "label_column" not in flags and (column := outer_tags_column(data, tags)):
            flags["label_column"] = str(column)
    elif is_table and not is_chat and task not in ("squad", "squad_v2"):
        if task in ("tag", None) and has_columns(data, [WORDS]):
            label_task = "tag"
        else:
            flags, label_task = _with_columns(model_task, task, data, flags)
    elif not holds_lines(data) and not is_table and (task or model_task) not in ("clm", "mlm"):
        formats = "a .txt, .csv, .tsv, .jsonl, .parquet or .xlsx file, or CoNLL"
        raise InputError(f"{data} must be {formats}")
    names_labels = bool(asked.keys() & {"label_column", "label_columns"})
    are_pairs = len(flags.get("text_columns", ())) == 2
    if model_task == "embed" and label_task == "text" and are_pairs:  # whose labels score it
        task = task or model_task
    elif model_task == "embed" and (task == model_task or not (task or names_labels)):
        task, label_task = model_task, label_task if is_squad else None  # whatever its file has
        flags.pop("label_column", None)
    task = task or label_task or model_task
    must_learn = task not in (model_task, "embed") and (model_task, task) != ("squad", "squad_v2")
    if task is None or (must_learn and not label_task):
        raise InputError(
            f"the model is not trained for {task or 'any task'}, and {data} has no labels to teach "
            f"it by; give a fine-tuned model, or --label_column"
        )
    needs_labels = must_learn or names_labels
    has_labels = bool(label_task) and task not in ("clm", "mlm")
    return Job(flags | {"task": task}, must_learn, has_labels, needs_labels)


def _with_columns(
    model_task: str | None, task: str | None, data: Path, flags: Record
) -> tuple[Record, str | None]:
    """Returns the flags with the table's columns, and the task that it has labels for. A column
    that merely has few values does not turn an embedder or a GPT into a classifier."""
    columns = find_columns(data, flags.get("text_columns", ()), task == "rerank")
    flags = flags | {"text_columns": tuple(columns.texts)}
    if "label_columns" in flags:
        return flags, "multilabel"
    if "label_column" not in flags:
        needs_one = model_task in (None, "mlm") or task not in (None, model_task)
        if needs_one and columns.labels:
            flags["label_column"] = columns.only_label(data)
        elif columns.labels_are_named and len(columns.labels) == 1:
            flags["label_column"] = columns.labels[0]
    return flags, "text" if "label_column" in flags else None
