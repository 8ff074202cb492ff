"""report.html: one file that works offline."""

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate
from pathlib import Path

import jinja2
from plotly import graph_objects as go
from plotly.offline import get_plotlyjs

from ..latency.predictor import Predictor
from ..storage.files import replacing
from ..types import RecordLike
from .candidates import Candidate, Constraints
from .finalists import Finals

_AXES = {"latency_ms": "predicted latency (ms)", "parameters": "parameters", "flops": "FLOPs"}
# By name, since the default ones include one that uploads the chart.
_CONTROLS = {
    "displaylogo": False,
    "modeBarButtons": [["zoom2d", "pan2d", "resetScale2d", "toImage"]],
}
GREY, BLUE, ORANGE = "#b6bec9", "#1f6fb2", "#d9590b"


def write_report(
    path: Path,
    candidates: Sequence[Candidate],
    front: Sequence[Candidate],
    finals: Finals,
    constraints: Constraints,
    predictor: Predictor | None,
    words: RecordLike,
) -> None:
    fitness = words["fitness"]
    figures = {"front": _front(candidates, front, finals.winner, constraints, fitness)}
    if predictor is not None and (predictor.accuracy or finals.timings):
        figures["latency"] = _agreement(predictor, finals)
    figures["progress"] = _progress(candidates, constraints, fitness)
    values = {"front": front, "finals": finals, "predictor": predictor, **words}
    write_page(path, "searching/report.html.jinja", figures, values)


def write_page(
    path: Path, template: str, figures: Mapping[str, go.Figure], values: RecordLike
) -> None:
    """The `values` may hold the user's text. It reaches only the template, which escapes it."""
    options = {"full_html": False, "include_plotlyjs": False, "config": _CONTROLS}
    charts = {name: figure.to_html(div_id=name, **options) for name, figure in figures.items()}
    pages = jinja2.Environment(loader=jinja2.PackageLoader("ehat", ""), autoescape=True)
    text = pages.get_template(template).render(plotly=get_plotlyjs(), charts=charts, **values)
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8")


def figure_of(x: str, y: str, *traces: go.Scatter | go.Bar) -> go.Figure:
    layout = {"template": "simple_white", "height": 360, "margin": {"t": 30, "r": 20, "b": 50}}
    layout["hoverlabel"] = {"bgcolor": "white"}
    legend = {"orientation": "h", "y": 1.1}
    return go.Figure(traces, layout).update_layout(xaxis_title=x, yaxis_title=y, legend=legend)


def _front(
    candidates: Sequence[Candidate],
    front: Sequence[Candidate],
    winner: Candidate,
    constraints: Constraints,
    fitness: str,
) -> go.Figure:
    def trace(name: str, group: Sequence[Candidate], **style: object) -> go.Scatter:
        return go.Scatter(
            name=name,
            x=[one.costs[constraints.axis] for one in group],
            y=[one.scores[fitness] for one in group],
            text=[_shape(one) for one in group],
            hovertemplate="%{text}<br>%{xaxis.title.text} %{x:.4s}, score %{y:.4f}<extra></extra>",
            **{"mode": "markers"} | style,
        )

    figure = figure_of(
        _AXES[constraints.axis],
        fitness,
        trace("scored", candidates, marker={"color": GREY, "size": 5}),
        trace("Pareto front", front, mode="lines+markers", line={"color": BLUE, "shape": "hv"}),
        trace("winner", [winner], marker={"color": ORANGE, "size": 16, "symbol": "star"}),
    )
    if limit := constraints.most.get(constraints.axis):
        line = {"color": ORANGE, "dash": "dash", "width": 1.5}
        figure.add_vline(limit, line=line, opacity=1, annotation_text=f" limit {limit:g}")
    return figure


def _shape(candidate: Candidate) -> str:
    parts = str(candidate.subnet).replace("; ", "<br>")
    return f"{parts}<br>{candidate.costs['parameters']:,} parameters"


def _agreement(predictor: Predictor, finals: Finals) -> go.Figure:
    ends = [min(predictor.measured), max(predictor.measured)]
    traces = [go.Scatter(name="exact", x=ends, y=ends, mode="lines", line={"color": GREY})]
    timings, profiled = finals.timings, (predictor.measured.tolist(), predictor.held_out.tolist())
    finalists = [own.latency_ms for own in timings.values()], [*map(predictor, timings)]
    groups = [("profile, held out", profiled, BLUE)] if predictor.accuracy else []
    for name, (x, y), colour in *groups, ("finalists", finalists, ORANGE):
        traces.append(go.Scatter(name=name, x=x, y=y, mode="markers", marker={"color": colour}))
    return figure_of("measured latency (ms)", "predicted latency (ms)", *traces)


def _progress(candidates: Sequence[Candidate], constraints: Constraints, fitness: str) -> go.Figure:
    allowed = {
        n: one
        for n, one in enumerate(candidates, 1)
        if constraints.allow(one.subnet) and math.isfinite(one.rank[0])
    }
    best = accumulate(allowed.values(), lambda *pair: min(pair, key=lambda one: one.rank))
    each, so_far = ([one.scores[fitness] for one in group] for group in (allowed.values(), best))
    dots, steps = {"color": GREY, "size": 4}, {"color": BLUE, "shape": "hv"}
    scored = go.Scatter(name="within the limits", x=[*allowed], y=each, mode="markers", marker=dots)
    leading = go.Scatter(name="best so far", x=[*allowed], y=so_far, mode="lines", line=steps)
    return figure_of("subnets scored", fitness, scored, leading)
