"""Describes a tokenizer to llama.cpp, which knows each way of splitting a text by a name."""

import json
import re

from gguf import GGUFWriter, TokenType

from ..errors import InputError
from ..models.decoding.generation import Generating
from ..types import Record, Tokenizer

_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_LOWER, _UPPER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN = rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*|"
_SPLITTERS: dict[tuple[str, ...], str] = {
    ("GPT-2's",): "gpt-2",
    ("each digit", "GPT-2's"): "smollm",
    (_WORDS + r"\p{N}{1,3}" + _REST,): "llama-bpe",
    (_WORDS + r"\p{N}" + _REST,): "qwen2",
    (_TEKKEN + r"\p{N}" + _REST.replace(r"+[\r\n]*", r"+[\r\n/]*"),): "tekken",
}


def add_vocabulary(writer: GGUFWriter, tokenizer: Tokenizer, model: Generating) -> None:
    rules = json.loads(tokenizer.backend_tokenizer.to_str()) if tokenizer.is_fast else {}
    if rules.get("model", {}).get("type") != "BPE":
        raise InputError(f"GGUF export knows only BPE tokenizers, not {type(tokenizer).__name__}")
    merges, has_bytes = rules["model"]["merges"], rules["model"]["byte_fallback"]
    known = {number: token for token, number in tokenizer.get_vocab().items()}
    tokens = [known.get(number, f"[PAD{number}]") for number in range(model.config.vocab_size)]
    kinds = [TokenType.NORMAL if n in known else TokenType.UNUSED for n in range(len(tokens))]
    for number, added in tokenizer.added_tokens_decoder.items():
        kinds[number] = TokenType.CONTROL if added.special else TokenType.USER_DEFINED
    if has_bytes:  # SentencePiece's kind, where the pair that makes the best token merges first
        ranks = {"".join(pair): rank for rank, pair in reversed([*enumerate(merges)])}
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
        writer.add_add_space_prefix(tokenizer.tokenize("a")[0].startswith("▁"))
        for number, token in enumerate(tokens):
            kinds[number] = TokenType.BYTE if re.fullmatch("<0x..>", token) else kinds[number]
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_splitter(rules["pre_tokenizer"] or {}))
        writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    _add_specials(writer, tokenizer, model)


def _splitter(rules: Record) -> str:
    steps = []
    for step in rules.get("pretokenizers", [rules]):
        if step.get("type") == "ByteLevel" and not step["add_prefix_space"]:
            steps += ["GPT-2's"] * step["use_regex"]
        elif step.get("individual_digits"):
            steps.append("each digit")
        else:
            steps.append(step.get("pattern", {}).get("Regex") or json.dumps(step))
    if tuple(steps) not in _SPLITTERS:
        raise InputError(f"GGUF export has no name for this tokenizer's way of splitting: {steps}")
    return _SPLITTERS[tuple(steps)]


def _add_specials(writer: GGUFWriter, tokenizer: Tokenizer, model: Generating) -> None:
    around = tokenizer("")["input_ids"]
    stated = getattr(model.generation_config, "eos_token_id", None)
    ends = [tokenizer.eos_token_id, *(stated if isinstance(stated, list) else [stated])]
    ends = [*dict.fromkeys(end for end in ends if end is not None)]
    adders = writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id
    for add, end in zip(adders, ends, strict=False):
        add(end)
    starts = *around[:1], tokenizer.bos_token_id, *ends
    if (start := next((one for one in starts if one is not None), None)) is not None:
        writer.add_bos_token_id(start)
    if tokenizer.unk_token_id is not None:
        writer.add_unk_token_id(tokenizer.unk_token_id)
    writer.add_add_bos_token(bool(around))
    writer.add_add_eos_token(len(around) > 1)
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.get_chat_template())
