"""Times subnets on this machine. No trained weights are needed."""

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import ehat

from ..data.options import DataOptions
from ..errors import InputError
from ..latency.predictor import Predictor
from ..latency.profile_file import Profile, read_profile
from ..latency.profiler import Profiler
from ..latency.profiling import fill_profile, subnets_to_profile
from ..latency.settings import TimingOptions
from ..latency.timing import Timing, noise_warnings, rounded
from ..loading.detection import evident_task, usual_task
from ..loading.options import RunOptions
from ..loading.outputs import check_output, data_files
from ..loading.sources import Source, on_disk, space_of
from ..models.checkpoints.adapters import merged
from ..models.heads.seq2seq import SupernetForSeq2SeqLM
from ..models.heads.translation import SupernetForTranslation
from ..models.loading import stored_config
from ..models.supernet import Supernet
from ..settings import given
from ..spaces import Architecture, Space, load_subnet
from ..spaces.search_space import as_stored
from ..storage.files import PathLike
from ..storage.folders import finish_writing
from ..storage.locations import relocated
from ..storage.run_files import stored_settings
from ..tasks import TASKS, load_task, task_class
from ..training.launch import uses_gpu


class ProfileResult(NamedTuple):
    """What `profile` returns."""

    path: Path
    timings: dict[Architecture, Timing]
    summary: str
    warnings: list[str]


def profile(
    source: Source,
    output: PathLike,
    options: RunOptions | None = None,
    timing: TimingOptions | None = None,
    *,
    subnets: Sequence[Architecture | PathLike] = (),
    seed: int = 42,
    overwrite: bool = False,
) -> ProfileResult:
    """Times the `subnets`, or sampled ones, into a CSV file. One that exists is continued."""
    path, options = Path(output), options or RunOptions()
    if path.suffix.lower() not in (".csv", ".tsv"):
        raise InputError("name a .csv file for the profile with --output")
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.exists() and not path.is_file():
        raise InputError(f"{path} must be a file, since a profile is saved as it grows")
    model, folder, stored = source[0] if isinstance(source, tuple) else source, None, {}
    if not isinstance(model, Supernet):
        with on_disk(model, needs_tokenizer=False) as name:
            folder = _config_folder(Path(str(name)))
            stored = relocated(stored_settings(folder), folder)
            model = _untrained(str(name), folder, options.task, stored.get("task"))
    check_output(path, [source, options.space, *subnets, *data_files(stored)])
    earlier = read_profile(path) if path.exists() and not overwrite else None
    timing = TimingOptions.of((earlier.settings() if earlier else {}) | given(timing))
    space = space_of(model, options.space, folder)
    space = as_stored(space, earlier.conditions.get("space", "")) if earlier else space
    chosen = [model.checked(s if isinstance(s, Architecture) else load_subnet(s)) for s in subnets]
    length = 30 if isinstance(model, SupernetForSeq2SeqLM) else given(options).get("max_seq_length")
    typical = stored.get("typical_length") or stored.get("max_seq_length", options.max_seq_length)
    if stored.get("task") in TASKS:
        typical = min(typical, task_class(stored["task"]).longest_typical_length)
    profiler = Profiler(model, space.smallest, timing, length or typical, uses_gpu(options.cpu))
    chosen = chosen or subnets_to_profile(space, timing.samples, seed)
    return _result(fill_profile(path, model, space, chosen, profiler, anew=overwrite), space)


def _result(filled: Profile, space: Space) -> ProfileResult:
    path, timings = filled.path, filled.timings
    least, most = rounded(min(filled.latencies), 4), rounded(max(filled.latencies), 4)
    summary = f"{path} has {len(timings)} subnets, from {filled.conditions['device']}.\n"
    summary += f"Latency: {least} to {most} ms\n"
    spreads = (timing.spread_ms / timing.latency_ms for timing in timings.values())
    warnings = noise_warnings("a typical subnet's", statistics.median(spreads))
    try:
        predictor = Predictor(filled, space)
    except InputError as error:
        return ProfileResult(path, timings, f"{summary}No predictor yet: {error}.", warnings)
    whole = "That is the whole space, so no predictor is needed."
    summary += f"Predictor: {predictor.accuracy}" if predictor.accuracy else whole
    return ProfileResult(path, timings, summary, warnings + predictor.warnings())


def _config_folder(path: Path) -> Path:
    if (path / "best").is_dir():
        return path / "best"
    return path.parent if path.suffix == ".json" else path


def _untrained(name: str, folder: Path, task: str | None, stored_task: str | None) -> Supernet:
    """Builds the model from its config alone, since weights do not affect a latency."""
    if folder.suffix == ".pt":
        return SupernetForTranslation.from_hat_checkpoint(folder)
    finish_writing(folder)
    if (config := stored_config(name if name.endswith(".json") else str(folder))) is None:
        raise InputError(f"{name} has no config.json")
    named = next((kind for kind in config.architectures or () if kind in ehat.__all__), None)
    if named and not task:
        return getattr(ehat, named)(config)
    task = task or stored_task or (None if name.endswith(".json") else evident_task(folder))
    if (task := task or usual_task(config.model_type) or "mrpc") not in TASKS:
        raise InputError(f"{folder} has the unknown task {task!r}; give --task")
    kind = load_task(task, DataOptions()).model_class.class_for(config)
    kind.complete_config(config, merged(folder), {})
    return kind(config)
