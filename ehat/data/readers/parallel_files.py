"""Finds and reads a translation's splits, as parallel text or as fairseq's binarised folders."""

import glob
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...errors import InputError, notify
from ...iteration import batched
from ..options import DataOptions
from ..sentence_pairs import Pairs, Sentences
from ..vocabulary import Dictionary, Vocabularies
from .binarised import read_sentences
from .text_files import read_lines

_STEMS = {"train": ["train"], "validation": ["valid", "val", "dev"], "test": ["test", "test*"]}


class Sides(NamedTuple):
    source: Path
    target: Path

    @property
    def is_binarised(self) -> bool:
        return self.source.suffix == ".idx"

    @property
    def dictionary_files(self) -> list[Path]:
        """The dictionaries of fairseq, whose folders may also hold text, as train.de-en.de."""
        names = (Path(path.name.removesuffix(".idx")) for path in self)
        files = [self.source.with_name(f"dict{name.suffix}.txt") for name in names]
        is_raw = "-" in Path(self.source.stem).suffix and files[0].exists()
        return files if self.is_binarised or is_raw else []

    @property
    def files(self) -> list[Path]:
        tokens = [path.with_suffix(".bin") for path in self if self.is_binarised]
        return [*self, *tokens, *self.dictionary_files]

    def dictionaries(self) -> Vocabularies:
        return Vocabularies(*map(Dictionary, self.dictionary_files))

    def parts(self) -> list["Sides"]:
        """These files, and then train1, train2 and so on, which fairseq reads after train."""
        parts = [self]
        while self.dictionary_files and self.source.name.startswith("train."):
            more = Sides(*(p.with_name(f"train{len(parts)}{p.name[5:]}") for p in self))
            if not more.source.exists():
                break
            parts.append(more)
        return parts


def find_sides(options: DataOptions, split: str) -> list[Sides]:
    """A split's files in each shard, of which only the first has any but `train`."""
    named = options.train_file if split == "train" else [options.validation_file]
    if prefixes := [Path(prefix) for prefix in named if prefix]:
        return [_find(prefix.parent, [glob.escape(prefix.name)], options) for prefix in prefixes]
    if not options.shards:
        raise InputError("translation needs --data_dir, or --train_file and --validation_file")
    folders = options.shards[: None if split == "train" else 1]
    return [_find(Path(folder), _STEMS.get(split, [split]), options) for folder in folders]


def _find(folder: Path, stems: list[str], options: DataOptions) -> Sides:
    if not folder.is_dir():
        raise InputError(f"there is no folder {folder}")
    source, target = options.source_lang, options.target_lang
    for stem in stems:
        end = ".idx" if any(folder.glob(f"{stem}.*-*.*.idx")) else ""
        files = sorted(folder.glob(f"{stem}.*-*.*{end}"))
        if files := [x for x in files if end or (folder / f"dict{x.suffix}.txt").exists()]:
            name, pair, _ = files[0].name.removesuffix(end).rsplit(".", 2)
            first, _, second = pair.partition("-")
            source = source or (second if target == first else first)
            target = target or (first if source == second else second)
            has_order = (folder / f"{name}.{source}-{target}.{source}{end}").exists()
            pair = f"{source}-{target}" if has_order else f"{target}-{source}"
            return Sides(*(folder / f"{name}.{pair}.{side}{end}" for side in (source, target)))
    if not source or not target or source == target:
        raise InputError(
            f"{folder} is not binarised, so name two languages with --source_lang and --target_lang"
        )
    for stem in stems:
        files = sorted(folder.glob(f"{stem}.{source}"))
        if len(files) > 1:
            raise InputError(f"choose among {[file.stem for file in files]} with --split")
        if files:
            return Sides(files[0], files[0].with_name(f"{files[0].stem}.{target}"))
    raise InputError(f"{folder} has no {' or '.join(f'{stem}.{source}' for stem in stems)}")


def read_pairs(sides: Sides, vocabs: Vocabularies, max_length: int, is_training: bool) -> Pairs:
    """The pairs as ids. Training leaves out empty or long ones, and says so. A score must not."""
    if sides.is_binarised:
        _check_dictionaries(sides, vocabs)
    sources, targets = (
        read_sentences(path, len(vocab))
        if sides.is_binarised
        else Sentences.of(map(vocab.encode, batched(read_lines(path), 1000)))
        for path, vocab in zip(sides, vocabs, strict=True)
    )
    counts = len(sources.lengths), len(targets.lengths)
    # Blank lines at the end of one file face nothing.
    if any((side.lengths[min(counts) :] > 1).any() for side in (sources, targets)):
        raise InputError(
            f"{sides.source} has {counts[0]} lines, but {sides.target} has {counts[1]}; each line "
            f"must face its translation"
        )
    sources, targets = (side.only(np.arange(min(counts))) for side in (sources, targets))
    too_long = np.maximum(sources.lengths, targets.lengths) > max_length
    if too_long.any() and not is_training:
        line = int(too_long.argmax())
        side = int(targets.lengths[line] > max_length)
        raise InputError(
            f"{sides[side]}, line {line + 1} has {(sources, targets)[side].lengths[line]} tokens, "
            f"but the limit is {max_length}"
        )
    empty = is_training & (np.minimum(sources.lengths, targets.lengths) == 1)
    for left_out, reason in (empty, "an empty side"), (too_long, f"over {max_length} tokens"):
        if left_out.any():
            said = f"{left_out.sum()} pairs with {reason}"
            notify(f"{sides.source}: left out {said}, the first at line {left_out.argmax() + 1}")
    if not (kept := ~(empty | too_long)).any():
        raise InputError(f"{sides.source} has no usable pair of sentences")
    return Pairs(sources.only(kept), targets.only(kept))


def _check_dictionaries(sides: Sides, vocabs: Vocabularies) -> None:
    for path, stored, vocab in zip(sides, sides.dictionaries(), vocabs, strict=True):
        if getattr(stored, "symbols", 0) != getattr(vocab, "symbols", None):
            raise InputError(
                f"{path} was binarised with a dictionary of {len(stored)} entries that is not the "
                f"model's vocabulary of {len(vocab)}"
            )
