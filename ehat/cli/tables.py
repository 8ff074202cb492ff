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

_COSTS = ("parameters", "parameters_without_embeddings", "flops", "flops_share")


def record_of(result: EvalResult) -> Record:
    signature = {"bleu_signature": result.bleu_signature} if result.bleu_signature else {}
    costs = {name: getattr(result, name) for name in _COSTS}
    return result.scores | signature | costs | {"subnet": result.subnet.to_dict()}


def print_scores(results: Sequence[EvalResult]) -> None:
    rows = []
    for result in results:
        scores = (f"{score:.4f}" for score in result.scores.values())
        rows.append([result.subnet, f"{result.parameters:,}", f"{result.flops_share:.1%}", *scores])
    _print(["parameters", "FLOPs", *results[0].scores], rows)
    if signature := results[0].bleu_signature:
        print(f"BLEU: {signature}")


def print_comparison(table: Record) -> None:
    columns = [key for key in table["subnets"][0] if key not in ("name", "subnet", "parameters")]
    rows = []
    for row in table["subnets"]:
        scores = (f"{row[column]:.4f}" for column in columns)
        rows.append([parse_subnet(row["subnet"], ""), f"{row['parameters']:,}", *scores])
    print(f"\nEach subnet's {table['metric']}:")
    _print(["parameters", *columns], rows)
    undefined = "undefined, since one side's scores are all equal"
    for pair, value in table["rank_correlations"].items():
        correlation = undefined if value is None else f"{value:.3f}"
        print(f"Spearman's rank correlation, {pair.replace('-', ' and ')}: {correlation}")


def print_timings(timings: Mapping[Architecture, Timing]) -> None:
    subnets = sorted(timings, key=timings.__getitem__)
    first = timings[subnets[0]]._replace(yardstick_ms=None)._asdict()
    columns = [name for name, value in first.items() if value is not None]
    rows = [
        [subnet, *(f"{getattr(timings[subnet], name):.4g}" for name in columns)]
        for subnet in subnets
    ]
    _print(columns, rows)


def _print(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints rows that each hold a subnet, and then a figure for each of the `columns`."""
    numbers = [Column(name, justify="right", no_wrap=True) for name in columns]
    table = Table(Column("subnet", overflow="fold"), *numbers, box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*(Text(str(cell)) for cell in row))
    console = Console()
    (console if console.is_terminal else Console(width=240)).print(table)
