"""Finds the best subnet of a trained supernet under limits."""

import shutil
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path

from ..errors import InputError
from ..evaluation.dev_set import score_warnings
from ..latency.predictor import MIN_ROWS, Predictor
from ..latency.profile_file import read_profile
from ..latency.profiler import Profiler
from ..latency.profiling import fill_profile, is_from_here, subnets_to_profile
from ..latency.settings import TimingOptions, TimingSettings
from ..loading.loaded_model import LoadedModel
from ..loading.options import RunOptions
from ..loading.outputs import check_output
from ..loading.sources import IN_MEMORY, Source
from ..models.decoding.settings import GenerationSettings
from ..progress_bars import bar
from ..searching import journal
from ..searching.candidates import Candidate, Constraints, unreachable
from ..searching.evolution import EvolutionarySearch, planned_scores
from ..searching.finalists import NOMINATION, choose_winner
from ..searching.outcome import Outcome, SearchResult
from ..searching.settings import Limits, SearchSettings
from ..settings import given
from ..spaces import Architecture, Space, hat_format
from ..spaces.search_space import as_stored, parse_space
from ..storage.files import PathLike, replacing
from ..storage.folders import claimed
from ..storage.locations import HOME_KEY, anchored, relocated
from ..storage.model_files import SPACE_FILE
from ..training.checkpoints.resuming import check_unchanged, fingerprint, weights_fingerprint
from ..types import Record

# A finished search serves any limits, and any profile: its scores depend on neither.
_FREE_ONCE_FINISHED = (*asdict(Limits()), "latencies", *asdict(TimingSettings()))


def search(
    source: Source,
    output_dir: PathLike,
    options: RunOptions | None = None,
    limits: Limits | None = None,
    settings: SearchSettings | None = None,
    timing: TimingOptions | None = None,
    *,
    profile: PathLike | None = None,
    resume: bool = False,
    overwrite: bool = False,
    write_config_path: PathLike | None = None,
) -> SearchResult:
    """Searches, and writes the winner, the results and a report to `output_dir`. A limit on latency
    needs a `profile`, and without one makes its own. A resumed search keeps what is not given."""
    folder, flags = Path(output_dir), given(options, limits, settings, timing)
    flags |= {"write_config_path": str(write_config_path)} if write_config_path else {}
    if resume and overwrite:
        raise InputError("--resume and --overwrite contradict each other")
    if (folder / SPACE_FILE).exists():
        raise InputError(f"{folder} holds a supernet; choose another --output_dir")
    journal.check_is_free(folder, overwrite or resume)
    stored = journal.stored_settings(folder) if resume else {}
    flags = _inherited(stored, folder) | flags
    if hat_path := flags.get("write_config_path"):
        Path(hat_path).parent.mkdir(parents=True, exist_ok=True)
        check_output(hat_path, [source, profile, flags.get("space"), flags.get("validation_file")])
    profile = profile or (stored.get("latencies") and folder / journal.PROFILE_FILE)
    timed = read_profile(Path(profile)) if profile else None
    earlier = {"runtime": stored["runtime"]} if "runtime" in stored else {}
    timing = TimingOptions.of(earlier | (timed.settings() if timed else {}) | flags)
    limits, settings = Limits.of(flags), SearchSettings.of(flags)
    # Searches without that key cut texts at the default length, and sorted a head's outputs.
    is_old = bool(stored) and HOME_KEY not in stored
    run = LoadedModel(source, RunOptions.of(flags), keeps_length=is_old)
    flags |= {"max_seq_length": run.task.max_length} if is_old else {}
    stated = stored.get("search_space") or (timed.conditions.get("space", "") if timed else "")
    run.space = as_stored(run.space, stated)
    on_gpu = run.model.device.type == "cuda"
    profiler = Profiler(run.model, run.space.smallest, timing, run.task.typical_length, on_gpu)

    constraints = Constraints(run.model, profiler.length, replace(limits, latency_ms=None))
    constraints.check_reachable(run.space)
    fitness, decoding = settings.fitness, GenerationSettings.of(flags)
    evaluate, data = _scorer(run, fitness, decoding, is_resumed=bool(stored))
    if timed is None and limits.latency_ms is not None:
        _check_worth_timing(run.space, profiler, limits.latency_ms, timing.samples)
        subnets = subnets_to_profile(run.space, timing.samples, settings.seed)
        with claimed(folder):
            journal.check_is_free(folder, overwrite or resume)
            if overwrite:
                journal.clear(folder)
            path = folder / journal.PROFILE_FILE
            timed = fill_profile(path, run.model, run.space, subnets, profiler, anew=overwrite)
    is_local = timed is not None and is_from_here(timed, run.model, run.space, profiler)
    predictor = Predictor(timed, run.space) if timed else None
    constraints = Constraints(run.model, profiler.length, limits, predict_ms=predictor)
    constraints.check_reachable(run.space, NOMINATION if is_local else 1)

    fixed = asdict(settings) | asdict(limits) | asdict(profiler.settings)
    fixed |= {
        "weights": weights_fingerprint(run.model),
        "search_space": f"hash {run.space.digest()}",
        "validation_data": data,
        "precision": str(run.autocast),
        "latencies": timed and f"{len(timed.latencies)} rows, {sum(timed.latencies):.6g} ms",
    }
    free = [*_FREE_ONCE_FINISHED] if stored.get("finished") else []
    if is_old and run.task.renumbers_classes:
        free += ["weights", "validation_data"]
    with claimed(folder):
        # Another search may have come and gone meanwhile.
        journal.check_is_free(folder, overwrite or resume)
        stored = journal.stored_settings(folder) if resume else {}
        check_unchanged(stored, fixed, free, f"the search in {folder}")
        if not stored:
            journal.clear(folder)
        if timed:
            with replacing(folder / journal.PROFILE_FILE) as draft:
                shutil.copyfile(timed.path, draft)
        log = journal.ScoreLog(folder, fixed | _for_resuming(flags, folder), evaluate, constraints)
        if stored.get("finished"):
            candidates = [log.candidate(subnet) for subnet in log.scores]
        else:
            candidates = _explore(run.space, settings, constraints, log)
        log.save_settings(finished=True)
        finals = choose_winner(candidates, constraints, profiler.time if is_local else None, timed)
        warnings = score_warnings(finals.winner.scores, run.first_dev_set)
        outcome = Outcome(candidates, finals, constraints, fitness, timed, predictor, warnings)
        name = str(source) if isinstance(source, str | Path) else IN_MEMORY
        return outcome.write(folder, name, hat_path)


def _for_resuming(flags: Record, folder: Path) -> Record:
    kept = {key: v.to_dict() if isinstance(v, Space) else v for key, v in sorted(flags.items())}
    kept.pop("cpu", None)
    return {"flags": anchored(kept), HOME_KEY: str(folder.resolve())}


def _inherited(stored: Record, folder: Path) -> Record:
    flags = relocated(stored.get("flags", {}) | {HOME_KEY: stored.get(HOME_KEY)}, folder)
    space = flags if hat_format.has_keys(flags, hat_format.SPACE_KEYS) else flags.get("space")
    flags |= {"space": parse_space(space, str(folder))} if isinstance(space, dict) else {}
    return {key: v for key, v in flags.items() if key not in (HOME_KEY, *hat_format.SPACE_KEYS)}


def _check_worth_timing(space: Space, profiler: Profiler, limit: float, samples: int) -> None:
    """Times the smallest subnet first, so that a hopeless limit costs no profile."""
    if samples < min(MIN_ROWS, space.size):
        raise InputError(f"samples is {samples}, but a predictor needs {MIN_ROWS}")
    (floor,) = profiler.time([space.smallest]).values()
    if floor.latency_ms * NOMINATION > limit:
        raise unreachable("latency_ms", most=limit, least=floor.latency_ms)


def _scorer(
    run: LoadedModel, fitness: str, decoding: GenerationSettings, is_resumed: bool
) -> tuple[Callable[[Architecture], dict[str, float]], list[str]]:
    """Returns a function that scores a subnet, and fingerprints of the validation data."""
    evaluator = run.evaluator(keep_batches=True)
    scores_of = cache(evaluator)

    def evaluate(subnet: Architecture) -> dict[str, float]:
        scores = scores_of(subnet)
        return scores if fitness in scores else scores | run.generated_scores(subnet, decoding)[0]

    if not is_resumed and fitness != "loss":
        known = [*scores_of(run.space.smallest), *run.task.generated_metrics]
        if fitness not in known:
            raise InputError(f"fitness is {fitness!r}, but the metrics are {', '.join(known)}")
    return evaluate, [fingerprint(data, run.model) for data, _ in evaluator.sets.values()]


def _explore(
    space: Space, settings: SearchSettings, constraints: Constraints, log: journal.ScoreLog
) -> list[Candidate]:
    """Runs the search behind a progress bar, which shows the best score so far."""
    leader: Candidate | None = None
    fitness = settings.fitness
    with bar("Scoring", total=planned_scores(space, settings), unit="subnet") as progress:

        def score(subnet: Architecture) -> Candidate:
            nonlocal leader
            candidate = log.candidate(subnet)
            if constraints.allow(subnet) and (leader is None or candidate.rank < leader.rank):
                leader = candidate
            best = f"best {fitness} {leader.scores[fitness]:.4f}" if leader else ""
            progress.set_postfix_str(best, refresh=False)
            progress.update()
            return candidate

        return EvolutionarySearch(space, settings, constraints, score).run()
