"""What a search has found, as a summary and as files."""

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
from .report import front_chart, latency_chart, progress_chart, write_page


class SearchResult(NamedTuple):
    """What `search` returns."""

    path: Path
    subnet: Architecture
    scores: dict[str, float]
    costs: dict[str, float]  # its parameters and flops, and with a profile its predicted latency_ms
    measured_ms: float | None
    summary: str
    warnings: list[str]


@dataclass
class Outcome:
    """A finished search, which describes itself and writes its results."""

    candidates: Sequence[Candidate]
    finals: Finals
    constraints: Constraints
    fitness: str
    profile: Profile | None
    predictor: Predictor | None
    score_warnings: Sequence[str]

    def summary(self) -> list[str]:
        winner, limit = self.finals.winner, self.constraints.limits.latency_ms
        parameters, gflops = winner.costs["parameters"], winner.costs["flops"] / 1e9
        sizes = f"{parameters:,} parameters, {gflops:.3g} GFLOPs"
        lines = [f"Best of {len(self.candidates)} subnets: {winner.subnet}"]
        lines.append(f"It has {sizes}, and with inherited weights {describe(winner.scores)}.")
        if self.profile is None:
            return lines
        predicted = f"{rounded(winner.costs['latency_ms'], 4)} ms"
        if timing := self.finals.timings.get(winner.subnet):
            noise = rounded(self.profile.noise_ms(timing), 2)
            measured = f"{rounded(timing.latency_ms, 4)} ± {noise} ms"
            latency = f"measured {measured}, predicted {predicted}"
        else:
            latency = f"{predicted}, only predicted, since the profile is from another device"
        return [*lines, f"Latency: {latency}." + (f" The limit is {limit:g} ms." if limit else "")]

    def notes(self) -> list[str]:
        if self.profile is None or self.predictor is None:
            return []
        settings = ", ".join(f"{key} {value}" for key, value in self.profile.settings().items())
        device = self.profile.conditions.get("device")
        origin = f"{device}; {settings}" if device else "HAT's"
        accuracy = self.predictor.accuracy or "none needed, since the whole space was timed"
        return [f"Profile: {origin}.", f"Predictor: {accuracy}."]

    def warnings(self) -> list[str]:
        warnings = [*self.score_warnings, *(self.predictor.warnings() if self.predictor else ())]
        if self.profile and (timing := self.finals.timings.get(self.finals.winner.subnet)):
            noise = self.profile.noise_ms(timing) / timing.latency_ms
            warnings += noise_warnings("the winner's", noise)
        return warnings

    def write(self, folder: Path, run: str, hat_path: str | None) -> SearchResult:
        """Writes all files in one commit. A winner that HAT's YAML can state gets that too."""
        (winner, costs, scores, _), hat_yaml = self.finals.winner, None
        is_stated = isinstance(winner, TranslationSubnet) and winner == winner.extracted()
        if is_stated and isinstance(winner, TranslationSubnet) and max(winner.attended_layers) <= 3:
            hat_yaml = yaml.safe_dump(subnet_settings(winner), default_flow_style=None)
        front = pareto_front(self.candidates, self.constraints.axis)
        with staged(folder, results_in) as draft:
            winner.save(draft / "best.json")
            if hat_yaml:
                (draft / "best.yml").write_text(hat_yaml, encoding="utf-8")
            write_json(draft / "results.json", self._results(front))
            self._write_report(draft / "report.html", front, folder, run)
        if hat_yaml and hat_path:
            with replacing(hat_path) as draft:
                draft.write_text(hat_yaml, encoding="utf-8")
        timing, summary = self.finals.timings.get(winner), "\n".join(self.summary() + self.notes())
        measured_ms = timing.latency_ms if timing else None
        return SearchResult(folder, winner, scores, costs, measured_ms, summary, self.warnings())

    def _results(self, front: Sequence[Candidate]) -> Record:
        accuracy = self.predictor.accuracy if self.predictor else None
        finalists = (x for x in self.candidates if x.subnet in self.finals.timings)
        return {
            "fitness": self.fitness,
            "limits": asdict(self.constraints.limits),
            "scored": len(self.candidates),
            "latency_is_measured": bool(self.finals.timings),
            "profile": self.profile and self.profile.conditions,
            "predictor": accuracy and accuracy._asdict(),
            "warnings": self.warnings(),
            "winner": self._record(self.finals.winner),
            "finalists": list(map(self._record, finalists)),
            "front": list(map(self._record, front)),
        }

    def _write_report(self, path: Path, front: Sequence[Candidate], folder: Path, run: str) -> None:
        winner, timings = self.finals
        figures = {"front": front_chart(self.candidates, winner, self.constraints, self.fitness)}
        if self.predictor and (self.predictor.accuracy or timings):
            figures["latency"] = latency_chart(self.predictor, timings)
        figures["progress"] = progress_chart(self.candidates, self.constraints, self.fitness)

        chosen = [run, "--subnet", str(folder / "best.json")]
        export = ["ehat", "export", *chosen, "--output_dir", str(folder / "model")]
        if self.profile and self.profile.conditions.get("runtime") == "onnx":
            export.append("--onnx")
        commands = shlex.join(["ehat", "eval", *chosen]), shlex.join(export)
        values = {"outcome": self, "run": run, "front": front, "commands": commands}
        values["classes"] = self.constraints.model.class_names
        write_page(path, "searching/report.html.jinja", figures, values)

    def _record(self, candidate: Candidate) -> Record:
        costs, timing = dict(candidate.costs), self.finals.timings.get(candidate.subnet)
        record: Record = {"predicted_ms": costs.pop("latency_ms", None), **costs, "measured": None}
        if timing and self.profile:
            record["measured"] = timing._asdict() | {"noise_ms": self.profile.noise_ms(timing)}
        return record | {"scores": candidate.scores, "subnet": candidate.subnet.to_dict()}
