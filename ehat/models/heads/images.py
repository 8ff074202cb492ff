"""The heads on images: a classifier, and an embedder."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import ClassVar, Self, cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.modeling_outputs import ImageClassifierOutput
from transformers.utils import ModelOutput

import ehat_kernels as ek

from ...errors import InputError, SubnetError
from ...spaces import Architecture, SearchSpace, Space, Subnet
from ...spaces.listed import ListedSpace
from ...storage.files import PathLike
from ...storage.model_files import PROCESSOR_FILE
from ...types import Batch, Config, Example, RecordLike
from ..agreement import NeighbourAgreement
from ..backbones.image import ImageBackbone
from ..checkpoints.hub import stored_files
from ..checkpoints.processor_file import ProcessorFile
from ..families import IMAGE_MODELS
from ..family import RESOLUTION_KEY
from ..image_format import ImageFormat
from ..inputs import sequences_in_use
from ..labels import at_least_fp32
from ..layers.captured import CapturedOutputs
from ..layers.disentangled import masked
from ..layers.parts import find, place
from ..layers.sizes import GraphSize, SizeLike, Sizes
from ..single_stack import SingleStackSupernet
from .embedding import EmbeddingOutput, random_movement, stand_in_loss
from .labelled import ClassifierHead

_LEAST_EIGHTHS = {"default": 4, "default-limited": 6, "stock": 4}  # of the side, in each space


class ImageSupernet(SingleStackSupernet):
    """The base class of the heads that read images. A subnet scales them to its resolution, and
    without any they are taken as they come."""

    model_types: ClassVar[Sequence[str]] = IMAGE_MODELS
    main_input_name, reads_images = "pixel_values", True

    def _new_backbone(self, config: Config) -> ImageBackbone:
        return ImageBackbone(config)

    @property
    def backbone(self) -> ImageBackbone:
        return getattr(self, self.base_model_prefix)

    @classmethod
    def complete_config(cls, config: PreTrainedConfig, name: PathLike, hub: RecordLike) -> None:
        """The processor decides the resolution, since DINOv2's config states a larger one."""
        for content in stored_files(name, [PROCESSOR_FILE], hub).values():
            setattr(config, RESOLUTION_KEY, ProcessorFile(content, config.model_type).resolution)

    def _read_defaults(self, name: PathLike, hub: RecordLike) -> None:
        self.source_files = {**self.source_files, **stored_files(name, [PROCESSOR_FILE], hub)}

    def get_input_embeddings(self) -> nn.Module:
        return self.backbone.patches.projection

    @property
    def input_format(self) -> ImageFormat:
        return self.served_format(None)

    def served_format(self, subnet: Architecture | None) -> ImageFormat:
        side = getattr(subnet, "resolution", None) or self.backbone.resolution
        content = self.source_files.get(PROCESSOR_FILE)
        return ImageFormat(
            resolution=side,
            channels=self.config.num_channels,
            length=self.backbone.length_at(side),
            processor=ProcessorFile(content, self.config.model_type).at(side) if content else None,
        )

    @property
    def resolutions(self) -> list[int]:
        """All that a subnet may have."""
        size, own = self.config.patch_size, self.backbone.resolution
        return [*range(size, own - size + 1, size), own]

    def load_space(self, name_or_path: PathLike = "default") -> Space:
        space, sides = super().load_space(name_or_path), self.resolutions
        eighths = range(_LEAST_EIGHTHS.get(str(name_or_path), 8), 9)
        sides = sorted({sides[-(-len(sides) * eighth // 8) - 1] for eighth in eighths})
        if isinstance(space, SearchSpace):
            return replace(space, resolutions=space.resolutions or sides)
        if name_or_path == "full" or not isinstance(space, ListedSpace):
            return space
        subnets = cast(list[Subnet], [*space])
        return ListedSpace(replace(x, resolution=x.resolution or r) for x in subnets for r in sides)

    def checked(self, subnet: object) -> Architecture:
        shape = cast(Subnet, super().checked(subnet))
        if shape.resolution is None:
            return replace(shape, resolution=self.backbone.resolution)
        if shape.resolution not in self.resolutions:
            raise SubnetError(
                f"the resolution {shape.resolution} is no whole number of patches of "
                f"{self.config.patch_size} pixels"
            )
        return shape

    def sizes_for(self, subnet: object) -> Sizes:
        sizes = super().sizes_for(subnet)
        return sizes._replace(resolution=0) if (subnet or self._default_subnet) is None else sizes

    def sizes_of(self, subnet: Architecture, with_dropout: bool) -> Sizes:
        side = cast(Subnet, subnet).resolution or self.backbone.resolution
        return super().sizes_of(subnet, with_dropout)._replace(resolution=GraphSize(side))

    @torch.no_grad()
    def extract(self, subnet: Architecture | None, shares_embedding: bool) -> Self:
        small = super().extract(subnet, shares_embedding=False)  # which is small, and is trained
        grid, table = small.backbone.patches.grid, small.backbone.patches.position_embeddings
        table.copy_(self.backbone.patches.positions(grid, grid)[:, : table.size(2)])
        if processor := self.served_format(small.full_subnet).processor:
            small.source_files = {**self.source_files, PROCESSOR_FILE: processor.content}
        return small

    def check_teacher(self, teacher: Self) -> None:
        """Both get the images that the teacher's processor makes."""
        ours, theirs = self.input_format, teacher.served_format(self.full_subnet)
        if teacher.backbone.resolution < ours.resolution:
            raise InputError("the teacher reads images of a lower resolution than the model")
        if ours.processor and theirs.processor and not ours.processor.is_like(theirs.processor):
            raise InputError("the teacher's image processor differs from the model's")
        super().check_teacher(teacher)


class SupernetForImageClassification(ClassifierHead, ImageSupernet):
    """A classifier of images, with the losses of `SupernetForSequenceClassification`."""

    auto_class = "ImageClassification"

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._parts = 2 if self.family.classifier.reads_patches else 1
        self.classifier = ek.SlicedLinear(self._parts * config.hidden_size, config.num_labels)
        self.post_init()

    def forward(
        self,
        pixel_values: Tensor,
        labels: Tensor | None = None,
        *,
        subnet: Subnet | Sizes | None = None,
        num_examples: SizeLike | None = None,
        captured: CapturedOutputs | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
    ) -> ImageClassifierOutput | tuple[Tensor, ...]:
        sizes, reads_patches = self.sizes_for(subnet), self.family.classifier.reads_patches
        read = "all" if reads_patches else "first"
        rows = self.backbone(pixel_values, sizes, read, captured, output_hidden_states)
        if reads_patches:
            x = masked(rows.x, None, sizes.hidden_size).unflatten(0, (len(pixel_values), -1))
            both = torch.stack([x[:, 0], x[:, 1:].mean(1)], 1)
            spare = self.config.hidden_size - x.size(2)
            logits = self.classifier(nn.functional.pad(both, (0, spare)).flatten(1))
        else:
            logits = self.classifier(rows.x, in_features=sizes.hidden_size)
        loss = self._checked_loss([logits], labels, num_examples, captured)
        out = ImageClassifierOutput(loss=loss, logits=logits, hidden_states=rows.hidden_states)
        return self._returned(out, return_dict)

    @torch.no_grad()
    def extract(self, subnet: Architecture | None, shares_embedding: bool) -> Self:
        small = super().extract(subnet, shares_embedding)
        parts = self.classifier.weight.unflatten(1, (self._parts, -1))
        small.classifier.weight.copy_(parts[..., : small.config.hidden_size].flatten(1))
        return small

    def head_channels(self) -> list[tuple[Tensor, int]]:
        return [(self.classifier.weight, 1)]

    def _head_costs(self, hidden: int, length: int) -> tuple[int, int]:
        weights = self._parts * hidden * self.config.num_labels
        return weights + self.config.num_labels, weights


class SupernetForImageEmbedding(ImageSupernet):
    """An embedder of images. Its vector is the class token's last state, which is transformers'
    `last_hidden_state[:, 0]`. Subnets keep the hidden size, so all their vectors are comparable."""

    auto_class, agreement = "", NeighbourAgreement(item="image")
    extra_onnx_outputs, _shared_with_teacher = ("last_hidden_state",), ("hidden_size",)

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        if path := self.family.pooler:  # which it never reads, but an export must have
            place(self, path, ek.SlicedLinear(config.hidden_size, config.pooler_output_size))
        self.post_init()

    def forward(
        self,
        pixel_values: Tensor,
        *,
        subnet: Subnet | Sizes | None = None,
        num_examples: SizeLike | None = None,
        captured: CapturedOutputs | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
    ) -> EmbeddingOutput | tuple[Tensor, ...]:
        """It has no loss of its own, and learns from a teacher."""
        sizes = self.sizes_for(subnet)
        rows = self.backbone(pixel_values, sizes, "first", captured, output_hidden_states)
        vectors, loss = at_least_fp32(rows.x), None
        if captured is not None:
            in_use = sequences_in_use(vectors, num_examples)
            used = None if in_use is None else in_use[:, None].expand_as(vectors).flatten()
            captured.outputs.append((vectors.flatten(), used))
            loss = vectors.new_zeros(())
        out = EmbeddingOutput(loss=loss, embeddings=vectors, hidden_states=rows.hidden_states)
        return self._returned(out, return_dict)

    def load_space(self, name_or_path: PathLike = "default") -> Space:
        space, width = super().load_space(name_or_path), self.config.hidden_size
        if name_or_path != "stock":
            return space
        return ListedSpace(x for x in space if cast(Subnet, x).hidden_size == width)

    def checked(self, subnet: object) -> Architecture:
        shape = cast(Subnet, super().checked(subnet))
        if shape.hidden_size != (width := self.config.hidden_size):
            raise SubnetError(f"an image embedder's subnets keep its hidden size of {width}")
        return shape

    def collate_labels(self, examples: Sequence[Example], batch: Batch) -> Batch:
        return {}

    def check_examples(self, examples: Sequence[Example], has_teacher: bool) -> None:
        if not has_teacher:
            raise InputError("an image embedder learns only from a teacher")

    def importance_loss(self, batch: Batch) -> Tensor:
        seed = int(batch["pixel_values"].abs().sum())
        return random_movement(self(**batch, **self.scoring_options(batch)).embeddings, seed)

    def probe_loss(self, batch: Batch) -> Callable[[ModelOutput], Tensor]:
        return stand_in_loss

    @property
    def output_names(self) -> list[str]:
        return ["image_embedding"]

    def save_export(self, folder: Path, dtype: torch.dtype | None = None) -> None:
        self.export_spec().save_with(self.backbone.state_dict(), folder, dtype)

    def hf_model(self, export: Path | None = None) -> nn.Module:
        return _ClassToken(super().hf_model(export))

    def head_channels(self) -> list[tuple[Tensor, int]]:
        return [(find(self, path).weight, 1)] if (path := self.family.pooler) else []

    def _head_costs(self, hidden: int, length: int) -> tuple[int, int]:
        return (hidden + 1) * self.config.pooler_output_size if self.family.pooler else 0, 0


class _ClassToken(nn.Module):
    """transformers' base model as an embedder, to check, time and write as ONNX."""

    def __init__(self, backbone: nn.Module) -> None:
        super().__init__()
        self.backbone, self.config = backbone, backbone.config

    def forward(self, **inputs: object) -> Mapping[str, Tensor]:
        states = self.backbone(**inputs)[0]
        return {"image_embedding": states[:, 0], "last_hidden_state": states}
