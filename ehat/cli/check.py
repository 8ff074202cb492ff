"""Say which back ends work here, by running each kernel against the reference.

Example: ehat check --backend triton
"""

import argparse
import json
import os
import platform
import subprocess
import sys
from collections import defaultdict
from importlib.metadata import PackageNotFoundError, version

from .. import __version__
from ..types import Record
from .flags import add_flag

BACKENDS = ("cpu", "triton", "cuda", "library")
CHILD = [sys.executable, "-P", "-m", "ehat_kernels.check"]
TIME_LIMIT_S = 900


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flag(parser, "backend", None, "check only this one, which must then run", choices=BACKENDS)


def run(args: argparse.Namespace) -> int:
    packages = ", ".join(f"{name} {_version(name)}" for name in ("torch", "triton"))
    system = f"Python {platform.python_version()}, {platform.system()} {platform.machine()}"
    print(f"eHAT {__version__}, {packages}, {system}")
    print("torch: the reference", flush=True)
    names = [args.backend] if args.backend else BACKENDS
    verdicts = [_report(_events(name), required=bool(args.backend)) for name in names]
    return 0 if all(verdicts) else 1


def _version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "not installed"


def child_environment() -> dict[str, str]:
    """Variables that make a child import this eHAT, not an unbuilt checkout in its folder."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}


def _events(name: str) -> list[Record]:
    """Checks a back end in a child process. A crash counts as an error of the check under way."""
    variables, pipe = child_environment(), subprocess.PIPE
    with subprocess.Popen([*CHILD, name], env=variables, stdout=pipe, stderr=pipe) as child:
        try:
            output, errors = child.communicate(timeout=TIME_LIMIT_S)
        except (subprocess.TimeoutExpired, KeyboardInterrupt):  # say where it was stuck
            child.kill()
            output, errors = child.communicate()[0], b"It was interrupted, or took too long."
    events = [json.loads(line) for line in output.splitlines() if line.startswith(b'{"backend"')]
    if child.returncode:
        last = events[-1] if events else {"backend": name, "kernel": "start-up", "dtype": "any"}
        cause = errors.decode(errors="replace").strip().rpartition("\n")[2]
        error = f"the process ended with status {child.returncode}. {cause}"
        events.append(last | {"error": error})
    return [event for event in events if "error" in event or "unavailable" in event]


def _report(events: list[Record], required: bool) -> bool:
    """Prints each back end's verdict, and returns whether all have passed."""
    by_backend = defaultdict(list)
    for event in events:
        by_backend[event["backend"]].append(event)
    has_passed = True
    for backend, results in by_backend.items():
        if "unavailable" in results[0]:
            print(f"{backend}: cannot run here: {results[0]['unavailable']}", flush=True)
            has_passed &= not required
            continue
        failures = [result for result in results if result["error"]]
        checks = f"{len(results)} checks"
        verdict = f"{len(failures)} of {checks} FAILED" if failures else f"all {checks} pass"
        print(f"{backend}: {verdict} on {results[0].get('device', 'this machine')}", flush=True)
        for failure in failures:
            print(f"  {failure['kernel']}, {failure['dtype']}: {failure['error']}", flush=True)
        has_passed &= not failures
    return has_passed
