"""Data sets from the Hugging Face hub."""

from collections.abc import Iterable

from ...errors import InputError
from ...types import Record


def hub_split(path: str, subset: str | None, split: str) -> Iterable[Record]:
    import datasets

    datasets.disable_progress_bars()
    try:
        return datasets.load_dataset(path, subset, split=split)
    except Exception as error:  # the hub's client has no common class for being unreachable
        raise InputError(
            f"cannot load {path} from the hub ({error}). To use local files, give their folder "
            f"as --data_dir"
        ) from error
