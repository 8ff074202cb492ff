"""`pytest --benchmark` runs this folder instead of the tests, and ends with a table of ratios."""

import json
from pathlib import Path

import pytest
from rich import box
from rich.console import Console
from rich.table import Table

RESULTS = pytest.StashKey[list]()
FOLDER = Path(__file__).parent


def pytest_addoption(parser):
    parser.addoption("--benchmark", action="store_true", help="run bench/ instead of tests/")
    parser.addoption("--rehearse", action="store_true", help="benchmark a tiny model, briefly")
    parser.addoption("--compile", action="store_true", help="also time torch.compile, for minutes")
    parser.addoption("--rows_json", type=Path, help="also write the table's rows to this file")


def pytest_ignore_collect(collection_path, config):
    if collection_path.is_file() and collection_path.name.startswith("test_"):
        return (FOLDER in collection_path.parents) != config.getoption("benchmark") or None


def pytest_terminal_summary(terminalreporter, config):
    results = config.stash.get(RESULTS, [])
    if not results:
        return
    if path := config.getoption("rows_json"):
        path.write_text(json.dumps(results, indent=2))
    from .machine import describe  # not needed, and slow to import, in a run of the tests

    console = Console(file=terminalreporter._tw, width=180, color_system=None)
    terminalreporter.section("eHAT against each baseline")
    console.print(describe())
    for unit in dict.fromkeys(result["unit"] for result in results):
        console.print(_table([result for result in results if result["unit"] == unit], unit))


def _table(results, unit):
    """`gain` is the baseline over eHAT, so more is better."""
    sides = list(dict.fromkeys(side for result in results for side in result["values"]))
    has_peak = any("share_of_peak" in result for result in results)
    table = Table(unit, *sides, "gain", box=box.MARKDOWN)
    if has_peak:
        table.add_column("share of peak")
    for result in results:
        values, shares = result["values"], result.get("share_of_peak", {})
        cells = [f"{values[side]:.4g}" if side in values else "" for side in sides]
        cells.append(f"{result['gain']:.2f}×")
        if has_peak:
            cells.append(" / ".join(f"{share:.0%}" for share in shares.values()))
        table.add_row(result["case"], *cells)
    return table
