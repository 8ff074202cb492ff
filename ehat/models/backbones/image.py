"""The backbone of a vision transformer, whose resolution is one of a subnet's sizes."""

from functools import cache
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import initialization

import ehat_kernels as ek

from ...errors import InputError
from ...limits import MAX_POSITIONS
from ...spaces import Subnet
from ...types import Config
from ..layers.captured import CapturedOutputs, HiddenState
from ..layers.disentangled import masked
from ..layers.packing import PackedBatch, Rows, Tokens, to_device
from ..layers.parts import find, place
from ..layers.sizes import ModelCounts, SizeLike, Sizes
from ..layers.sublayers import dropped
from .base import Backbone, wants_states

_MANY_ROWS = 512  # from which half of the memory is worth a tenth of the time


class PatchProjection(nn.Conv2d):
    """A convolution whose stride is its size, run as the one product that it is."""

    def forward(self, pixels: Tensor, width: SizeLike) -> Tensor:  # type: ignore[override]
        """The patches' vectors, as [images * patches, width]."""
        size = self.kernel_size[0]
        patches = pixels.unfold(2, size, size).unfold(3, size, size).permute(0, 2, 3, 1, 4, 5)
        rows = patches.flatten(3).flatten(0, 2)
        return ek.sliced_linear(rows, self.weight.flatten(1), self.bias, width)

    @torch.no_grad()
    def sharpen(self, strength: float) -> None:
        """Folds an unsharp mask of each patch into the weights."""
        identity = torch.eye(self.kernel_size[0]).to(self.weight)
        differences = identity.diff(dim=0)
        mask = identity + strength / 4 * differences.T @ differences
        self.weight.copy_(mask @ self.weight @ mask)


class ImageEmbeddings(nn.Module):
    """The class token and the patches, each with its position."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        hidden, size = config.hidden_size, config.patch_size
        self._deviation = config.initializer_range
        self.grid = config.image_size // size  # of the positions' table
        self.cls_token = nn.Parameter(torch.empty(1, 1, hidden))
        if getattr(config, "use_mask_token", False):  # unused, but exports must have it
            self.mask_token = nn.Parameter(torch.empty(1, hidden))
        self.position_embeddings = nn.Parameter(torch.empty(1, 1 + self.grid**2, hidden))
        projection = PatchProjection(config.num_channels, hidden, size, stride=size)
        place(self, "patch_embeddings.projection", projection)

    def initialise(self) -> None:
        for parameter in self.parameters(recurse=False):
            initialization.trunc_normal_(parameter, std=self._deviation)

    @property
    def projection(self) -> PatchProjection:
        return find(self, "patch_embeddings.projection")

    def positions(self, rows: int, columns: int) -> Tensor:
        """The table for a grid of patches, resampled as transformers does it."""
        table, grid = self.position_embeddings[0], self.grid
        if rows == columns == grid:
            return table
        down, across = (_resampling(grid, size, table.device) for size in (rows, columns))
        with torch.autocast(table.device.type, enabled=False):
            patches = table[1:].to(down.dtype).view(grid, -1)
            patches = across @ (down @ patches).view(rows, grid, -1)
        return torch.cat([table[:1], patches.flatten(0, 1).to(table.dtype)])

    def forward(self, pixels: Tensor, width: SizeLike) -> Tensor:
        size, count = self.projection.kernel_size[0], len(pixels)
        patches = self.projection(pixels, width)
        channels = patches.size(1)
        first = self.cls_token[..., :channels].expand(count, 1, -1)
        x = torch.cat([first, patches.view(count, -1, channels).to(first.dtype)], 1)
        positions = self.positions(pixels.size(2) // size, pixels.size(3) // size)
        return masked((x + positions[:, :channels]).flatten(0, 1), None, width)


@cache
def _resampling(before: int, after: int, device: torch.device) -> Tensor:
    """Bicubic interpolation as a matrix, since the gradient of torch's varies on a GPU."""
    with torch.inference_mode(False), torch.autocast("cpu", enabled=False):
        identity = torch.eye(before, dtype=torch.float32, device="cpu")[None, None]
        return F.interpolate(identity, (after, before), mode="bicubic")[0, 0].to(device)


class ImageBackbone(Backbone):
    """An image's patches under the layers. The first of its rows is the class token."""

    shows_final_norm = False

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.resolution = self.full_subnet.resolution or 0
        self.max_length = self.length_at(self.resolution)
        self._add_parts()

    def _built(self, role: str) -> nn.Module | None:
        return ImageEmbeddings(self.config) if role == "patches" else super()._built(role)

    @property
    def patches(self) -> ImageEmbeddings:
        return find(self, self.family.backbone["patches"])

    def length_at(self, resolution: int | None) -> int:
        """An image's tokens, by default at the model's own resolution."""
        return 1 + ((resolution or self.resolution) // self.config.patch_size) ** 2

    def embedding_channels(self) -> list[tuple[Tensor, int]]:
        tables = ((x, x.dim() - 1) for x in self.patches.parameters(recurse=False))
        return [*tables, *((x, 0) for x in self.patches.projection.parameters())]

    def forward(
        self,
        pixels: Tensor,
        sizes: Sizes,
        read: Literal["first", "all"],
        captured: CapturedOutputs | None,
        output_hidden_states: bool | None,
    ) -> Rows:
        """Encodes images. Without hidden states, the last layer computes only what is `read`."""
        pixels, width = self._scaled(pixels, sizes.resolution), sizes.hidden_size
        x = dropped(self.patches(pixels, width), sizes.embedding_dropout)
        shape = len(pixels), len(x) // len(pixels)
        mask = torch.ones(shape, dtype=torch.bool, device="cpu" if type(width) is int else x.device)
        batch = PackedBatch(mask, read, width, MAX_POSITIONS, x.device)
        with_states = wants_states(self.config, output_hidden_states)
        rows = self.run_packed(x, batch, sizes, captured, with_states)
        if captured is not None:
            captured.states = {n: _class_tokens(state) for n, state in captured.states.items()}
        if rows.hidden_states is None:
            return rows
        return rows._replace(hidden_states=tuple(x.unflatten(0, shape) for x in rows.hidden_states))

    def _tokens_of(self, x: Tensor, batch: PackedBatch, sizes: Sizes) -> Tokens:
        return super()._tokens_of(x, batch, sizes)._replace(recomputes_ffn=len(x) >= _MANY_ROWS)

    def _scaled(self, pixels: Tensor, resolution: int) -> Tensor:
        """The checked images, on the model's device and at any `resolution` that is wanted."""
        weight, shape = self.patches.projection.weight, list(pixels.shape)
        channels, size = weight.shape[1:3]
        if len(shape) != 4 or not shape[0] or shape[1] != channels or min(shape[2:]) < size:
            raise InputError(
                f"pixel_values must be [batch, {channels}, height, width], with at least {size} "
                f"pixels a side, not {shape}"
            )
        if not pixels.is_floating_point():
            raise InputError(
                f"pixel_values must come from the image processor, not be {pixels.dtype}"
            )
        pixels = to_device(pixels, weight.device)
        if resolution and shape[2:] != [resolution] * 2:
            if shape[2] != shape[3]:
                raise InputError(
                    f"a subnet takes square images, not {shape[2]} by {shape[3]} pixels"
                )
            mode = self.family.resampling
            pixels = F.interpolate(pixels.float(), [resolution] * 2, mode=mode, antialias=True)
        return pixels.to(weight.dtype)

    def costs(self, subnet: Subnet, length: int) -> ModelCounts:
        """An image's length follows from the subnet, so any other than 0 stands for that."""
        config, hidden = self.config, subnet.hidden_size
        length, side = length and self.length_at(subnet.resolution), config.image_size
        side = side if subnet.resolution in (None, self.resolution) else subnet.resolution
        rows = 2 + (side // config.patch_size) ** 2 + getattr(config, "use_mask_token", False)
        projection = hidden * config.num_channels * config.patch_size**2
        layers = super().costs(subnet, length)
        return ModelCounts(
            parameters=layers.parameters + projection + hidden,
            tables=rows * hidden,
            macs=layers.macs + max(length - 1, 0) * projection,
        )


def _class_tokens(state: HiddenState) -> HiddenState:
    """The part of a state that resolutions share, normed since a pre-norm stream keeps growing."""
    count, width = len(state.offsets) - 1, state.width
    firsts = masked(state.x.unflatten(0, (count, -1))[:, 0], None, width)
    offsets = torch.arange(count + 1, dtype=state.offsets.dtype, device=firsts.device)
    return HiddenState(ek.sliced_layer_norm(firsts, None, None, width=width), offsets, width)
