"""What a competent user would do to ViT in plain transformers, in as many minutes: lower the
resolution or drop layers, and distil.

The shape is the largest that is measured to be within 3% of the speed. The teacher's outputs are
kept for later epochs, in which the student sees half of the images mirrored. The hidden states are
matched too. With fewer layers, the pattern is the best of the usual ones after a short trial.
"""

import copy
import random
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ehat.iteration import batched
from ehat.training.launch import has_bf16

from ..compress_study.peer import distil, epochs, patterns
from .serving import Served, speedup_of

_BATCH, _HELD_OUT, _TEMPERATURE, _SAME_SPEED, _TRIAL_STEPS = 6, 3, 4, 0.97, 10
_RATES, _HIDDEN_WEIGHT = {"resolution": 3e-5, "layers": 1e-4}, 5.0


def at_resolution(source: Served, side: int) -> Served:
    model, processor = copy.deepcopy(source)
    embeddings, patches = model.vit.embeddings, (side // model.config.patch_size) ** 2
    positions = embeddings.interpolate_pos_encoding(
        torch.empty(1, 1 + patches, model.config.hidden_size), side, side
    )
    embeddings.position_embeddings = nn.Parameter(positions.detach())
    model.config.image_size, embeddings.image_size = side, (side, side)
    processor.size = type(processor.size)(height=side, width=side)
    return Served(model, processor)


def with_layers(source: Served, layers: list[int]) -> Served:
    model = copy.deepcopy(source.model)
    model.vit.layers = nn.ModuleList(model.vit.layers[n] for n in layers)
    model.config.num_hidden_layers, model.kept_layers = len(layers), layers
    return Served(model, source.processor)


class Teacher:
    """Gives `distil` its losses. The student reads its own processor's images."""

    def __init__(self, source: Served, student: Served, files: list[Path]) -> None:
        self._source, self._student, self._kept = source, student, {}
        self.batches, self._rng = [*batched(files, _BATCH)], random.Random(0)

    @torch.autocast("cpu", torch.bfloat16, enabled=has_bf16(cpu=True))
    def losses(self, student: nn.Module, number: int) -> tuple[Tensor, Tensor]:
        files, layers = self.batches[number], getattr(student, "kept_layers", None)
        pixels, is_mirrored = self._student.pixels(files), False
        if number in self._kept:
            is_mirrored = number >= _HELD_OUT and self._rng.random() < 0.5
        else:
            with torch.no_grad():
                out = self._source.model(self._source.pixels(files), output_hidden_states=True)
            states = _normed(out.hidden_states)
            self._kept[number] = out.logits, (states if layers else states[:, :, :1]).half()
        logits, states = self._kept[number]
        out = student(pixels.flip(3) if is_mirrored else pixels, output_hidden_states=True)
        logs = ((x.float() / _TEMPERATURE).log_softmax(1) for x in (out.logits, logits))
        divergence = _TEMPERATURE**2 * F.kl_div(*logs, reduction="batchmean", log_target=True)
        # A layer's output stands for the input of the next that is kept. Of a mirrored or smaller
        # image, only the class token is where it was.
        tokens = slice(1 if is_mirrored or not layers else None)
        ours = _normed([state[:, tokens] for state in out.hidden_states[1:]])
        theirs = states[[*layers[1:], -1]] if layers else states[1:]
        return divergence, _HIDDEN_WEIGHT * F.mse_loss(ours, theirs[:, :, tokens].float())

    @torch.no_grad()
    def held_out_loss(self, student: Served) -> float:
        return sum(float(self.losses(student.model, n)[0]) for n in range(_HELD_OUT))


def _normed(states: Sequence[Tensor]) -> Tensor:
    return F.layer_norm(stacked := torch.stack(states), stacked.shape[-1:])


def _largest_within(shapes: Iterator[Served], source: Served, speedup: float) -> Served:
    return next(x for x in shapes if speedup_of(x, source, seconds=4) >= _SAME_SPEED * speedup)


def run(
    side: str, name: str, files: list[Path], speedup: float, minutes: float, folder: Path
) -> dict:
    deadline, source = time.perf_counter() + 60 * minutes, Served.load(name)
    config, rate = source.model.config, _RATES[side]
    if side == "resolution":
        grid = round(config.image_size // config.patch_size / speedup**0.5)
        shapes = (at_resolution(source, n * config.patch_size) for n in range(grid, 0, -1))
    else:
        depths = range(round(config.num_hidden_layers / speedup), 0, -1)
        shapes = (with_layers(source, [*range(depth)]) for depth in depths)
    student = _largest_within(shapes, source, speedup)
    teacher = Teacher(source, student, files)
    trained, shape = range(_HELD_OUT, len(teacher.batches)), f"{student.model.config.image_size} px"
    if side == "layers":
        options = patterns(config.num_hidden_layers, student.model.config.num_hidden_layers)
        rivals = [with_layers(source, layers) for layers in options]
        for rival in rivals:
            distil(rival.model, teacher, epochs(trained), rate, 0, _TRIAL_STEPS)
        student = min(rivals, key=teacher.held_out_loss)
        shape = f"layers {student.model.kept_layers}"
    updates = distil(student.model, teacher, epochs(trained), rate, deadline - time.perf_counter())
    for part in student:
        part.save_pretrained(folder)
    return {"export": str(folder), "shape": shape, "updates": updates}
