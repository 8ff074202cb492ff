"""Describes a tokenizer to llama.cpp, which knows each way of splitting a text by a name. What it
has no key for is refused."""

import json
import re
from typing import NoReturn

from gguf import GGUFWriter, TokenType

from ..errors import InputError
from ..models.checkpoints.tokenizer_files import tokens_around
from ..models.decoding.defaults import end_tokens
from ..models.decoding.generation import GenerativeSupernet
from ..types import Record, Tokenizer

_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_LOWER, _UPPER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN = rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*|"
_WHOLE = "ignore_merges"  # a word of the vocabulary is one token, whatever the merges
_SPLITTERS: dict[tuple[str, ...], str] = {
    ("GPT-2's",): "gpt-2",
    ("each digit", "GPT-2's"): "smollm",
    (_WORDS + r"\p{N}{1,3}" + _REST, _WHOLE): "llama-bpe",
    (_WORDS + r"\p{N}{1,3}" + _REST,): "smaug-bpe",
    (_WORDS + r"\p{N}" + _REST,): "qwen2",
    (_TEKKEN + r"\p{N}" + _REST.replace(r"+[\r\n]*", r"+[\r\n/]*"), _WHOLE): "tekken",
}
# llama.cpp does not normalise. Qwen's tokenizers compose accents, as nearly all text has them.
_COMPOSING = {"type": "NFC"}
_MARKING_SPACES = (
    {"type": "Prepend", "prepend": "▁"},
    {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
)
# It stops at these, whatever the file says.
_USUAL_ENDS = (
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>"),
    *("<|end|>", "<end_of_turn>"),
)


def add_vocabulary(writer: GGUFWriter, tokenizer: Tokenizer, model: GenerativeSupernet) -> None:
    rules = json.loads(tokenizer.backend_tokenizer.to_str()) if tokenizer.is_fast else {}
    if rules.get("model", {}).get("type") != "BPE":
        raise InputError(f"GGUF export knows only BPE tokenizers, not {type(tokenizer).__name__}")
    if _strips_like_phi3(rules["added_tokens"]):
        writer.add_name("phi3")  # by which llama.cpp knows to do so
        rules["added_tokens"] = [token | {"rstrip": False} for token in rules["added_tokens"]]
    _check_is_plain(rules)
    merges, byte_fallback = rules["model"]["merges"], rules["model"]["byte_fallback"]
    known = {number: token for token, number in tokenizer.get_vocab().items()}
    tokens = [known.get(number, f"[PAD{number}]") for number in range(model.config.vocab_size)]
    kinds = [TokenType.NORMAL if n in known else TokenType.UNUSED for n in range(len(tokens))]
    for number, added in tokenizer.added_tokens_decoder.items():
        kinds[number] = TokenType.CONTROL if added.special else TokenType.USER_DEFINED
    if byte_fallback:  # SentencePiece's kind, where the pair that makes the best token merges first
        ranks = {"".join(pair): rank for rank, pair in reversed([*enumerate(merges)])}
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
        writer.add_add_space_prefix(tokenizer.tokenize("a")[0].startswith("▁"))
        for number, token in enumerate(tokens):
            kinds[number] = TokenType.BYTE if re.fullmatch("<0x..>", token) else kinds[number]
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_splitter(rules))
        writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    _add_specials(writer, tokenizer, model, tokens)
    if isinstance(templates := tokenizer.chat_template, dict):
        writer.add_chat_template([{"name": x, "template": text} for x, text in templates.items()])
    elif templates:
        writer.add_chat_template(templates)


def _refuse(what: str) -> NoReturn:
    raise InputError(f"llama.cpp cannot be told of {what}, so a GGUF file would answer otherwise")


def _steps(rule: Record | None, key: str) -> list[Record]:
    """Flattens a tokenizer's rule, which may be a sequence of others under that `key`."""
    if not rule or key not in rule:
        return [rule] if rule else []
    return [step for inner in rule[key] for step in _steps(inner, key)]


def _strips_like_phi3(added: list[Record]) -> bool:
    """Whether all its added tokens swallow the spaces after them, but for those three."""
    plain = {token["content"] for token in added if not token["rstrip"]}
    has_end = any(token["content"] == "</s>" for token in added)
    return has_end and plain == {"<unk>", "<s>", "<|endoftext|>"}


def _check_is_plain(rules: Record) -> None:
    model, byte_fallback = rules["model"], rules["model"]["byte_fallback"]
    for key in "dropout", "continuing_subword_prefix", "end_of_word_suffix":
        if model.get(key):
            _refuse(f"the tokenizer's {key}")
    for step in _steps(rules["normalizer"], "normalizers"):
        if step not in (_MARKING_SPACES if byte_fallback else [_COMPOSING]):
            _refuse(f"the tokenizer's normaliser {step['type']}")
    for token in rules["added_tokens"]:
        if odd := [key for key in ("lstrip", "rstrip", "single_word") if token[key]]:
            _refuse(f"{odd[0]} in the token {token['content']!r}")
    if byte_fallback:
        for step in _steps(rules["pre_tokenizer"], "pretokenizers"):
            # Gemma's splits at spaces, of which its normaliser has left none.
            is_idle = step.get("pattern") == {"String": " "} and rules["normalizer"]
            if (step["type"], step.get("replacement")) != ("Metaspace", "▁") and not is_idle:
                _refuse(f"the tokenizer's splitting by {step['type']}")
        if model.get(_WHOLE):
            _refuse(f"the tokenizer's {_WHOLE}")


def _splitter(rules: Record) -> str:
    names = []
    for step in _steps(rules["pre_tokenizer"], "pretokenizers"):
        is_isolating = (step.get("behavior"), step.get("invert")) == ("Isolated", False)
        if step["type"] == "ByteLevel" and not step["add_prefix_space"]:
            names += ["GPT-2's"] if step["use_regex"] else []
        elif step.get("individual_digits"):
            names.append("each digit")
        else:
            pattern = step.get("pattern", {}).get("Regex") if is_isolating else None
            names.append(pattern or json.dumps(step))
    names += [_WHOLE] if rules["model"].get(_WHOLE) else []
    if tuple(names) not in _SPLITTERS:
        _refuse(f"this tokenizer's way of splitting, {names}")
    return _SPLITTERS[tuple(names)]


def _add_specials(
    writer: GGUFWriter, tokenizer: Tokenizer, model: GenerativeSupernet, tokens: list[str]
) -> None:
    opening, closing = tokens_around(tokenizer)
    if len(opening) > 1 or len(closing) > 1:
        _refuse("several tokens before or after each text")
    ends = [*closing, tokenizer.eos_token_id, *end_tokens(model)]
    ends = [*dict.fromkeys(end for end in ends if end is not None and end < len(tokens))]
    adders = writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id
    ends[1:] = sorted(ends[1:], key=lambda end: tokens[end] in _USUAL_ENDS)
    if lost := [tokens[end] for end in ends[len(adders) :] if tokens[end] not in _USUAL_ENDS]:
        _refuse(f"over {len(adders)} end tokens, such as {lost[0]!r}")
    for add, end in zip(adders, ends, strict=False):
        add(end)
    starts = [token for token in (*opening, tokenizer.bos_token_id, *ends) if token is not None]
    if starts:
        writer.add_bos_token_id(starts[0])
    if tokenizer.unk_token_id is not None:
        writer.add_unk_token_id(tokenizer.unk_token_id)
    writer.add_add_bos_token(bool(opening))
    writer.add_add_eos_token(bool(closing))
