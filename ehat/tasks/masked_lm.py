"""Masked-LM pretraining on text files."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..models.masked_lm import SupernetForMaskedLM
from ..models.supernet import Supernet
from .corpus import TextBlocks
from .examples import Dataset, in_runs
from .table import open_text
from .task import DevSet, Predict, Task, corpus_names

_MAX_PREDICTED_TOKENS = 1024  # in one batch, since predicting makes every token's logits


class MaskedLm(Task):
    @property
    def model_class(self) -> type[Supernet]:
        return SupernetForMaskedLM

    def train_data(self, tokenizer: Any) -> dict[str, Dataset]:
        files = corpus_names(self._local("train", "*train*.txt", "*train*.raw", "*train*.tokens"))
        return {name: TextBlocks(file, tokenizer, self.max_length) for name, file in files.items()}

    def dev_sets(self, tokenizer: Any) -> dict[str, DevSet]:
        files = corpus_names(self._local("validation", "*valid*.*", "*dev*.txt"))
        return {
            name: DevSet(TextBlocks(file, tokenizer, self.max_length), None, {})
            for name, file in files.items()
        }

    def predict(
        self, path: Path, tokenizer: Any, predict: Predict, batch_size: int
    ) -> Iterator[dict[str, Any]]:
        """The likeliest token for each mask token of each line."""
        with open_text(path) as file:
            texts = [line.strip() for line in file]
        size = min(batch_size, -(-_MAX_PREDICTED_TOKENS // self.max_length))
        for run in in_runs(enumerate(texts, 1), size):
            rows = tokenizer([text for _, text in run], verbose=False)["input_ids"]
            for (number, _), ids in zip(run, rows, strict=True):
                if len(ids) > tokenizer.model_max_length:
                    raise InputError(
                        f"{path}, line {number} has {len(ids)} tokens, but the model takes "
                        f"{tokenizer.model_max_length}"
                    )
            best = predict([{"input_ids": ids} for ids in rows]).argmax(2).tolist()
            for (_, text), ids, guesses in zip(run, rows, best, strict=True):
                fills = [
                    guesses[i] for i, token in enumerate(ids) if token == tokenizer.mask_token_id
                ]
                yield {"text": text, "fills": [tokenizer.decode([fill]).strip() for fill in fills]}

    def _local(self, split: str, *patterns: str) -> list[Path]:
        return self._files(split, *(patterns if self.options.data_dir else ()))
