"""Time subnets on this machine, and fit a latency predictor. No trained weights are needed.

Example: ehat profile runs/mrpc --samples 100 --output profile.csv
"""

import argparse
import statistics
from pathlib import Path
from typing import Any

from ..compat import hat_flags
from ..errors import InputError, notify
from ..folders import finish_writing
from ..searching.settings import MAX_SUBNETS, TimingSettings
from ..spaces import Space, load_subnet
from ..tasks import TASKS, DataOptions, load_task
from ..training.locations import relocated
from ..training.run_files import stored_settings
from . import trained
from .flags import add_common_flags, add_flag, add_settings, chosen_backend, fill_in, settings_from
from .outputs import check_output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "run", metavar="RUN", nargs="?", help="a run, a model, its config.json, or a profile to fit"
    )
    add_flag(parser, "output", None, "a CSV file; one that exists is continued")
    add_flag(parser, "overwrite", False, "replace that file instead")
    add_flag(parser, "subnet_files", (), "time these subnets instead of sampled ones")
    add_flag(parser, "seed", 42, "for the sampled subnets")
    add_flag(parser, "space", None, "a search space's name or file, instead of the run's")
    add_flag(parser, "task", None, "for a model whose config names no head", choices=list(TASKS))
    add_flag(parser, "cpu", False, "use the CPU even where there is a GPU")
    add_common_flags(parser)
    add_timing_flags(parser)
    group = parser.add_argument_group("a translation model from HAT's --configs, without RUN")
    add_flag(group, "vocab_size", None, "its words, if its data is not at hand", type=int)
    add_settings(group, DataOptions, only=trained.LANGUAGE_FLAGS)
    hat_flags.add_model_flags(group)


def add_timing_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("timing")
    add_settings(group, TimingSettings)
    add_flag(group, "samples", 100, "subnets to profile")
    add_flag(group, "repeats", 21, "timed calls of each")


def check_samples(count: int) -> None:
    if not 1 <= count <= MAX_SUBNETS:
        raise InputError(f"samples must be 1 to {MAX_SUBNETS}, not {count}")


def run(args: argparse.Namespace) -> int:
    from ..searching.latency.predictor import MIN_ROWS, Predictor
    from ..searching.latency.profile_csv import read_profile
    from ..searching.latency.timing import noise_doubts

    if args.config and not args.run and not args.given & hat_flags.ARCHITECTURE:
        args.run = args.output  # HAT's file for its predictor names a CSV, and no model
    if args.run and Path(args.run).suffix.lower() in (".csv", ".tsv"):
        predictor = Predictor(profile := read_profile(Path(args.run)), None)
        print(f"Predictor from {len(profile.latencies)} rows: {predictor.accuracy}")
        _warn(predictor.doubts())
        return 0
    if Path(args.output or "").suffix.lower() not in (".csv", ".tsv"):
        raise InputError("name a .csv file for the profile with --output")
    check_samples(args.samples)
    Path(args.output).parent.mkdir(parents=True, exist_ok=True)
    if Path(args.output).exists() and not Path(args.output).is_file():
        raise InputError(f"{args.output} must be a file, since a profile is saved as it grows")
    with chosen_backend(args):
        profile, space = _measure(args)
    if len(profile.timings) < MIN_ROWS:
        from .tables import print_timings

        print_timings(profile.timings)
    print(f"{args.output} has {len(profile.timings)} subnets, from {profile.conditions['device']}.")
    print(f"Latency: {min(profile.latencies):.4g} to {max(profile.latencies):.4g} ms")
    spreads = (own.spread_ms / own.latency_ms for own in profile.timings.values())
    _warn(noise_doubts("a typical subnet's", statistics.median(spreads)))
    try:
        predictor = Predictor(profile, space)
    except InputError as error:
        print(f"No predictor yet: {error}.")
        return 0
    whole = "That is the whole space, so no predictor is needed."
    print(f"Predictor: {predictor.accuracy}" if predictor.accuracy else whole)
    _warn(predictor.doubts())
    return 0


def _warn(doubts: list[str]) -> None:
    for doubt in doubts:
        notify(f"warning: {doubt}")


def _measure(args: argparse.Namespace) -> tuple[Any, Space]:
    from ..searching.latency.profile_csv import read_profile
    from ..searching.latency.profiling import fill_profile, subnets_to_profile
    from ..searching.latency.stopwatch import Stopwatch
    from ..training.launch import uses_gpu

    path, folder = Path(args.output), None if args.run is None else _config_folder(Path(args.run))
    stored = relocated(stored_settings(folder), folder) if folder else {}
    check_output(args.output, args, trained.data_files(stored))
    if path.exists() and not args.overwrite:
        fill_in(args, read_profile(path).settings())
    model = _untrained(args, folder, stored.get("task")) if folder else _from_hat_flags(args)
    space = trained.space_of(model, args, folder)
    subnets = [model.checked(load_subnet(file)) for file in args.subnet_files]
    length = 30 if model.token_labels == "target" else stored.get("max_seq_length", 128)
    stopwatch = Stopwatch(
        model,
        space.smallest,
        settings_from(args, TimingSettings),
        length,
        args.repeats,
        uses_gpu(args.cpu),
    )
    subnets = subnets or subnets_to_profile(space, args.samples, args.seed)
    return fill_profile(path, model, space, subnets, stopwatch, anew=args.overwrite), space


def _config_folder(path: Path) -> Path:
    if (path / "best").is_dir():
        return path / "best"
    return path.parent if path.suffix == ".json" else path


def _from_hat_flags(args: argparse.Namespace) -> Any:
    from ..models.hat_config import hat_config
    from ..models.heads.translation import SupernetForTranslation

    args.task = args.task or "translation"
    if not (architecture := hat_flags.architecture(args)):
        raise InputError("name a run or a model, or give one of HAT's files as --configs")
    return SupernetForTranslation(
        hat_config(architecture, *_vocabulary_sizes(args), "the settings")
    )


def _untrained(args: argparse.Namespace, folder: Path, own_task: str | None) -> Any:
    import ehat

    from ..models.loading import stored_config

    if folder.suffix == ".pt":
        return ehat.SupernetForTranslation.from_hat_checkpoint(folder)
    finish_writing(folder)
    config = stored_config(args.run if args.run.endswith(".json") else str(folder))
    if config is None:
        raise InputError(f"{args.run} has no config.json")
    named = next((name for name in config.architectures or () if name in ehat.__all__), None)
    if named and not args.task:
        return getattr(ehat, named)(config)
    task = args.task or own_task or trained.TASK_OF_MODEL_TYPE.get(config.model_type, "mrpc")
    if task not in TASKS:
        raise InputError(f"{folder} has the unknown task {task!r}; give --task")
    return load_task(task, DataOptions(), 1).model_class(config)


def _vocabulary_sizes(args: argparse.Namespace) -> tuple[int, int]:
    """The target's and the source's."""
    from ..tasks.parallel_files import find_sides

    if args.vocab_size is not None:
        return (DataOptions(vocab_size=args.vocab_size).vocab_size,) * 2
    options = settings_from(args, DataOptions, vocab_size=5)
    if not options.shards or not any(Path(options.shards[0]).glob("*.idx")):
        raise InputError(
            "the latency depends on the vocabulary: give --vocab_size, or binarised data"
        )
    words = find_sides(options, "*")[0].dictionaries()
    return len(words.target), len(words.source)
