"""The user's texts as examples for a teacher to label, and variations on them."""

import copy
import random
from collections.abc import Sequence
from functools import cached_property
from statistics import fmean

from ..data.collate import Collator
from ..data.examples import TOKEN_KEYS, Dataset, batched
from ..data.sampling import Draw, Shuffle
from ..models.single_stack import SingleStackSupernet
from ..types import Batch, Example, Tokenizer

MOST_PASSES, PASSES_AS_IS = 100, 8  # up to the latter, real texts teach better than variations
_MEASURED = 2000  # examples, for the mean length
_SPLICED, _REPLACED = 0.5, 0.1  # shares of a variation's texts, and of its tokens


class TransferSet:
    """The different examples, in a seeded order, without those that `held_out` sets have. Their
    labels only hold a place, unless a text is its own."""

    def __init__(
        self,
        data: Dataset,
        model: SingleStackSupernet,
        tokenizer: Tokenizer,
        seed: int,
        held_out: Sequence["TransferSet"] = (),
    ) -> None:
        self._data, self._model, self._seed = data, model, seed
        shuffled = random.Random(seed).sample(range(len(data)), len(data))
        self._origins = {hash(tuple(data[row]["input_ids"])): row for row in shuffled}
        taken = {key for other in held_out for key in other._origins}
        self._order = [row for key, row in self._origins.items() if key not in taken]
        self._collate, self._special = Collator(model, tokenizer), {*tokenizer.all_special_ids}

    def __len__(self) -> int:
        return len(self._order)

    def __getitem__(self, index: int) -> Example:
        return self._labelled(self._data[self._order[index]])

    def first_text(self, index: int) -> tuple[int, ...]:
        """Of a pair, as ids."""
        ids = self[index]["input_ids"]
        return tuple(ids[: self._ending(ids).start])

    def retokenised(self, data: Dataset, collate: Collator) -> "TransferSet":
        """The same rows, from the same texts under another tokenizer."""
        other = copy.copy(self)
        other._data, other._collate, other.mean_length = data, collate, self.mean_length
        return other

    @cached_property
    def mean_length(self) -> float:
        return fmean(len(self[i]["input_ids"]) for i in range(min(len(self), _MEASURED)))

    def rows_in(self, tokens: float) -> int:
        return max(round(tokens / self.mean_length), 1)

    def batches(self, tokens: float, size: float) -> list[Batch]:
        """Of about `size` tokens each, and so many in all, as far as there are any."""
        return self.batches_of(range(min(self.rows_in(tokens), len(self))), size)

    def batches_of(self, rows: Sequence[int], size: float) -> list[Batch]:
        return self.batches_from(self.origins(rows), size)

    def origins(self, rows: Sequence[int]) -> list[int]:
        """Where the rows lie in the data, which does not depend on what is held out."""
        return [self._order[row] for row in rows]

    def batches_from(self, origins: Sequence[int], size: float) -> list[Batch]:
        return [
            self._collate([self._labelled(self._data[row]) for row in run], [[row] for row in run])
            for run in batched(origins, self.rows_in(size))
        ]

    def augmented(self, number: int) -> Example:
        """A text may get the end of another, and some of its tokens are others' tokens."""
        example, rng = self[number % len(self)], random.Random(f"vary {self._seed} {number}")
        if self._model.is_language_model:
            return example
        tokens = {key: [*example[key]] for key in TOKEN_KEYS if key in example}
        ids = tokens["input_ids"]
        if (own := self._ending(ids)) and rng.random() < _SPLICED:
            other = self._any(rng)
            if theirs := self._ending(other):
                cut, added = rng.choice(own), other[rng.choice(theirs) : theirs.stop]
                added = added[: max(len(ids), len(other)) - cut - len(ids) + own.stop]
                for key, values in tokens.items():
                    fill = added if key == "input_ids" else [values[cut]] * len(added)
                    values[cut : own.stop] = fill
        for place, token in enumerate(ids):
            if token not in self._special and rng.random() < _REPLACED:
                ids[place] = token if (new := rng.choice(self._any(rng))) in self._special else new
        return self._labelled(tokens)

    def _any(self, rng: random.Random) -> list[int]:
        return [*self[rng.randrange(len(self))]["input_ids"]]

    def _ending(self, ids: Sequence[int]) -> range:
        """The last run of ordinary tokens, which in a pair lies in the second text."""
        end = len(ids)
        while end and ids[end - 1] in self._special:
            end -= 1
        return range(next((i for i in range(end, 0, -1) if ids[i - 1] in self._special), 0), end)

    def _labelled(self, example: Example) -> Example:
        model = self._model
        if model.is_language_model or model.is_embedder or example.keys() >= {*model.label_names}:
            return example
        label: object = 0
        if model.labels_tokens:
            label = [0] * len(example["input_ids"])
        elif model.config.problem_type == "multi_label_classification":
            label = [0] * model.config.num_labels
        return {**example, **dict.fromkeys(model.label_names, label)}


class TransferSampler:
    """The examples in batches of `size` rows. Each pass has the same ones in another order, so that
    the teacher's answers can be kept. Of many `passes`, only a few are as they are, and in the
    others a batch is augmented."""

    def __init__(self, examples: TransferSet, size: int, passes: float, seed: int) -> None:
        self._examples, self._size, self._seed = examples, size, seed
        self._augmented_share = max(passes - PASSES_AS_IS, 0) / max(passes - 1, 1)
        self.batches_per_pass = -(-len(examples) // size)

    def __len__(self) -> int:
        """Later indices are augmented examples."""
        return len(self._examples)

    def __getitem__(self, index: int) -> Example:
        examples = self._examples
        return examples[index] if index < len(examples) else examples.augmented(index)

    def draws(self, step: int) -> list[Draw]:
        (visit, place), count = divmod(step, self.batches_per_pass), len(self._examples)
        first = Shuffle(self.batches_per_pass, f"course {self._seed} {visit}")[place] * self._size
        is_augmented = random.Random(f"course {self._seed} {step}").random() < self._augmented_share
        offset = visit * count if is_augmented else 0
        return [Draw(0, visit, offset + row) for row in range(count)[first : first + self._size]]
