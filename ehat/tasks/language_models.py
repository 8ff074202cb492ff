"""Pretraining on text files: masked and causal language models."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path

from transformers import GenerationConfig

from ..data.conversations import encode_conversations, encode_questions, end_of_turn
from ..data.examples import Dataset, Examples
from ..data.readers.chat_records import holds_conversations
from ..data.readers.table import read_table
from ..data.readers.text_files import numbered_lines
from ..data.splitting import RowLayout
from ..data.text_blocks import TextBlocks, text_column
from ..data.tokenising import bounded_for, remove_end_tokens
from ..errors import InputError, notify
from ..evaluation.dev_set import DevSet
from ..iteration import batched
from ..models.decoding.defaults import end_tokens
from ..models.families import FAMILIES
from ..models.heads.causal_lm import SupernetForCausalLM
from ..models.heads.masked_lm import SupernetForMaskedLM
from ..models.supernet import Supernet
from ..storage.model_files import SETTINGS_FILE
from ..types import Prediction, Tokenizer
from .base.pretrained import PretrainedTask
from .base.task import Loaded, Predict

_MAX_PREDICTED_TOKENS = 1024  # in one batch, since predicting makes every token's logits
_DISTILLED_TOKENS, _PROMPT_TOKENS = 512, 64  # in a block to learn from, and in a timed prompt
_NAMES = {"train": ["train"], "validation": ["valid", "validation", "dev"], "test": ["test"]}


class LanguageModelTask(PretrainedTask):
    unlabelled_target = "file"

    def row_layout(self, path: Path) -> RowLayout:
        column = text_column(path, next(iter(self.options.text_columns), None))
        return RowLayout(column, unit="passages" if column is None else "rows")

    def train_data(self, tokenizer: Tokenizer) -> dict[str, Dataset]:
        return self._blocks("train", tokenizer)

    def inputs(self, path: Path, tokenizer: Tokenizer) -> Dataset:
        return self._read(path, tokenizer)

    def dev_sets(self, tokenizer: Tokenizer) -> dict[str, DevSet]:
        sets = self._blocks(self.options.split, tokenizer)
        return {name: DevSet(data, metrics=None, constant={}) for name, data in sets.items()}

    def encode_texts(self, texts: Sequence[Sequence[str]], tokenizer: Tokenizer) -> list[list[int]]:
        return [tokenizer(text, verbose=False)["input_ids"] for (text,) in texts]

    def _blocks(self, split: str, tokenizer: Tokenizer) -> dict[str, Dataset]:
        names = _NAMES.get(split, [split]) if self.options.data_dir else []
        patterns = [pattern for name in names for pattern in (f"{name}.txt", f"*[._-]{name}.*")]
        files = self._corpora(split, *patterns)
        return {name: self._read(file, tokenizer) for name, file in files.items()}

    def _read(self, file: Path, tokenizer: Tokenizer) -> Dataset:
        if len(columns := self.options.text_columns) > 1:
            raise InputError(f"a language model reads one of --text_columns, not {len(columns)}")
        return TextBlocks(file, tokenizer, self.max_length, *columns)

    def _ready_tokenizer(
        self, loaded: Loaded[Tokenizer], name: str, tokenizer_name: str | None, has_new_head: bool
    ) -> None:
        loaded.tokenizer.model_max_length = loaded.model.max_length


class CausalLm(LanguageModelTask):
    model_class = SupernetForCausalLM
    defaults = {"model_name_or_path": "openai-community/gpt2"}

    def row_layout(self, path: Path) -> RowLayout:
        if holds_conversations(path, columns := self.options.text_columns):
            return RowLayout(unit="conversations", chat_columns=columns)
        return super().row_layout(path)

    def fit_length_to_distil(
        self, model: Supernet, tokenizer: Tokenizer, files: Iterable[Path]
    ) -> None:
        self.max_length = min(_DISTILLED_TOKENS, model.max_length)
        self._fit_conversations(files, tokenizer, model.max_length)

    def timed_length(self, model: Supernet, mean_length: int) -> int:
        return min(mean_length, _PROMPT_TOKENS, model.max_length // 2)

    def fit_length(self, model: Supernet, tokenizer: Tokenizer, is_chosen: bool) -> None:
        if not is_chosen:
            files = filter(None, [*self.options.train_file, self.options.validation_file])
            self._fit_conversations(map(Path, files), tokenizer, model.max_length)
        super().fit_length(model, tokenizer, is_chosen)

    def _fit_conversations(self, files: Iterable[Path], tokenizer: Tokenizer, limit: int) -> None:
        """Raises `max_length` to that of the longest conversation, up to the `limit`."""
        for file in files:
            if holds_conversations(file, columns := self.options.text_columns):
                if file not in self._whole:
                    self._whole[file] = encode_conversations(file, tokenizer, limit, columns)
                self.max_length = max(self.max_length, int(self._whole[file].lengths.max()))

    @cached_property
    def _whole(self) -> dict[Path, Examples]:
        return {}

    def _read(self, file: Path, tokenizer: Tokenizer) -> Dataset:
        if file in self._whole:
            return self._whole[file]
        if holds_conversations(file, columns := self.options.text_columns):
            return encode_conversations(file, tokenizer, self.max_length, columns)
        return super()._read(file, tokenizer)

    def load_start(
        self, name: str | None, pretrained: bool, tokenizer_name: str | None
    ) -> Loaded[Tokenizer]:
        loaded = super().load_start(name, pretrained, tokenizer_name)
        remove_end_tokens(loaded.tokenizer)
        columns = self.options.text_columns
        if any(holds_conversations(Path(file), columns) for file in self.options.train_file):
            _stop_at(loaded.model, end_of_turn(loaded.tokenizer))
        return loaded

    def encode_texts(self, texts: Sequence[Sequence[str]], tokenizer: Tokenizer) -> list[list[int]]:
        return self.encode_prompts([text for (text,) in texts], tokenizer)

    def ready_to_serve(self, model: Supernet, tokenizer: Tokenizer) -> None:
        _leave_prompts_open(tokenizer)

    def encode_prompts(self, lines: Sequence[str], tokenizer: Tokenizer) -> list[list[int]]:
        _leave_prompts_open(tokenizer)
        parts = [bounded_for(tokenizer, line, tokenizer.model_max_length) for line in lines]
        prompts = tokenizer(parts, verbose=False)["input_ids"]
        start = tokenizer.bos_token_id
        return [ids or ([] if start is None else [start]) for ids in prompts]

    def encode_chats(self, lines: Sequence[str], tokenizer: Tokenizer) -> list[list[int]]:
        return encode_questions(lines, tokenizer)

    def is_for_chat(self, model: Supernet, tokenizer: Tokenizer) -> bool:
        family = FAMILIES[model.config.model_type]
        return family.uses_chat_template and bool(tokenizer.chat_template)

    def decode_result(self, ids: Sequence[int], tokenizer: Tokenizer) -> str:
        return str(tokenizer.decode(list(ids), skip_special_tokens=True))


def _leave_prompts_open(tokenizer: Tokenizer) -> None:
    """Stops it from ending prompts. A run's blocks had an end token only at their very end."""
    remove_end_tokens(tokenizer, of_any_kind=Path(tokenizer.name_or_path, SETTINGS_FILE).exists())


def _stop_at(model: Supernet, token: int | None) -> None:
    """Adds an end token: a base model that learns to chat must stop where an answer ends."""
    config = model.generation_config or GenerationConfig()
    ends = end_tokens(model)
    if token is not None and token not in ends:
        config.eos_token_id, model.generation_config = [*ends, token], config
        notify(f"generation will also end at token {token}, as the chat template's answers do")


class MaskedLm(LanguageModelTask):
    model_class = SupernetForMaskedLM

    def predict(
        self, path: Path, tokenizer: Tokenizer, predict: Predict, batch_size: int
    ) -> Iterator[Prediction]:
        """The likeliest token for each mask token of each line."""
        if column := text_column(path, next(iter(self.options.text_columns), None)):
            texts = [row.values[0] for row in read_table(path, [[column]], keeps_empty=True)]
        else:
            texts = [line.strip() for _, line in numbered_lines(path)]
        size = min(batch_size, -(-_MAX_PREDICTED_TOKENS // self.max_length))
        limit, mask = tokenizer.model_max_length, tokenizer.mask_token_id
        for lines in batched(enumerate(texts, 1), size):
            parts = [bounded_for(tokenizer, text, limit) for _, text in lines]
            rows = tokenizer(parts, verbose=False)["input_ids"]
            for (number, _), ids in zip(lines, rows, strict=True):
                if len(ids) > limit:
                    said = f"has {len(ids)} tokens or more, but the model takes {limit}"
                    raise InputError(f"{path}, line {number} {said}")
            best = predict([{"input_ids": ids} for ids in rows]).argmax(2).tolist()
            for (_, text), ids, guesses in zip(lines, rows, best, strict=True):
                fills = [guesses[i] for i, token in enumerate(ids) if token == mask]
                yield {"text": text, "fills": [str(tokenizer.decode([i])).strip() for i in fills]}
