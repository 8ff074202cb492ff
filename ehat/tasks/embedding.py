"""Embedders. They learn from scored pairs, from queries with their documents, or from a teacher."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
import torch

from ..data.examples import Dataset, Examples
from ..data.options import OWN_LENGTH, USUAL_LENGTH
from ..data.readers.pair_files import TextRows, numbered, read_rows
from ..data.readers.text_files import holds_lines
from ..data.tokenising import bounded_for
from ..errors import InputError, notify, say
from ..evaluation import embedding_metrics
from ..evaluation.dev_set import DevSet
from ..iteration import batched
from ..models.heads.embedding import SupernetForEmbedding
from ..models.loading import find_weights, load_model
from ..models.sbert.pooling import paired_similarities
from ..models.supernet import Supernet
from ..storage.model_files import EMBEDDER_KEY, SETFIT_FILES
from ..types import Example, Prediction, Tokenizer
from .base.pretrained import tokenizer_of
from .base.task import Loaded, Predict
from .base.text_rows import TextRowsTask, with_texts

_QUERY, _DOCUMENT = ("query",), ("document", "passage", "corpus")


class _Side(NamedTuple):
    prompt_name: str | None
    role: str | None = None


_Part = tuple[Sequence[str], _Side]


class Embedding(TextRowsTask):
    model_class, reads_own_files, unlabelled_target = SupernetForEmbedding, True, "source_vectors"
    defaults, longest_typical_length = {"max_seq_length": OWN_LENGTH}, USUAL_LENGTH
    _model: SupernetForEmbedding

    def load_trained(self, name: str, tokenizer_name: str | None) -> Loaded[Tokenizer]:
        """Any checkpoint embeds, since the weights that it may lack start out doing nothing."""
        model, _ = load_model(SupernetForEmbedding, name)
        if _has_setfit_head(model):
            notify(f"the SetFit head of {name} is copied along unread; scores are of its vectors")
        return Loaded(model, tokenizer_of(tokenizer_name or name, model), [])

    def load_start(
        self, name: str | None, pretrained: bool, tokenizer_name: str | None
    ) -> Loaded[Tokenizer]:
        if not pretrained:
            return super().load_start(name, pretrained, tokenizer_name)
        loaded = self.load_trained(str(name), tokenizer_name)
        if _has_setfit_head(loaded.model) and not self.learns_from_teacher():
            raise InputError(f"pairs would move the vectors that the SetFit head of {name} reads")
        return loaded

    def fit_length(self, model: Supernet, tokenizer: Tokenizer, is_chosen: bool) -> None:
        """The model keeps its length limit and its prompts, unless the options give others."""
        self._model = cast(SupernetForEmbedding, model)
        own = self._model.embedder
        tokenizer.model_max_length = own.max_seq_length or tokenizer.model_max_length
        super().fit_length(model, tokenizer, is_chosen)
        if self.max_length <= (least := tokenizer.num_special_tokens_to_add()):
            raise InputError(f"max_seq_length is {self.max_length}, but embed needs {least + 1}")
        given = {"query": self.options.query_prompt, "document": self.options.document_prompt}
        own.prompts = own.prompts | {name: text for name, text in given.items() if text is not None}
        own.max_seq_length = self.max_length
        setattr(model.config, EMBEDDER_KEY, asdict(own))

    def learns_from_teacher(self) -> bool:
        return not self._read(self._files("train")[0]).are_pairs

    def compares_with_source(self) -> bool:
        return not self._read(*self._files("validation")).are_pairs

    def train_data(self, tokenizer: Tokenizer) -> dict[str, Dataset]:
        files = self._corpora()
        return {name: Examples(self._examples(file, tokenizer)) for name, file in files.items()}

    def inputs(self, path: Path, tokenizer: Tokenizer) -> Dataset:
        """Each side of a pair is a text of its own."""
        try:
            rows = self._read(path)  # whether it has scores decides the prompts
        except InputError:
            rows = read_rows(path, self._text_columns(), None)
        sides = ([*dict.fromkeys(side)] for side in zip(*rows.texts, strict=True))
        parts = zip(sides, self._prompts(rows), strict=True)
        found = (ids for part in parts for ids in self._ids(self._model, tokenizer, part))
        return Examples({"input_ids": ids} for ids in found)

    def dev_sets(self, tokenizer: Tokenizer) -> dict[str, DevSet]:
        """Each text is embedded once, however many rows it is in."""
        rows, own = self._read(*self._files("validation")), self._model.embedder
        sides = [numbered(side) for side in zip(*rows.texts, strict=True)]
        parts = [(texts, name) for (texts, _), name in zip(sides, self._prompts(rows), strict=True)]
        data = [ids for part in parts for ids in self._ids(self._model, tokenizer, part)]
        source = self._source_vectors(parts) if self.options.source_model else None
        if not rows.are_pairs and source is None:
            raise InputError(
                "single texts are scored against a model's vectors; give --source_model"
            )
        numbers = [np.array(side) for _, side in sides]
        metrics = embedding_metrics.scorer(own, numbers, rows.scores, source)
        constant = {} if rows.scores is None else {"spearman": 0.0}
        return {
            "": DevSet(
                Examples({"input_ids": ids} for ids in data), metrics, constant, len(rows.texts)
            )
        }

    def predict(
        self, path: Path, tokenizer: Tokenizer, predict: Predict, batch_size: int
    ) -> Iterator[Prediction]:
        columns = [["text"]] if holds_lines(path) else self._text_columns()
        for rows in batched(self._unlabelled(path, columns), batch_size):
            parts = ((side, _Side(self.options.prompt_name)) for side in zip(*rows, strict=True))
            sides = [
                predict([{"input_ids": ids} for ids in self._ids(self._model, tokenizer, part)])
                for part in parts
            ]
            for number, texts in enumerate(rows):
                record, vectors = with_texts(texts), [side[number][None] for side in sides]
                if len(texts) == 1:
                    record["embedding"] = vectors[0][0].tolist()
                else:
                    record["value"] = float(
                        paired_similarities(vectors[0], vectors[1], self._model.embedder.similarity)
                    )
                yield record

    def _ready_tokenizer(
        self, loaded: Loaded[Tokenizer], name: str, tokenizer_name: str | None, has_new_head: bool
    ) -> None:
        """A GPT's texts get no end token."""

    def _read(self, path: Path) -> TextRows:
        return read_rows(path, self._text_columns(), self.options.label_column)

    def _prompts(self, rows: TextRows) -> list[_Side]:
        """For each side. A pair without a score is a query and its document."""
        if not rows.are_pairs or rows.scores is not None:
            return [_Side(self.options.prompt_name)] * len(rows.texts[0])
        known = self._model.embedder.prompts
        found = ([name for name in names if name in known] for names in (_QUERY, _DOCUMENT))
        best = (max(names, key=lambda name: bool(known[name]), default=None) for names in found)
        return [*map(_Side, best, ("query", "document"))]

    def _ids(
        self, model: SupernetForEmbedding, tokenizer: Tokenizer, part: _Part
    ) -> list[list[int]]:
        texts = [bounded_for(tokenizer, text, self.max_length) for text in part[0]]
        rows = [
            ids for run in batched(texts, 1000) for ids in model.tokenised(run, tokenizer, *part[1])
        ]
        if not all(rows):
            raise InputError("a text is empty, and this tokenizer adds no token to embed it by")
        return rows

    def _examples(self, path: Path, tokenizer: Tokenizer) -> Iterator[Example]:
        rows = self._read(path)
        pairs = "pairs, with in-batch negatives" if rows.scores is None else "scored pairs"
        say(f"{path.name} holds {pairs if rows.are_pairs else 'texts, from a teacher'}")
        parts = zip(zip(*rows.texts, strict=True), self._prompts(rows), strict=True)
        columns: list[Sequence[object]] = [
            self._ids(self._model, tokenizer, part) for part in parts
        ]
        for values in zip(*columns, *([rows.scores] if rows.scores else []), strict=True):
            yield dict(zip(("input_ids", "pair_input_ids", "labels"), values, strict=False))

    def _source_vectors(self, parts: Sequence[_Part]) -> torch.Tensor:
        """With this model's prompts and length, since those are the texts that it sees."""
        name = str(self.options.source_model)
        with torch.random.fork_rng([]):
            loaded, tokenizer, _ = self.load_trained(str(find_weights(name)), None)
        source, own = cast(SupernetForEmbedding, loaded), self._model.embedder
        if source.embedding_size != self._model.embedding_size:
            raise InputError(
                f"the vectors of {name} have {source.embedding_size} numbers, unlike the model's"
            )
        kept = "prompts", "default_prompt_name", "max_seq_length"
        getattr(source.config, EMBEDDER_KEY).update({key: getattr(own, key) for key in kept})
        source.to(self._model.device)
        return source.encode_ids(
            [ids for part in parts for ids in self._ids(source, tokenizer, part)]
        )


def _has_setfit_head(model: Supernet) -> bool:
    return SETFIT_FILES[0] in model.source_files
