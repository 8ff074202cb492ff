"""Train a supernet, with new subnets at each step.

Example: ehat train --config examples/mrpc.yaml --data_dir glue/MRPC --output_dir runs
"""

import argparse
from pathlib import Path

from ..compat import hat_flags
from ..spaces.catalogue import NAMES
from ..tasks import TASK_DEFAULTS, TASKS, DataOptions
from ..training.config import LAST, TrainingConfig
from ..training.locations import relocated
from ..training.run_files import check_is_free, stored_settings
from .flags import add_common_flags, add_flag, add_settings, chosen_backend, fill_in, settings_from

_NEVER_INHERITED = ("output_dir", "overwrite", "resume", "task", "save_hook", "config")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_common_flags(parser)
    data = parser.add_argument_group("data")
    add_flag(data, "task", "mrpc", "the run is written to OUTPUT_DIR/TASK", choices=list(TASKS))
    add_settings(data, DataOptions)

    model = parser.add_argument_group("model")
    add_flag(
        model, "model_name_or_path", "bert-base-uncased", "a checkpoint or a run to start from"
    )
    add_flag(model, "tokenizer_name", None, "a tokenizer, instead of the model's")
    add_flag(model, "use_pretrained_supertransformer", True, "0 starts from random weights")
    add_flag(model, "space", None, f"a search space file, or one of {', '.join(NAMES)}")
    add_flag(model, "limit_subtransformer_choices", False, "use the space default-limited")
    add_flag(model, "subnet", None, "a subnet file: train only that one")
    add_flag(model, "teacher", None, "a trained model or run to distil from")

    training = parser.add_argument_group("training")
    add_flag(
        training, "resume", None, "continue the run, or another's checkpoint", nargs="?", const=LAST
    )
    add_settings(training, TrainingConfig, leave_out=["resume"])
    add_flag(training, "save_hook", None, "a command to run after each save, with last/ added")

    after = parser.add_argument_group("comparing subnets afterwards")
    add_flag(after, "finetune_subnets", 0, "fine-tune this many sampled subnets of the best model")
    add_flag(after, "subnet_files", (), "fine-tune these subnets")
    add_flag(after, "train_subtransformers_from_scratch", False, "train those, or 10, alone")
    add_flag(after, "finetune_epochs", None, "for each; by default 10, or max_steps", type=float)
    hat_flags.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    hat_flags.translate(args)
    folder = Path(args.output_dir, args.task)
    fill_in(args, TASK_DEFAULTS.get(args.task, {}))
    options = settings_from(args, DataOptions)
    fill_in(args, {"corpus_order": "by_epoch"} if len(options.shards) > 1 else {})
    if "per_gpu_train_batch_size" in args.typed and "max_tokens" not in args.typed:
        args.max_tokens = 0
        args.given.add("max_tokens")
    args.architecture = hat_flags.architecture(args)
    checkpoint = _inherit_settings(args, folder)
    config = settings_from(args, TrainingConfig, output_dir=str(folder))
    if not config.overwrite and not config.resume:
        check_is_free(folder)
    with chosen_backend(args):
        from .training_job import train

        train(args, config, settings_from(args, DataOptions), checkpoint)
    return 0


def _inherit_settings(args: argparse.Namespace, folder: Path) -> Path | None:
    """A resumed run keeps the flags that are not given again. Returns where they came from."""
    if args.resume is None:
        return None
    source = folder if args.resume == LAST else Path(args.resume)
    source = source / LAST if (source / LAST).is_dir() else source
    if not (stored := relocated(stored_settings(source), source)):
        return None
    stored["architecture"] = stored.get("architecture", {}) | args.architecture
    has_new_epochs = "num_epochs" in args.given and args.num_epochs != stored.get("num_epochs")
    dropped = [*_NEVER_INHERITED, *["max_steps"] * has_new_epochs]
    fill_in(args, {key: value for key, value in stored.items() if key not in dropped})
    return source
