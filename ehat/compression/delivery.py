"""Writes a compression's result: the export, its model card and the report."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from ..errors import InputError
from ..exporting.onnx_files import onnx_file_name
from ..exporting.seq2seq_graphs import GRAPHS
from ..exporting.snippets import (
    as_program,
    library_of,
    loading_call,
    onnx_loading_call,
    optimum_loading_call,
)
from ..exporting.writer import export_subnet
from ..models.heads.seq2seq import SupernetForSeq2SeqLM
from ..models.supernet import Supernet
from ..spaces import Architecture
from ..storage.model_files import WEIGHTS_FILE
from .data import CompressionData
from .report import CurvePoint, write_report
from .settings import Target
from .shaping.stages import Student
from .size import served_bytes
from .summary import Summary


class CompressResult(NamedTuple):
    path: Path  # of the export
    subnet: Architecture
    speedup: float  # as measured
    latency_ms: float
    metric: str
    source_score: float
    score: float
    error: float  # the standard error of their difference
    report: Path
    loader: str
    needs_remote_code: bool
    summary: str
    warnings: list[str]
    size_mb: float
    loading_call: str  # Python that loads the file that was timed


class Origin(NamedTuple):
    """Where the user's model came from."""

    name: str  # of its files, which for one in memory are a copy
    card: str  # where its model card is
    dtype: torch.dtype
    has_learned: bool  # another task


def deliver(
    student: Student,
    summary: Summary,
    *,
    curve: Sequence[CurvePoint],
    data: CompressionData,
    origin: Origin,
    target: Target,
    folder: Path,
) -> CompressResult:
    """Exports the student, and replaces the summary's estimate of its size by its files'."""
    model, tokenizer, path = student.model.cpu(), data.run.tokenizer, folder / target.name
    if target.trim_vocabulary:
        model, tokenizer = data.trimmed.applied_to(model), data.trimmed.tokenizer

    def weighed(export: Path) -> Summary:
        megabytes = served_bytes(export, _timed_files(model, target)) / 1e6
        if megabytes > (target.size_mb or math.inf):
            raise InputError(f"the result takes {megabytes:.4g} MB; ask for a smaller size")
        row = summary.rows[-1]._replace(parameters=model.count_parameters(), megabytes=megabytes)
        return replace(summary, rows=[*summary.rows[:-1], row])

    def add_card(draft: Path) -> None:
        card = weighed(draft).card(
            source=origin.card,
            data=data.split.source.name,
            library=library_of(model.loader_name),
            snippet=as_program(_loading_call(Path(target.name), model, target, origin)),
            is_new_task=origin.has_learned,
        )
        (draft / "README.md").write_text(card, encoding="utf-8")

    exported = export_subnet(
        model,
        model.full_subnet,
        path,
        task=data.run.task,
        tokenizer=tokenizer,
        settings=data.run.task_settings(),
        overwrite=True,
        dtype=origin.dtype,
        onnx=target.runtime == "onnx",
        quantize=target.quantize,
        finish=add_card,
    )
    final, call = weighed(path), _loading_call(path, model, target, origin)
    report = write_report(
        folder / f"search-{target.name}",
        title=f"{Path(origin.card).name}, compressed to {target.name}",
        summary=final,
        curve=curve,
        subnet=student.model.full_subnet if student.run else student.subnet,
        snippet=as_program(call),
    )
    return CompressResult(
        path=path,
        subnet=student.subnet,
        speedup=final.speedup,
        latency_ms=final.rows[-1].latency_ms,
        metric=final.quality.metric,
        source_score=final.quality.source,
        score=final.quality.result,
        error=final.quality.error,
        report=report,
        loader=exported.loader,
        needs_remote_code=exported.needs_remote_code,
        summary=final.text(),
        warnings=[*final.warnings],
        size_mb=final.rows[-1].megabytes,
        loading_call=call,
    )


def _timed_files(model: Supernet, target: Target) -> list[str]:
    if target.runtime != "onnx":
        return [WEIGHTS_FILE]
    graphs = GRAPHS if isinstance(model, SupernetForSeq2SeqLM) else ["model"]
    return [onnx_file_name(name, quantised=bool(target.quantize)) for name in graphs]


def _loading_call(path: Path, model: Supernet, target: Target, origin: Origin) -> str:
    if target.runtime == "onnx":
        first, *others = _timed_files(model, target)
        if others:
            return optimum_loading_call(path, bool(target.quantize))
        return onnx_loading_call(path / first)
    needs_remote_code = bool(model.export_spec().files)
    return loading_call(path, model.loader_name, needs_remote_code, origin.dtype != torch.float32)
