"""Tiny parallel corpora, as text and as fairseq stores them."""

import random
import struct

import numpy as np
import yaml

from .generators import HAT_SETTINGS

WORDS = {"eins": "one", "zwei": "two", "drei": "three", "vier": "four", "fünf": "five"}


def write_text(folder, counts=(("train", 40), ("valid", 6)), seed=0):
    folder.mkdir(exist_ok=True)
    rng = random.Random(seed)
    for split, count in counts:
        rows = [rng.choices([*WORDS], k=rng.randint(4, 6)) for _ in range(count)]
        for language, say in ("de", str), ("en", WORDS.get):
            text = "".join(" ".join(map(say, row)) + "\n" for row in rows)
            (folder / f"{split}.{language}").write_text(text, "utf-8")
    return folder


def binarise(folder):
    """Replaces the text by the mmap format."""
    for language, words in ("de", [*WORDS]), ("en", [*WORDS.values()]):
        (folder / f"dict.{language}.txt").write_text("".join(f"{w} 9\n" for w in words), "utf-8")
        for file in list(folder.glob(f"*.{language}")):
            lines = file.read_text("utf-8").splitlines()
            rows = [[*(4 + words.index(word) for word in line.split()), 2] for line in lines]
            lengths = np.array([len(row) for row in rows], "<i4")
            offsets = 2 * (lengths.cumsum(dtype="<i8") - lengths)
            header = struct.pack("<9sQBQ", b"MMIDIDX", 1, 8, len(rows))
            stem = f"{file.stem}.de-en.{language}"
            (folder / f"{stem}.idx").write_bytes(header + lengths.tobytes() + offsets.tobytes())
            np.concatenate(rows).astype("<u2").tofile(folder / f"{stem}.bin")
            file.unlink()
    return folder


def write_config(path, **changes):
    recipe = {"source-lang": "de", "target-lang": "en", "max-tokens": 64, "max-update": 3}
    path.write_text(yaml.safe_dump(HAT_SETTINGS | recipe | changes))
    return path
