"""Tells of a run's progress: the console, metrics.jsonl, the trackers and the subnets' chart."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from accelerate import Accelerator
from tqdm import tqdm

from ..progress_bars import bar
from ..storage.files import replacing
from ..types import Record, RecordLike
from .checkpoints.run_folder import RunFolder


class Reporter:
    """A run's progress bar, messages, logs and chart. Only the main rank writes them."""

    def __init__(self, accelerator: Accelerator, run: RunFolder) -> None:
        self._accelerator, self._run = accelerator, run
        self._is_main = accelerator.is_main_process

    @contextmanager
    def opened(self, settings: RecordLike, step: int, steps: int) -> Iterator[None]:
        accelerator, folder = self._accelerator, self._run.path
        plain = {k: v if isinstance(v, int | float | str) else str(v) for k, v in settings.items()}
        options = {"wandb": {"name": folder.name, "dir": str(folder)}}
        if accelerator.log_with:
            accelerator.init_trackers("ehat", plain, options)
        try:
            with bar("Training", initial=step, total=steps, disable=not self._is_main) as self._bar:
                yield
        finally:
            while accelerator.trackers:  # `end_training` would also end the process group
                accelerator.trackers.pop().finish()

    def advance(self, steps: int) -> None:
        self._bar.total = steps
        self._bar.update()

    def say(self, text: str) -> None:
        if self._is_main:
            with tqdm.external_write_mode():
                print(text, flush=True)

    def log(self, record: Record) -> None:
        if self._is_main:
            self._run.log(record)
            self._accelerator.log(dict(_numbers(record)), step=record["step"])
            if "train_loss" in record:
                self._bar.set_postfix(loss=f"{record['train_loss']:.4f}", refresh=False)

    def chart(self, metric: str, flops: Sequence[int]) -> None:
        if self._is_main:
            records = [record for record in self._run.logged() if "subnets" in record]
            _draw(records, metric, flops, self._run.path / "random-subnets.png")


def _numbers(record: RecordLike, prefix: str = "") -> Iterator[tuple[str, float]]:
    for key, value in record.items():
        if isinstance(value, dict):
            yield from _numbers(value, f"{prefix}{key}/")
        elif isinstance(value, int | float) and key != "step":
            yield prefix + key, value


def _draw(records: list[Record], metric: str, flops: Sequence[int], path: Path) -> None:
    from matplotlib.figure import Figure

    points = [
        (cost / 1e9, scores[metric], record["epoch"])
        for record in records
        for cost, scores in zip(flops, record["subnets"], strict=True)
    ]
    costs, values, epochs = zip(*points, strict=True)
    figure = Figure(figsize=(7, 4.5), dpi=120, layout="constrained")
    axes = figure.subplots()
    axes.set(xlabel="GFLOPs per sequence", ylabel=metric, title=f"The same {len(flops)} subnets")
    axes.grid(alpha=0.3)
    figure.colorbar(axes.scatter(costs, values, c=epochs, cmap="viridis_r", vmin=0), label="epoch")
    with replacing(path) as draft:
        figure.savefig(draft, format="png")
