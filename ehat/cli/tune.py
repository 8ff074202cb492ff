"""Check and time the GPU kernels' tiles on this card, and store the fastest for later runs.

Example: ehat tune --limit_s 300
"""

import argparse
import json
import math
import subprocess
import sys

from rich import box
from rich.console import Console
from rich.table import Column, Table

from ..errors import InputError
from ..types import Record
from .check import child_environment
from .flags import add_flag

CHILD = [sys.executable, "-P", "-m", "ehat_kernels.tuning"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flag(parser, "limit_s", 120.0, "stop after so many seconds, and keep what is finished")
    add_flag(parser, "output", None, "write the table here instead of the cache", metavar="FILE")


def run(args: argparse.Namespace) -> int:
    if not 0 < args.limit_s < math.inf:
        raise InputError(f"--limit_s must be a positive number of seconds, not {args.limit_s}")
    command = [*CHILD, str(args.limit_s), *([args.output] if args.output else [])]
    with subprocess.Popen(command, env=child_environment(), stdout=subprocess.PIPE) as child:
        output = child.communicate()[0]
    if child.returncode:
        raise ChildProcessError(f"the tuner ended with status {child.returncode}")
    summary = json.loads(output.splitlines()[-1])
    if "card" in summary:
        _print(summary)
    if "error" in summary:
        raise InputError(f"cannot tune: {summary['error']}")
    return 1 if any(rejection["is_fault"] for rejection in summary["rejections"]) else 0


def _print(summary: Record) -> None:
    speeds = [Column(name, justify="right") for name in ("its speed", "the default's")]
    title = f"{summary['card']}: speeds as shares of cuBLAS's or SDPA's"
    table = Table("row", "winning tile", *speeds, title=title, box=box.SIMPLE_HEAD)
    for verdict in summary["verdicts"]:
        shares = verdict["speed"], verdict["default_speed"]
        cells = ["" if share is None else f"{share:.0%}" for share in shares]
        table.add_row(verdict["row"], _tile(verdict["winner"]) or "none", *cells)
    console = Console()
    (console if console.is_terminal else Console(width=120)).print(table)
    for rejection in summary["rejections"]:
        what = ", ".join(filter(None, [rejection["kernel"], _tile(rejection["candidate"])]))
        verdict = "FAILED" if rejection["is_fault"] else "Left out"
        print(f"{verdict}: {what}: {rejection['problem']}")
    for name, work in summary["thresholds"].items():
        print(f"auto gives the library each {name} of {work:.2g} multiply-adds or more")
    if count := len(summary["not_reached"]):
        print(f"{count} rows were not tuned. Another run gets further: it compiles nothing twice.")
    print(f"The table is in {summary['path']}")


def _tile(numbers: list[int | None] | None) -> str:
    return " ".join("-" if number is None else str(number) for number in numbers or ())
