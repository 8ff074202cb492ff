"""Where a task's data is, and how to read it. Each field is also a flag."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from ..limits import MAX_POSITIONS, MAX_VOCAB_SIZE
from ..settings import Settings, setting

MODEL_LENGTH = MAX_POSITIONS + 1  # as a default max_seq_length, it stands for the model's limit
USUAL_LENGTH = 128  # that such a task is timed at, since a model's limit is far longer than a text


@dataclass(frozen=True, kw_only=True)
class DataOptions(Settings):
    data_dir: str | None = setting(None, "a folder with the task's files, instead of the hub")
    train_file: Sequence[str] = setting(
        (), "training files, or folders of images; each is a corpus of its own"
    )
    validation_file: str | None = setting(None, "the file, or folder of images, to score on")
    text_columns: Sequence[str] = setting(
        (), "of a table: one or two columns; by default those found"
    )
    label_column: str = setting("label", "the column to predict; in CoNLL, its number")
    label_columns: Sequence[str] = setting((), "task multilabel: a column for each label, instead")
    labels: Sequence[str] = setting((), "the classes or tags, in order; by default those found")
    skip_labels: Sequence[str] = setting((), "tables: leave out the rows with these labels")
    problem_type: str = setting(
        "auto",
        "task text: auto is regression if a label is a number with a fraction",
        choices=("auto", "classification", "regression"),
    )
    assin_target: str = setting(
        "both", "ASSIN: what to predict", choices=("entailment", "similarity", "both")
    )
    doc_stride: int = setting(128, "SQuAD, tag: tokens that windows share; at most half of one", 0)
    query_prompt: str | None = setting(
        None, "task embed: goes before a query, instead of the model's"
    )
    document_prompt: str | None = setting(None, "task embed: the same for a document")
    prompt_name: str | None = setting(None, "embed, rerank: the model's prompt for any other text")
    source_model: str | None = setting(None, "embedders: score against this model's vectors")
    negatives: int = setting(3, "task rerank: wrong documents to find for each training query", 1)
    candidates: int = setting(10, "task rerank: documents to find for each validation query", 2)
    candidate_labels: Sequence[str] = setting((), "zero-shot: the labels to pair each text with")
    hypothesis_template: str = setting("This example is {}.", "zero-shot: holds each label")
    prefix: str | None = setting(None, "task seq2seq: goes before each source, as T5 needs")
    source_lang: str | None = setting(None, "the sources' file suffix, or their column")
    target_lang: str | None = setting(None, "the targets' file suffix, or their column")
    vocab_size: int = setting(8000, "translation: subwords to learn from text", 5, MAX_VOCAB_SIZE)
    split: str = setting("validation", "of text and parallel files: which in data_dir to score")

    @property
    def shards(self) -> list[str]:
        """The folders of `data_dir`, which may be several, written a:b."""
        if not self.data_dir:
            return []
        return [self.data_dir] if os.path.lexists(self.data_dir) else self.data_dir.split(":")
