import statistics

import pytest
import torch
import transformers

import ehat

from .machine import DTYPES, ON_GPU, peak_flops, seconds, why_unfair
from .plugin import RESULTS


@pytest.fixture(params=DTYPES)
def dtype(request):
    torch.manual_seed(0)
    if reason := why_unfair(DTYPES[request.param]):
        pytest.skip(reason)
    return DTYPES[request.param]


@pytest.fixture
def rehearsal(request):
    return request.config.getoption("rehearse")


@pytest.fixture
def setting(rehearsal):
    if rehearsal:
        config = transformers.BertConfig(hidden_size=48, num_hidden_layers=2, intermediate_size=64)
        return config, ehat.SearchSpace([24, 48], [2, 12], [32, 64], [1, 2])
    return transformers.BertConfig(), ehat.SearchSpace.load("ehat")


@pytest.fixture
def report(request, benchmark):
    """Adds a row to the closing table, and to pytest-benchmark's JSON."""

    def add(unit, values, case="", **more):
        name = request.node.name.removeprefix("test_").replace("[", " ").removesuffix("]")
        gain = values["baseline"] / values["ehat"]
        row = {
            "case": f"{name} {case}".strip(),
            "unit": unit,
            "values": values,
            "gain": gain,
            **more,
        }
        benchmark.extra_info.setdefault("rows", []).append(row)
        request.config.stash.setdefault(RESULTS, []).append(row)

    return add


@pytest.fixture
def compare_cases(benchmark, report, rehearsal):
    """Times each case's sides in turn, round after round, so that drift hits them alike.

    Each side is called with the round's number; round 0 warms up. `calls` says how many of the
    measured operation a side makes per round, and `flops` the useful work of one.
    """

    def run(cases, rounds, dtype, flops=None, average=statistics.median, calls=1):
        times, peaks = {case: {name: [] for name in sides} for case, sides in cases.items()}, []

        def time_sides(ours):
            for case, sides in cases.items():
                for name, samples in times[case].items():
                    if (name == "ehat") == ours:
                        samples.append(seconds(sides[name], len(samples)) / calls)

        def time_baselines():
            if flops and (not ON_GPU or len(peaks) < 3):
                peaks.append(peak_flops(dtype))
            time_sides(ours=False)

        rounds = 2 if rehearsal else rounds
        benchmark.pedantic(
            lambda: time_sides(True), setup=time_baselines, rounds=rounds, warmup_rounds=1
        )
        for case, by_side in times.items():
            typical, more = {name: average(values[1:]) for name, values in by_side.items()}, {}
            if flops:
                shares = {name: flops / typical[name] / max(peaks) for name in ("baseline", "ehat")}
                more = {"share_of_peak": shares, "peak_gflops": max(peaks) / 1e9}
                more["mean_peak_gflops"] = statistics.harmonic_mean(peaks) / 1e9  # shows the load
            report("ms", {name: 1e3 * value for name, value in typical.items()}, case, **more)

    return run


@pytest.fixture
def compare_times(compare_cases):
    return lambda sides, *settings, **more: compare_cases({"": sides}, *settings, **more)
