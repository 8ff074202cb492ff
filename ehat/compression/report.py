"""A target's report: what other speeds would cost, and what each layer kept."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from plotly import graph_objects as go

from ..searching import journal
from ..searching.report import BLUE, GREY, ORANGE, chart, write_page
from ..spaces import Subnet
from ..storage.files import write_json
from ..storage.folders import staged
from .summary import Summary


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
    subnet: Subnet,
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


def _layers(source: Subnet, result: Subnet) -> go.Figure:
    kept = {shape.layer: (shape.num_heads, shape.ffn_size) for shape in result.layer_shapes()}
    layers, bars = [*range(source.num_layers)], []
    kinds = ("heads", source.num_heads, BLUE), ("FFN neurons", source.ffn_sizes, ORANGE)
    for place, (name, wholes, colour) in enumerate(kinds):
        counts = [kept.get(layer, (0, 0))[place] for layer in layers]
        shares = [count / whole for count, whole in zip(counts, wholes, strict=True)]
        bars.append(go.Bar(name=name, x=layers, y=shares, text=counts, marker_color=colour))
    figure = chart("the source's layer", "share kept", *bars)
    return figure.update_layout(xaxis_dtick=1, yaxis_range=[0, 1.05], yaxis_tickformat=".0%")
