"""Images as a model's inputs. They stay on disk until a batch needs them."""

import hashlib
import os
from collections.abc import Hashable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from ..errors import InputError
from ..limits import MAX_ASPECT_RATIO, MAX_IMAGE_PIXELS
from ..storage.files import PathLike
from ..types import Batch, Example
from .checkpoints.processor_file import ProcessorFile
from .input_format import InputFormat, as_lists

if TYPE_CHECKING:
    from PIL.Image import Image

_MOST_THREADS = 8  # each of which may hold a whole photograph
_HASHED_BYTES = 2**16


def check_installed() -> None:
    if not find_spec("PIL"):
        raise InputError("reading images needs: pip install pillow")


@contextmanager
def opened(path: PathLike) -> Iterator["Image"]:
    """An image of which only the header has been read. Errors in decoding it name its file too."""
    check_installed()
    from PIL import Image

    try:
        with Image.open(path) as image:
            if image.width * image.height > MAX_IMAGE_PIXELS:
                raise Image.DecompressionBombError
            if max(image.size) > MAX_ASPECT_RATIO * min(image.size):  # scaled up, it would be huge
                raise InputError(f"{path} is over {MAX_ASPECT_RATIO} times as long as it is wide")
            yield image
    except InputError:
        raise
    except Image.DecompressionBombError:
        raise InputError(f"{path} has over {MAX_IMAGE_PIXELS:,} pixels; scale it down") from None
    except Image.UnidentifiedImageError:
        raise InputError(f"{path} is not an image of a kind that Pillow reads") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:  # as Pillow's decoders raise
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read the image {path}: {reason}") from None


def file_key(path: PathLike) -> str:
    """What copies of a file share. Its size and its two ends tell, and are quick to read."""
    with Path(path).open("rb") as file:
        size, start = os.fstat(file.fileno()).st_size, file.read(_HASHED_BYTES)
        file.seek(max(size - _HASHED_BYTES, 0))
        return hashlib.blake2b(b"%d %b%b" % (size, start, file.read()), digest_size=12).hexdigest()


@dataclass(frozen=True, kw_only=True)
class ImageFormat(InputFormat):
    """An example has an `image`, which is a file or Pillow's, or else its `pixel_values`."""

    resolution: int
    channels: int
    length: int  # in tokens
    processor: ProcessorFile | None
    is_bulky = True

    def collate(self, examples: Sequence[Example]) -> Batch:
        threads = min(len(examples), os.cpu_count() or 1, _MOST_THREADS)
        with ThreadPoolExecutor(threads) as pool:
            images = [*pool.map(self._pixels, examples)]
        if len(shapes := {tuple(image.shape) for image in images}) > 1:
            raise InputError(f"a batch's pixel_values must have one shape, not {sorted(shapes)}")
        return {"pixel_values": torch.stack(images)}

    def _pixels(self, example: Example) -> Tensor:
        if "pixel_values" in example:
            return torch.as_tensor(example["pixel_values"])
        if "image" not in example:
            raise InputError(f"an example lacks an image or pixel_values; it has {list(example)}")
        if self.processor is None:
            raise InputError("the model has no preprocessor_config.json, to prepare images by")
        prepare = self.processor.load()
        if not isinstance(image := example["image"], str | os.PathLike):
            return prepare(_upright(image), return_tensors="pt")["pixel_values"][0]
        with opened(image) as stored:
            image = _upright(stored)
        return prepare(image, return_tensors="pt")["pixel_values"][0]

    def random_batch(self, count: int, length: int) -> Batch:
        shape = count, self.channels, self.resolution, self.resolution
        return {"pixel_values": torch.randn(shape, generator=torch.Generator().manual_seed(0))}

    def token_mask(self, batch: Mapping[str, Tensor]) -> Tensor:
        return torch.ones(len(batch["pixel_values"]), self.length, dtype=torch.bool)

    def length_of(self, example: Example) -> int:
        return self.length

    def key_of(self, example: Example) -> Hashable:
        image = example.get("pixel_values", example.get("image"))
        if isinstance(image, str | os.PathLike):
            with opened(image):
                return file_key(image)
        pixels = image.cpu().float().numpy() if isinstance(image, Tensor) else np.asarray(image)
        return hashlib.blake2b(pixels.tobytes(), digest_size=12).hexdigest()

    def hashed(self, example: Example, label_names: Sequence[str]) -> list[object]:
        return [self.key_of(example), *as_lists(example, label_names)]

    def irregularity(self, batch: Batch, label_names: Sequence[str]) -> str | None:
        if others := [name for name in batch if name not in ("pixel_values", *label_names)]:
            return f"a batch has {others[0]}"
        if "pixel_values" not in batch or not (pixels := batch["pixel_values"]).is_floating_point():
            return "a batch lacks pixel_values of floats"
        is_regular = all(x.shape[:1] == pixels.shape[:1] and x.numel() for x in batch.values())
        return None if is_regular else "a batch's tensors differ in their rows"


def _upright(image: "Image") -> "Image":
    """The image as transformers' pipelines decode it: turned as its camera says, and in RGB."""
    from transformers.image_utils import load_image

    return load_image(image)
