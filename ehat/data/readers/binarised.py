"""The .idx and .bin files of fairseq's preprocess.py, in its mmap and its older cached format."""

import struct
from pathlib import Path

import numpy as np

from ...errors import InputError
from ..sentence_pairs import Sentences

_MMAP, _CACHED = b"MMIDIDX\0\0", b"TNTIDX\0\0"
_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2", 9: "<u4", 10: "<i8"}


def read_sentences(index: Path, vocab_size: int) -> Sentences:
    """Maps the tokens, which stay on disk, and checks that all are ids of the dictionary."""
    data = index.with_suffix(".bin")
    try:
        content, size = index.read_bytes(), data.stat().st_size
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from error
    if not content.startswith((_MMAP, _CACHED)):
        raise InputError(f"{index} is not one of fairseq's indexes")
    try:
        dtype, starts, lengths = (_mmap if content.startswith(_MMAP) else _cached)(content)
    except (struct.error, ValueError, KeyError, OverflowError):
        raise InputError(f"{index} is truncated or damaged") from None
    count = size // dtype.itemsize
    if not len(lengths):
        raise InputError(f"{index} has 0 sentences, and needs at least 1")
    if min(starts.min(), lengths.min() - 1) < 0 or max(starts.max(), lengths.max()) > 2**60:
        raise InputError(f"{index} is truncated or damaged")
    if (needed := (starts + lengths).max()) > count:
        raise InputError(
            f"{data} is truncated: it has {count} tokens, but its index needs {needed}"
        )
    tokens, shift = np.memmap(data, dtype, "r", shape=count), int(content.startswith(_CACHED))
    for token in int(tokens.min()) - shift, int(tokens.max()) - shift:
        if not 0 <= token < vocab_size:
            reason = f"its dictionary has {vocab_size} entries"
            raise InputError(f"{data} holds the id {token}, but {reason}")
    return Sentences(np.asarray(tokens), starts, lengths, shift)


def _mmap(content: bytes) -> tuple[np.dtype, np.ndarray, np.ndarray]:
    header = struct.Struct("<9xQBQ")
    version, code, count = header.unpack_from(content)
    if version != 1:
        raise ValueError
    dtype = np.dtype(_TYPES[code])
    lengths = np.frombuffer(content, "<i4", count, header.size)
    offsets = np.frombuffer(content, "<i8", count, header.size + lengths.nbytes)
    return dtype, offsets // dtype.itemsize, lengths.astype(np.int64)


def _cached(content: bytes) -> tuple[np.dtype, np.ndarray, np.ndarray]:
    header = struct.Struct("<8x5Q")
    version, code, _, count, sizes = header.unpack_from(content)
    if version != 1 or sizes != count:
        raise ValueError
    numbers = np.frombuffer(content, "<i8", 3 * count + 2, header.size)
    return np.dtype(_TYPES[code]), numbers[count + 1 :][:count], numbers[2 * count + 2 :]
