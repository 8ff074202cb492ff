"""A text file as blocks of tokens that stay on disk, so that memory does not grow with its size."""

import hashlib
from collections.abc import Iterator
from io import StringIO
from pathlib import Path
from typing import TextIO

import numpy as np
from filelock import FileLock
from huggingface_hub import cached_assets_path

from ..errors import InputError
from ..iteration import batched
from ..models.checkpoints.tokenizer_files import tokens_around
from ..storage.files import FORMAT_VERSION, PathLike, replacing
from ..types import Example, Tokenizer
from .columns import find_columns
from .data_file import check_is_file, data_file
from .readers.table import has_columns, read_table
from .readers.text_files import open_text

_TOKEN = np.dtype("<i4")
_ANSWERS = ("completion", "response", "answer", "output")  # maybe too short to look like text
_LONGEST_PIECE = 2**12  # characters that are tokenised as one text


class TextBlocks:
    """The lines of a file, joined and cut into examples of `length` tokens, special ones included.
    Of a table, they are the lines of its `column` of texts, and an end token follows each cell.

    The first use tokenises the file, piece by piece, into Hugging Face's assets cache.
    """

    def __init__(
        self, path: PathLike, tokenizer: Tokenizer, length: int, column: str | None = None
    ) -> None:
        self._opening, self._closing = tokens_around(tokenizer)
        self.length, self._room = length, length - len(self._opening) - len(self._closing)
        if self._room < 1:
            raise InputError(f"blocks of {length} tokens have no room beside the special ones")
        check_is_file(Path(path))
        self._cache = _tokenised(Path(path), tokenizer, text_column(Path(path), column))
        self._tokens = self._cache.stat().st_size // _TOKEN.itemsize
        if not self._tokens:
            raise InputError(f"{path} has no text")

    def __len__(self) -> int:
        return -(-self._tokens // self._room)

    def __getitem__(self, index: int) -> Example:
        start = range(0, self._tokens, self._room)[index]
        ids = np.fromfile(self._cache, _TOKEN, self._room, offset=start * _TOKEN.itemsize)
        return {"input_ids": [*self._opening, *ids.tolist(), *self._closing]}


def text_column(path: Path, named: str | None) -> str | None:
    """A table's column of texts. None for running text, such as a .txt file without that column."""
    if data_file(path).format == "squad":
        raise InputError(f"{path} is no running text, JSON lines or JSON list")
    if not data_file(path).is_table:
        return None
    if named or has_columns(path, [["text"]]):
        return named or "text"
    if path.suffix.lower() == ".txt":
        return None
    texts = [*find_columns(path).texts]
    answers = [name for name in _ANSWERS if name not in texts and has_columns(path, [[name]])]
    if len(texts + answers) > 1:
        raise InputError(
            f"in {path}, {texts + answers} hold texts; name one with --text_columns, or write the "
            f"rows as conversations"
        )
    return texts[0]


def _tokenised(path: Path, tokenizer: Tokenizer, column: str | None) -> Path:
    status, end = path.stat(), tokenizer.eos_token or ""
    version = status.st_size, status.st_mtime_ns
    identity = FORMAT_VERSION, path.resolve(), version, _rules(tokenizer), column and (column, end)
    name = hashlib.sha256(repr(identity).encode()).hexdigest()[:32]
    cache = cached_assets_path("ehat", "corpora") / f"{name}.tokens"
    with FileLock(cache.with_suffix(".lock")):
        if not cache.exists():
            lead = _lead(tokenizer)
            skipped = len(tokenizer(lead, add_special_tokens=False)["input_ids"])
            with replacing(cache) as draft, draft.open("wb") as file:
                for pieces in batched(_pieces(path, column, end), 256):
                    if not tokenizer.is_fast:  # it may take a line feed for part of a word
                        pieces = [piece.strip() for piece in pieces]
                    texts = [lead + piece for piece in pieces]
                    rows = tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
                    file.writelines(np.array(ids[skipped:], _TOKEN).tobytes() for ids in rows)
    return cache


def _lead(tokenizer: Tokenizer) -> str:
    """What goes before each piece, and is then dropped. Llama 2's and Mistral's tokenizers would
    otherwise begin every line with a space."""
    model = tokenizer.backend_tokenizer.model if tokenizer.is_fast else None
    return "\n" if getattr(model, "byte_fallback", False) else ""


def _rules(tokenizer: Tokenizer) -> str:
    if not tokenizer.is_fast:
        merges = getattr(tokenizer, "bpe_ranks", None)
        rules = type(tokenizer).__name__, tokenizer.init_kwargs, tokenizer.get_vocab(), merges
        return repr(rules)
    backend = tokenizer.backend_tokenizer
    backend.no_truncation()  # left over from the tokenizer's latest call, and no part of its rules
    return str(backend.to_str())


def _pieces(path: Path, column: str | None, end: str) -> Iterator[str]:
    if column is None:
        with open_text(path) as file:
            yield from _lines(file)
        return
    for _, (text,) in read_table(path, [[column]]):
        if text:
            yield from _lines(StringIO(text))
            yield end or "\n"


def _lines(file: TextIO) -> Iterator[str]:
    """The lines that are not blank. Long ones are cut before a space."""
    rest = ""
    while piece := rest + file.readline(_LONGEST_PIECE):
        rest = ""
        if len(piece) >= _LONGEST_PIECE and piece[-1] != "\n" and (cut := piece.rfind(" ")) > 0:
            piece, rest = piece[:cut], piece[cut:]
        if piece.strip():
            yield piece
