"""A tag for each word, which its first piece carries."""

from collections.abc import Collection, Iterator, Sequence
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np
import torch
from seqeval.metrics.sequence_labeling import get_entities, precision_recall_fscore_support

from ..data.columns import WORDS, column_of
from ..data.examples import Dataset, Examples
from ..data.options import MODEL_LENGTH, USUAL_LENGTH
from ..data.readers import tag_files
from ..data.readers.table import Column, read_table
from ..data.readers.tag_files import SCHEME, Sentence, holds_lists, is_conll, read_sentences
from ..data.readers.text_files import holds_lines, numbered_lines
from ..data.splitting import RowLayout
from ..data.word_pieces import Pieces, Spans, join_words, pieces_of
from ..errors import InputError
from ..evaluation.dev_set import DevSet
from ..iteration import batched
from ..models.heads.tagging import SupernetForTokenClassification
from ..models.labels import IGNORED_LABEL
from ..types import Config, Entity, Prediction, Record, Tokenizer
from .base.class_ids import are_unnamed
from .base.named_outputs import NamedOutputs
from .base.task import Loaded, Predict

_ONLY_TYPE = "entity"  # of the tags B and I
_Text = tuple[str, Spans | None]


class Tagging(NamedOutputs):
    kind = "a tagger"
    model_class = SupernetForTokenClassification
    defaults = {"max_seq_length": MODEL_LENGTH}
    longest_typical_length = USUAL_LENGTH
    finds_columns_in_each_file = True

    @property
    def class_columns(self) -> Sequence[str]:
        named = self.options.label_column
        return ["tags", "ner_tags", "labels", named] if named == "label" else [named]

    def missing_columns(self, path: Path, needs_label: bool, classes: Collection[str]) -> Record:
        if not (needs_label and self.options.label_column == "label" and is_conll(path, classes)):
            return {}
        column = tag_files.outer_tags_column(path, [*classes, *self.options.labels])
        return {"label_column": str(column)} if column else {}

    def row_layout(self, path: Path) -> RowLayout:
        if not holds_lists(path):
            return RowLayout(label_columns=[self.options.label_column], unit="sentences")
        column = column_of(path, self.options.text_columns[:1] or [*WORDS, "text"])
        return RowLayout(column, self.class_columns)

    def has_matching_head(self, config: Config) -> bool:
        return any(kind.endswith("ForTokenClassification") for kind in config.architectures or ())

    def names_in_training(self) -> list[str]:
        """Each type with every prefix in use, since validation may need one that training lacks."""
        tags = set()
        for sentence in (row for file in self._files("train") for row in self._read(file)):
            for tag, where in zip(sentence.tags, sentence.places, strict=True):
                if tag not in self.names and not SCHEME.fullmatch(tag):
                    raise InputError(
                        f"{where}: the tag {tag[:60]!r} is neither O nor like B-PER, with the "
                        f"prefix B, I, M, E, S, L or U. For other tags, list them with --labels"
                    )
                tags.add(tag)
        if tags <= {*self.names}:
            return list(self.names)
        prefixes = sorted({tag[0] for tag in tags - {"O"}})
        types = sorted({tag[1:] for tag in tags - {"O"}})
        return ["O", *(prefix + kind for kind in types for prefix in prefixes)]

    def inputs(self, path: Path, tokenizer: Tokenizer) -> Dataset:
        chunks = batched(self._texts(path, checks_tags=True), 1000)
        pieces = (text for texts in chunks for text in self._pieces(texts, tokenizer))
        return Examples({"input_ids": w["input_ids"]} for text in pieces for w in text.windows)

    def dev_sets(self, tokenizer: Tokenizer) -> dict[str, DevSet]:
        sentences = self._read(*self._files("validation"))
        data, seen = self._encode(sentences, tokenizer)
        # Without O, tags are such as parts of speech, and each word counts by itself.
        entity_tags = _as_seqeval_takes_them(self.names, joins_runs="O" in self.names)
        truth = [[entity_tags[tag] for tag in sentence.tags] for sentence in sentences]
        ends = list(accumulate(map(len, seen), initial=0))

        def metrics(logits: np.ndarray, _: np.ndarray) -> dict[str, float]:
            best = logits.argmax(1)
            tagged = [
                _tags(len(tags), words, best[start:end], entity_tags)
                for tags, words, (start, end) in zip(truth, seen, pairwise(ends), strict=True)
            ]
            scores = precision_recall_fscore_support(
                truth, tagged, average="micro", zero_division=0
            )
            return {"f1": scores[2], "precision": scores[0], "recall": scores[1]}

        return {"": DevSet(data, metrics, constant={"f1": 0.0})}

    def predict(
        self, path: Path, tokenizer: Tokenizer, predict: Predict, batch_size: int
    ) -> Iterator[Prediction]:
        for texts in batched(self._texts(path), 16 * batch_size):
            pieces, logits = self._pieces(texts, tokenizer), []
            for windows in batched((w for text in pieces for w in text.windows), batch_size):
                for window, rows in zip(windows, predict(windows), strict=True):
                    logits.append(rows[np.flatnonzero(window["labels"] != IGNORED_LABEL)])
            probabilities = torch.cat(logits or [torch.empty(0, 1)]).softmax(1)
            parts = probabilities.split([len(text.seen) for text in pieces])
            for (text, _), cut, part in zip(texts, pieces, parts, strict=True):
                yield {"text": text, "entities": list(self._entities(text, cut, part.numpy()))}

    def _ready_tokenizer(
        self, loaded: Loaded[Tokenizer], name: str, tokenizer_name: str | None, has_new_head: bool
    ) -> None:
        if not loaded.tokenizer.is_fast:
            raise InputError(f"the tokenizer of {name} gives no offsets, which tagging needs")

    def _word_column(self) -> Column:
        return self.options.text_columns[:1] or WORDS

    def _read(self, path: Path) -> list[Sentence]:
        """A file's tagged sentences. Numbers count the tags of `--labels`, or else the model's."""
        known = self.options.labels or ([] if are_unnamed(self.names) else self.names)
        numbered = {str(number): tag for number, tag in enumerate(known)} | {x: x for x in known}
        sentences = read_sentences(path, self._word_column(), self.class_columns)
        # CoNLL files name their tags, and there a 0 is a mistyped O.
        if not holds_lists(path):
            return sentences
        return [row._replace(tags=[numbered.get(x, x) for x in row.tags]) for row in sentences]

    def _texts(self, path: Path, checks_tags: bool = False) -> Iterator[_Text]:
        """Plain texts, or a file's words with spaces between them."""
        words, has_tags = self._word_column(), is_conll(path, self.names)
        if has_tags and checks_tags:
            return (join_words(sentence.words) for sentence in self._read(path))
        if holds_lines(path) and not has_tags:
            # Unstripped, since the offsets count the spaces.
            return ((line.rstrip("\n"), None) for _, line in numbered_lines(path))
        if has_tags or tag_files.has_words(path, words):
            return (
                join_words(sentence.words) for sentence in read_sentences(path, words, tags=None)
            )
        column = [*self.options.text_columns[:1], "text"]
        return ((row.values[0], None) for row in read_table(path, [column], keeps_empty=True))

    def _examples(self, path: Path, tokenizer: Tokenizer) -> Examples:
        return self._encode(self._read(path), tokenizer)[0]

    def _encode(
        self, sentences: Sequence[Sentence], tokenizer: Tokenizer
    ) -> tuple[Examples, list[np.ndarray]]:
        """The sentences' windows, and for each sentence the words that have a piece."""
        numbers = {name: number for number, name in enumerate(self.names)}
        examples, seen = Examples(), []
        for chunk in batched(sentences, 1000):
            texts = [join_words(sentence.words) for sentence in chunk]
            for sentence, pieces in zip(chunk, self._pieces(texts, tokenizer), strict=True):
                for tag, where in zip(sentence.tags, sentence.places, strict=True):
                    if tag not in numbers:
                        known = [*self.names][:20]
                        raise InputError(f"{where}: the tag {tag[:60]!r} is not one of {known}")
                tags = np.array([numbers[tag] for tag in sentence.tags], np.int16)
                seen.append(pieces.seen)
                for window in pieces.windows:
                    words = window["labels"]
                    labels = np.where(words < 0, IGNORED_LABEL, tags[words.clip(0)])
                    examples.append({"input_ids": window["input_ids"], "labels": labels})
        return examples, seen

    def _pieces(self, texts: Sequence[_Text], tokenizer: Tokenizer) -> list[Pieces]:
        return pieces_of(texts, tokenizer, self.max_length, self.options.doc_stride)

    def _entities(self, text: str, pieces: Pieces, probabilities: np.ndarray) -> Iterator[Entity]:
        count, seen = len(pieces.spans), pieces.seen
        confidence = np.zeros(count)
        confidence[seen] = probabilities.max(1)
        tags = _tags(count, seen, probabilities.argmax(1), _as_seqeval_takes_them(self.names))
        for kind, first, last in get_entities(tags):
            start, end = int(pieces.spans[first, 0]), int(pieces.spans[last, 1])
            mean = float(confidence[first : last + 1].mean())
            yield Entity(type=kind, text=text[start:end], start=start, end=end, probability=mean)


def _tags(count: int, seen: np.ndarray, best: np.ndarray, entity_tags: dict[str, str]) -> list[str]:
    tags, by_output = ["O"] * count, [*entity_tags.values()]
    for word, number in zip(seen.tolist(), best.tolist(), strict=True):
        tags[word] = by_output[number]
    return tags


def _as_seqeval_takes_them(names: Sequence[str], joins_runs: bool = True) -> dict[str, str]:
    """Each tag in the IOBES scheme. A run of one tag without a prefix, such as PER, is one entity,
    as in transformers' pipeline. Beside such tags, a lone letter is a type too."""
    has_scheme, tags = all(map(SCHEME.fullmatch, names)), {}
    for name in names:
        parts = SCHEME.fullmatch(name)
        if parts and (parts["type"] or (has_scheme and parts["prefix"])):
            prefix = {"M": "I", "L": "E", "U": "S"}.get(parts["prefix"], parts["prefix"])
            tags[name] = f"{prefix}-{parts['type'] or _ONLY_TYPE}"
        else:
            tags[name] = name if name == "O" else f"{'I' if joins_runs else 'S'}-{name}"
    return tags
