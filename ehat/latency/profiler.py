"""Times subnets as they would be deployed: extracted, and in the chosen runtime."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from functools import cache
from importlib.metadata import version
from typing import Any

import torch

import ehat_kernels as ek

from .. import __version__
from ..errors import InputError
from ..exporting.entry_points import Call, caches_of, decoding, entry_points
from ..exporting.onnx_files import check_installed, in_onnx
from ..iteration import batched
from ..models.decoding.generation import GenerativeSupernet
from ..models.hat.config import EOS
from ..models.heads.translation import SupernetForTranslation
from ..models.supernet import Supernet
from ..process import using_threads
from ..progress_bars import bar
from ..spaces import Architecture
from ..types import Batch
from .settings import TimingOptions, TimingSettings
from .timing import Timing, Workload, time_workloads

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_DTYPES["int8"] = torch.float32  # from which ONNX Runtime quantises
_GROUP_SUBNETS, _GROUP_PARAMETERS = 16, 10**9  # that are in memory, and timed, together


class Profiler:
    def __init__(
        self,
        model: Supernet,
        reference: Architecture,
        settings: TimingOptions,
        length: int,
        on_gpu: bool,
    ) -> None:
        """`reference` is a cheap subnet that tracks the machine's speed. `length` is a default."""
        if settings.runtime == "onnx":
            check_installed()
        self._model, self._repeats = model, settings.repeats
        self.settings = _completed(TimingSettings.of(asdict(settings)), model, length)
        self._reference = cache(lambda: self.workload(reference))
        self._device = torch.device("cuda" if on_gpu and settings.runtime != "onnx" else "cpu")

    @property
    def length(self) -> int:
        return self.settings.length or 0

    @property
    def on_gpu(self) -> bool:
        return self._device.type == "cuda"

    def conditions(self) -> dict[str, str]:
        """All that a latency depends on, beside the model."""
        runtime = self.settings.runtime
        packages = ["torch", *{"torch": ["transformers"], "onnx": ["onnxruntime"]}.get(runtime, [])]
        versions = [f"ehat {__version__}", *(f"{name} {version(name)}" for name in packages)]
        return {key: str(value or "") for key, value in asdict(self.settings).items()} | {
            "backend": ek.active_backend(self._device) if runtime == "ehat" else "",
            "device": _describe(self._device),
            "versions": ", ".join(versions),
        }

    def fitting_together(self, subnets: Sequence[Architecture]) -> list[Sequence[Architecture]]:
        largest = max(map(self._model.count_parameters, subnets), default=1)
        size = min(max(_GROUP_PARAMETERS // largest, 2), _GROUP_SUBNETS)
        return [*batched(subnets, size)]

    def groups(self, subnets: Sequence[Architecture]) -> Iterator[dict[Architecture, Timing]]:
        for group in self.fitting_together(subnets):
            with using_threads(self.settings.threads):
                workloads = [*map(self.workload, bar("Building subnets", group))]
                timings = time_workloads(workloads, self._reference(), self._repeats, self.on_gpu)
                del workloads
            yield dict(zip(group, timings, strict=True))

    def time(self, subnets: Sequence[Architecture]) -> dict[Architecture, Timing]:
        return {subnet: own for group in self.groups(subnets) for subnet, own in group.items()}

    def workload(self, subnet: Architecture) -> Workload:
        how: Any = self.settings
        small = self._model.extract(subnet, shares_embedding=True)
        small.eval().to(self._device, _DTYPES[how.dtype])
        batch, past = small.example_inputs(how.batch_size, how.length), caches_of(small).past
        if how.runtime == "ehat" and isinstance(small, GenerativeSupernet):
            return lambda: _cached_steps(small, batch, how.num_beams, how.new_tokens)
        if how.runtime == "ehat":
            return lambda: (small(**batch) for _ in range(1))

        points = entry_points(small.hf_model(), small)
        calls: Mapping[str, Call] = points
        if how.runtime == "onnx":
            names = points.keys() - {"model"} or {"model"}
            calls = in_onnx(points, names, small, how.dtype == "int8")
        if not past:
            return lambda: (calls["model"](batch) for _ in range(1))
        # A prompt's own pass gives the first new token.
        shape = how.batch_size * how.num_beams, how.new_tokens - ("encoder" not in calls)
        tokens = batch["input_ids"].new_full(shape, EOS)
        return lambda: decoding(calls, past, batch, tokens, how.num_beams, _DTYPES[how.dtype])


def _cached_steps(
    model: GenerativeSupernet, batch: Batch, beams: int, steps: int
) -> Iterator[None]:
    ids, sentences = batch["input_ids"], range(len(batch["input_ids"]))
    if isinstance(model, SupernetForTranslation):
        decoder, starts = model.read_sources(ids, None, None), ids.new_full((len(ids), 1), EOS)
        yield
        decoder.start(starts, starts == EOS, beams, steps)
    else:
        decoder = model.start_decoding(ids, None, None, beams, steps).decoder
        yield
    rows = range(len(ids) * beams)
    for step in range(steps - 1):
        decoder.step([EOS] * len(rows), rows if step else [row // beams for row in rows], sentences)
    decoder.finish()  # as a server does, so only the first warm-up captures a graph
    yield


def _completed(settings: TimingSettings, model: Supernet, length: int) -> TimingSettings:
    translates = model.is_encoder_decoder
    continues = isinstance(model, GenerativeSupernet) and not translates
    if not translates and not continues and (settings.new_tokens or settings.num_beams):
        raise InputError("new_tokens and num_beams are only for models that generate text")
    steps = (settings.new_tokens or min(30, model.max_length // 2)) if continues else 0
    length = settings.length or max(min(length, model.max_length - steps), 1)
    if (needed := max(length + steps, settings.new_tokens or 0)) > model.max_length:
        raise InputError(
            f"the timing needs {needed} positions, but the model has {model.max_length}"
        )
    settings = replace(settings, length=length, threads=settings.threads or torch.get_num_threads())
    if not translates and not continues:
        return settings
    beams = settings.num_beams or (5 if translates else 1)
    return replace(settings, new_tokens=settings.new_tokens or steps or length, num_beams=beams)


def _describe(device: torch.device) -> str:
    """Virtual machines give several generations of a processor one name, so caches count too."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    cpu = torch.cpu.get_capabilities()
    caches = "/".join(str(cpu.get(f"{level}_cache_size", 0) // 1024) for level in ("l1d", "l2"))
    name = cpu.get("cpu_name") or cpu["architecture"]
    return f"{name}, {torch.backends.cpu.get_cpu_capability()}, L1/L2 {caches} KiB"
