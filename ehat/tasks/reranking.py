"""Cross-encoders, which read a query with a document and say how relevant it is."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Final

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer

from ..data.columns import DOCUMENTS, QUERIES
from ..data.data_file import data_file
from ..data.examples import Dataset, Examples
from ..data.options import OWN_LENGTH, USUAL_LENGTH
from ..data.readers.pair_files import TextRows, numbered, read_rows
from ..data.readers.table import Column
from ..errors import InputError
from ..evaluation import metrics
from ..evaluation.dev_set import DevSet
from ..iteration import batched
from ..models.heads.classification import SupernetForSequenceClassification
from ..models.loading import stored_config
from ..models.sbert import cross_encoders
from ..models.supernet import Supernet
from ..storage.model_files import MODULES_FILE, SETTINGS_FILE
from ..types import Config, Prediction, Record, Tokenizer
from .base.class_ids import has_head_to_keep
from .base.task import Loaded, Predict
from .base.text_rows import TextRowsTask, Texts, with_texts

# transformers' name for it, also with one output
_BINARY_LOSS: Final = "multi_label_classification"
_SERVED_PROBLEM = "ehat_problem_type"  # in a config: the source's, for which that stands in


class Reranking(TextRowsTask):
    model_class, reads_own_files = SupernetForSequenceClassification, True
    usual_texts, ranks_documents, unlabelled_target = (QUERIES, DOCUMENTS), True, "file"
    defaults, longest_typical_length = {"max_seq_length": OWN_LENGTH}, USUAL_LENGTH
    _config: Config

    def model_options(self) -> Record:
        return {"num_labels": 1, "problem_type": _BINARY_LOSS}

    def load_start(
        self, name: str | None, pretrained: bool, tokenizer_name: str | None
    ) -> Loaded[Tokenizer]:
        loaded = super().load_start(name, pretrained, tokenizer_name)
        if pretrained and (stored := stored_config(str(name))) and not has_head_to_keep(stored):
            return self._with_new_head(loaded, str(name), tokenizer_name)
        return loaded

    def load_trained(self, name: str, tokenizer_name: str | None) -> Loaded[Tokenizer]:
        loaded = super().load_trained(name, tokenizer_name)
        if (config := loaded.model.config).num_labels != 1 or not has_head_to_keep(config):
            raise InputError(f"{name} is no reranker, which gives one score to a pair of texts")
        return loaded

    def load_teacher(self, name: str, tokenizer: Tokenizer) -> Supernet:
        (teacher := super().load_teacher(name, tokenizer)).config.problem_type = _BINARY_LOSS
        return teacher

    def _ready_tokenizer(
        self, loaded: Loaded[Tokenizer], name: str, tokenizer_name: str | None, has_new_head: bool
    ) -> None:
        super()._ready_tokenizer(loaded, name, tokenizer_name, has_new_head)
        model, is_run = loaded.model, Path(name, SETTINGS_FILE).exists()
        if loaded.tokenizer.chat_template and MODULES_FILE not in model.source_files:
            # A new head, and a run without such files, learn from the pair as it is.
            files = cross_encoders.files_for(uses_template=not has_new_head and not is_run)
            model.source_files = {**model.source_files, **files}
        if not hasattr(model.config, _SERVED_PROBLEM):
            stored = None if has_new_head else stored_config(name)
            problem = stored and stored.problem_type
            is_for_training = is_run and problem == _BINARY_LOSS
            setattr(model.config, _SERVED_PROBLEM, None if is_for_training else problem)

    def ready_to_serve(self, model: Supernet, tokenizer: Tokenizer) -> None:
        """vLLM and the pipeline choose the activation by the problem type."""
        model.config.problem_type = model.config.__dict__.pop(_SERVED_PROBLEM, None)

    def fit_length(self, model: Supernet, tokenizer: Tokenizer, is_chosen: bool) -> None:
        self._config = model.config
        super().fit_length(model, tokenizer, is_chosen)

    def train_data(self, tokenizer: Tokenizer) -> dict[str, Dataset]:
        files, count = (self._corpora()), self.options.negatives
        return {
            name: self._encode(self._read(file, count), tokenizer) for name, file in files.items()
        }

    def inputs(self, path: Path, tokenizer: Tokenizer) -> Dataset:
        try:
            rows = self._read(path, self.options.negatives)
        except InputError:  # labels of another kind show that not all pairs are relevant
            if not (rows := read_rows(path, self._text_columns(), None)).are_pairs:
                raise
        return self._with_labels(((texts, 0) for texts in rows.texts), tokenizer)

    def dev_sets(self, tokenizer: Tokenizer) -> dict[str, DevSet]:
        """A query without a relevant document has no rank, and counts only in the loss."""
        self._config.problem_type = _BINARY_LOSS
        (file,) = self._files("validation")
        rows, groups = self._read(file, self.options.candidates - 1), defaultdict(list)
        for number, (query, _) in enumerate(rows.texts):
            groups[query].append(number)
        is_relevant = np.array(rows.scores) >= 0.5
        if not (
            ranked := [own for own in groups.values() if 0 < is_relevant[own].sum() < len(own)]
        ):
            raise InputError(f"{file} has no query with both a relevant and an irrelevant document")

        def mrr(logits: np.ndarray, _: np.ndarray) -> dict[str, float]:
            ranks = [metrics.reciprocal_rank(logits[own, 0], is_relevant[own]) for own in ranked]
            return {"mrr": float(np.mean(ranks))}

        return {"": DevSet(self._encode(rows, tokenizer), mrr, {})}

    def predict(
        self, path: Path, tokenizer: Tokenizer, predict: Predict, batch_size: int
    ) -> Iterator[Prediction]:
        pairs = (
            read_rows(path, [], "").texts
            if data_file(path).format == "squad"
            else self._unlabelled(path, self._text_columns())
        )
        for rows in batched(pairs, batch_size):
            for texts, logit in zip(rows, predict(self._tokens(rows, tokenizer)), strict=True):
                record = with_texts(texts)
                record["value"], record["probability"] = float(logit), float(logit.sigmoid())
                yield record

    def _text_columns(self) -> list[Column]:
        if len(columns := super()._text_columns()) != 2:
            raise InputError("--text_columns must name a query's column, and a document's")
        return columns

    def _read(self, path: Path, negatives: int) -> TextRows:
        rows = read_rows(path, self._text_columns(), self.options.label_column, (0, 1))
        if not rows.are_pairs:
            raise InputError(
                f"{path} holds single texts, but reranking needs queries and documents"
            )
        return (
            rows
            if rows.scores and min(rows.scores) < 0.5
            else _with_negatives(rows.texts, negatives, path)
        )

    def _encode(self, rows: TextRows, tokenizer: Tokenizer) -> Examples:
        return self._with_labels(zip(rows.texts, rows.scores or (), strict=True), tokenizer)


def _with_negatives(pairs: Sequence[Texts], count: int, path: Path) -> TextRows:
    """Each query also gets the other documents that share its words most, as from a first stage."""
    (queries, asked), (documents, answers) = (numbered(side) for side in zip(*pairs, strict=True))
    relevant = defaultdict(list)
    for query, document in dict.fromkeys(zip(asked, answers, strict=True)):
        relevant[query].append(document)
    if len(documents) < 2:
        raise InputError(f"{path} has only one document, so there is no wrong one to rank it above")
    words = TfidfVectorizer(sublinear_tf=True, token_pattern=r"[\u2e80-\ud7ff]|\w+|\S")
    index, texts, scores = words.fit_transform(documents).T.tocsr(), list[Texts](), []
    for query, row in enumerate(words.transform(queries)):
        own = relevant[query]
        nearest = np.argsort(-(row @ index).toarray()[0], kind="stable")[: count + len(own)]
        wrong = [number for number in nearest.tolist() if number not in own][:count]
        texts += [(queries[query], documents[number]) for number in own + wrong]
        scores += [1.0] * len(own) + [0.0] * len(wrong)
    return TextRows(texts, scores)
