"""SQuAD 1.1 and 2.0. A long context is read in overlapping windows."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ..data.columns import column_of
from ..data.examples import Dataset, Examples
from ..data.readers import squad_files
from ..data.readers.squad_files import Question
from ..data.splitting import RowLayout
from ..data.tokenising import text_parts, tokens_of_parts
from ..errors import InputError, notify
from ..evaluation.dev_set import DevSet
from ..evaluation.evaluator import concatenated
from ..evaluation.squad_metrics import score_answers
from ..iteration import batched
from ..models.heads.question_answering import SupernetForQuestionAnswering
from ..types import Example, Prediction, Record, Tokenizer
from .base.pretrained import PretrainedTask
from .base.task import Predict

MAX_QUESTION_TOKENS, MAX_ANSWER_TOKENS = 64, 30
_COLUMNS = ("input_ids", "token_type_ids")
# Those columns; whether a token is special (-1), the question's or the context's; and its span.
_Tokens = tuple[dict[str, np.ndarray], np.ndarray, np.ndarray]


class Window(NamedTuple):
    question: int
    first: int  # the place of its first context token
    summary: int  # the token that stands for no answer: BERT's first, or GPT's last
    spans: np.ndarray  # of each context token, its first character and the one after its last


class Squad(PretrainedTask):
    model_class = SupernetForQuestionAnswering
    defaults = {"max_seq_length": 384}

    @property
    def may_abstain(self) -> bool:
        return self.name == "squad_v2"

    def row_layout(self, path: Path) -> RowLayout:
        return RowLayout(column_of(path, self.options.text_columns[:1] or ["context"]))

    def train_data(self, tokenizer: Tokenizer) -> dict[str, Dataset]:
        files: dict[str, Path | None] = {**self._corpora("train", *self._patterns("train"))}
        return {
            name: Examples(row for row, _ in self._windows(self._trainable(file), tokenizer))
            for name, file in (files or {"train": None}).items()
        }

    def inputs(self, path: Path, tokenizer: Tokenizer) -> Dataset:
        return self._encode(squad_files.read_questions(path, with_answers=False), tokenizer)[0]

    def dev_sets(self, tokenizer: Tokenizer) -> dict[str, DevSet]:
        files = self._files("validation", *self._patterns("dev"))
        questions = self._read(files[0] if files else None, "validation")
        data, windows = self._encode(questions, tokenizer)

        def metrics(logits: np.ndarray, _: np.ndarray) -> dict[str, float]:
            return score_answers(self._answers(questions, windows, logits), questions)

        constant = score_answers([""] * len(questions), questions)
        return {"": DevSet(data, metrics, constant, scored=len(questions))}

    def predict(
        self, path: Path, tokenizer: Tokenizer, predict: Predict, batch_size: int
    ) -> Iterator[Prediction]:
        asked = squad_files.read_questions(path, with_answers=False)
        for questions in batched(asked, 16 * batch_size):
            data, windows = self._encode(questions, tokenizer)
            batches = batched((data[i] for i in range(len(data))), batch_size)
            answers = self._answers(questions, windows, concatenated(list(map(predict, batches))))
            for question, answer in zip(questions, answers, strict=True):
                yield {"id": question.id, "question": question.text, "answer": answer}

    def _patterns(self, stem: str) -> list[str]:
        return [f"{stem}-{'v2.0' if self.may_abstain else 'v1.1'}.json", f"{stem}.json"]

    def _read(self, file: Path | None, split: str) -> list[Question]:
        if file is None:
            return squad_files.from_hub(self.name, split)
        questions = squad_files.read_questions(file)
        for question in questions:
            if not question.answers and not self.may_abstain:
                raise InputError(
                    f"{file}: the question {question.id!r} has no answer; use the task squad_v2"
                )
        return questions

    def _trainable(self, file: Path | None) -> list[Question]:
        kept, moved, lost = [], [], []
        for question in self._read(file, "train"):
            answer = squad_files.located(question)
            if question.answers and answer is None:
                lost.append(question.id)
                continue
            kept.append(question)
            if answer and answer not in question.answers:
                moved.append(question.id)
        for names, fate in (moved, "but nearby"), (lost, "nor nearby, and are left out"):
            if names:
                notify(
                    f"{file or self.name}: {len(names)} answers are not at their answer_start, "
                    f"{fate}; the first is of the question {names[0]!r}"
                )
        if not kept:
            raise InputError(f"{file}: no answer is at or near its answer_start")
        return kept

    def _encode(
        self, questions: Sequence[Question], tokenizer: Tokenizer
    ) -> tuple[Examples, list[Window]]:
        examples, windows = Examples(), []
        for example, window in self._windows(questions, tokenizer):
            examples.append(example)
            windows.append(window)
        return examples, windows

    def _windows(
        self, questions: Sequence[Question], tokenizer: Tokenizer
    ) -> Iterator[tuple[Example, Window]]:
        room = self.max_length - tokenizer.num_special_tokens_to_add(pair=True)
        if room < 4:
            raise InputError(f"max_seq_length is {self.max_length}, too short for {self.name}")
        longest_question = min(MAX_QUESTION_TOKENS, room // 2)
        encode = _by_offsets if tokenizer.is_fast else _by_words
        encoded = (row for chunk in batched(questions, 64) for row in encode(chunk, tokenizer))
        for number, (columns, parts, spans) in enumerate(encoded):
            context = np.flatnonzero(parts == 1)
            frame = parts != 1
            frame[np.flatnonzero(parts == 0)[longest_question:]] = False
            size = self.max_length - frame.sum()
            overlap = min(self.options.doc_stride, size // 2)
            for start in range(0, max(len(context) - overlap, 1), size - overlap):
                inside, kept = context[start : start + size], frame.copy()
                kept[inside] = True
                first = int(kept[: inside[0]].sum()) if len(inside) else 0
                summary = 0 if parts[0] < 0 else int(kept.sum()) - 1
                window = Window(number, first, summary, spans[inside].astype(np.int32))
                tokens = {key: values[kept].tolist() for key, values in columns.items()}
                yield tokens | _positions(questions[number], window), window

    def _answers(
        self, questions: Sequence[Question], windows: Sequence[Window], logits: np.ndarray
    ) -> list[str]:
        """The best span of all a question's windows, unless no answer scores higher in each."""
        answers = [""] * len(questions)
        best, abstaining = np.full(len(questions), -np.inf), np.full(len(questions), np.inf)
        for (number, first, summary, spans), both in zip(windows, logits, strict=True):
            abstaining[number] = min(abstaining[number], both[:, summary].sum())
            if not len(spans):
                continue
            starts, ends = both[:, first : first + len(spans)]
            ends = np.pad(ends, (0, MAX_ANSWER_TOKENS - 1), constant_values=-np.inf)
            scores = starts[:, None] + sliding_window_view(ends, MAX_ANSWER_TOKENS)
            start, more = divmod(int(scores.argmax()), MAX_ANSWER_TOKENS)
            if scores[start, more] > best[number]:
                best[number], context = scores[start, more], questions[number].context
                answers[number] = context[spans[start, 0] : spans[start + more, 1]]
        declines = self.may_abstain & (abstaining > best)
        return ["" if no else answer.strip() for answer, no in zip(answers, declines, strict=True)]


def _by_offsets(questions: Sequence[Question], tokenizer: Tokenizer) -> Iterator[_Tokens]:
    """Each pair's tokens. A long context's later parts are tokenised apart, and then inserted."""
    contexts = [[*text_parts(question.context)] for question in questions]
    texts = [q.text.strip() for q in questions], [first for (_, first), *_ in contexts]
    encoded = tokenizer(*texts, return_offsets_mapping=True, verbose=False)
    for row, (_, *later) in enumerate(contexts):
        parts = np.array([-1 if part is None else part for part in encoded.sequence_ids(row)])
        columns = {key: np.array(encoded[key][row]) for key in _COLUMNS if key in encoded}
        spans = np.array(encoded["offset_mapping"][row])
        if later and 1 in parts:
            ids, offsets, _ = tokens_of_parts(later, tokenizer)
            end = np.flatnonzero(parts == 1)[-1] + 1
            for key, values in columns.items():
                added = ids if key == "input_ids" else np.full(len(ids), values[end - 1])
                columns[key] = np.insert(values, end, added)
            parts = np.insert(parts, end, np.ones(len(ids), int))
            spans = np.insert(spans, end, offsets, axis=0)
        yield columns, parts, spans


def _by_words(questions: Sequence[Question], tokenizer: Tokenizer) -> Iterator[_Tokens]:
    """Each pair's tokens from a tokenizer in Python. Lacking offsets, each spans its whole word."""
    for question in questions:
        asked, ids = tokenizer.encode(question.text.strip(), add_special_tokens=False), []
        known = [(0, 0)] * len(asked)
        for word in re.finditer(r"\S+", question.context):
            ids += (pieces := tokenizer.encode(word[0], add_special_tokens=False))
            known += [word.span()] * len(pieces)
        pair = tokenizer.prepare_for_model(
            asked, ids, return_special_tokens_mask=True, verbose=False
        )
        is_text = np.array(pair["special_tokens_mask"]) == 0
        parts, spans = np.full(len(is_text), -1), np.zeros((len(is_text), 2), int)
        parts[is_text], spans[is_text] = [0] * len(asked) + [1] * len(ids), known
        yield {key: np.array(pair[key]) for key in _COLUMNS if key in pair}, parts, spans


def _positions(question: Question, window: Window) -> Record:
    """The first answer's tokens, or the summary token if the window lacks some of them."""
    start = end = window.summary
    if (answer := squad_files.located(question)) and len(spans := window.spans):
        begin, text = answer
        begin, after = begin + len(text) - len(text.lstrip()), begin + len(text.rstrip())
        tokens = np.flatnonzero((spans[:, 1] > begin) & (spans[:, 0] < after))
        if len(tokens) and spans[0, 0] <= begin and after <= spans[-1, 1]:
            start, end = window.first + int(tokens[0]), window.first + int(tokens[-1])
    return {"start_positions": start, "end_positions": end}
