"""The tuner's child process. It does all the work on the card, the most valuable first."""

import warnings
from functools import partial
from typing import NamedTuple

import torch

from .. import backends
from ..backends.triton import tables, tiles
from ..backends.triton.launch import INTERPRETED
from . import attention, matmuls, thresholds
from .autotuner import Autotuner, Rejection, use_only
from .journal import Journal

# The thresholds come after the rows that they depend on.
STAGES = (
    *tiles.PRODUCTS,
    "head 64",
    "thresholds",
    *(kind for kind in attention.HEAD_SIZES if kind != "head 64"),
)


class Start(NamedTuple):
    table: tables.Table  # empty
    candidates: tables.Candidates


class Unavailable(NamedTuple):
    reason: str


class Threshold(NamedTuple):
    name: str
    work: int


def find_card() -> torch.device:
    if INTERPRETED or not torch.cuda.is_available():
        cause = "TRITON_INTERPRET is set" if torch.cuda.is_available() else "torch finds none"
        raise backends.BackendError(f"it needs an NVIDIA GPU to time kernels on, but {cause}")
    return torch.device("cuda", torch.cuda.current_device())


def tune(journal: Journal) -> None:
    try:
        device = find_card()
        for backend in "triton", "library":  # each tries the card with a real launch
            backends.named(backend, device)
    except backends.BackendError as error:
        return journal.report(Unavailable(str(error)))
    warnings.filterwarnings("ignore", "eHAT ignores the tuned table")  # it is about to be replaced
    journal.report(Start(tables.empty_table(device), tiles.candidates(device)))
    winners: dict[str, tables.Candidate] = {}
    for stage in STAGES:
        if stage == "thresholds":
            use_only(winners, device)
            _measure_thresholds(journal, device)
        elif rows := [*(matmuls if stage in tiles.PRODUCTS else attention).rows(stage, device)]:
            winners |= Autotuner(rows, journal, device).run()


def _measure_thresholds(journal: Journal, device: torch.device) -> None:
    for name in tables.THRESHOLDS:
        journal.once(("compile", name), partial(thresholds.compile_for, name, device), is_long=True)
        outcome = journal.once(("threshold", name), partial(thresholds.measure, name, device))
        if outcome.problem is None:
            journal.report(Threshold(name, outcome.value))
        else:
            what, problem, is_fault = f"the {name} threshold", outcome.problem, outcome.is_fault
            journal.report(Rejection([], what, candidate=None, problem=problem, is_fault=is_fault))
