"""The user's examples for a teacher to label, and the order in which a student meets them."""

import copy
import random
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from itertools import zip_longest
from statistics import fmean

from ..data.collate import Collator
from ..data.examples import Dataset
from ..data.sampling import Draw, Shuffle
from ..iteration import batched
from ..models.supernet import Supernet
from ..types import Batch, Example

MOST_PASSES, PASSES_AS_IS = 100, 8  # up to the latter, real texts teach better than variations
_MEASURED, _SURVEYED = 2000, 100_000  # examples, for the mean length and for new tokens


class TransferSet:
    """The different examples, in a seeded order, without those that `held_out` sets have. Their
    labels only hold a place, unless a text is its own."""

    def __init__(
        self,
        data: Dataset,
        model: Supernet,
        collate: Collator,
        seed: int,
        held_out: Sequence["TransferSet"] = (),
    ) -> None:
        self._data, self._model, self._collate = data, model, collate
        shuffled = random.Random(seed).sample(range(len(data)), len(data))
        key_of = model.input_format.key_of
        self._origins = {hash(key_of(data[row])): row for row in shuffled}
        taken = {key for other in held_out for key in other._origins}
        self._order = [row for key, row in self._origins.items() if key not in taken]

    def __len__(self) -> int:
        return len(self._order)

    def __getitem__(self, index: int) -> Example:
        return self.labelled(self._data[self._order[index]])

    def retokenised(self, data: Dataset, collate: Collator) -> "TransferSet":
        """The same rows, from the same texts under another tokenizer."""
        other = copy.copy(self)
        other._data, other._collate, other.mean_length = data, collate, self.mean_length
        return other

    def with_labels(self, labels: Mapping[int, object]) -> "TransferSet":
        """The rows that have a label, in the labels' order. The keys are `origins`."""
        other, own = copy.copy(self), {*self._order}
        other._data = {row: {**self._data[row], "labels": label} for row, label in labels.items()}
        other._order = [row for row in labels if row in own]
        return other

    def with_new_tokens_early(self) -> "TransferSet":
        """An order in which every other row has a token that none before it has. A student that
        meets only the first rows fails most on the words that they lack."""
        seen, novel, usual = set[int](), list[int](), list[int]()
        for row in self._order[:_SURVEYED]:
            tokens = {*map(int, self._data[row]["input_ids"])}
            (usual if tokens <= seen else novel).append(row)
            seen |= tokens
        other, pairs = copy.copy(self), zip_longest(novel, usual)
        other._order = [row for pair in pairs for row in pair if row is not None]
        other._order += self._order[_SURVEYED:]
        return other

    def in_their_order(self) -> "TransferSet":
        """All the rows as the data has them, for a score that compares neighbours."""
        other = copy.copy(self)
        other._order = [*range(len(self._data))]
        return other

    @cached_property
    def mean_length(self) -> float:
        length_of = self._model.input_format.length_of
        return fmean(length_of(self[i]) for i in range(min(len(self), _MEASURED)))

    def rows_in(self, tokens: float) -> int:
        return max(round(tokens / self.mean_length), 1)

    def batches(self, tokens: float, size: float) -> list[Batch]:
        """The first rows, up to so many `tokens`, in batches of about `size` tokens."""
        return self.batches_of(range(min(self.rows_in(tokens), len(self))), size)

    def batches_of(self, rows: Sequence[int], size: float) -> list[Batch]:
        return self.batches_from(self.origins(rows), size)

    def origins(self, rows: Sequence[int]) -> list[int]:
        """Where the rows lie in the data, which does not depend on what is held out."""
        return [self._order[row] for row in rows]

    def batches_from(self, origins: Sequence[int], size: float) -> list[Batch]:
        return [
            self._collate([self.labelled(self._data[row]) for row in run], [[row] for row in run])
            for run in batched(origins, self.rows_in(size))
        ]

    def labelled(self, example: Example) -> Example:
        return {**self._model.placeholder_labels(example), **example}


class TransferSampler:
    """The examples in batches of `size` rows. Each pass has the same ones in another order, so that
    the teacher's answers can be kept. Of many `passes`, only a few are as they are, and in the
    others a batch is augmented."""

    def __init__(
        self,
        examples: TransferSet,
        *,
        size: int,
        passes: float,
        seed: int,
        augment: Callable[[int], Example] | None = None,
    ) -> None:
        self._examples, self._size, self._seed, self._augment = examples, size, seed, augment
        self._augmented_share = max(passes - PASSES_AS_IS, 0) / max(passes - 1, 1)
        self.batches_per_pass = -(-len(examples) // size)

    def __len__(self) -> int:
        """Later indices are augmented examples."""
        return len(self._examples)

    def __getitem__(self, index: int) -> Example:
        examples = self._examples
        if index < len(examples) or self._augment is None:
            return examples[index % len(examples)]
        return examples.labelled(self._augment(index))

    def draws(self, step: int) -> list[Draw]:
        (visit, place), count = divmod(step, self.batches_per_pass), len(self._examples)
        first = Shuffle(self.batches_per_pass, f"course {self._seed} {visit}")[place] * self._size
        is_augmented = random.Random(f"course {self._seed} {step}").random() < self._augmented_share
        offset = visit * count if is_augmented else 0
        return [Draw(0, visit, offset + row) for row in range(count)[first : first + self._size]]
