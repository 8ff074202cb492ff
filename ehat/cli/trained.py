"""Opens a run, a checkpoint or a saved model for the commands that use trained weights."""

import argparse
import glob
import re
import sys
from collections.abc import Callable, Collection, Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..compat.hat_files import SPACE_KEYS
from ..errors import InputError
from ..folders import finish_writing
from ..models.decoding.settings import GenerationSettings
from ..models.model_files import SPACE_FILE, WEIGHTS_FILE
from ..spaces import Architecture, Space, load_subnet
from ..spaces.catalogue import parse_space
from ..tasks import TASK_DEFAULTS, TASKS, DataOptions, load_task
from ..training.config import TrainingConfig
from ..training.locations import relocated
from ..training.run_files import stored_settings
from .flags import add_common_flags, add_flag, add_settings, fill_in, settings_from

if TYPE_CHECKING:
    from ..tasks.collate import Collator
    from ..tasks.evaluation import Evaluator, Forward
    from ..tasks.task import DevSet, Task

_SPLIT = re.compile(
    r"(train\d*|valid|val|dev|dict)(_(mis)?matched|-v\d\.\d)?"
    r"\.(tsv|json|txt|\w\w(\.txt)?|\w+-\w+\.\w+(\.bin|\.idx)?)"
)
_OTHER_HEADS = ("Classification", "Regression", "QuestionAnswering")
_FILE_FLAGS = {"data_dir", "validation_file"}
LANGUAGE_FLAGS = ("data_dir", "source_lang", "target_lang")  # HAT's dictionaries are with its data
INPUT_FLAGS = (*LANGUAGE_FLAGS, "text_columns", "labels", "assin_target", "doc_stride")
SCORING_FLAGS = (
    *INPUT_FLAGS,
    "validation_file",
    "label_column",
    "skip_labels",
    "split",
    "mlm_probability",
)
TASK_OF_MODEL_TYPE = {"gpt2": "clm", "gpt_neo": "clm", "ehat_translation": "translation"}


@dataclass
class Trained:
    model: Any
    tokenizer: Any
    task: "Task"
    space: Space
    subnet: Architecture
    collate: "Collator"
    forward: "Forward"
    autocast: Any
    config: TrainingConfig
    data_files: list[Path]  # that the run was trained or scored on

    @cached_property
    def dev_sets(self) -> dict[str, "DevSet"]:
        return self.task.dev_sets(self.tokenizer)

    @property
    def first_dev_set(self) -> "DevSet":
        return next(iter(self.dev_sets.values()))

    def evaluator(self, keep_batches: bool = False) -> "Evaluator":
        from ..tasks.evaluation import Evaluator

        dev_sets, size = self.dev_sets, self.config.per_gpu_eval_batch_size
        sets = {name: (dev.data, dev.metrics) for name, dev in dev_sets.items()}
        return Evaluator(
            self.model, sets, self.forward, self.collate, size, keep_batches=keep_batches
        )


def add_arguments(
    parser: argparse.ArgumentParser,
    one_subnet: bool = True,
    data_flags: Collection[str] = SCORING_FLAGS,
) -> None:
    """A command gets only the `data_flags` that it uses. The run's settings supply the others."""
    help = "a run, whose best/ is used, or a saved model"
    parser.add_argument("run", metavar="RUN", nargs=None if one_subnet else "?", help=help)
    if one_subnet:
        add_flag(parser, "subnet", "largest", "a subnet file, or largest or smallest")
    add_common_flags(parser)
    known = parser.add_argument_group("what a run already knows")
    add_flag(known, "task", None, "the model's task", choices=list(TASKS))
    add_flag(known, "space", None, "a search space's name or file")
    add_flag(known, "tokenizer_name", None, "a tokenizer, instead of the model's")
    add_flag(known, "max_seq_length", 128, "tokens per example")
    add_settings(known, DataOptions, only=data_flags)
    add_settings(known, TrainingConfig, only=data_flags)


def add_device_flags(parser: argparse.ArgumentParser) -> None:
    add_flag(parser, "per_gpu_eval_batch_size", 64, "sequences per forward pass")
    add_flag(
        parser, "mixed_precision", None, "instead of the run's", choices=("no", "bf16", "fp16")
    )
    add_flag(parser, "cpu", False, "use the CPU even where there is a GPU")


def add_decoding_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("decoding")
    add_flag(group, "num_beams", None, "1 is greedy; by default 5 to translate, else 1", type=int)
    add_settings(group, GenerationSettings, leave_out=["num_beams", "num_return_sequences"])


def find_weights(name: str) -> Path:
    """A name that cannot be a path here is left to the model hub."""
    path = Path(name)
    if not path.exists() and (len(path.parts) > 2 or (path.parent.name and path.parent.exists())):
        raise InputError(f"there is no run or model at {path}")
    finish_writing(path)
    if (path / "best" / WEIGHTS_FILE).exists():
        return path / "best"
    if path.is_dir() and not any(path.glob("*.safetensors")) and not any(path.glob("*.bin")):
        runs = [str(found.parent) for found in sorted(path.glob("*/best"))]
        raise InputError(
            f"{path} holds no weights" + f"; its runs are {', '.join(runs)}" * bool(runs)
        )
    return path


def fit_length(
    args: argparse.Namespace, config: TrainingConfig, task: "Task", loaded: Any, is_chosen: bool
) -> TrainingConfig:
    model, tokenizer, _ = loaded
    if config.max_seq_length > (limit := model.max_length) and "max_seq_length" in args.given:
        raise InputError(f"max_seq_length is {config.max_seq_length}, but the model takes {limit}")
    task.fit_length(model, tokenizer, is_chosen)
    return replace(config, max_seq_length=task.max_length)


def open_trained(args: argparse.Namespace, keeps_length: bool = False) -> Trained:
    """`keeps_length` holds on to the default, where a model would read more."""
    from ..tasks.collate import Collator
    from ..tasks.evaluation import plain_forward
    from ..training.launch import uses_gpu
    from ..training.steps import AUTOCAST

    weights = find_weights(args.run)
    stored = relocated(stored_settings(weights), weights)
    args.task = args.task or stored.get("task") or _evident_task(weights)
    if args.task not in TASKS:
        raise InputError(f"{weights} does not say what its task is; give --task")
    fill_in(args, TASK_DEFAULTS.get(args.task, {}))
    dropped = {"mixed_precision", "cpu", "tokenizer_name", "subnet", "run", "config", "task"}
    dropped |= {"seed", "output_dir", "overwrite", "resume"}
    if args.given & _FILE_FLAGS or args.task != stored.get("task"):
        dropped |= _FILE_FLAGS
    if "split" in args.given:
        dropped.add("validation_file")
    fill_in(args, {key: value for key, value in stored.items() if key not in dropped})
    config = settings_from(args, TrainingConfig, mixed_precision="auto", output_dir="")
    task = load_task(args.task, settings_from(args, DataOptions), config.max_seq_length)

    model, tokenizer, _ = loaded = task.load_trained(str(weights), args.tokenizer_name)
    config = fit_length(
        args, config, task, loaded, keeps_length or "max_seq_length" in {*args.given, *stored}
    )
    space = space_of(model, args, weights)
    named = {"largest": space.largest, "smallest": space.smallest}
    name = getattr(args, "subnet", "largest")
    subnet = model.checked(named.get(name) or load_subnet(name))

    on_gpu = uses_gpu(args.cpu)
    precision = args.mixed_precision or stored.get("precision", "no")
    if precision == "fp16" and not on_gpu and not args.mixed_precision:
        precision = "no"
    autocast = AUTOCAST.get(precision)
    forward = plain_forward(model.to("cuda" if on_gpu else "cpu").eval(), autocast)
    print(f"Loaded {weights}", file=sys.stderr)
    collate = Collator(model, tokenizer, config.mlm_probability)
    parts = model, tokenizer, task, space, subnet, collate, forward, autocast, config
    return Trained(*parts, data_files(stored))


def data_files(stored: Mapping[str, Any]) -> list[Path]:
    named = filter(None, [*stored.get("train_file", ()), stored.get("validation_file")])
    shards = DataOptions(data_dir=stored.get("data_dir")).shards
    found = (Path(file) for shard in shards for file in glob.glob(f"{glob.escape(shard)}/*"))  # noqa: PTH207
    return [*map(Path, named), *(file for file in found if _SPLIT.fullmatch(file.name))]


def space_of(model: Any, args: argparse.Namespace, folder: Path | None) -> Space:
    """The one that the flags give, or else the run's."""
    if choices := {key: getattr(args, key) for key in SPACE_KEYS if key in args.given}:
        (space := parse_space(choices, "the settings")).check_fits(model.full_subnet)
        return space
    own = folder / SPACE_FILE if folder and (folder / SPACE_FILE).is_file() else None
    default = "full" if hasattr(model.config, "ehat_shape") else "default"
    return model.load_space(args.space or own or default)


def _evident_task(weights: Path) -> str | None:
    from ..models.loading import stored_config

    if weights.suffix == ".pt":
        return "translation"
    config = stored_config(str(weights))
    if any(kind.endswith(_OTHER_HEADS) for kind in getattr(config, "architectures", None) or ()):
        return None
    return TASK_OF_MODEL_TYPE.get(getattr(config, "model_type", ""))


def text_generator(
    args: argparse.Namespace, run: Trained, subnet: Architecture | None = None
) -> Callable[[list[list[int]]], list[str]]:
    import torch

    from ..models.decoding.defaults import with_defaults
    from ..tasks.generating import generate_all

    how = {key: getattr(args, key) for key in asdict(GenerationSettings()) if key in args.given}
    if not how.get("do_sample") and run.task.default_beams > 1:
        how.setdefault("num_beams", run.task.default_beams)
    stored = getattr(run.model, "generation_config", None) if args.command == "generate" else None
    how |= {"num_return_sequences": 1}
    known = with_defaults(how, stored)  # so that a wrong flag is refused before any input
    GenerationSettings(**{key: known[key] for key in asdict(GenerationSettings()) if key in known})

    def texts(prompts: list[list[int]]) -> list[str]:
        generate = partial(run.model.generate, subnet=subnet or run.subnet, **how)
        device = run.model.device
        with torch.autocast(device.type, run.autocast, enabled=run.autocast is not None):
            results = generate_all(generate, prompts, run.config.per_gpu_eval_batch_size, device)
        return [run.task.decode_result(ids, run.tokenizer) for ids in results]

    return texts
