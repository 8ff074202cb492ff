"""Cross-encoders, which read a query with a document and say how relevant it is."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Final

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer
from torch import Tensor

from ..data.columns import DOCUMENTS, QUERIES
from ..data.data_file import data_file
from ..data.examples import Dataset, Examples
from ..data.options import MODEL_LENGTH, USUAL_LENGTH
from ..data.readers.pair_files import TextRows, numbered, read_rows
from ..data.readers.table import Column
from ..errors import InputError
from ..evaluation import metrics
from ..evaluation.dev_set import DevSet
from ..models.loading import stored_config
from ..models.sbert import cross_encoders
from ..models.supernet import Supernet
from ..storage.model_files import MODULES_FILE, SETTINGS_FILE
from ..types import Prediction, Record, Tokenizer
from .base.class_ids import has_head_to_keep
from .base.task import Loaded
from .base.text_rows import TextRowsTask, Texts

# transformers' name for it, also with one output
_BINARY_LOSS: Final = "multi_label_classification"
_SERVED_PROBLEM = "ehat_problem_type"  # in a config: the source's, for which that stands in


class Reranking(TextRowsTask):
    defaults = {"max_seq_length": MODEL_LENGTH}
    longest_typical_length = USUAL_LENGTH
    usual_texts = (QUERIES, DOCUMENTS)
    ranks_documents = True
    unlabelled_target = "file"

    def model_options(self) -> Record:
        return {"num_labels": 1, "problem_type": _BINARY_LOSS}

    def load_start(
        self, name: str | None, pretrained: bool, tokenizer_name: str | None
    ) -> Loaded[Tokenizer]:
        loaded = super().load_start(name, pretrained, tokenizer_name)
        if pretrained and (stored := stored_config(str(name))) and not has_head_to_keep(stored):
            return self._with_new_head(loaded, str(name))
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
        """Restores the problem type, by which vLLM and the pipeline choose the activation."""
        model.config.problem_type = model.config.__dict__.pop(_SERVED_PROBLEM, None)

    def inputs(self, path: Path, tokenizer: Tokenizer) -> Dataset:
        try:
            rows = self._read(path, self.options.negatives)
        except InputError:  # labels of another kind show that not all pairs are relevant
            if not (rows := read_rows(path, self._text_columns(), label=None)).are_pairs:
                raise
        return self._with_labels(((texts, 0) for texts in rows.texts), tokenizer)

    def dev_sets(self, tokenizer: Tokenizer) -> dict[str, DevSet]:
        """The one set, scored by MRR. A query with no relevant document counts only in the loss."""
        self._config.problem_type = _BINARY_LOSS
        (file,) = self._files("validation")
        rows, groups = self._read(file, self.options.candidates - 1), defaultdict(list)
        for number, (query, _) in enumerate(rows.texts):
            groups[query].append(number)
        is_relevant = np.array(rows.scores) >= 0.5
        ranked = [group for group in groups.values() if 0 < is_relevant[group].sum() < len(group)]
        if not ranked:
            raise InputError(f"{file} has no query with both a relevant and an irrelevant document")

        def mrr(logits: np.ndarray, _: np.ndarray) -> dict[str, float]:
            ranks = [metrics.reciprocal_rank(logits[at, 0], is_relevant[at]) for at in ranked]
            return {"mrr": float(np.mean(ranks))}

        return {"": DevSet(self._encode(rows, tokenizer), mrr, constant={})}

    def read_texts(self, path: Path) -> Iterable[Texts]:
        if data_file(path).format == "squad":
            return read_rows(path, columns=[], label=None).texts
        return super().read_texts(path)

    def _prediction(self, logits: Tensor) -> Prediction:
        return {"value": float(logits), "probability": float(logits.sigmoid())}

    def _examples(self, path: Path, tokenizer: Tokenizer) -> Examples:
        return self._encode(self._read(path, self.options.negatives), tokenizer)

    def _text_columns(self) -> list[Column]:
        if len(columns := super()._text_columns()) != 2:
            raise InputError("--text_columns must name a query's column, and a document's")
        return columns

    def _read(self, path: Path, negatives: int) -> TextRows:
        rows = read_rows(path, self._text_columns(), self.options.label_column, bounds=(0, 1))
        if not rows.are_pairs:
            raise InputError(
                f"{path} holds single texts, but reranking needs queries and documents"
            )
        has_negatives = rows.scores and min(rows.scores) < 0.5
        return rows if has_negatives else _with_negatives(rows.texts, negatives, path)

    def _encode(self, rows: TextRows, tokenizer: Tokenizer) -> Examples:
        return self._with_labels(zip(rows.texts, rows.scores or (), strict=True), tokenizer)


def _with_negatives(pairs: Sequence[Texts], count: int, path: Path) -> TextRows:
    """Adds hard negatives: each query's nearest documents by TF-IDF, as from a first stage."""
    (queries, asked), (documents, answers) = (numbered(side) for side in zip(*pairs, strict=True))
    relevant = defaultdict(list)
    for query, document in dict.fromkeys(zip(asked, answers, strict=True)):
        relevant[query].append(document)
    if len(documents) < 2:
        raise InputError(f"{path} has only one document, so there is no wrong one to rank it above")
    tfidf = TfidfVectorizer(sublinear_tf=True, token_pattern=r"[\u2e80-\ud7ff]|\w+|\S")
    index, texts, scores = tfidf.fit_transform(documents).T.tocsr(), list[Texts](), []
    for query, row in enumerate(tfidf.transform(queries)):
        right = relevant[query]
        nearest = np.argsort(-(row @ index).toarray()[0], kind="stable")[: count + len(right)]
        wrong = [number for number in nearest.tolist() if number not in right][:count]
        texts += [(queries[query], documents[number]) for number in right + wrong]
        scores += [1.0] * len(right) + [0.0] * len(wrong)
    return TextRows(texts, scores)
