"""Pairs of a source and a target text, for a pretrained encoder-decoder."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import zip_longest
from pathlib import Path

from ..data.columns import find_columns
from ..data.data_file import data_file
from ..data.examples import Dataset, Examples
from ..data.options import MODEL_LENGTH, USUAL_LENGTH
from ..data.readers.parallel_files import Sides, find_sides
from ..data.readers.table import first_rows, read_table, spelling
from ..data.readers.text_files import read_lines
from ..data.tokenising import bounded_for
from ..errors import InputError, notify
from ..evaluation import text_metrics
from ..evaluation.dev_set import DevSet
from ..iteration import batched
from ..models.heads.seq2seq import SupernetForSeq2SeqLM
from ..models.supernet import Supernet
from ..types import Example, Prediction, Record, Tokenizer
from .base.task import Predict, Task
from .base.text_rows import TextRowsTask, Texts

Pair = tuple[str, str, str]  # where it stands, its source and its target

_USUAL_COLUMNS = (
    *(("source", "target"), ("src", "tgt"), ("input", "output"), ("input text", "target text")),
    *((text, "summary") for text in ("text", "document", "article", "dialogue")),
    *(("text", "target"), ("text", "translation"), ("article", "highlights")),
)


class Seq2Seq(TextRowsTask):
    """The task `seq2seq`. A long source is cut. A long target is an error, since a model that
    learns from cut ones stops in mid-sentence."""

    model_class = SupernetForSeq2SeqLM
    may_trim_vocabulary = False
    generated_metrics = text_metrics.METRICS
    longest_typical_length = USUAL_LENGTH
    defaults = {"max_seq_length": MODEL_LENGTH}

    def fit_length(self, model: Supernet, tokenizer: Tokenizer, is_chosen: bool) -> None:
        super().fit_length(model, tokenizer, is_chosen)
        self._limit = model.max_length
        jobs = (getattr(model.config, "task_specific_params", None) or {}).values()
        prefixes = [job["prefix"] for job in jobs if isinstance(job, dict) and job.get("prefix")]
        if prefixes and self.options.prefix is None:
            notify(f"there is no --prefix; the model knows {', '.join(map(repr, prefixes))}")

    def missing_columns(self, path: Path, needs_label: bool, classes: Collection[str]) -> Record:
        """A table's source and target have usual names, or are named by their languages."""
        if not (path.is_file() and data_file(path).is_table):
            return {}
        options, found = self.options, {}
        languages = str(options.source_lang), str(options.target_lang)
        pairs = languages, *_USUAL_COLUMNS
        names = {spelling(x): x for x in first_rows(path, [first for first, _ in pairs], count=1)}
        asked = [*map(spelling, options.text_columns)]
        for source, target in ([*map(spelling, pair)] for pair in pairs):
            if names.keys() >= {source, target} and asked in ([], [source]):
                found = {"text_columns": (names[source],), "label_column": names[target]}
                break
        if not found and not asked:
            found = {"text_columns": tuple(find_columns(path).texts[:1])}
        if options.label_column != "label" or "label" in names:
            found.pop("label_column", None)
        return {key: value for key, value in found.items() if value != getattr(options, key)}

    def train_data(self, tokenizer: Tokenizer) -> dict[str, Dataset]:
        files = self._sources("train")
        return {name: self._tokenised(self._pairs(x), tokenizer) for name, x in files.items()}

    def dev_sets(self, tokenizer: Tokenizer) -> dict[str, DevSet]:
        return {"": DevSet(self._tokenised(self._dev_pairs(), tokenizer), None, constant={})}

    def references(self) -> list[str]:
        """The validation set's targets, as they are written."""
        return [target for _, _, target in self._dev_pairs()]

    def predict(
        self, path: Path, tokenizer: Tokenizer, predict: Predict, batch_size: int
    ) -> Iterator[Prediction]:
        return Task.predict(self, path, tokenizer, predict, batch_size)

    def encode_texts(self, texts: Sequence[Texts], tokenizer: Tokenizer) -> list[list[int]]:
        return [tokenizer(*row, verbose=False)["input_ids"] for row in texts]

    def encode_prompts(self, lines: Sequence[str], tokenizer: Tokenizer) -> list[list[int]]:
        """Long lines are not cut, so that the caller can refuse them."""
        limit, prefix = self._limit, self.options.prefix or ""
        texts = [prefix + bounded_for(tokenizer, line, limit) for line in lines]
        ids = tokenizer(texts, verbose=False)["input_ids"]
        return [row if line.strip() else [] for row, line in zip(ids, lines, strict=True)]

    def decode_result(self, ids: Sequence[int], tokenizer: Tokenizer) -> str:
        return str(tokenizer.decode([*ids], skip_special_tokens=True)).strip()

    def score_generated(
        self, tokenizer: Tokenizer, generate: Callable[[list[list[int]]], list[str]]
    ) -> Record:
        _, sources, references = zip(*self._dev_pairs(), strict=True)
        tokens = self._tokens([[source] for source in sources], tokenizer)
        texts = generate([example["input_ids"] for example in tokens])
        return text_metrics.bleu_scores(texts, references, is_tokenised=False) | {
            metric: text_metrics.text_score(metric, texts, references).value
            for metric in text_metrics.METRICS[1:]
        }

    def _tokens(
        self, rows: Sequence[Texts], tokenizer: Tokenizer, length: int = 0, is_plain: bool = False
    ) -> list[Example]:
        if len(rows[0]) != 1:
            raise InputError(
                "--text_columns must name the source alone, and --label_column its target"
            )
        prefix = self.options.prefix or ""
        return super()._tokens([[prefix + text] for (text,) in rows], tokenizer, length)

    def _sources(self, split: str) -> dict[str, Path | Sides]:
        """A split's tables, or else its parallel files."""
        options = self.options
        named = options.train_file if split == "train" else [options.validation_file]
        if any(name and Path(name).is_file() for name in named):
            return {**self._corpora(split)}
        if not (options.source_lang and options.target_lang):
            raise InputError(
                "seq2seq needs tables as --train_file and --validation_file, or parallel files "
                "with --source_lang and --target_lang"
            )
        found = find_sides(options, split if split == "train" else options.split)
        if any(sides.is_binarised for sides in found):
            raise InputError("a pretrained model reads text, and not fairseq's binarised files")
        self.files_found += (file for sides in found for file in sides)
        return {f"{number}-{sides.source.name}": sides for number, sides in enumerate(found, 1)}

    def _dev_pairs(self) -> Iterator[Pair]:
        (source,) = self._sources("validation").values()
        return self._pairs(source)

    def _pairs(self, source: Path | Sides) -> Iterator[Pair]:
        if isinstance(source, Path):
            columns = [*self._text_columns()[:1], [self.options.label_column]]
            for where, (text, target) in read_table(source, columns):
                if not text.strip():  # a blank target may mean that there is nothing to write
                    raise InputError(f"{where}: the source is blank")
                yield where, text, target
            return
        lines = zip_longest(*map(read_lines, source), fillvalue="")
        for number, (text, target) in enumerate(lines, 1):
            if bool(text.strip()) != bool(target.strip()):
                raise InputError(
                    f"line {number} is blank or missing in only one of {source.source} and "
                    f"{source.target}; each line must face its translation"
                )
            if text.strip():
                yield f"{source.target}, line {number}", text.strip(), target.strip()

    def _tokenised(self, pairs: Iterable[Pair], tokenizer: Tokenizer) -> Examples:
        examples, limit = Examples(), self._limit
        for chunk in batched(pairs, 1000):
            places, sources, targets = zip(*chunk, strict=True)
            bounded = [bounded_for(tokenizer, target, limit) for target in targets]
            labels = tokenizer(text_target=bounded, verbose=False)["input_ids"]
            tokens = self._tokens([[source] for source in sources], tokenizer)
            for where, example, ids in zip(places, tokens, labels, strict=True):
                if len(ids) > limit:
                    raise InputError(
                        f"{where}: the target has {len(ids)} tokens or more, but {limit} fit"
                    )
                examples.append({**example, "labels": ids})
        if not len(examples):
            raise InputError("the data has no pair of a source and a target")
        return examples
