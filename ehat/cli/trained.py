"""Opens a run, a checkpoint or a saved model for the commands that use trained weights."""

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ..errors import InputError
from ..files import read_settings
from ..spaces import SearchSpace, Subnet, load_subnet
from ..tasks import TASK_DEFAULTS, TASKS, DataOptions, load_task
from ..training.config import TrainingConfig
from ..training.run_folder import SETTINGS_FILE, SPACE_FILE
from .flags import add_common_flags, add_flag, add_settings, fill_in, settings_from

if TYPE_CHECKING:
    from ..models.supernet import Supernet
    from ..tasks.collate import Collator
    from ..tasks.evaluation import Forward
    from ..tasks.task import Task

_FILE_FLAGS = ("data_dir", "train_file", "validation_file")


class Trained(NamedTuple):
    model: "Supernet"
    tokenizer: Any
    task: "Task"
    space: SearchSpace
    subnet: Subnet
    collate: "Collator"
    forward: "Forward"
    config: TrainingConfig


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run, whose best/ is used, or a saved model")
    add_flag(parser, "subnet", "largest", "a subnet file, or largest or smallest")
    add_flag(parser, "per_gpu_eval_batch_size", 64, "sequences per forward pass")
    add_flag(
        parser, "mixed_precision", None, "instead of the run's", choices=("no", "bf16", "fp16")
    )
    add_flag(parser, "cpu", False, "use the CPU even where there is a GPU")
    add_common_flags(parser)
    known = parser.add_argument_group("what a run already knows")
    add_flag(known, "task", None, "the model's task", choices=list(TASKS))
    add_flag(known, "space", None, "a search space's name or file")
    add_flag(known, "tokenizer_name", None, "a tokenizer, instead of the model's")
    add_flag(known, "max_seq_length", 128, "tokens per example")
    add_flag(known, "mlm_probability", 0.15, "the share of tokens that a masked LM predicts")
    add_settings(known, DataOptions, leave_out=["train_file", "labels", "problem_type"])


def find_weights(path: Path) -> Path:
    if not path.exists():
        raise InputError(f"there is no run or model at {path}")
    if (path / "best").is_dir():
        return path / "best"
    if path.is_dir() and not any(path.glob("*.safetensors")) and not any(path.glob("*.bin")):
        runs = [str(found.parent) for found in sorted(path.glob("*/best"))]
        raise InputError(
            f"{path} holds no weights" + f"; its runs are {', '.join(runs)}" * bool(runs)
        )
    return path


def check_output(path: str | None) -> None:
    """Before the work, not after it."""
    if path is not None and (Path(path).is_dir() or not Path(path).parent.is_dir()):
        raise InputError(f"cannot write {path}: it must be a file in a folder that exists")


def open_trained(args: argparse.Namespace) -> Trained:
    from ..models.loading import load_model, load_tokenizer
    from ..tasks.collate import Collator
    from ..tasks.evaluation import plain_forward
    from ..training.launch import uses_gpu
    from ..training.steps import AUTOCAST

    weights = find_weights(Path(args.run))
    stored = read_settings(weights / SETTINGS_FILE) if (weights / SETTINGS_FILE).exists() else {}
    fill_in(args, TASK_DEFAULTS.get(args.task, {}))
    dropped = {"mixed_precision", "cpu", "tokenizer_name", "subnet", "run", "config"}
    if args.given & set(_FILE_FLAGS) or args.task not in (None, stored.get("task")):
        dropped |= set(_FILE_FLAGS)
    fill_in(args, {key: value for key, value in stored.items() if key not in dropped})
    if args.task not in TASKS:
        raise InputError(f"{weights} does not say what its task is; give --task")
    config = settings_from(args, TrainingConfig, mixed_precision="auto")
    task = load_task(args.task, settings_from(args, DataOptions), config.max_seq_length)

    model, new = load_model(task.model_class, str(weights))
    if new:
        raise InputError(f"{weights} is not trained for {args.task}: it lacks {new[0]}")
    if config.max_seq_length > (limit := model.body.max_length):
        raise InputError(f"max_seq_length is {config.max_seq_length}, but the model takes {limit}")
    task.adopt(model.config)
    tokenizer = load_tokenizer(args.tokenizer_name or str(weights), model)
    own_space = weights / SPACE_FILE if (weights / SPACE_FILE).exists() else None
    default = "full" if hasattr(model.config, "ehat_shape") else "default"
    space = SearchSpace.load(args.space or own_space or default, model.full_subnet)
    named = {"largest": space.largest, "smallest": space.smallest}
    subnet = named.get(args.subnet) or load_subnet(args.subnet)
    subnet.check_fits(model.full_subnet)

    on_gpu = uses_gpu(args.cpu)
    precision = args.mixed_precision or stored.get("precision", "no")
    if precision == "fp16" and not on_gpu and not args.mixed_precision:
        precision = "no"
    forward = plain_forward(model.to("cuda" if on_gpu else "cpu").eval(), AUTOCAST.get(precision))
    print(f"Loaded {weights}", file=sys.stderr)
    collate = Collator(model, tokenizer, config.mlm_probability)
    return Trained(model, tokenizer, task, space, subnet, collate, forward, config)
