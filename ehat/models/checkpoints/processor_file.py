"""An image processor as its source's file, in which only the sizes are ever edited."""

import json
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Lock
from typing import Any, NamedTuple

from transformers.models import auto

from ...errors import InputError
from ...storage.model_files import PROCESSOR_FILE
from ...types import Record
from .config_file import CONFIG_FILE

_LOADING = Lock()  # since transformers imports as it loads


class ProcessorFile(NamedTuple):
    """The content of a `preprocessor_config.json`, and the family that it is for."""

    content: bytes
    model_type: str

    @property
    def resolution(self) -> int:
        """The side of the images that it makes, which must be squares of one size."""
        stated = self._stated
        key = "crop_size" if self._crops else "size"
        size = stated.get(key, 224)  # the default of all of these processors
        sides = [size.get("height"), size.get("width")] if isinstance(size, dict) else size
        first, *others = sides if isinstance(sides, list) else [sides]
        if not stated.get("do_resize", True):
            raise InputError(f"the model's {PROCESSOR_FILE} has do_resize off")
        if not isinstance(first, int) or any(side != first for side in others):
            raise InputError(f"the {key} in the model's {PROCESSOR_FILE} is {size}, not a square")
        return first

    def at(self, resolution: int) -> "ProcessorFile":
        """The processor that shows the same part of an image, at another resolution."""
        if resolution == (own := self.resolution):
            return self

        def scaled(size: object) -> object:
            if isinstance(size, dict):
                return {key: scaled(side) for key, side in size.items()}
            if isinstance(size, list):
                return [*map(scaled, size)]
            return round(size * resolution / own) if isinstance(size, int) else size

        stated = self._stated
        for key in ("size", "crop_size") if self._crops else ["size"]:
            stated[key] = scaled(stated.get(key) or self.load().to_dict()[key])
        return self._replace(content=(json.dumps(stated, indent=2) + "\n").encode())

    def is_like(self, other: "ProcessorFile") -> bool:
        """Whether both make the same pixels, however their files spell it."""
        return self == other or self.load().to_dict() == other.load().to_dict()

    def load(self) -> Any:
        with _LOADING:
            return _loaded(self)

    @property
    def _crops(self) -> bool:
        stated = self._stated
        return bool(stated.get("do_center_crop", stated.get("crop_size")))

    @property
    def _stated(self) -> Record:
        try:
            return {**json.loads(self.content)}
        except (ValueError, TypeError, RecursionError) as error:
            raise InputError(f"the model's {PROCESSOR_FILE} is no JSON object: {error}") from None


@lru_cache(maxsize=16)
def _loaded(file: ProcessorFile) -> object:
    with TemporaryDirectory() as folder:
        Path(folder, PROCESSOR_FILE).write_bytes(file.content)
        Path(folder, CONFIG_FILE).write_text(json.dumps({"model_type": file.model_type}))
        try:
            return auto.AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
        except (OSError, ValueError, ImportError) as error:
            raise InputError(f"cannot load the model's image processor: {error}") from error
