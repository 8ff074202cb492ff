"""Finds the weights, the task and the space of what a caller names or holds in memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..errors import InputError
from ..files import PathLike
from ..folders import finish_writing
from ..models.additions import check_nothing_added
from ..models.families import DECODERS
from ..models.loading import load_tokenizer, stored_config
from ..models.model_files import SPACE_FILE, WEIGHTS_FILE
from ..models.supernet import Supernet
from ..spaces import Space

Source = PathLike | PreTrainedModel | tuple[PreTrainedModel, PreTrainedTokenizerBase]
"""A run, a saved model or its name on the hub; or a model in memory, with its tokenizer or not."""

IN_MEMORY = "model-in-memory"
_OTHER_HEADS = ("Classification", "Regression", "QuestionAnswering")


@contextmanager
def on_disk(source: Source | None, needs_tokenizer: bool = True) -> Iterator[str | None]:
    """A model in memory is copied through a folder. So it stays as it is, and gives what its saved
    form would. Without a tokenizer, it takes that of the checkpoint that it came from."""
    model, tokenizer = source if isinstance(source, tuple) else (source, None)
    if not isinstance(model, PreTrainedModel):
        if not isinstance(source, str | Path | None):
            raise InputError(f"a {type(model).__name__} is no path, and no model of transformers'")
        yield None if source is None else str(source)
        return
    if isinstance(model, Supernet):
        check_nothing_added(model)
    if tokenizer is None and needs_tokenizer and not getattr(model, "has_source", False):
        if not model.name_or_path:
            raise InputError("the model came from no checkpoint, so pass (model, tokenizer)")
        tokenizer = load_tokenizer(model.name_or_path, model.config)
    with TemporaryDirectory() as scratch:
        model.save_pretrained(folder := Path(scratch, IN_MEMORY))
        if tokenizer is not None:
            tokenizer.save_pretrained(folder)
        yield str(folder)


def find_weights(name: str) -> Path:
    """A name that cannot be a path here is left to the model hub."""
    path = Path(name)
    if not path.exists() and (len(path.parts) > 2 or (path.parent.name and path.parent.exists())):
        raise InputError(f"there is no run or model at {path}")
    finish_writing(path)
    if (path / "best" / WEIGHTS_FILE).exists():
        return path / "best"
    if path.is_dir() and not any(path.glob("*.safetensors")) and not any(path.glob("*.bin")):
        runs = ", ".join(str(found.parent) for found in sorted(path.glob("*/best")))
        raise InputError(f"{path} holds no weights" + f"; its runs are {runs}" * bool(runs))
    return path


def usual_task(model_type: str) -> str | None:
    return "clm" if model_type in DECODERS else {"ehat_translation": "translation"}.get(model_type)


def evident_task(weights: Path) -> str | None:
    if weights.suffix == ".pt":
        return "translation"
    config = stored_config(str(weights))
    if config is None or any(kind.endswith(_OTHER_HEADS) for kind in config.architectures or ()):
        return None
    return usual_task(config.model_type)


def space_of(model: Supernet, chosen: str | Space | None, folder: Path | None) -> Space:
    """By default the run's."""
    if isinstance(chosen, Space):
        chosen.check_fits(model.full_subnet)
        return chosen
    own = folder / SPACE_FILE if folder and (folder / SPACE_FILE).is_file() else None
    default = "full" if hasattr(model.config, "ehat_shape") else "default"
    return model.load_space(chosen or own or default)
