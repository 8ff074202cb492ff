"""What `ehat train` does where it is told nothing, by the model and the size of the data."""

import math
import os
from collections.abc import Mapping
from statistics import median

import torch

from ..data.examples import Dataset, fetch
from ..models.supernet import Supernet
from ..spaces import Space
from ..types import Record, RecordLike
from .config import METHOD_KEYS, TrainingConfig
from .launch import has_bf16, uses_gpu
from .schedule import Schedule

_EPOCHS, _MOST_EPOCHS, _LEAST_UPDATES, _MOST_UPDATES = 4, 20, 300, 20_000
_BATCH_TOKENS, _SURVEYED_EXAMPLES, _IMPORTANCE_EXAMPLES = 8192, 200, 512
_WARM_UP, _FULL_SIZE = 0.06, 1 / 3  # shares of the updates
_LEAST_SCALE, _MOST_SCALE = 1 / 16, 4


def learning_rate(model: Supernet) -> float:
    """The peak rate for distilling. Adam moves each weight by about this much, and a wider layer
    sums more such moves."""
    rate = min(4e-3 * _typical_weight(model) * (384 / model.config.hidden_size) ** 1.5, 1e-3)
    return model.learning_rate_share * rate


def learning_rate_scales(model: Supernet) -> dict[str, float]:
    """Each parameter's share of the rate, which follows its size, as in Adafactor: T5's matrices
    differ fiftyfold. Shares are rounded, so that an optimizer has few groups."""
    typical, scales = _typical_weight(model), {}
    for name, parameter in model.named_parameters():
        most = _MOST_SCALE if parameter.dim() > 1 else 1
        scale = min(max(_root_mean_square(parameter) / typical, _LEAST_SCALE), most)
        scales[name] = 2 ** (round(2 * math.log2(scale)) / 2)
    return scales


def _typical_weight(model: Supernet) -> float:
    sublayers = (sublayer for block in model.blocks() for sublayer in block.weights())
    return median(_root_mean_square(matrix) for x in sublayers for matrix in x.matrices)


def _root_mean_square(weights: torch.Tensor) -> float:
    return float(weights.detach().float().square().mean().sqrt())


def with_recipe(
    asked: RecordLike,
    model: Supernet,
    space: Space,
    corpora: Mapping[str, Dataset],
    *,
    ranks: int,
    is_pretrained: bool,
    knows_the_task: bool,
    is_sorted: bool,
) -> Record:
    """The `asked` keys of `TrainingConfig`, with the recipe's choices for others. Whoever sets any
    part of the method (sandwich rule, distillation, sorting) gets no other part of it."""
    rate = learning_rate(model) / 2 if is_pretrained else 0.08 / model.config.hidden_size
    chosen: Record = {"learning_rate": float(f"{min(rate, 1e-3):.2g}"), "max_grad_norm": 1.0}
    chosen |= {"per_gpu_train_batch_size": _batch_size(model, corpora), **asked}
    cpu, launchers = bool(asked.get("cpu")), os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
    if uses_gpu(cpu) and has_bf16(cpu) and launchers == "no" and "fp16" not in asked:
        chosen.setdefault("mixed_precision", "bf16")  # some models overflow in fp16

    def updates(**length: object) -> int:
        config = TrainingConfig.of(chosen | {"full_size_steps": 0, "stop_min_lr": 0} | length)
        return Schedule(config, space, corpora, rank=0, ranks=ranks).steps

    if "num_epochs" not in asked and not asked.get("max_steps"):
        each = updates(num_epochs=1)
        epochs = min(max(_EPOCHS, math.ceil(_LEAST_UPDATES / each)), _MOST_EPOCHS)
        chosen["num_epochs"] = max(min(epochs, _MOST_UPDATES // each), 1)
    total = updates()
    if "warmup_ratio" not in asked:
        chosen.setdefault("warmup_steps", int(_WARM_UP * total))
    if asked.keys() & {*METHOD_KEYS} or space.size == 1:
        return chosen

    method: Record = {"sampling": "sandwich", "distill": True, "eval_smallest": True}
    if is_pretrained:
        method["full_size_steps"] = 0 if knows_the_task else int(_FULL_SIZE * total)
        method["importance_examples"] = 0 if is_sorted else _IMPORTANCE_EXAMPLES
    # Without a norm on the stream, its few huge channels would be all that counts.
    hidden_weight = (
        0.0 if model.pre_norm and not model.reads_images else model.hidden_distillation_weight
    )
    if hidden_weight != TrainingConfig.distill_hidden_weight:
        method["distill_hidden_weight"] = hidden_weight
    return method | chosen


def _batch_size(model: Supernet, corpora: Mapping[str, Dataset]) -> int:
    """The default batch size, or a smaller one with which long texts fit in memory."""
    lengths = [
        model.input_format.length_of(example)
        for data in corpora.values()
        for example in fetch(data, range(0, len(data), -(-len(data) // _SURVEYED_EXAMPLES)))
    ]
    fitting = _BATCH_TOKENS * len(lengths) // max(sum(lengths), 1)
    return max(min(fitting, TrainingConfig.per_gpu_train_batch_size), 1)
