"""A target's report: what other speeds would cost, and what each layer kept."""

from collections.abc import Sequence
from operator import truediv
from pathlib import Path
from typing import NamedTuple

from plotly import graph_objects as go

from ..models.two_stacks.family import SIDES
from ..searching import journal
from ..searching.report import BLUE, GREY, ORANGE, chart, write_page
from ..spaces import Architecture
from ..storage.files import write_json
from ..storage.folders import staged
from .shaping.costs import kind_of
from .summary import Summary

_HEADS, _NEURONS = ("heads", BLUE), ("FFN neurons", ORANGE)
_BARS = _HEADS, _NEURONS, _HEADS, ("heads on the source", GREY), _NEURONS  # by a sublayer's kind


class CurvePoint(NamedTuple):
    """A size that has had only a quick fit."""

    shape: str
    speedup: float
    parameters: int
    score: float
    error: float


def write_report(
    folder: Path,
    *,
    title: str,
    summary: Summary,
    curve: Sequence[CurvePoint],
    subnet: Architecture,
    snippet: str,
) -> Path:
    """Writes a search's files. `subnet` is the result's, as a part of its run if it has one."""
    metric, (source, *_, result) = summary.quality.metric, summary.rows
    results = {
        "fitness": metric,
        "profile": dict(summary.conditions),
        "warnings": [*summary.warnings],
        "winner": {
            "scores": {metric: result.score},
            "subnet": subnet.to_dict(),
            "parameters": result.parameters,
        },
        "rows": [row._asdict() | {"subnet": row.subnet.to_dict()} for row in summary.rows],
        "curve": [point._asdict() for point in curve],
    }
    with staged(folder, _earlier_files) as draft:
        write_json(draft / journal.SETTINGS_FILE, {"fitness": metric, "finished": True})
        write_json(draft / "results.json", results)
        subnet.save(draft / "best.json")
        charts = {"curve": _curve(summary, curve), "layers": _layers(source.subnet, result.subnet)}
        values = {"title": title, "summary": summary, "curve": curve, "snippet": snippet}
        write_page(draft / "report.html", "compression/report.html.jinja", charts, values)
    return folder / "report.html"


def _earlier_files(folder: Path) -> list[str]:
    return [*journal.results_in(folder), journal.SETTINGS_FILE, journal.SCORES_FILE]


def _curve(summary: Summary, curve: Sequence[CurvePoint]) -> go.Figure:
    source, *others, result = summary.rows
    traces = [
        go.Scatter(
            name="quick fits, untrained",
            x=[point.speedup for point in curve],
            y=[point.score for point in curve],
            error_y={"array": [point.error for point in curve], "thickness": 1},
            text=[point.shape for point in curve],
            mode="lines+markers",
            line={"color": BLUE},
        )
    ]
    for row in source, *others, result:
        marker = {"color": GREY, "size": 11, "symbol": "circle" if row is source else "diamond"}
        if row is result:
            marker = {"color": ORANGE, "size": 16, "symbol": "star"}
        point = {"x": [source.latency_ms / row.latency_ms], "y": [row.score]}
        traces.append(go.Scatter(name=row.name, mode="markers", marker=marker, **point))
    return chart("measured speed-up", summary.quality.metric, *traces)


def _layers(source: Architecture, result: Architecture) -> go.Figure:
    has_two_stacks, kept = len(source.stack_units()) > 1, result.units()
    bars: dict[tuple[str, str], list[tuple[object, int, int]]] = {}
    for place, whole in source.units().items():
        layer = f"{SIDES[place.stack]} {place.layer}" if has_two_stacks else place.layer
        bars.setdefault(_BARS[kind_of(place)], []).append((layer, kept.get(place, 0), whole))
    traces = []
    for (name, colour), rows in bars.items():
        layers, counts, wholes = zip(*rows, strict=True)
        shares = [*map(truediv, counts, wholes)]
        traces.append(go.Bar(name=name, x=layers, y=shares, text=counts, marker_color=colour))
    figure = chart("the source's layer", "share kept", *traces)
    return figure.update_layout(xaxis_dtick=1, yaxis_range=[0, 1.05], yaxis_tickformat=".0%")
