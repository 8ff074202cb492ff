"""The image models' results in docs/reference/results.md. It skips the runs that OUTPUT has.

    python -m tools.image_study PHOTOS OUTPUT [JOB:SIDE:SPEEDUP:MINUTES ...]

PHOTOS has a metadata.csv with ImageNet's labels. Its first 700 images are given, without labels,
and the others are scored. The jobs are vit and dinov2, and the sides ehat, resolution and layers.
"""

import csv
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.neighbors import kneighbors_graph

from bench.machine import describe
from ehat.storage.files import read_ehat_json, write_json

from . import peers
from .serving import Served, speedup_of

MODELS = {"vit": "google/vit-base-patch16-224", "dinov2": "facebook/dinov2-small"}
_GIVEN, _NEIGHBOURS = 700, 10
_RUNS = [f"vit:{side}:2:20" for side in ("ehat", "resolution", "layers")] + ["dinov2:ehat:2:20"]


def compress(model: str, images: Path, folder: Path, speedup: str, minutes: str) -> dict:
    """In a process of its own."""
    command = [sys.executable, "-m", "ehat", "compress", model, "--data", images, "--overwrite"]
    command += ["--speedup", speedup, "--minutes", minutes, "--output_dir", folder]
    _, status, usage = os.wait4(subprocess.Popen(command).pid, 0)
    if status:
        raise SystemExit(f"ehat compress failed for {folder}")
    shape = read_ehat_json(folder / f"search-{speedup}x/results.json")["rows"][-1]["subnet"]
    return {"export": str(folder / f"{speedup}x"), "shape": shape, "peak_gb": usage.ru_maxrss / 1e6}


def run(name: str, images: Path, tested: list[Path], output: Path) -> dict:
    job, side, speedup, minutes = name.split(":")
    folder, start = output / name.replace(":", "-").replace(".", "_"), time.perf_counter()
    if side == "ehat":
        done = compress(MODELS[job], images, folder, speedup, minutes)
    else:
        files = sorted(images.iterdir())
        done = peers.run(side, MODELS[job], files, float(speedup), float(minutes), folder)
    done["minutes"] = (time.perf_counter() - start) / 60
    result = Served.load(done.pop("export"))
    done["speedup"] = speedup_of(result, Served.load(MODELS[job]), seconds=15)
    return done | {"machine": describe(), "outputs": result.answers(tested).tolist()}


def scores_by_image(job: str, ours: torch.Tensor, source: torch.Tensor, labels: list[int]) -> dict:
    if job == "vit":
        logs = [x.log_softmax(1) for x in (ours, source)]
        divergence = F.kl_div(*logs, reduction="none", log_target=True).sum(1)
        is_right = [(x.argmax(1) == torch.tensor(labels)).float() for x in (ours, source)]
        return {"accuracy": is_right[0], "source": is_right[1], "divergence": divergence}
    graphs = [kneighbors_graph(F.normalize(x), _NEIGHBOURS) for x in (ours, source)]
    kept = np.asarray(graphs[0].multiply(graphs[1]).sum(1)).ravel() / _NEIGHBOURS
    return {"neighbours": torch.from_numpy(kept), "cosine": F.cosine_similarity(ours, source)}


def with_error(values: torch.Tensor) -> str:
    return f"{values.mean():.4f} ± {values.std() / len(values) ** 0.5:.4f}"


def main() -> None:
    photos, output = map(Path, sys.argv[1:3])
    rows = [*csv.DictReader((photos / "metadata.csv").read_text(encoding="utf-8").splitlines())]
    (images := output / "images").mkdir(parents=True, exist_ok=True)
    for row in rows[:_GIVEN]:
        shutil.copy(photos / row["file_name"], images)
    tested = [photos / row["file_name"] for row in rows[_GIVEN:]]
    labels, first = [int(row["label"]) for row in rows[_GIVEN:]], {}
    for name in sys.argv[3:] or _RUNS:
        if not (file := output / f"{name}.json").exists():
            write_json(file, run(name, images, tested, output))
        if not (source := output / f"{(job := name.split(':')[0])}.json").exists():
            write_json(source, {"outputs": Served.load(MODELS[job]).answers(tested).tolist()})
        stored = read_ehat_json(file)
        outputs = (torch.tensor(x.pop("outputs")) for x in (stored, read_ehat_json(source)))
        scores = scores_by_image(job, *outputs, labels)
        print(name, stored, {key: with_error(x) for key, x in scores.items()}, flush=True)
        if (rival := first.setdefault(job, scores)) is not scores:
            print(
                "  less the first:", {key: with_error(x - rival[key]) for key, x in scores.items()}
            )


if __name__ == "__main__":
    main()
