import csv
import json
import random
import shutil

import pytest
import torch

import ehat
from ehat.latency import profiler, timing
from ehat.latency.predictor import Predictor
from ehat.latency.profile_file import Profile, read_profile
from ehat.latency.settings import TimingOptions
from ehat.latency.timing import Timing

from ..support.corpora import write_config
from ..support.generators import GENERATORS
from ..support.models import tiny_model
from .conftest import SPACE


def rows_of(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def test_drift_and_a_cold_start_are_not_charged_to_a_workload(monkeypatch):
    now, calls = [0.0], []

    def workload(number):
        for part in 1, 2:
            is_cold = calls[-1:] != [number] and part == 1
            now[0] += part * (1 + len(calls) / 2000) / 1e3 + is_cold
            yield
        calls.append(number)

    monkeypatch.setattr(timing.time, "perf_counter", lambda: now[0])
    *workloads, reference = (lambda n=n: workload(n) for n in range(9))
    timings = timing.time_workloads(workloads, reference, 21, on_gpu=False)
    latencies = [result.latency_ms for result in timings]
    assert max(latencies) / min(latencies) < 1.002 and calls.count(0) == 5 + 7 + 21
    assert all(
        result.decoder_ms == pytest.approx(2 * result.encoder_ms, rel=1e-3) for result in timings
    )
    assert all(0.1 < result.spread_ms < 0.4 for result in timings)


def test_long_calls_share_the_drift_that_falls_within_them(monkeypatch):
    """The machine has spells at half speed, each about as long as a call."""
    now = [0.0]

    def workload(seconds):
        for step in range(31):
            now[0] += seconds * (1 if step else 10) * (1 + int(now[0] / 1.7) % 2)
            yield

    monkeypatch.setattr(timing.time, "perf_counter", lambda: now[0])
    workloads = [lambda: workload(0.04), lambda: workload(0.03)]
    source, small = timing.time_workloads(workloads, workloads[0], 3, on_gpu=False)
    assert source.latency_ms / small.latency_ms == pytest.approx(4 / 3, rel=0.05)
    assert small.encoder_ms < small.decoder_ms < small.latency_ms


@pytest.mark.parametrize(
    ("kind", "runtime", "dtype"),
    [
        *(
            (kind, runtime, "bf16")
            for kind in ("bert", "gpt2", "pre-norm")
            for runtime in ("ehat", "torch")
        ),
        *((kind, "onnx", "fp32") for kind in ("bert", "gpt_neo", "post-norm")),
    ],
)
def test_each_runtime_is_timed_without_dropout_or_autograd(monkeypatch, kind, runtime, dtype):
    if runtime == "onnx":
        pytest.importorskip("onnxscript")
    model, seen = GENERATORS.get(kind, tiny_model)().train(), set()
    decoding = {} if kind == "bert" else {"num_beams": 2, "new_tokens": 3}
    settings = TimingOptions(
        runtime=runtime, repeats=3, dtype=dtype, batch_size=2, threads=1, **decoding
    )
    timer = profiler.Profiler(model, model.load_space().smallest, settings, 5, on_gpu=False)

    def look(module, _):
        seen.add((module.training, torch.is_grad_enabled(), torch.get_num_threads()))

    with torch.nn.modules.module.register_module_forward_pre_hook(
        look if runtime != "onnx" else lambda *_: None
    ):
        (result,) = timer.time([model.load_space().smallest]).values()
    assert seen == ({(False, False, 1)} if runtime != "onnx" else set())
    assert result.latency_ms > 0 and (result.decoder_ms is None) == (kind == "bert")


def test_a_profile_needs_only_a_config_and_holds_whole_subnets(ehat_says, tmp_path):
    (model := tiny_model()).config.save_pretrained(tmp_path)
    file = tmp_path / "profile.csv"
    said = ehat_says(f"profile {tmp_path}/config.json --space dynabert --repeats 2 --output {file}")
    assert "the whole space" in said and len(rows_of(file)) == 8
    for row in rows_of(file):
        subnet = ehat.Subnet(**json.loads(row["subnet"]))
        assert int(row["parameters"]) == model.count_parameters(subnet)
        assert int(row["flops"]) == model.count_flops(subnet, 16)
        assert row["device"] and torch.__version__ in row["versions"] and row["runtime"] == "torch"


def test_hat_s_latency_config(ehat_says, shared, clock, tmp_path, monkeypatch):
    config = shared("data/hat/configs/iwslt14.de-en/latency_dataset/gpu_titanxp.yml")
    monkeypatch.chdir(tmp_path)
    assert "give --vocab_size" in ehat_says(f"profile --configs {config}", 2)
    said = ehat_says(f"profile --configs {config} --vocab_size 99 --lat-dataset-size 40")
    assert "the key latsilent has no meaning here" in said
    assert len(rows_of(tmp_path / "latency_dataset" / "iwslt14deen_gpu_titanxp.csv")) == 40


def test_given_subnets_of_a_translation_model(ehat_says, tmp_path):
    GENERATORS["post-norm"]().load_space().smallest.save(subnet := tmp_path / "subnet.json")
    flags = f"--vocab_size 50 --subnet_files {subnet} --output {tmp_path}/p.csv --repeats 1"
    said = ehat_says(f"profile --configs {write_config(tmp_path / 'hat.yml')} {flags}")
    (row,) = rows_of(tmp_path / "p.csv")
    assert "encoder_ms" in said and "No predictor yet" in said
    assert float(row["latency_ms"]) == pytest.approx(
        float(row["encoder_ms"]) + float(row["decoder_ms"]), abs=1e-3
    )
    assert (row["length"], row["new_tokens"], row["num_beams"]) == ("30", "30", "5")


def test_an_interrupted_profile_continues(ehat_says, run, clock, tmp_path, monkeypatch):
    command, save = f"profile {run} --samples 40 --output {tmp_path}/p.csv", Profile.save

    def save_and_stop(*arguments):
        save(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Profile, "save", save_and_stop)
        ehat_says(f"{command} --length 9", 130)
    assert "made for the length '9', not '8'" in ehat_says(f"{command} --length 8", 2)
    assert "mean relative error" in ehat_says(command)
    assert len(set(clock.timed)) == len(clock.timed) == len(rows_of(tmp_path / "p.csv")) == 40


def test_thirty_rows_give_a_fit_that_shrugs_off_an_outlier_and_drift(tmp_path):
    space, profile, rng = ehat.SearchSpace.load("ehat"), Profile(tmp_path), random.Random(0)

    def latency(subnet):
        return 2 + 0.3 * subnet.num_layers + subnet.approx_parameters / 1e6

    for number, subnet in enumerate(space.sample_distinct(30, 0)):
        noise = 3 if number == 7 else rng.gauss(1, 0.01)
        slowdown = [1, 1.5, 0.8][number // 10]  # the machine's, from one group to the next
        profile.timings[subnet] = Timing(
            latency(subnet) * noise * slowdown, 0, yardstick_ms=slowdown
        )
    predict = Predictor(profile, space)
    assert max(abs(predict(s) / latency(s) - 1) for s in space.sample_distinct(200, 1)) < 0.04
    assert 2 / 3 / 30 < predict.accuracy.relative_error < 0.05


@pytest.mark.parametrize(
    ("name", "most"), [("iwslt14deen_gpu_titanxp", 0.06), ("wmt14ende_cpu_raspberrypi", 0.03)]
)
def test_the_error_on_hat_s_latencies(shared, name, most):
    profile = read_profile(shared(f"data/hat/latency_dataset/{name}_all.csv"))
    assert len(profile.latencies) == 2000
    assert Predictor(profile, None).accuracy.relative_error <= most


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:-40], "line 36: the row is broken"),
        (lambda text: "".join(text.splitlines(True)[:9]), "has 8 rows, but a predictor needs 30"),
        (lambda text: text.replace("\n1.", "\n-1.", 1), "line 2: latency_ms -1."),
        (lambda text: text.replace('"{', '"', 1), "line 2: the subnet is not JSON"),
        (lambda text: text.replace(",torch,", ",onnx,", 1), "line 3: runtime differs"),
        (lambda text: text.replace(",1\n", ",2\n"), "has the format version 2"),
        (lambda text: "a,b\n1,2\n", "there must be one column"),
    ],
)
def test_a_damaged_profile(ehat_says, run, clock, tmp_path, damage, message):
    ehat_says(f"profile {run} --samples 35 --output {(file := tmp_path / 'p.csv')}")
    file.write_text(damage(file.read_text()))
    assert message in ehat_says(f"profile {file}", 2)


def test_a_profile_as_a_spreadsheet_saves_it(ehat_says, run, clock, tmp_path):
    ehat_says(f"profile {run} --samples 35 --output {(file := tmp_path / 'p.csv')}")
    expected, rows = read_profile(shutil.copy(file, tmp_path / "clean.csv")), rows_of(file)
    with file.open("w", encoding="utf-8-sig", newline="") as out:
        table = csv.DictWriter(out, rows[0], delimiter=";")
        table.writeheader()
        table.writerows(
            row | {"latency_ms": f"{float(row['latency_ms']):.4f}".replace(".", ",")}
            for row in rows
        )
    assert read_profile(file).latencies == pytest.approx(expected.latencies)
    assert set(expected.timings) <= set(SPACE)
