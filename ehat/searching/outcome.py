"""What a search has found, in words and in files."""

import shlex
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

import yaml

from ..evaluation.evaluator import describe
from ..latency.predictor import Predictor
from ..latency.profile_file import Profile
from ..latency.timing import noise_warnings, rounded
from ..spaces import Architecture, TranslationSubnet
from ..spaces.hat_format import subnet_settings
from ..storage.files import replacing, write_json
from ..storage.folders import staged
from ..types import Record
from .candidates import Candidate, Constraints, pareto_front
from .finalists import Finals
from .journal import results_in
from .report import write_report


class SearchResult(NamedTuple):
    path: Path
    subnet: Architecture
    scores: dict[str, float]
    costs: dict[str, float]  # its parameters and flops, and with a profile its predicted latency_ms
    measured_ms: float | None
    summary: str
    warnings: list[str]


@dataclass
class Outcome:
    candidates: Sequence[Candidate]
    finals: Finals
    constraints: Constraints
    fitness: str
    profile: Profile | None
    predictor: Predictor | None
    score_warnings: Sequence[str] = ()

    def summary(self) -> list[str]:
        winner, limit = self.finals.winner, self.constraints.limits.latency_ms
        sizes = (
            f"{winner.costs['parameters']:,} parameters, {winner.costs['flops'] / 1e9:.3g} GFLOPs"
        )
        lines = [f"Best of {len(self.candidates)} subnets: {winner.subnet}"]
        lines.append(f"It has {sizes}, and with inherited weights {describe(winner.scores)}.")
        if self.profile is None:
            return lines
        predicted = f"{rounded(winner.costs['latency_ms'], 4)} ms"
        if timing := self.finals.timings.get(winner.subnet):
            measured = (
                f"{rounded(timing.latency_ms, 4)} ± {rounded(self.profile.noise_ms(timing), 2)} ms"
            )
            said = f"measured {measured}, predicted {predicted}"
        else:
            said = f"{predicted}, only predicted, since the profile is from another device"
        return [*lines, f"Latency: {said}." + (f" The limit is {limit:g} ms." if limit else "")]

    def notes(self) -> list[str]:
        if self.profile is None or self.predictor is None:
            return []
        how = ", ".join(f"{key} {value}" for key, value in self.profile.settings().items())
        device = self.profile.conditions.get("device")
        accuracy = self.predictor.accuracy or "none needed, since the whole space was timed"
        return [
            f"Profile: {device}; {how}." if device else "Profile: HAT's.",
            f"Predictor: {accuracy}.",
        ]

    def warnings(self) -> list[str]:
        warnings = [*self.score_warnings, *(self.predictor.warnings() if self.predictor else ())]
        if self.profile and (timing := self.finals.timings.get(self.finals.winner.subnet)):
            warnings += noise_warnings(
                "the winner's", self.profile.noise_ms(timing) / timing.latency_ms
            )
        return warnings

    def write(self, folder: Path, run: str, hat_path: str | None) -> SearchResult:
        (winner, costs, scores, _), hats_text = self.finals.winner, None
        if isinstance(winner, TranslationSubnet) and max(winner.attended_layers) <= 3:
            hats_text = yaml.safe_dump(subnet_settings(winner), default_flow_style=None)
        with staged(folder, results_in) as draft:
            winner.save(draft / "best.json")
            if hats_text:
                (draft / "best.yml").write_text(hats_text, encoding="utf-8")
            self._write_results(draft, folder, run)
        if hats_text and hat_path:
            with replacing(hat_path) as draft:
                draft.write_text(hats_text, encoding="utf-8")
        timing, summary = self.finals.timings.get(winner), "\n".join(self.summary() + self.notes())
        measured = timing.latency_ms if timing else None
        return SearchResult(folder, winner, scores, costs, measured, summary, self.warnings())

    def _write_results(self, draft: Path, folder: Path, run: str) -> None:
        winner, best = self.finals.winner, folder / "best.json"
        front = pareto_front(self.candidates, self.constraints.axis)
        accuracy = self.predictor.accuracy if self.predictor else None
        timed = (one for one in self.candidates if one.subnet in self.finals.timings)
        results = {
            "fitness": self.fitness,
            "limits": asdict(self.constraints.limits),
            "scored": len(self.candidates),
            "latency_is_measured": bool(self.finals.timings),
            "profile": self.profile and self.profile.conditions,
            "predictor": accuracy and accuracy._asdict(),
            "warnings": self.warnings(),
            "winner": self._record(winner),
            "finalists": list(map(self._record, timed)),
            "front": list(map(self._record, front)),
        }
        write_json(draft / "results.json", results)

        onnx = (
            ["--onnx"] if self.profile and self.profile.conditions.get("runtime") == "onnx" else []
        )
        chosen = [run, "--subnet", str(best)]
        commands = (
            ["eval", *chosen],
            ["export", *chosen, "--output_dir", str(folder / "model"), *onnx],
        )
        labels = self.constraints.model.class_names
        classes = [f"Classes: {', '.join(labels[:20])}"] if labels else []
        summary = [*self.summary(), *(f"Warning: {x}." for x in self.warnings())]
        words = {"run": run, "fitness": self.fitness, "summary": summary}
        words |= {
            "notes": self.notes() + classes,
            "commands": [shlex.join(["ehat", *c]) for c in commands],
        }
        parts = self.candidates, front, self.finals, self.constraints, self.predictor
        write_report(draft / "report.html", *parts, words)

    def _record(self, candidate: Candidate) -> Record:
        costs, timing = dict(candidate.costs), self.finals.timings.get(candidate.subnet)
        record: Record = {"predicted_ms": costs.pop("latency_ms", None), **costs}
        record["measured"] = None
        if timing and self.profile:
            record["measured"] = timing._asdict() | {"noise_ms": self.profile.noise_ms(timing)}
        return record | {"scores": candidate.scores, "subnet": candidate.subnet.to_dict()}
