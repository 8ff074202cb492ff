"""Drops the word pieces that a language does not need, from a tokenizer and from its model."""

import copy
import json
from collections import Counter
from collections.abc import Iterable, Sequence
from difflib import SequenceMatcher
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import torch
from torch import nn

from ..errors import InputError
from ..models.checkpoints.tokenizer_files import (
    SETTINGS_FILES,
    read_tokenizer,
    save_tokenizer,
    tokens_around,
)
from ..models.heads.base import TextSupernet
from ..storage.model_files import TOKENIZER_FILES
from ..types import Config, Record, Tokenizer

# New texts bring new pieces about as often as the known texts have pieces that occur once (Good,
# 1953). For each of those, so many common pieces in the texts' alphabet are kept too.
_SPARES = 2


class TrimmedVocabulary(NamedTuple):
    """A tokenizer that has only some of its source's pieces."""

    tokenizer: Tokenizer
    kept: list[int]  # the old id of each new one

    def applied_to(self, model: TextSupernet) -> TextSupernet:
        """A copy of the model, for this tokenizer."""
        small = model.extract(model.full_subnet, shares_embedding=True)
        table = small.backbone.token_embedding
        new_ids = {old: new for new, old in enumerate(self.kept)}
        rows = table.weight.detach()[torch.tensor(self.kept)]
        table.weight, table.num_embeddings = nn.Parameter(rows), len(rows)
        table.padding_idx = new_ids.get(table.padding_idx)  # type: ignore[arg-type]
        small.config.vocab_size = len(rows)
        for key, old in _special_ids(small.config).items():
            setattr(small.config, key, new_ids.get(old))
        return small

    def reread(
        self, ids: list[int], source_tokenizer: Tokenizer, max_length: int
    ) -> tuple[list[int], list[int]]:
        """The same text in the new ids, and the place among them of each of the old `ids`."""
        opening, closing = map(len, tokens_around(source_tokenizer))
        inner = ids[opening : len(ids) - closing]  # with its unknown tokens, which are special too
        text = source_tokenizer.decode(inner, clean_up_tokenization_spaces=False)
        new_ids = self.tokenizer(text, truncation=True, max_length=max_length)["input_ids"]
        matcher = SequenceMatcher(None, ids, [self.kept[new] for new in new_ids], autojunk=False)
        places = [
            max(min(new_start + offset, new_end - 1), 0)
            for _, start, end, new_start, new_end in matcher.get_opcodes()
            for offset in range(end - start)
        ]
        return new_ids, places


def trim_vocabulary(
    tokenizer: Tokenizer, source: TextSupernet, texts: Iterable[Sequence[int]]
) -> TrimmedVocabulary:
    """Keeps the pieces of the `texts`. Other texts are still read, if need be letter by letter."""
    if not tokenizer.is_fast:
        raise InputError("trimming a vocabulary needs a tokenizer with a tokenizer.json")
    described = json.loads(tokenizer.backend_tokenizer.to_str())
    model, ids = described["model"], tokenizer.get_vocab()
    if model["type"] not in ("Unigram", "WordPiece", "BPE"):
        raise InputError(f"eHAT cannot trim a vocabulary of the kind {model['type']}")
    counts = Counter(token for text in texts for token in text)
    pieces = {n: piece for piece, n in ids.items()}
    marks = [model.get(key) for key in ("continuing_subword_prefix", "end_of_word_suffix")]
    prefix, suffix = (mark or "" for mark in marks)
    letters = {n: piece.removeprefix(prefix).removesuffix(suffix) for n, piece in pieces.items()}

    kept = {*counts, *tokenizer.added_tokens_decoder, *tokenizer.all_special_ids}
    kept |= {n for n, piece in pieces.items() if len(letters[n]) <= 1 or piece.startswith("<0x")}
    kept |= {*_special_ids(source.config).values()} & pieces.keys()
    if source.family.positions == "after_padding":  # which count from that id, so it cannot move
        kept |= {*range(source.config.pad_token_id)}
    alphabet = {letter for token in counts for letter in letters[token]}
    # A vocabulary has its common pieces first.
    spares = [n for n in sorted(pieces) if n not in kept and alphabet.issuperset(letters[n])]
    kept |= {*spares[: _SPARES * [*counts.values()].count(1)]}
    if model["type"] == "BPE":
        kept = _with_their_parts(kept, model["merges"], ids, prefix)

    new_ids = {old: new for new, old in enumerate(sorted(kept))}
    _renumber(described, new_ids, prefix)
    return TrimmedVocabulary(_rebuilt(tokenizer, source.config, described, new_ids), [*new_ids])


def _special_ids(config: Config) -> dict[str, int]:
    stated = config.to_dict().items()
    return {key: x for key, x in stated if key.endswith("_token_id") and isinstance(x, int)}


def _merged(merge: Sequence[str], prefix: str) -> str:
    return merge[0] + merge[1].removeprefix(prefix)


def _with_their_parts(
    kept: set[int], merges: Sequence[Sequence[str]], ids: dict[str, int], prefix: str
) -> set[int]:
    """Adds the pieces that the `kept` are merged from. A piece may have several merges, in any
    order, so this repeats until none is missing."""
    while True:
        parts = {ids[x] for merge in merges if ids[_merged(merge, prefix)] in kept for x in merge}
        if parts <= kept:
            return kept
        kept = kept | parts


def _renumber(described: Record, new_ids: dict[int, int], prefix: str) -> None:
    model = described["model"]
    if model["type"] == "Unigram":
        model["vocab"] = [entry for old, entry in enumerate(model["vocab"]) if old in new_ids]
        model["unk_id"] = new_ids.get(model["unk_id"])
    else:
        model["vocab"] = {x: new_ids[old] for x, old in model["vocab"].items() if old in new_ids}
    if model["type"] == "BPE":
        model["merges"] = [x for x in model["merges"] if _merged(x, prefix) in model["vocab"]]
    for token in described["added_tokens"]:
        token["id"] = new_ids[token["id"]]
    if padding := described["padding"]:
        padding["pad_id"] = new_ids[padding["pad_id"]]
    processor = described["post_processor"] or {}
    for step in processor.get("processors", [processor]):
        for special in step.get("special_tokens", {}).values():
            special["ids"] = [new_ids[old] for old in special["ids"]]
        for key in step.keys() & {"sep", "cls"}:
            step[key][1] = new_ids[step[key][1]]


def _rebuilt(
    tokenizer: Tokenizer, config: Config, described: Record, new_ids: dict[int, int]
) -> Tokenizer:
    """Builds the tokenizer from files, as users will. Other files of its vocabulary are stale."""
    with TemporaryDirectory() as name:
        save_tokenizer(tokenizer, folder := Path(name))
        for stale in {*TOKENIZER_FILES} - {*SETTINGS_FILES, "chat_template.jinja"}:
            (folder / stale).unlink(missing_ok=True)
        (folder / "tokenizer.json").write_text(json.dumps(described), encoding="utf-8")
        settings: Record = json.loads((file := folder / "tokenizer_config.json").read_bytes())
        if added := settings.get("added_tokens_decoder"):
            settings["added_tokens_decoder"] = {new_ids[int(old)]: x for old, x in added.items()}
        file.write_text(json.dumps(settings), encoding="utf-8")
        return read_tokenizer(folder, copy.deepcopy(config))
