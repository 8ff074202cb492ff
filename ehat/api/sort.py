"""Orders a model for cutting, without training it."""

from functools import partial
from pathlib import Path

import torch

from ..errors import InputError
from ..loading.loaded_model import LoadedModel
from ..loading.options import RunOptions
from ..loading.outputs import check_model_dir
from ..loading.sources import Source
from ..models.checkpoints.tokenizer_files import save_tokenizer
from ..models.heads.causal_lm import as_causal_lm
from ..pruning.sorting import sort_model
from ..settings import given
from ..storage.files import PathLike
from ..storage.folders import staged
from ..storage.locations import HOME_KEY, anchored
from ..storage.model_files import replaceable_model, save_export_settings


@torch.inference_mode(False)
def sort(
    source: Source,
    output_dir: PathLike,
    options: RunOptions,
    *,
    sequences: int = 256,
    untie_head: bool = False,
    overwrite: bool = False,
) -> Path:
    """Writes a checkpoint with the source's outputs, whose leading blocks make good subnets.

    It measures on so many `sequences` of `options.train_file`. A Llama's hidden channels can be
    spared only where the output layer is not tied to the embedding; `untie_head` pays for a copy.
    """
    folder, asked = Path(output_dir), given(options) | {"mixed_precision": "no"}
    if sequences < 1:
        raise InputError(f"sequences must be at least 1, not {sequences}")
    check_model_dir(folder, source, asked.get("tokenizer_name"), overwrite)
    loaded = LoadedModel(source, RunOptions.of(asked))
    model, batches = loaded.single_stack("sorting"), loaded.calibration_batches(sequences)
    if untie_head:
        as_causal_lm(model, "--untie_head", lambda family: family.may_rotate).untie()
    sort_model(model, batches)
    settings = loaded.task_settings() | {"data_dir": loaded.options.data_dir}
    settings |= {"train_file": loaded.train_file, HOME_KEY: str(folder.resolve())}
    with staged(folder, partial(replaceable_model, overwrite=overwrite)) as draft:
        model.save_export(draft)
        if loaded.tokenizer is not None:
            save_tokenizer(loaded.tokenizer, draft)
        save_export_settings(draft, anchored(settings))
    return folder
