"""What a competent user would do in plain transformers: drop layers, and distil for as long.

The layers are the best of the usual patterns on held-out texts. Batches are of like lengths, the
teacher's outputs are kept for later epochs, the word table is frozen, and dropout is off. Products
are in bf16 where the processor has it. An encoder also matches the teacher's hidden states, if a
trial shows that to help. Where no number of layers has the speed, the next larger one loses its
least active FFN neurons too.
"""

import copy
import math
import random
import time
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import count, pairwise
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from sentence_transformers import SentenceTransformer
from torch import Tensor, nn

from ehat.training.launch import has_bf16

from .jobs import BLOCK, Job
from .timing import speedups

_RATES = {"AutoModel": 2e-4, "AutoModelForCausalLM": 3e-4}  # and else 7e-5, as eHAT's are about
_BATCH_TOKENS, _HELD_OUT, _WARM_UP, _TEMPERATURE = 512, 4, 0.06, 4
_HIDDEN_WEIGHTS = 3.0, 10.0
_SAME_SPEED, _FFN_STEP, _SURVEYED_BATCHES = 0.03, 32, 4
_TRIAL_SHARE = 0.025  # of the budget, for which each pattern of an encoder is trained

Batch = dict[str, Tensor]


def _stack(model: nn.Module) -> tuple[str, nn.ModuleList]:
    return next(named for named in model.named_modules() if isinstance(named[1], nn.ModuleList))


def _linears(layer: nn.Module) -> list[nn.Linear]:
    return [module for module in layer.modules() if isinstance(module, nn.Linear)]


@torch.no_grad()
def neuron_orders(source: nn.Module, batches: list[Batch]) -> Tensor:
    """For each layer, its neurons by the size of what they add to the stream, the largest first."""
    outputs = [_linears(layer)[-1] for layer in _stack(source)[1]]
    squares = dict.fromkeys(outputs, torch.zeros(()))

    def add(linear: nn.Linear, inputs: tuple[Tensor]) -> None:
        squares[linear] = squares[linear] + inputs[0].square().sum((0, 1))

    with ExitStack() as hooks:
        for linear in outputs:
            hooks.enter_context(linear.register_forward_pre_hook(add))
        for batch in batches:
            source(**batch)
    sizes = torch.stack([squares[x] * x.weight.square().sum(0) for x in outputs])
    return sizes.argsort(descending=True)


def keeping(source: nn.Module, layers: list[int], neurons: Tensor) -> nn.Module:
    """`neurons` has those to keep for each of the source's layers."""
    model = copy.deepcopy(source)
    name, stack = _stack(model)
    model.set_submodule(name, stack := nn.ModuleList(stack[n] for n in layers))
    ffn_key = "hidden_dim" if hasattr(model.config, "hidden_dim") else "intermediate_size"
    ffn_size = getattr(model.config, ffn_key)
    model.config.update({"num_hidden_layers": len(layers), ffn_key: neurons.size(1)})
    for number, (layer, kept) in enumerate(zip(stack, neurons[layers], strict=True)):
        for module in (part for part in layer.modules() if hasattr(part, "layer_idx")):
            module.layer_idx = number
        for parameter in layer.parameters():
            if ffn_size in parameter.shape:
                parameter.data = parameter.data.index_select(parameter.shape.index(ffn_size), kept)
    model.get_input_embeddings().requires_grad_(False)
    return model


def shape_at(source: nn.Module, orders: Tensor, length: int, speedup: float) -> tuple[int, int]:
    """The depth and the FFN size that are measured to have that speed."""
    total, full = orders.shape

    def shares(shapes: list[tuple[int, int]]) -> np.ndarray:
        models = (keeping(source, [*range(depth)], orders[:, :size]) for depth, size in shapes)
        return 1 / np.array(speedups([source, *models], length, 8)[1:])

    depths = [math.ceil(total / speedup) - less for less in range(2 + total // 10)]
    misses = dict(zip(depths, shares([(n, full) for n in depths]) * speedup - 1, strict=True))
    nearest = min(depths, key=lambda n: abs(misses[n]))
    if abs(misses[nearest]) <= _SAME_SPEED or misses[depths[0]] < 0:
        return nearest, full
    depth, sizes = min(n for n in depths if misses[n] > 0), [full // 2, full * 3 // 4, full]
    slope, fixed = np.polyfit(sizes, shares([(depth, size) for size in sizes]), 1)
    return depth, min(round((1 / speedup - fixed) / slope / _FFN_STEP) * _FFN_STEP, full)


def patterns(total: int, depth: int) -> list[list[int]]:
    """The first layers, evenly spread ones, both ends, and all but a block before the last two."""
    spread = [round(i * (total - 1) / max(depth - 1, 1)) for i in range(depth)]
    ends = ([*range(depth - last), *range(total - last, total)] for last in (0, depth // 2, 2))
    return [[*layers] for layers in dict.fromkeys(map(tuple, [spread, *ends]))]


@torch.no_grad()
def most_influential(source: nn.Module, batch: Batch, depth: int) -> list[int]:
    """The layers whose output is least like their input."""
    states = source(**batch, output_hidden_states=True).hidden_states
    same = [F.cosine_similarity(*pair, dim=2).mean() for pair in pairwise(states)]
    return sorted(torch.stack(same).argsort()[:depth].tolist())


def batches_of(job: Job, texts: list[str]) -> list[Batch]:
    tokenizer, rng = transformers.AutoTokenizer.from_pretrained(job.model), random.Random(0)
    if job.loader is transformers.AutoModelForCausalLM:
        ids = tokenizer("".join(f"{x}\n" for x in texts if x.strip()), verbose=False)["input_ids"]
        runs = [[ids[start : start + BLOCK]] for start in range(0, len(ids) - BLOCK, BLOCK)]
        tokenizer.pad_token = tokenizer.eos_token
    else:
        rows, runs = tokenizer(texts, truncation=True)["input_ids"], []
        rng.shuffle(rows)
        for start in range(0, len(rows), 1000):
            runs.append([])
            for row in sorted(rows[start : start + 1000], key=len):
                if (len(runs[-1]) + 1) * len(row) > _BATCH_TOKENS and runs[-1]:
                    runs.append([])
                runs[-1].append(row)
    rng.shuffle(runs)
    return [dict(tokenizer.pad({"input_ids": run}, return_tensors="pt")) for run in runs]


class Teacher:
    def __init__(self, model: nn.Module, batches: list[Batch]) -> None:
        self._model, self.batches, self._kept = model, batches, {}
        self.matched: list[int] = []  # the teacher's hidden state for each of the student's layers
        self.hidden_weight = 0.0

    def outputs(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor | None]:
        """With the states after all layers, if any are matched."""
        out = model(**batch, output_hidden_states=bool(self.matched))
        real = batch["attention_mask"].bool()
        states = torch.stack(out.hidden_states[1:])[:, real] if self.matched else None
        if "logits" not in out:
            return F.normalize((out.last_hidden_state * real[..., None]).sum(1)), states
        return out.logits[real] if out.logits.dim() == 3 else out.logits, states

    def match(self, layers: list[int]) -> None:
        """A layer's output stands for the input of the next that is kept."""
        ends = [*layers[1:], self._model.config.num_hidden_layers] if layers else []
        self.matched, self._kept = [end - 1 for end in ends], {} if layers else self._kept

    @torch.autocast("cpu", torch.bfloat16, enabled=has_bf16(cpu=True))
    def losses(self, student: nn.Module, number: int) -> tuple[Tensor, Tensor | float]:
        """Of the outputs, and of the hidden states."""
        batch, is_lm = self.batches[number], self._model.can_generate()
        if number not in self._kept:  # of a language model, what its output layer reads
            with torch.no_grad():
                if is_lm:
                    self._kept[number] = self._model.base_model(**batch)[0][0], None
                else:
                    targets, states = self.outputs(self._model, batch)
                    wanted = states[self.matched].half() if self.matched else None
                    self._kept[number] = targets, wanted
        (targets, wanted), (outputs, states) = self._kept[number], self.outputs(student, batch)
        hidden = self.hidden_weight * F.mse_loss(states, wanted.float()) if self.matched else 0.0
        if is_lm:
            with torch.no_grad():
                targets = self._model.lm_head(targets)
        elif self._model.base_model is self._model:
            return (outputs - targets).square().sum(1).mean(), hidden
        temperature = 1 if is_lm else _TEMPERATURE
        outputs, targets = ((x.float() / temperature).log_softmax(1) for x in (outputs, targets))
        divergence = F.kl_div(outputs, targets, reduction="batchmean", log_target=True)
        return temperature**2 * divergence, hidden

    @torch.no_grad()
    def held_out_loss(self, student: nn.Module, count: int) -> float:
        return sum(float(self.losses(student, number)[0]) for number in range(count))


def epochs(numbers: range) -> Iterator[int]:
    for epoch in count():
        yield from random.Random(epoch).sample(numbers, len(numbers))


def distil(
    student: nn.Module,
    teacher: Teacher,
    order: Iterator[int],
    rate: float,
    seconds: float,
    steps: int | None = None,
) -> int:
    """For so many seconds, or else `steps`."""
    trained = [weight for weight in student.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, rate, (0.9, 0.99), weight_decay=0, fused=True)
    start, seconds = time.perf_counter(), max(seconds, 1)
    for step, number in enumerate(order):
        if (passed := step / steps if steps else (time.perf_counter() - start) / seconds) >= 1:
            return step
        optimizer.param_groups[0]["lr"] = rate * min(
            passed / _WARM_UP, (1 - passed) / (1 - _WARM_UP)
        )
        sum(teacher.losses(student, number)).backward()
        nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
    raise AssertionError("the epochs have no end")


def run(
    job: Job, texts: list[str], length: int, speedup: float, minutes: float, folder: Path
) -> dict[str, object]:
    deadline = time.perf_counter() + 60 * minutes
    source = job.loader.from_pretrained(job.model, dtype=torch.float32).eval()
    total, is_lm = source.config.num_hidden_layers, source.can_generate()
    teacher, rate = Teacher(source, batches_of(job, texts)), _RATES.get(job.loader.__name__, 7e-5)
    orders = neuron_orders(source, teacher.batches[-_SURVEYED_BATCHES:])
    depth, ffn_size = shape_at(source, orders, length, speedup)
    neurons = orders[:, :ffn_size]
    held_out = _HELD_OUT * (1 if is_lm else 3)
    order, students = epochs(range(held_out, len(teacher.batches))), {}
    trial = None  # the batches that the first pattern has had time for
    for layers in [*patterns(total, depth), most_influential(source, teacher.batches[-1], depth)]:
        students[tuple(layers)] = student = keeping(source, layers, neurons)
        if not is_lm:  # whose head can read any layer, once it has been trained a little
            again = epochs(range(held_out, len(teacher.batches)))
            trial = distil(student, teacher, again, rate, 60 * minutes * _TRIAL_SHARE, trial)
    best = min(students, key=lambda layers: teacher.held_out_loss(students[layers], held_out))
    if not is_lm:
        rivals = {0.0: students[best]}
        teacher.match([*best])
        for weight in _HIDDEN_WEIGHTS:
            rivals[weight], teacher.hidden_weight = keeping(source, [*best], neurons), weight
            again = epochs(range(held_out, len(teacher.batches)))
            distil(rivals[weight], teacher, again, rate, 0, trial)
        weight = min(rivals, key=lambda x: teacher.held_out_loss(rivals[x], held_out))
        students[best], teacher.hidden_weight = rivals[weight], weight
        if not weight:
            teacher.match([])
    updates = distil(
        student := students[best], teacher, order, rate, deadline - time.perf_counter()
    )
    if job.loader is transformers.AutoModel:
        SentenceTransformer(job.model).save(str(folder), create_model_card=False)
    student.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(job.model).save_pretrained(folder)
    shape = f"layers {[*best]}, FFN {ffn_size}"
    return {"shape": shape, "updates": updates, "hidden_weight": teacher.hidden_weight}
