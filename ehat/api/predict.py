"""Labels new rows with a subnet."""

from collections.abc import Iterator
from pathlib import Path

from ..loading.loaded_model import LoadedModel, SubnetLike
from ..loading.options import RunOptions
from ..loading.sources import Source
from ..storage.files import PathLike
from ..types import Prediction


def predict(
    source: Source | LoadedModel,
    rows: PathLike,
    options: RunOptions | None = None,
    *,
    subnet: SubnetLike = "largest",
) -> Iterator[Prediction]:
    """Yields a prediction for each row of a file like the task's own, as the rows are read."""
    loaded = LoadedModel.of(source, options)
    return loaded.predictions(Path(rows), loaded.subnet(subnet))
