"""The charts of a search's report, and the writing of a page as one file that works offline."""

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate
from pathlib import Path

import jinja2
from plotly import graph_objects as go
from plotly.offline import get_plotlyjs

from ..latency.predictor import Predictor
from ..latency.timing import Timing
from ..spaces import Architecture
from ..storage.files import replacing
from ..types import RecordLike
from .candidates import Candidate, Constraints, pareto_front

_AXES = {"latency_ms": "predicted latency (ms)", "parameters": "parameters", "flops": "FLOPs"}
# By name, since the default ones include one that uploads the chart.
_BUTTONS = ["zoom2d", "pan2d", "resetScale2d", "toImage"]
_CONTROLS = {"displaylogo": False, "modeBarButtons": [_BUTTONS]}
GREY, BLUE, ORANGE = "#b6bec9", "#1f6fb2", "#d9590b"


def write_page(
    path: Path, template: str, figures: Mapping[str, go.Figure], values: RecordLike
) -> None:
    """Renders a page. The user's text may be only in `values`, which the template escapes."""
    options = {"full_html": False, "include_plotlyjs": False, "config": _CONTROLS}
    charts = {name: figure.to_html(div_id=name, **options) for name, figure in figures.items()}
    pages = jinja2.Environment(loader=jinja2.PackageLoader("ehat", ""), autoescape=True)
    text = pages.get_template(template).render(plotly=get_plotlyjs(), charts=charts, **values)
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8")


def chart(x: str, y: str, *traces: go.Scatter | go.Bar) -> go.Figure:
    layout = {"template": "simple_white", "height": 360, "margin": {"t": 30, "r": 20, "b": 50}}
    layout["hoverlabel"] = {"bgcolor": "white"}
    legend = {"orientation": "h", "y": 1.1}
    return go.Figure(traces, layout).update_layout(xaxis_title=x, yaxis_title=y, legend=legend)


def front_chart(
    candidates: Sequence[Candidate], winner: Candidate, constraints: Constraints, fitness: str
) -> go.Figure:
    def series(name: str, group: Sequence[Candidate], **look: object) -> go.Scatter:
        return go.Scatter(
            name=name,
            x=[candidate.costs[constraints.axis] for candidate in group],
            y=[candidate.scores[fitness] for candidate in group],
            text=[*map(_hover_text, group)],
            hovertemplate="%{text}<br>%{xaxis.title.text} %{x:.4s}, score %{y:.4f}<extra></extra>",
            **{"mode": "markers"} | look,
        )

    front = pareto_front(candidates, constraints.axis)
    figure = chart(
        _AXES[constraints.axis],
        fitness,
        series("scored", candidates, marker={"color": GREY, "size": 5}),
        series("Pareto front", front, mode="lines+markers", line={"color": BLUE, "shape": "hv"}),
        series("winner", [winner], marker={"color": ORANGE, "size": 16, "symbol": "star"}),
    )
    if limit := constraints.bounds.get(constraints.axis):
        line = {"color": ORANGE, "dash": "dash", "width": 1.5}
        figure.add_vline(limit, line=line, opacity=1, annotation_text=f" limit {limit:g}")
    return figure


def _hover_text(candidate: Candidate) -> str:
    parts = str(candidate.subnet).replace("; ", "<br>")
    return f"{parts}<br>{candidate.costs['parameters']:,} parameters"


def latency_chart(predictor: Predictor, timings: Mapping[Architecture, Timing]) -> go.Figure:
    ends = [min(predictor.measured), max(predictor.measured)]
    traces = [go.Scatter(name="exact", x=ends, y=ends, mode="lines", line={"color": GREY})]
    profiled = predictor.measured.tolist(), predictor.held_out.tolist()
    finalists = [timing.latency_ms for timing in timings.values()], [*map(predictor, timings)]
    groups = [("profile, held out", profiled, BLUE)] if predictor.accuracy else []
    for name, (x, y), colour in *groups, ("finalists", finalists, ORANGE):
        traces.append(go.Scatter(name=name, x=x, y=y, mode="markers", marker={"color": colour}))
    return chart("measured latency (ms)", "predicted latency (ms)", *traces)


def progress_chart(
    candidates: Sequence[Candidate], constraints: Constraints, fitness: str
) -> go.Figure:
    allowed = {
        number: candidate
        for number, candidate in enumerate(candidates, 1)
        if constraints.allow(candidate.subnet) and math.isfinite(candidate.rank[0])
    }
    leaders = accumulate(allowed.values(), lambda *pair: min(pair, key=lambda x: x.rank))
    each = [candidate.scores[fitness] for candidate in allowed.values()]
    so_far = [leader.scores[fitness] for leader in leaders]
    dots, steps = {"color": GREY, "size": 4}, {"color": BLUE, "shape": "hv"}
    scored = go.Scatter(name="within the limits", x=[*allowed], y=each, mode="markers", marker=dots)
    leading = go.Scatter(name="best so far", x=[*allowed], y=so_far, mode="lines", line=steps)
    return chart("subnets scored", fitness, scored, leading)
