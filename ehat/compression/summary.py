"""The source against the result: in a few lines, and as the export's model card."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import yaml
from huggingface_hub import ModelCard

from ..latency.timing import rounded
from ..spaces import Architecture
from ..types import Record, RecordLike
from .quality import Quality

_INHERITED = ("license", "license_name", "license_link", "language", "pipeline_tag")


class Row(NamedTuple):
    name: str
    subnet: Architecture
    latency_ms: float
    parameters: int
    megabytes: float
    score: float


@dataclass(frozen=True, kw_only=True)
class Summary:
    rows: Sequence[Row]  # from the source to the result
    quality: Quality
    weights: str  # how the result came by them
    conditions: RecordLike  # of the timing
    notes: Sequence[str]
    warnings: Sequence[str]

    @property
    def speedup(self) -> float:
        return self.rows[0].latency_ms / self.rows[-1].latency_ms

    def table(self) -> list[list[str]]:
        return [["", "latency", "speed-up", "parameters", "size", self.quality.metric]] + [
            [
                row.name,
                f"{rounded(row.latency_ms)} ms",
                f"{self.rows[0].latency_ms / row.latency_ms:.2f}×",
                f"{row.parameters:,}",
                f"{rounded(row.megabytes)} MB",
                f"{row.score:.4f}",
            ]
            for row in self.rows
        ]

    def sentences(self) -> list[str]:
        quality, timed = self.quality, self.conditions
        steps = f" and {timed['new_tokens']} new ones" if timed["new_tokens"] else ""
        steps += f" in {timed['num_beams']} beams" if timed["num_beams"] not in ("", "1") else ""
        has_images = self.rows[0].subnet.resolution is not None
        inputs = "each model's own resolution" if has_images else f"{timed['length']} tokens{steps}"
        threads = "1 thread" if timed["threads"] == "1" else f"{timed['threads']} threads"
        return [
            f"The result is {self.speedup:.2f} times as fast as the source. It has "
            f"{self.rows[-1].subnet}, and {self.weights}.",
            f"Its {quality.metric} differs by {quality.result - quality.source:+.4f}, with a "
            f"standard error of {quality.error:.4f}, on {quality.examples:,} examples that "
            f"training did not see.",
            *quality.notes,
            f"Latency is for a batch of {timed['batch_size']} with {inputs}, "
            f"in {timed['runtime']} with {threads}, on {timed['device']}.",
            *self.notes,
        ]

    def text(self) -> str:
        table = self.table()
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = (
            "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])])
            for row in table
        )
        return "\n".join([*lines, *self.sentences()])

    def card(self, *, source: str, data: str, library: str, snippet: str, is_new_task: bool) -> str:
        """The export's model card, in which a local path stays private."""
        is_on_hub = not Path(source).exists() and re.fullmatch(r"[\w.-]+/[\w.-]+", source)
        facts = _inherited(source) | {"library_name": library, "tags": ["ehat"]}
        facts |= {"base_model": source} if is_on_hub else {}
        name = _literal(source if is_on_hub else Path(source).resolve().name)
        if is_new_task:
            facts.pop("pipeline_tag", None)
        header, *rows = (f"| {' | '.join(row)} |" for row in self.table())
        # Class names and columns are the user's text.
        findings = [*self.sentences(), *(f"Warning: {warning}." for warning in self.warnings)]
        paragraphs = [
            f"---\n{yaml.safe_dump(facts, allow_unicode=True)}---",
            f"# {name}, fine-tuned and compressed" if is_new_task else f"# A compressed {name}",
            f"`ehat compress` made this model from that one, on the data in {_literal(data)}. "
            f"It may be worse on data of another kind. The source's licence and limits apply.",
            f"```python\n{snippet}\n```",
            "\n".join([header, "|---" * len(self.table()[0]) + "|", *rows]),
            "\n".join(f"- {_escaped(sentence)}" for sentence in findings),
        ]
        return "\n\n".join(paragraphs) + "\n"


def _inherited(source: str) -> Record:
    """What the source's card says of it, where it has one."""
    with suppress(OSError, ValueError, yaml.YAMLError):
        card = Path(source, "README.md") if Path(source).exists() else source
        stated = ModelCard.load(card, ignore_metadata_errors=True).data.to_dict()
        return {key: stated[key] for key in _INHERITED if key in stated}
    return {}


def _escaped(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>&~|$])", r"\\\1", " ".join(text.split()))


def _literal(text: str) -> str:
    """A code span that nothing in the text can end."""
    text = " ".join(text.split())
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"
