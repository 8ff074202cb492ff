"""Pretraining on text files: masked and causal language models."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..models.causal_lm import SupernetForCausalLM
from ..models.masked_lm import SupernetForMaskedLM
from ..models.supernet import Supernet
from .corpus import TextBlocks
from .examples import Dataset, in_runs
from .task import DevSet, Predict, Task, corpus_names
from .text_files import open_text

_MAX_PREDICTED_TOKENS = 1024  # in one batch, since predicting makes every token's logits
_NAMES = {"train": ["train"], "validation": ["valid", "validation", "dev"], "test": ["test"]}


class TextTask(Task):
    def train_data(self, tokenizer: Any) -> dict[str, Dataset]:
        return self._blocks("train", tokenizer)

    def dev_sets(self, tokenizer: Any) -> dict[str, DevSet]:
        sets = self._blocks(self.options.split, tokenizer)
        return {name: DevSet(data, None, {}) for name, data in sets.items()}

    def _blocks(self, split: str, tokenizer: Any) -> dict[str, Dataset]:
        names = _NAMES.get(split, [split]) if self.options.data_dir else []
        patterns = [pattern for name in names for pattern in (f"{name}.txt", f"*[._-]{name}.*")]
        files = corpus_names(self._files(split, *patterns))
        return {name: TextBlocks(file, tokenizer, self.max_length) for name, file in files.items()}

    def _separating_texts(self, tokenizer: Any) -> Any:
        return tokenizer


class CausalLm(TextTask):
    @property
    def model_class(self) -> type[Supernet]:
        return SupernetForCausalLM

    def encode_prompts(self, lines: Sequence[str], tokenizer: Any) -> list[list[int]]:
        prompts = tokenizer(list(lines), add_special_tokens=False, verbose=False)["input_ids"]
        start = tokenizer.bos_token_id
        return [ids or ([] if start is None else [start]) for ids in prompts]

    def decode_result(self, ids: Sequence[int], tokenizer: Any) -> str:
        return str(tokenizer.decode(ids, skip_special_tokens=True))


class MaskedLm(TextTask):
    @property
    def model_class(self) -> type[Supernet]:
        return SupernetForMaskedLM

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
