"""A translation model's vocabularies: trained subwords, or fairseq's dictionaries."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from tokenizers.processors import TemplateProcessing
from tokenizers.trainers import BpeTrainer

from ..errors import InputError
from ..models.hat.config import EOS, UNK
from .readers.text_files import numbered_lines, read_lines

SPECIALS = ("<s>", "<pad>", "</s>", "<unk>")
_SUBWORDS_FILE, _DICTIONARY_FILES = "tokenizer.json", ("dict.source.txt", "dict.target.txt")


def _ended(ids: Iterable[int]) -> list[int]:
    """The ids and the end token. Text that spells a special token must not act as one."""
    return [*(max(token, UNK) for token in ids), EOS]


def _adding_the_end(tokenizer: Tokenizer) -> Tokenizer:
    end = SPECIALS[EOS]
    tokenizer.post_processor = TemplateProcessing(f"$A {end}", special_tokens=[(end, EOS)])
    return tokenizer


class Subwords:
    """A byte-pair encoding that is learned from the training text."""

    is_tokenised = False

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        tokenizer.encode_special_tokens = True  # as the characters that spell them

    @classmethod
    def train(cls, files: Sequence[Path], size: int) -> "Subwords":
        tokenizer = Tokenizer(models.BPE(unk_token=SPECIALS[UNK]))
        tokenizer.normalizer = normalizers.NFC()
        at_words = pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*at_words, pre_tokenizers.Punctuation()])
        tokenizer.decoder = decoders.Metaspace()
        trainer = BpeTrainer(vocab_size=size, special_tokens=list(SPECIALS), show_progress=False)
        lines = (line for file in files for line in read_lines(file))
        tokenizer.train_from_iterator(lines, trainer)
        return cls(tokenizer)

    def __len__(self) -> int:
        return int(self.tokenizer.get_vocab_size())

    def encode(self, lines: Sequence[str]) -> list[list[int]]:
        encoded = self.tokenizer.encode_batch_fast(lines, add_special_tokens=False)
        return [_ended(line.ids) for line in encoded]

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode([i for i in ids if i >= UNK], skip_special_tokens=False))

    def readable(self, line: str) -> str:
        return line

    def standalone(self) -> Tokenizer:
        return _adding_the_end(Tokenizer.from_str(self.tokenizer.to_str()))


class Dictionary:
    """fairseq's dictionary. Its text is already in subwords, whose marks `readable` removes."""

    is_tokenised = True

    def __init__(self, path: Path) -> None:
        self.lines, self.symbols = [], list(SPECIALS)
        for number, line in numbered_lines(path):
            if not line.strip():
                continue
            entry = re.fullmatch(r"(.*) ([+-]?\d+)( #fairseq:overwrite)?\s*", line, re.DOTALL)
            if entry is None:
                raise InputError(f"{path}, line {number}: expected a symbol, a space and a count")
            self.lines.append(f"{line.rstrip()}\n")
            self.symbols.append(entry[1])
        self._ids = {symbol: number for number, symbol in enumerate(self.symbols)}
        self._marks_starts = sum(symbol.startswith("▁") for symbol in self.symbols) > len(self) / 10

    def __len__(self) -> int:
        return len(self.symbols)

    def encode(self, lines: Sequence[str]) -> list[list[int]]:
        return [_ended(self._ids.get(word, UNK) for word in line.split()) for line in lines]

    def decode(self, ids: Sequence[int]) -> str:
        return self.readable(" ".join(self.symbols[i] for i in ids if i >= UNK))

    def readable(self, line: str) -> str:
        if self._marks_starts:  # as SentencePiece does
            return line.replace(" ", "").replace("▁", " ").strip()
        return f"{line} ".replace("@@ ", "").strip()

    def standalone(self) -> Tokenizer:
        tokenizer = Tokenizer(models.WordLevel(self._ids, SPECIALS[UNK]))
        tokenizer.add_special_tokens(list(SPECIALS))
        spelt = Regex(rf"(?<!\S)({'|'.join(SPECIALS)})(?!\S)")  # as `_ended` treats them
        tokenizer.normalizer = normalizers.Replace(spelt, SPECIALS[UNK])
        tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        spaced = decoders.Replace(Regex("$"), " "), decoders.Replace("@@ ", ""), decoders.Fuse()
        joined = decoders.Sequence([*spaced, decoders.Strip(" ", 0, 1)])
        tokenizer.decoder = decoders.Metaspace() if self._marks_starts else joined
        return _adding_the_end(tokenizer)


class Vocabularies(NamedTuple):
    source: Subwords | Dictionary
    target: Subwords | Dictionary

    @classmethod
    def stored_in(cls, folder: Path) -> "Vocabularies | None":
        if (files := [folder / name for name in _DICTIONARY_FILES])[0].exists():
            return cls(*map(Dictionary, files))
        if not (file := folder / _SUBWORDS_FILE).exists():
            return None
        try:
            return cls(*[Subwords(Tokenizer.from_file(str(file)))] * 2)
        except Exception as error:  # the library has no class of its own for this
            raise InputError(f"cannot read {file}: {error}") from error

    def save_pretrained(self, folder: Path) -> None:
        for name, vocabulary in zip(_DICTIONARY_FILES, self, strict=True):
            if isinstance(vocabulary, Subwords):
                vocabulary.tokenizer.save(str(folder / _SUBWORDS_FILE))
            else:
                (folder / name).write_text("".join(vocabulary.lines), encoding="utf-8")
