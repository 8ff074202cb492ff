"""A compression's three parts of the user's data, and how a model is scored on those held out."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import cached_property, partial
from pathlib import Path

from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..data.collate import Collator
from ..data.examples import Dataset
from ..data.readers.image_folders import FILE_COLUMN
from ..data.readers.text_files import holds_lines, read_lines
from ..data.splitting import Split
from ..distillation.augmentation import TextAugmentation, last_text
from ..distillation.transfer_set import TransferSet
from ..errors import InputError, notify
from ..evaluation.dev_set import DevSet, score_warnings
from ..evaluation.evaluator import plain_forward, stacked
from ..exporting.entry_points import entry_points
from ..exporting.onnx_files import in_onnx
from ..loading.job import Job
from ..loading.loaded_model import LoadedModel
from ..loading.sources import IN_MEMORY
from ..models.agreement import ZeroShotAgreement
from ..models.supernet import Supernet
from ..pruning.vocabulary import TrimmedVocabulary, trim_vocabulary
from ..storage.files import write_records
from ..storage.locations import anchored
from ..types import Batch, Record, Tokenizer
from .quality import AgreementScorer, Answer, LabelledScorer, Quality, Scorer
from .settings import Target
from .state import CompressionState

_LEAST_ROWS, _LEAST_BLOCKS = 100, 4
_COLUMN_FLAGS = ("text_columns", "label_column", "label_columns")


class CompressionData:
    """The training, validation and test rows. A test file that the user gives has its own `Job`,
    since it may have other columns."""

    def __init__(
        self, run: LoadedModel, job: Job, split: Split, seed: int, test: tuple[Path, Job] | None
    ) -> None:
        self.run, self.split, self.source = run, split, run.model
        if self._candidate_labels:
            _entailment_of(self.source)
        self.files, self._jobs = dict(split.files), dict.fromkeys(split.files, job)
        if test is not None:
            self.files["testing"], self._jobs["testing"] = test
        if not run.has_chosen_length:
            run.task.fit_length_to_distil(self.source, run.tokenizer, self.files.values())
        self.examples, self.warnings = dict[str, TransferSet](), list[str]()
        self._scorers, self._seed = dict[str, Scorer](), seed
        collate = Collator(self.source, run.tokenizer)
        for part in "testing", "validation", "training":
            inputs, held_out = self._inputs(part, run.tokenizer), [*self.examples.values()]
            self.examples[part] = TransferSet(inputs, self.source, collate, seed, held_out)
            if not self.examples[part]:
                file = self.files[part] if test and part == "testing" else split.source
                raise InputError(f"{file} has too few different rows that are not in the test")
        self._dev_sets = {part: self._dev_set(part) for part in ("testing", "validation")}

    @property
    def usual_length(self) -> int:
        return self.run.task.timed_length(self.source, round(self.examples["training"].mean_length))

    @property
    def augmentation(self) -> TextAugmentation | None:
        """A language model's text is its label, and a zero-shot pair's is served as it is. An
        embedder must place words that the texts lack."""
        if self.source.is_language_model or self.source.reads_images or self._candidate_labels:
            return None
        special_ids = {*self.run.tokenizer.all_special_ids}
        ids = range(self.run.tokenizer.vocab_size) if self.source.is_embedder else ()
        vocabulary = [token for token in ids if token not in special_ids]
        return TextAugmentation(self.examples["training"], special_ids, self._seed, vocabulary)

    @property
    def new_tokens(self) -> int | None:
        """What a timed generation writes, where the data says."""
        return None

    def add_targets(self, part: str, state: CompressionState, seconds: float) -> None:
        """Gives a part whatever its examples lack for a forward pass."""

    @property
    def _candidate_labels(self) -> Sequence[str]:
        return self.run.options.candidate_labels

    @cached_property
    def trimmed(self) -> TrimmedVocabulary:
        """The vocabulary of the training texts alone, so that the test shows what others suffer."""
        examples = self.examples["training"]
        texts = (examples[row]["input_ids"] for row in range(len(examples)))
        return trim_vocabulary(self.run.tokenizer, self.source, texts)

    def rows_to_score(self, part: str, most_tokens: float) -> int:
        """All the rows if they have labels or are ranked, and else enough to mean something."""
        examples = self.examples[part]
        if dev := self._dev_sets[part]:
            return len(dev.data)
        if self.run.task.ranks_documents:
            return len(examples)
        least = _LEAST_BLOCKS if self.source.is_language_model else _LEAST_ROWS
        return min(max(examples.rows_in(most_tokens), least), len(examples))

    def scorer(self, part: str, most_tokens: float) -> Scorer:
        if part not in self._scorers and (labels := self._candidate_labels):
            self._scorers[part] = AgreementScorer(
                self.source,
                answer_of(self.source, quantised=False),
                self.examples[part].in_their_order(),
                rows=-(-self.rows_to_score(part, most_tokens) // len(labels)) * len(labels),
                agreement=ZeroShotAgreement(labels, entailment=_entailment_of(self.source)),
            )
        elif part not in self._scorers:
            self._scorers[part] = self._labelled_scorer(part) or AgreementScorer(
                self.source,
                answer_of(self.source, quantised=False),
                self.examples[part],
                rows=self.rows_to_score(part, most_tokens),
                queries=self._queries(part) if self.run.task.ranks_documents else None,
            )
        return self._scorers[part]

    def test_fingerprint(self, most_tokens: float) -> str:
        return self.scorer("testing", most_tokens).fingerprint

    def plain_quality(self, model: Supernet, most_tokens: float) -> Quality:
        """Scores a model on the test rows, without quantising or trimming it."""
        return self.scorer("testing", most_tokens)(answer_of(model, quantised=False))

    def quality(self, model: Supernet, part: str, target: Target, most_tokens: float) -> Quality:
        """Scores a model as it will be served, down to the batches that quantising scales."""
        scorer, is_quantised = self.scorer(part, most_tokens), bool(target.quantize)
        batch_size = target.batch_size if is_quantised else None
        if model.reads_images:  # its own processor scales them in one step
            data = (
                dev.data
                if (dev := self._dev_sets[part])
                else self._inputs(part, self.run.tokenizer)
            )
            return scorer(answer_of(model, is_quantised), batch_size, (data, Collator(model)))
        if not target.trim_vocabulary:
            return scorer(answer_of(model, is_quantised), batch_size)
        model, tokenizer = self.trimmed.applied_to(model), self.trimmed.tokenizer
        answer, collate = answer_of(model, is_quantised), Collator(model, tokenizer)
        if isinstance(scorer, LabelledScorer):
            return scorer(answer, batch_size, (self._read_dev(part, tokenizer).data, collate))
        if model.agreement.is_per_token:
            return scorer(partial(self._at_the_sources_tokens, answer, collate), batch_size)
        return scorer(answer, batch_size, (self._inputs(part, tokenizer), collate))

    def notes(self, source_name: str) -> Record:
        """What the other commands need to score a run."""
        options, validation = self.run.options, self.files["validation"]
        notes = asdict(options) | {"train_file": (), "validation_file": str(validation)}
        del notes["space"]
        if (target := self.run.task.unlabelled_target) == "source_vectors":
            notes["source_model"] = None if Path(source_name).name == IN_MEMORY else source_name
        elif not self._dev_sets["validation"] and target != "file":
            notes |= self._labelled_by_the_source(validation)
        return anchored(notes)

    @contextmanager
    def _reading(self, part: str) -> Iterator[None]:
        task, config, flags = self.run.task, self.source.config, self._jobs[part].flags
        options, problem = task.options, config.problem_type
        columns = {key: flags[key] for key in _COLUMN_FLAGS if key in flags}
        task.options = replace(options, validation_file=str(self.files[part]), **columns)
        try:
            with self.split.blaming_the_source():
                yield
        finally:
            task.options, config.problem_type = options, problem  # a reranker's task sets its own

    def _at_the_sources_tokens(self, answer: Answer, collate: Collator, batch: Batch) -> Tensor:
        """A trimmed tagger splits some words further, so its logits must be lined up."""
        rows = [
            self.trimmed.reread(ids[mask != 0].tolist(), self.run.tokenizer, self.source.max_length)
            for ids, mask in zip(batch["input_ids"], batch["attention_mask"], strict=True)
        ]
        logits = answer(collate.inputs([{"input_ids": ids} for ids, _ in rows]))
        lined_up = [row[places] for row, (_, places) in zip(logits, rows, strict=True)]
        return pad_sequence(lined_up, batch_first=True)

    def _inputs(self, part: str, tokenizer: Tokenizer) -> Dataset:
        with self._reading(part):
            return self.run.task.inputs(self.files[part], tokenizer)

    def _queries(self, part: str) -> list[tuple[int, ...]]:
        """The first text of each pair, as ids."""
        examples, special_ids = self.examples[part], {*self.run.tokenizer.all_special_ids}
        pairs = (examples[row]["input_ids"] for row in range(len(examples)))
        return [tuple(ids[: last_text(ids, special_ids).start]) for ids in pairs]

    def _read_dev(self, part: str, tokenizer: Tokenizer) -> DevSet:
        with self._reading(part):
            return next(iter(self.run.task.dev_sets(tokenizer).values()))

    def _dev_set(self, part: str) -> DevSet | None:
        """Labels that nobody has named may be for something else. Those of a multi-label model
        may lie in a column each, which only its task can tell."""
        job = self._jobs[part]
        if not job.has_labels and not self.run.task.finds_label_columns:
            return None
        try:
            return self._read_dev(part, self.run.tokenizer)
        except InputError as error:
            if job.needs_labels:
                raise
            if job.has_labels and part == "testing":
                self._ignore_labels(str(error))
            return None

    def _labelled_scorer(self, part: str) -> LabelledScorer | None:
        """Labels that the source cannot predict say nothing of what its compression has lost."""
        if (dev := self._dev_sets[part]) is None:
            return None
        answer = answer_of(self.source, quantised=False)
        scorer = LabelledScorer(self.source, answer, dev, self.run.collate)
        if part != "testing" or not (warnings := score_warnings(scorer.source_scores, dev)):
            return scorer
        if self._jobs[part].needs_labels:
            self.warnings += [f"for the source, {warning}" for warning in warnings]
            return scorer
        self._ignore_labels(f"for the source, {warnings[0]}")
        if self._jobs["validation"] is self._jobs[part]:
            self._dev_sets["validation"] = None
        self._dev_sets[part] = None
        return None

    def _ignore_labels(self, reason: str) -> None:
        notify(f"the labels are not used, so quality is agreement with the source: {reason}")

    def _labelled_by_the_source(self, file: Path) -> Record:
        """A classifier's answers stand in for labels. Other heads need the user's own."""
        if self.run.task.unlabelled_target != "source_labels" or self._candidate_labels:
            return {"validation_file": None}
        if holds_lines(file):  # where the other parts' lines are blank
            lines = filter(None, read_lines(file))
            write_records(file := file.with_suffix(".jsonl"), ({"text": x} for x in lines))
        predictions = self.run.predictions(file, self.run.subnet("largest"))
        labelled = file.with_name("labelled-by-the-source.jsonl")
        if self.source.reads_images:
            images = ({FILE_COLUMN: x["image"], "label": x.get("label")} for x in predictions)
            if not labelled.exists():
                write_records(labelled, images)
            return {"validation_file": str(labelled), "label_column": "label"}
        rows = [dict(row) for row in predictions if row["text"] or row.get("text_pair")]
        texts = [key for key in ("text", "text_pair") if key in rows[0]]
        label = next(key for key in ("value", "label", "labels") if key in rows[0])
        write_records(labelled, ({key: row[key] for key in (*texts, label)} for row in rows))
        columns = {"text_columns": texts, "label_column": label, "label_columns": ()}
        return {"validation_file": str(labelled), **columns}


def _entailment_of(model: Supernet) -> int:
    """The output that the zero-shot pipeline reads."""
    names = [name.lower() for name in model.class_names]
    if (found := next((n for n, x in enumerate(names) if x.startswith("entail")), None)) is None:
        raise InputError(f"--candidate_labels needs a class named entailment, unlike {names[:20]}")
    return found


def answer_of(model: Supernet, quantised: bool) -> Answer:
    if quantised:
        small = model.extract(model.full_subnet, shares_embedding=True).cpu().eval()
        call = in_onnx(entry_points(small.hf_model(), small), ["model"], small, True)["model"]
        return lambda batch: stacked([*call(batch)])

    def answer(batch: Batch) -> Tensor:
        inputs = {key: x for key, x in batch.items() if key not in model.label_names}
        outputs = plain_forward(model, None)(inputs, model.full_subnet)
        return stacked([*outputs.values()]).float().cpu()

    return answer
