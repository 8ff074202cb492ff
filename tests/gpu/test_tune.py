"""`ehat tune`, rehearsed in the interpreter. No time is real."""

import json
import os
import sys
import time
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from ehat.cli import main, tune
from ehat_kernels.backends.triton import tables, tiles
from ehat_kernels.backends.triton.attention import blocks
from ehat_kernels.tuning import attention, autotuner, journal, matmuls, thresholds, timing, worker
from ehat_kernels.tuning.results import TuningResults

from ..support import tuning
from ..support.backends import HAS_GPU
from ..support.tiles import forget_tables, noted_launches
from ..support.tuning import CPU, ROW

pytestmark = pytest.mark.skipif(HAS_GPU, reason="make gpu-report runs the command itself")

DESCRIBED_ROW = ROW + tiles.DESCRIBED


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("EHAT_CACHE_DIR", str(tmp_path))
    forget_tables()
    yield
    forget_tables()


def test_the_fastest_sound_kernels_are_stored_and_then_used(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(tune, "CHILD", [sys.executable, "-m", "tests.support.tuning"])
    assert main(["tune", "--limit_s", "900"]) == 1
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    winners = {ROW: tuning.POINTER_WINNER[0], DESCRIBED_ROW: tuning.DESCRIPTOR_WINNER[0]}
    assert tiles.table(CPU) == tiles.DEFAULTS | winners
    assert tiles.tuned(CPU).thresholds == {"product": 8 * 8 * 8, "attention": 4 * 8 * 4}
    assert f"{ROW} {tune._tile(winners[ROW])} 80% 20%" in lines
    assert f"{DESCRIBED_ROW} {tune._tile(winners[DESCRIBED_ROW])} 100%" in lines

    failures = [line for line in lines if line.startswith("FAILED")]
    expected = {
        tuning.WRONG: "plain: AssertionError: output 0 is off by",
        tuning.CRASHING: "plain: it ended the process with status -6",
        tuning.OVERRUNNING: "plain: AssertionError: output 0 is wrong outside its active block",
        tuning.WRONG_GELU: "gelu: AssertionError: output 0 is off by",
    }
    for line, ((tile, is_described), problem) in zip(failures, expected.items(), strict=True):
        kernel = "forward" + tiles.DESCRIBED if is_described else "forward"
        assert line.startswith(f"FAILED: {kernel}, {tune._tile(tile)}: {problem}")
    (file,) = (tmp_path / "tuned").iterdir()
    assert lines[-1] == f"The table is in {file}"


def test_without_a_gpu_it_says_so(ehat_says, tmp_path):
    assert "cannot tune: it needs an NVIDIA GPU" in ehat_says("tune", status=2)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("limit", ["0", "-1", "nan", "inf"])
def test_the_limit_must_be_a_time(ehat_says, limit):
    assert "--limit_s must be a positive number" in ehat_says(f"tune --limit_s={limit}", status=2)


@pytest.mark.parametrize(
    ("default_us", "pointer_us", "descriptor_us", "winners"),
    [
        (10.0, 50.0, 50.0, "default"),
        (10.0, 9.9, 9.9, "default"),
        (10.0, 8.0, 9.0, "pointer"),
        (10.0, 50.0, 9.0, "default descriptor"),
    ],
)
def test_a_slow_kernel_is_rejected(monkeypatch, default_us, pointer_us, descriptor_us, winners):
    """So is one that gains no more than the noise."""
    planted = {
        "default": (tuning.SLOW_DEFAULT, default_us),
        "pointer": (tuning.POINTER_WINNER, pointer_us),
        "descriptor": (tuning.DESCRIPTOR_WINNER, descriptor_us),
    }
    monkeypatch.setattr(tuning, "MICROSECONDS", dict(planted.values()))
    monkeypatch.setattr(timing, "replayed", tuning.fake_replayed)
    monkeypatch.setattr(matmuls, "TIMED", {ROW: tuning.TINY_SHAPES[:1]})
    rows = [row._replace(checks={"plain": []}) for row in matmuls.rows("forward", CPU)]
    tuned = autotuner.Autotuner(rows, journal.Journal(lambda message: None, {}), CPU).run()
    assert list(tuned.values()) == [planted[name][0][0] for name in winners.split()]


def rows_of(stage):
    return list((matmuls if stage in tiles.PRODUCTS else attention).rows(stage, CPU))


STAGES = [stage for stage in worker.STAGES if stage != "thresholds"]


def test_every_row_is_tuned_on_shapes_that_use_it():
    names = [row.name for stage in STAGES for row in rows_of(stage)]
    assert sorted(names) == sorted(tiles.candidates(CPU))
    for name, default in tiles.DEFAULTS.items():
        assert name.endswith("fp32") or default in tiles.candidates(CPU)[name], name
    for name, shapes in matmuls.TIMED.items():
        product = name.partition(",")[0]
        assert {tiles.row_of(product, *shape.capacity, 1) for shape in shapes} == {name}


@pytest.mark.parametrize("stage", STAGES)
def test_each_check_launches_its_candidate_and_passes(monkeypatch, stage):
    monkeypatch.setattr(matmuls, "CHECKED", [*tuning.TINY_SHAPES, *matmuls.CHECKED[1:2]])
    monkeypatch.setattr(attention, "CHECKED", tuning.TINY_BATCHES)
    monkeypatch.setattr(attention, "_SPARE_HEADS", 2 if stage == "any" else 8)
    for row in {row.kernel: row for row in rows_of(stage)}.values():
        if row.name.startswith("attention query"):  # the key gradient's cases are the same
            continue
        candidate = row.candidates[0]._replace(warps=16)
        autotuner.use_only(row.overrides(candidate), CPU)
        for label, cases in row.checks.items():
            for make_case in cases:
                with noted_launches() as launches:
                    make_case().check()
                (launch,) = (noted for noted in launches if noted.get("num_warps") == 16)
                assert launch.get("DESCRIPTORS", False) == (row.baseline is not None), label
                assert "PASS" not in launch or blocks.PASSES[launch["PASS"]] in row.name


@pytest.mark.parametrize("stage", [*tiles.PRODUCTS, "aligned"])
def test_the_library_is_timed_on_the_same_work(monkeypatch, stage):
    monkeypatch.setattr(matmuls, "TIMED", {f"{stage}, small": tuning.TINY_SHAPES[:1]})
    monkeypatch.setattr(attention, "TIMED", [attention.Batch([5, 5], heads=2, is_causal=True)])
    case = rows_of(stage)[-1].workloads[0]()
    got, expected = case.run_library(), case.reference(torch.float64)
    if stage == "aligned":
        got, expected = got[0].transpose(1, 2).reshape(expected[1].shape), expected[1]
    elif stage == "weight gradient":
        got, expected = got[0], expected[0] - matmuls.UNTOUCHED
    else:
        expected = expected[0]
    torch.testing.assert_close(got.double(), expected, atol=0.05, rtol=0.05)


@pytest.mark.parametrize(("wins", "expected"), [("+++", 1), ("-++", 2), ("+-+", 4), ("++-", 8)])
def test_a_threshold_is_where_the_library_wins_for_good(monkeypatch, wins, expected):
    def microseconds(sign, backend):
        return 1.0 if (sign == "+") == (backend == "library") else 2.0

    sweep = [(2**i, partial(microseconds, sign)) for i, sign in enumerate(wins)]
    monkeypatch.setitem(thresholds._SWEEPS, "product", lambda device: sweep)
    monkeypatch.setattr(timing, "eager", lambda work: work())
    assert thresholds.measure("product", CPU) == expected


def test_a_hang_costs_one_step_and_the_deadline_keeps_what_is_finished(monkeypatch):
    def work(steps):
        with monkeypatch.context() as patches:
            patches.setattr(journal, "_is_poisoned", lambda: True)
            steps.report(steps.once("poison", lambda: 1 / 0).problem)
        steps.report(steps.once("crash", lambda: os._exit(9)).problem)
        steps.report("about to hang")
        steps.report(steps.once("hang", lambda: time.sleep(900)).problem)
        steps.report("about to compile")
        steps.once("compile", lambda: time.sleep(900), is_long=True)

    now, results = [0.0], []
    monkeypatch.setattr(journal, "time", SimpleNamespace(monotonic=lambda: now[0]))
    with pytest.raises(TimeoutError):
        for result in journal.supervise(work, deadline=900):
            results.append(result)
            monkeypatch.setattr(journal, "STEP_LIMIT_S", 0 if result == "about to hang" else 800)
            now[0] = 900 if result == "about to compile" else 0
    assert list(dict.fromkeys(results)) == [
        "ZeroDivisionError: division by zero",
        "it ended the process with status 9",
        "about to hang",
        "it hung for 0 s",
        "about to compile",
    ]


def test_a_failure_between_steps_is_not_tried_for_ever():
    with pytest.raises(ChildProcessError, match="status 3"):
        list(journal.supervise(lambda _: os._exit(3), time.monotonic() + 900))


def test_a_short_run_keeps_an_earlier_runs_rows_unless_they_fail(tmp_path):
    path, (first, second) = tmp_path / "new" / "table.json", tuning.WITH_POINTERS[:2]

    def new_results():
        return TuningResults(worker.Start(tables.empty_table(CPU), tiles.candidates(CPU)), path)

    earlier = new_results()
    for row, tile in (ROW, first), ("forward, large", second), ("forward, medium", second):
        earlier.add(autotuner.Verdict(row, tile, speed=1.0, default_speed=1.0))
    later = new_results()
    later.add(
        autotuner.Rejection([ROW, "forward, large"], "forward", second, "wrong", is_fault=True)
    )
    later.add(autotuner.Verdict("forward, medium", None, speed=None, default_speed=None))
    assert json.loads(path.read_text())["tiles"] == {ROW: list(first)}
    assert [file.name for file in path.parent.iterdir()] == [path.name]
