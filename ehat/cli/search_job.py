"""Carries out `ehat search`."""

import argparse
import shutil
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from ..errors import InputError, notify
from ..files import replacing
from ..folders import claimed
from ..searching import journal
from ..searching.candidates import Candidate, Costs, unreachable
from ..searching.evolution import Explorer, planned_scores
from ..searching.finalists import NOMINATION, choose_winner
from ..searching.latency.predictor import MIN_ROWS, Predictor
from ..searching.latency.profile_csv import Profile, read_profile
from ..searching.latency.profiling import fill_profile, is_from_here, subnets_to_profile
from ..searching.latency.stopwatch import Stopwatch
from ..searching.outcome import Outcome
from ..searching.settings import Limits, SearchSettings, TimingSettings
from ..spaces import Architecture
from ..tasks.noise import score_doubts
from ..training.locations import HOME_KEY, anchored, relocated
from ..training.resuming import check_unchanged, fingerprint, weights_fingerprint
from . import trained
from .flags import fill_in, settings_from

_NEVER_INHERITED = {"output_dir", "overwrite", "resume", "profile", "config", "backend", "cpu"}
# A finished search serves any limits, and any profile: its scores depend on neither.
_FREE_ONCE_FINISHED = (*asdict(Limits()), "latencies", *asdict(TimingSettings()))


def search(args: argparse.Namespace) -> None:
    folder = Path(args.output_dir)
    stored, profile = _inherit_settings(args, folder)
    # Searches without that key cut texts at the default length, and sorted a head's outputs.
    is_old = bool(stored) and HOME_KEY not in stored
    run = trained.open_trained(args, keeps_length=is_old)
    if is_old:
        args.max_seq_length, args.given = run.config.max_seq_length, args.given | {"max_seq_length"}
    limits, how = settings_from(args, Limits), settings_from(args, SearchSettings)
    timing, on_gpu = settings_from(args, TimingSettings), run.model.device.type == "cuda"
    stopwatch = Stopwatch(
        run.model, run.space.smallest, timing, run.task.typical_length, args.repeats, on_gpu
    )

    costs = Costs(run.model, stopwatch.length, None, replace(limits, latency_ms=None))
    costs.check_reachable(run.space)
    evaluate, data = _fitness(args, run, how.fitness, is_known=bool(stored))
    if profile is None and limits.latency_ms is not None:
        profile = _profile_here(args, run, stopwatch, limits.latency_ms)
    is_local = profile is not None and is_from_here(profile, run.model, run.space, stopwatch)
    predictor = Predictor(profile, run.space) if profile else None
    costs = Costs(run.model, stopwatch.length, predictor, limits)
    costs.check_reachable(run.space, NOMINATION if is_local else 1)

    settings = {
        **asdict(how),
        **asdict(limits),
        **asdict(stopwatch.settings),
        "weights": weights_fingerprint(run.model),
        "search_space": f"hash {run.space.digest()}",
        "validation_data": data,
        "precision": str(run.autocast),
        "latencies": profile and f"{len(profile.latencies)} rows, {sum(profile.latencies):.6g} ms",
    }
    free = [*_FREE_ONCE_FINISHED] if stored.get("finished") else []
    free += ["weights", "validation_data"] * (is_old and run.task.renumbers_classes)
    check_unchanged(stored, *(unchanged := (dict(settings), free, f"the search in {folder}")))
    flags = {key: vars(args).get(key) for key in sorted(args.given - _NEVER_INHERITED)}
    settings |= {"flags": anchored(flags), HOME_KEY: str(folder.resolve())}
    with claimed(folder):
        # Another search may have come and gone meanwhile.
        journal.check_is_free(folder, args.overwrite or args.resume)
        stored = journal.stored_settings(folder) if args.resume else {}
        check_unchanged(stored, *unchanged)
        if not stored:
            journal.clear(folder)
        if profile:
            with replacing(folder / journal.PROFILE_FILE) as draft:
                shutil.copyfile(profile.path, draft)
        book = journal.Journal(folder, settings, evaluate, costs)
        if stored.get("finished"):
            candidates = [book.candidate(subnet) for subnet in book.scores]
        else:
            candidates = _explore(run, how, costs, book)
        book.finish()
        verdict = choose_winner(candidates, costs, stopwatch.time if is_local else None, profile)
        doubts = score_doubts(verdict.winner.scores, run.first_dev_set)
        outcome = Outcome(candidates, verdict, costs, how.fitness, profile, predictor, doubts)
        outcome.write(folder, args.run, _labels(run.model), args.write_config_path)
    print("\n".join(outcome.summary() + outcome.notes()))
    for doubt in outcome.doubts():
        notify(f"warning: {doubt}")
    print(f"The winner is {folder / 'best.json'}; see {folder / 'report.html'}")


def _inherit_settings(
    args: argparse.Namespace, folder: Path
) -> tuple[dict[str, Any], Profile | None]:
    """Fills in flags from the search that is resumed, and from the profile. Returns both."""
    journal.check_is_free(folder, args.overwrite or args.resume)
    stored = journal.stored_settings(folder) if args.resume else {}
    fill_in(args, relocated(stored.get("flags", {}) | {HOME_KEY: stored.get(HOME_KEY)}, folder))
    args.given |= stored.get("flags", {}).keys()
    path = args.profile or (stored.get("latencies") and folder / journal.PROFILE_FILE)
    profile = read_profile(Path(path)) if path else None
    fill_in(args, profile.settings() if profile else {})
    return stored, profile


def _profile_here(
    args: argparse.Namespace, run: trained.Trained, stopwatch: Stopwatch, limit: float
) -> Profile:
    """The smallest subnet is timed first, so that a hopeless limit costs no profile."""
    if args.samples < min(MIN_ROWS, run.space.size):
        raise InputError(f"samples is {args.samples}, but a predictor needs {MIN_ROWS}")
    (floor,) = stopwatch.time([run.space.smallest]).values()
    if floor.latency_ms * NOMINATION > limit:
        raise unreachable("latency_ms", limit, floor.latency_ms)
    subnets, folder = subnets_to_profile(run.space, args.samples, args.seed), Path(args.output_dir)
    with claimed(folder):
        journal.check_is_free(folder, args.overwrite or args.resume)
        if args.overwrite:
            journal.clear(folder)
        path = folder / journal.PROFILE_FILE
        return fill_profile(path, run.model, run.space, subnets, stopwatch, anew=args.overwrite)


def _fitness(
    args: argparse.Namespace, run: trained.Trained, fitness: str, is_known: bool
) -> tuple[Callable[[Architecture], dict[str, Any]], list[str]]:
    """The scores of a subnet, and fingerprints of the data."""
    evaluator = run.evaluator(keep_batches=True)
    scores_of = cache(evaluator)

    def evaluate(subnet: Architecture) -> dict[str, Any]:
        scores = scores_of(subnet)
        if fitness not in scores:
            generate = trained.text_generator(args, run, subnet)
            return scores | run.task.score_generated(run.tokenizer, generate)
        return scores

    if not is_known and fitness != "loss":
        known = [*scores_of(run.space.smallest), *run.task.generated_metrics]
        if fitness not in known:
            raise InputError(f"fitness is {fitness!r}, but the metrics are {', '.join(known)}")
    return evaluate, [fingerprint(data, run.model) for data, _ in evaluator.sets.values()]


def _explore(
    run: trained.Trained, how: SearchSettings, costs: Costs, book: journal.Journal
) -> list[Candidate]:
    total, done = planned_scores(run.space, how), 0
    leader: Candidate | None = None
    with tqdm(total=total, desc="scoring", unit="subnet", leave=False, disable=None) as bar:

        def score(subnet: Architecture) -> Candidate:
            nonlocal done, leader
            candidate, done = book.candidate(subnet), done + 1
            if costs.allow(subnet) and (leader is None or candidate.rank < leader.rank):
                leader = candidate
            best = f"best {how.fitness} {leader.scores[how.fitness]:.4f}" if leader else ""
            bar.set_postfix_str(best, refresh=False)
            bar.update()
            if bar.disable and done % -(-total // 10) == 0:  # a log has no bar
                print(f"Scored {done} of {total} subnets. {best.capitalize()}", flush=True)
            return candidate

        return Explorer(run.space, how, costs, score).run()


def _labels(model: Any) -> list[str]:
    is_classifier = "Classification" in type(model).__name__ and model.config.num_labels > 1
    return list(map(str, model.config.id2label.values())) if is_classifier else []
