"""Tables for the console."""

from collections.abc import Iterable, Mapping, Sequence

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from ..api.evaluate import EvalResult
from ..latency.timing import Timing
from ..spaces import Architecture
from ..spaces.subnet_files import parse_subnet
from ..types import Record


def record_of(result: EvalResult) -> Record:
    signature = {"bleu_signature": result.bleu_signature} if result.bleu_signature else {}
    costs = dict(zip(result._fields[1:5], result[1:5], strict=True))
    return result.scores | signature | costs | {"subnet": result.subnet.to_dict()}


def print_scores(results: Sequence[EvalResult]) -> None:
    rows = (
        [str(own.subnet), f"{own.parameters:,}", f"{own.flops_share:.1%}"]
        + [f"{score:.4f}" for score in own.scores.values()]
        for own in results
    )
    _print(["parameters", "FLOPs", *results[0].scores], rows)
    if signature := results[0].bleu_signature:
        print(f"BLEU: {signature}")


def print_comparison(table: Record) -> None:
    columns = [key for key in table["subnets"][0] if key not in ("name", "subnet", "parameters")]
    print(f"\nEach subnet's {table['metric']}:")
    _print(
        ["parameters", *columns],
        ([*_describe(row), *(f"{row[c]:.4f}" for c in columns)] for row in table["subnets"]),
    )
    for pair, value in table["rank_correlations"].items():
        said = (
            "undefined, since one side's scores are all equal" if value is None else f"{value:.3f}"
        )
        print(f"Spearman's rank correlation, {pair.replace('-', ' and ')}: {said}")


def print_timings(timings: Mapping[Architecture, Timing]) -> None:
    rows = [
        (str(subnet), own._asdict())
        for subnet, own in sorted(timings.items(), key=lambda pair: pair[1])
    ]
    columns = [
        name for name, value in rows[0][1].items() if value is not None and "yard" not in name
    ]
    _print(columns, ([subnet, *(f"{own[name]:.4g}" for name in columns)] for subnet, own in rows))


def _describe(record: Record) -> list[str]:
    return [str(parse_subnet(record["subnet"], "")), f"{record['parameters']:,}"]


def _print(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    numbers = [Column(name, justify="right", no_wrap=True) for name in columns]
    table = Table(Column("subnet", overflow="fold"), *numbers, box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*map(Text, row))
    console = Console()
    (console if console.is_terminal else Console(width=240)).print(table)
