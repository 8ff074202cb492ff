"""Times subnets as they would be deployed: extracted, and in the chosen runtime."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from functools import cache, partial
from importlib.metadata import version
from typing import Any

import torch

import ehat_kernels as ek

from .. import __version__
from ..errors import InputError
from ..exporting.calls import Calls, EntryPoint
from ..exporting.entry_points import caches_of, decoding_steps, entry_points
from ..exporting.onnx_files import check_installed, in_onnx
from ..exporting.seq2seq_graphs import ENCODER, generate_on
from ..iteration import batched
from ..models.checkpoints.export_spec import is_lean
from ..models.decoding.beam_search import Decoder
from ..models.decoding.generation import GenerativeSupernet
from ..models.heads.seq2seq import SupernetForSeq2SeqLM
from ..models.supernet import Supernet
from ..process import using_threads
from ..progress_bars import bar
from ..spaces import Architecture
from ..types import Batch, Record
from .settings import TimingOptions, TimingSettings
from .timing import Timing, Workload, time_workloads

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_DTYPES["int8"] = torch.float32  # from which ONNX Runtime quantises
_TOKEN = 2  # that is fed to a decoder, whose time does not depend on it
_GROUP_SUBNETS, _GROUP_PARAMETERS = 16, 10**9  # that are in memory, and timed, together


class Profiler:
    """Times a supernet's subnets. `reference` is a cheap one that tracks the machine's speed, and
    `length` stands in where the settings have none."""

    def __init__(
        self,
        model: Supernet,
        reference: Architecture,
        settings: TimingOptions,
        length: int,
        on_gpu: bool,
    ) -> None:
        if settings.runtime == "onnx":
            check_installed()
        self._model, self._repeats = model, settings.repeats
        self.settings = _completed(TimingSettings.of(asdict(settings)), model, length)
        self._reference = cache(lambda: self.workload(reference))
        self.length, self.on_gpu = self.settings.length or 0, on_gpu and settings.runtime != "onnx"
        self._device = torch.device("cuda" if self.on_gpu else "cpu")

    def conditions(self) -> dict[str, str]:
        """All that a latency depends on, beside the model."""
        runtime = self.settings.runtime
        packages = ["torch", *{"torch": ["transformers"], "onnx": ["onnxruntime"]}.get(runtime, [])]
        versions = [f"ehat {__version__}", *(f"{name} {version(name)}" for name in packages)]
        backend = "lean" if runtime == "torch" and is_lean(self._model.config) else ""
        return {key: str(value or "") for key, value in asdict(self.settings).items()} | {
            "backend": ek.active_backend(self._device) if runtime == "ehat" else backend,
            "device": _describe(self._device),
            "versions": ", ".join(versions),
        }

    def memory_groups(self, subnets: Sequence[Architecture]) -> list[Sequence[Architecture]]:
        largest = max(map(self._model.count_parameters, subnets), default=1)
        size = min(max(_GROUP_PARAMETERS // largest, 2), _GROUP_SUBNETS)
        return [*batched(subnets, size)]

    def groups(self, subnets: Sequence[Architecture]) -> Iterator[dict[Architecture, Timing]]:
        for group in self.memory_groups(subnets):
            with using_threads(self.settings.threads):
                workloads = [*map(self.workload, bar("Building subnets", group))]
                timings = time_workloads(workloads, self._reference(), self._repeats, self.on_gpu)
                del workloads
            yield dict(zip(group, timings, strict=True))

    def time(self, subnets: Sequence[Architecture]) -> dict[Architecture, Timing]:
        return dict(pair for group in self.groups(subnets) for pair in group.items())

    def workload(self, subnet: Architecture) -> Workload:
        """Builds the subnet for its runtime, and returns one call of it."""
        settings, dtype = self.settings, _DTYPES[self.settings.dtype]
        beams, steps = settings.num_beams or 1, settings.new_tokens or 0
        small = self._model.extract(subnet, shares_embedding=True)
        small.eval().to(self._device, dtype)
        batch, past = small.example_inputs(settings.batch_size, self.length), caches_of(small).past
        if settings.runtime == "ehat" and isinstance(small, GenerativeSupernet):
            return lambda: _cached_steps(small, batch, beams, steps)
        if settings.runtime == "ehat":
            return lambda: (small(**batch) for _ in range(1))

        points = entry_points(small.hf_model(), small)
        calls: Calls = points
        if settings.runtime == "onnx":
            names = points.keys() - {"model"} or {"model"}
            calls = in_onnx(points, names, small, quantised=settings.dtype == "int8")
        if not past:
            return lambda: (calls["model"](batch) for _ in range(1))
        if isinstance(small, SupernetForSeq2SeqLM) and ENCODER in calls:
            return _whole_generation(small, calls, batch, beams, steps)
        fed = steps if "encoder" in calls else steps - 1  # a prompt's pass gives the first token
        tokens = batch["input_ids"].new_full((settings.batch_size * beams, fed), _TOKEN)
        return lambda: decoding_steps(calls, past, batch, tokens, beams=beams, dtype=dtype)


def _whole_generation(
    model: SupernetForSeq2SeqLM, calls: Calls, batch: Batch, beams: int, steps: int
) -> Workload:
    """`generate` for just so many tokens. In torch it is transformers' own, whose search is a good
    part of a small model's time."""
    batch = {name: batch[name] for name in ("input_ids", "attention_mask")}
    settings: Record = {"num_beams": beams, "min_new_tokens": steps, "max_new_tokens": steps}
    generate = partial(generate_on, calls, model, **batch)
    if isinstance(point := calls[ENCODER], EntryPoint):
        plain: Any = point.model
        plain.generation_config = copy.deepcopy(model.generation_config)
        plain.generation_config.max_length = plain.generation_config.min_length = None
        generate = partial(plain.generate, **batch)
    return lambda: (generate(**settings, do_sample=False) for _ in range(1))


def _cached_steps(
    model: GenerativeSupernet, batch: Batch, beams: int, steps: int
) -> Iterator[None]:
    ids, sentences = batch["input_ids"], range(len(batch["input_ids"]))
    decoder: Decoder
    if isinstance(model, SupernetForSeq2SeqLM):
        decoder, starts = model.read_sources(ids, None, None), ids.new_full((len(ids), 1), _TOKEN)
        yield
        decoder.start(starts, starts == _TOKEN, beams, steps)
    else:
        decoder = model.start_decoding(ids, None, None, beams, steps).decoder
        yield
    rows = range(len(ids) * beams)
    for step in range(steps - 1):
        decoder.step(
            [_TOKEN] * len(rows), rows if step else [row // beams for row in rows], sentences
        )
    decoder.finish()  # as a server does, so only the first warm-up captures a graph
    yield


def _completed(settings: TimingSettings, model: Supernet, length: int) -> TimingSettings:
    """Fills in the settings that depend on the model, and checks that it has the positions."""
    generates = isinstance(model, GenerativeSupernet)
    if not generates and (settings.new_tokens or settings.num_beams):
        raise InputError("new_tokens and num_beams are only for models that generate text")
    if model.reads_images and settings.length not in (None, length := model.max_length):
        raise InputError("an image's length follows from the subnet's resolution")
    continues = generates and not model.is_encoder_decoder
    steps = (settings.new_tokens or min(30, model.max_length // 2)) if continues else 0
    length = settings.length or max(min(length, model.max_length - steps), 1)
    if (needed := max(length + steps, settings.new_tokens or 0)) > model.max_length:
        raise InputError(
            f"the timing needs {needed} positions, but the model has {model.max_length}"
        )
    settings = replace(settings, length=length, threads=settings.threads or torch.get_num_threads())
    if not isinstance(model, GenerativeSupernet):
        return settings
    beams = settings.num_beams or model.usual_beams
    return replace(settings, new_tokens=settings.new_tokens or steps or length, num_beams=beams)


def _describe(device: torch.device) -> str:
    """Names a device. A CPU's caches count too, as virtual machines give generations one name."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    cpu = torch.cpu.get_capabilities()
    caches = "/".join(str(cpu.get(f"{level}_cache_size", 0) // 1024) for level in ("l1d", "l2"))
    name = cpu.get("cpu_name") or cpu["architecture"]
    return f"{name}, {torch.backends.cpu.get_cpu_capability()}, L1/L2 {caches} KiB"
