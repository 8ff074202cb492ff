"""The source against the result: in a few lines, and as the export's model card."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import yaml

from ..searching.latency.timing import Timing, rounded
from ..spaces import Subnet
from ..types import RecordLike
from .quality import Quality


class Row(NamedTuple):
    name: str
    timing: Timing
    parameters: int
    score: float


class Findings(NamedTuple):
    """The rows begin with the source, and end with the result and what its speed-up is against."""

    rows: Sequence[Row]
    quality: Quality
    subnet: Subnet
    is_fit: bool
    conditions: RecordLike

    @property
    def speedup(self) -> float:
        return self.rows[-2].timing.latency_ms / self.rows[-1].timing.latency_ms

    def table(self) -> list[list[str]]:
        first = self.rows[0].timing.latency_ms
        return [["", "latency", "speed-up", "parameters", self.quality.metric]] + [
            [
                name,
                f"{rounded(own.latency_ms)} ms",
                f"{first / own.latency_ms:.2f}×",
                f"{size:,}",
                f"{score:.4f}",
            ]
            for name, own, size, score in self.rows
        ]

    def sentences(self) -> list[str]:
        quality, how = self.quality, self.conditions
        steps = f" and {how['new_tokens']} new ones" if how["new_tokens"] else ""
        weights = "fitted to the source by least squares" if self.is_fit else "distilled from it"
        threads = "1 thread" if how["threads"] == "1" else f"{how['threads']} threads"
        return [
            f"The result is {self.speedup:.2f} times as fast as the {self.rows[-2].name}. It has "
            f"{self.subnet}, and weights {weights}.",
            f"Its {quality.metric} differs by {quality.result - quality.source:+.4f}, with a "
            f"standard error of {quality.error:.4f}, on {quality.examples:,} examples that "
            f"neither training nor the search saw.",
            f"Latency is for a batch of {how['batch_size']} with {how['length']} tokens{steps}, in "
            f"{how['runtime']} with {threads}, on {how['device']}.",
        ]

    def summary(self) -> str:
        table = self.table()
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = (
            "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])])
            for row in table
        )
        return "\n".join([*lines, *self.sentences()])

    def card(self, source: str, data: str, library: str) -> str:
        """A local path stays private."""
        is_on_hub = not Path(source).exists() and re.fullmatch(r"[\w.-]+/[\w.-]+", source)
        facts = {"library_name": library, "tags": ["ehat"]} | (
            {"base_model": source} if is_on_hub else {}
        )
        header, *rows = (f"| {' | '.join(row)} |" for row in self.table())
        paragraphs = [
            f"---\n{yaml.safe_dump(facts)}---",
            f"# A faster {_literal(source if is_on_hub else Path(source).resolve().name)}",
            f"`ehat compress` made this model from that one, on the texts of {_literal(data)}. "
            f"It may be worse on texts of another kind. The source's licence and limits apply.",
            "\n".join([header, "|---" * 5 + "|", *rows]),
            " ".join(self.sentences()),
        ]
        return "\n\n".join(paragraphs) + "\n"


def _literal(text: str) -> str:
    """A code span that nothing in the text can end."""
    text = " ".join(text.split())
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"
