"""What every supernet does, whatever its family and task head."""

import copy
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils import ModelOutput

from ..errors import InputError
from ..spaces import Architecture, SearchSpace, Space
from ..storage.files import FORMAT_VERSION, PathLike, check_version
from ..storage.folders import finish_writing, staged
from ..storage.model_files import DESCRIPTION_FILES, EMBEDDER_KEY, holds_an_embedder, module_files
from ..types import Batch, Config, Example, RecordLike, Tokenizer
from .agreement import AgreementMetric
from .checkpoints.adapters import merged
from .checkpoints.config_file import CONFIG_FILE
from .checkpoints.configs import check_sizes, hub_keywords, read_config
from .checkpoints.export_spec import ExportSpec, loader_of
from .checkpoints.hub import check_tied, stored_files, stored_tensors
from .checkpoints.pickled import as_subnet, find_pickled_weights, read_pickled_checkpoint
from .input_format import InputFormat
from .layers.hooks import check_nothing_added
from .layers.layer import Layer
from .layers.layer_stack import LayerStack
from .layers.sizes import ModelCounts, ModelSizes

CHANNELS_KEY = "ehat_channels"  # in a config: where each hidden channel was before it was sorted
ROTATION_KEY = "ehat_rotation"  # a hash of the rotation that they have undergone, if any

Masking = Callable[[Sequence[Example], Sequence[Sequence[int]], Batch], Sequence[Example]]
"""Hides tokens of a batch by a seed for each example, and returns the examples with labels."""
Output = TypeVar("Output", bound=ModelOutput)


class Supernet(PreTrainedModel):
    """A model that runs any of its subnets on slices of one set of weights. A `subnet` of None is
    the one from `set_sample_config`, or else the full model."""

    _no_split_modules = ["Layer"]  # noqa: RUF012
    _supports_sdpa = True  # only so that a config which Hugging Face has marked is accepted
    supports_gradient_checkpointing = True

    config: Config
    model_types: ClassVar[Sequence[str]]
    hidden_distillation_weight: ClassVar[float] = 1.0  # that suits its outputs' loss
    uses_dropout = True  # unlike its config's rates, this is never saved
    label_names: tuple[str, ...] = ("labels",)
    auto_class: ClassVar[str]  # what follows AutoModelFor, in the class that loads an export
    is_language_model: ClassVar[bool] = False  # so its logits are many, and its loss a perplexity's
    is_encoder_decoder: ClassVar[bool] = False
    reads_images: ClassVar[bool] = False
    is_embedder: ClassVar[bool] = False  # which is stored as a sentence-transformers folder
    extra_onnx_outputs: ClassVar[Sequence[str]] = ()  # that servers read, beside `output_names`
    _shared_with_teacher: ClassVar[Sequence[str]] = ("vocab_size",)  # keys of the config
    # The config of the checkpoint that it came from, and the files that go along as they are.
    source_files: Mapping[str, bytes] = {}

    def __init__(self, config: Config) -> None:
        check_version(getattr(config, "ehat_format_version", FORMAT_VERSION), "the model")
        check_sizes(vars(config), config.model_type)
        config.ehat_format_version = FORMAT_VERSION
        if not self.is_embedder:
            config.__dict__.pop(EMBEDDER_KEY, None)
        super().__init__(config)
        self._default_subnet: Architecture | None = None

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: PathLike, **kwargs: Any) -> Any:  # type: ignore[override]
        """Loads a Hugging Face checkpoint, with the keywords of `transformers`."""
        name, config = pretrained_model_name_or_path, kwargs.pop("config", None)
        finish_writing(name)
        hub, weights = hub_keywords(kwargs), None
        if (plain := merged(name, hub)) != str(name):
            name, kwargs, hub = plain, {k: v for k, v in kwargs.items() if k not in hub}, {}
        if file := find_pickled_weights(name):
            weights, config, kwargs = read_pickled_checkpoint(file, config, kwargs)
            loaded = super().from_pretrained(None, config=config, state_dict=weights, **kwargs)
        else:
            if not isinstance(config, PreTrainedConfig):
                config, kwargs = read_config(config or name, return_unused_kwargs=True, **kwargs)
            if (kind := cls.class_for(config)) is not cls:
                return kind.from_pretrained(name, config=config, **kwargs | hub)
            cls.complete_config(config, name, hub)
            if renamed := cls.renamed_weights(config, name, hub):
                kwargs["key_mapping"] = renamed
            loaded = super().from_pretrained(name, config=config, **kwargs | hub)
        model = loaded[0] if isinstance(loaded, tuple) else loaded
        if tied := model.tied_outputs():
            check_tied(weights or stored_tensors(name, tied, hub), tied, name)
        model.source_files = {} if file else stored_files(name, [CONFIG_FILE], hub)
        model._read_defaults(file.parent if file else name, hub)
        return loaded

    @classmethod
    def check_model_type(cls, config: Config) -> None:
        if config.model_type not in cls.model_types:
            raise InputError(
                f"the model type is {config.model_type!r}, but {cls.__name__} takes "
                f"{', '.join(cls.model_types)}"
            )

    @classmethod
    def class_for(cls, config: Config) -> "type[Supernet]":
        """The class that puts this head on such a model."""
        return cls

    @classmethod
    def renamed_weights(cls, config: Config, name: PathLike, hub: RecordLike) -> dict[str, str]:
        """The checkpoint's weights that have other names here, as transformers' `key_mapping`."""
        return {}

    @classmethod
    def complete_config(cls, config: PreTrainedConfig, name: PathLike, hub: RecordLike) -> None:
        """Adds what the checkpoint's other files say of the model's shape."""

    def tied_outputs(self) -> dict[str, Tensor]:
        """The output layer's tensors, under the names that transformers may store them by."""
        return {}

    def _read_defaults(self, name: PathLike, hub: RecordLike) -> None:
        """Reads what else the checkpoint says of how to run the model."""

    def save_pretrained(self, save_directory: PathLike, **kwargs: Any) -> None:  # type: ignore[override]
        """Saves in Hugging Face's format. The folder never holds parts of two saves."""
        if not kwargs.get("is_main_process", True):
            return
        # Weights of an earlier save with other shards could be loaded instead of these.
        stem = "model" + (f".{kwargs['variant']}" if kwargs.get("variant") else "")
        index = f"model.safetensors.index{stem.removeprefix('model')}.json"
        patterns = f"{stem}.safetensors", f"{stem}-*-of-*.safetensors", index, *DESCRIPTION_FILES

        def earlier_save(folder: Path) -> list[str]:
            files = [file.name for pattern in patterns for file in folder.glob(pattern)]
            is_embedder = self.is_embedder or holds_an_embedder(folder)
            return [*files, *self.source_files, *(module_files(folder) if is_embedder else ())]

        with staged(save_directory, earlier_save) as draft:
            super().save_pretrained(draft, **kwargs)
            self.save_description(draft, self.dtype)

    def save_description(self, folder: Path, dtype: torch.dtype) -> None:
        """Saves all but the weights: the configs, and any code that transformers needs."""
        spec = self.export_spec()
        spec.config.architectures, spec.config.dtype = [self.unsharded_class().__name__], dtype
        spec.save(folder)

    def export_spec(self) -> ExportSpec:
        """The class and config that hold this model without eHAT."""
        raise NotImplementedError

    @property
    def output_names(self) -> list[str]:
        return [re.sub("positions|labels", "logits", name) for name in self.label_names]

    @property
    def loader_name(self) -> str:
        """The class that loads its export."""
        return loader_of(self.auto_class)

    def save_export(self, folder: Path, dtype: torch.dtype | None = None) -> None:
        """Saves as `save_pretrained` does, but with nothing that only a supernet needs."""
        self.export_spec().save_with(self.state_dict(), folder, dtype)

    def hf_model(self, export: Path | None = None) -> nn.Module:
        """What gives this model's outputs without eHAT, from its weights or from its export."""
        spec = self.export_spec()
        if export is None:
            return spec.instantiate(self)
        return spec.kind.from_pretrained(export, return_dict=True, dtype=self.dtype)

    def round_to(self, dtype: torch.dtype) -> bool:
        """Gives the weights the values that storing them in that type would. Says if any moved."""
        if dtype == self.dtype:
            return False
        has_moved = False
        for parameter in *self.parameters(), *self.buffers():
            if not (rounded := parameter.data.to(dtype).to(parameter.dtype)).equal(parameter):
                parameter.data, has_moved = rounded, True
        return has_moved

    def importance_loss(self, batch: Batch) -> Tensor:
        """What a head or a neuron must change to count as important."""
        return self(**batch, **self.scoring_options(batch)).loss

    def _set_gradient_checkpointing(self, *args: Any, **options: Any) -> None:
        """Refuses the reentrant kind. Every version of transformers comes through this method."""
        keywords = getattr(options.get("gradient_checkpointing_func"), "keywords", {})
        if keywords.get("use_reentrant"):  # it would miss the tensors inside a layer's tuples
            raise InputError("eHAT's activation checkpointing needs use_reentrant=False")
        super()._set_gradient_checkpointing(*args, **options)

    @classmethod
    def unsharded_class(cls) -> "type[Supernet]":
        """The model's class from before FSDP replaced it with one of its own making."""
        return next(kind for kind in cls.__mro__ if not kind.__name__.startswith("FSDP"))

    @property
    def full_subnet(self) -> Architecture:
        """The whole model, as a subnet."""
        raise NotImplementedError

    @property
    def max_length(self) -> int:
        raise NotImplementedError

    @property
    def stacks(self) -> Sequence[LayerStack]:
        """Its stacks of layers, in the order that they run."""
        raise NotImplementedError

    def blocks(self, subnet: Architecture | None = None) -> Sequence[Layer]:
        """The layers that a subnet uses, or all."""
        pairs = zip(self.stacks, (subnet or self.full_subnet).stack_units(), strict=True)
        return [stack.blocks[number] for stack, layers in pairs for number in layers]

    @property
    def pre_norm(self) -> bool:
        return self.stacks[-1].blocks[0].layer_config.pre_norm

    @property
    def learning_rate_share(self) -> float:
        """Its share of the rate that suits other models with such weights."""
        return 1.0

    @property
    def agreement(self) -> AgreementMetric:
        """How its answers are compared with those of the model that it was cut from."""
        raise NotImplementedError

    def placeholder_labels(self, example: Example) -> Example:
        """Labels that let a forward pass run on an example which only a teacher will label."""
        return {}

    def match_layers(self, subnet: Architecture, teacher: Architecture) -> None:
        """Pairs its hidden states with those of the teacher that it was cut from."""
        units = subnet.stack_units(), teacher.stack_units()
        for stack, kept, whole in zip(self.stacks, *units, strict=True):
            stack.match_layers(kept, len(whole))

    def load_space(self, name_or_path: PathLike = "default") -> Space:
        return SearchSpace.load(name_or_path, self.full_subnet)

    def set_sample_config(self, subnet: object) -> None:
        """Sets the default subnet: a subnet, the original scripts' config object, or None."""
        self._default_subnet = None if subnet is None else self.checked(subnet)

    def get_active_subnet(self, subnet: Architecture | None = None) -> Self:
        """A standalone model with a copy of only the subnet's weights, and unscaled dropout."""
        return self.extract(subnet, shares_embedding=False)

    def extract(self, subnet: Architecture | None, shares_embedding: bool) -> Self:
        """`get_active_subnet`, which may share the token embedding: that can be most of a model."""
        check_nothing_added(self)
        subnet = self.checked(subnet)
        config = copy.deepcopy(self.config)
        self._resize_config(config, subnet)
        if len(getattr(config, CHANNELS_KEY, ())) > getattr(config, "hidden_size", 0):
            delattr(config, CHANNELS_KEY)
        with torch.device("meta"):
            model = self.unsharded_class()(config)
        model.to(self.dtype).to_empty(device=self.device)
        in_blocks = {parameter for block in model.blocks() for parameter in block.parameters()}
        in_blocks -= {stack.head_bias for stack in model.stacks}  # T5's lies in its first layer
        for name, target in model.named_buffers():
            target.copy_(self.get_buffer(name))
        for name, target in model.named_parameters():
            if target not in in_blocks:
                whole = self.get_parameter(name)
                is_shared = shares_embedding and whole is self.get_input_embeddings().weight
                if is_shared and target.shape == whole.shape:
                    target.data = whole.data
                else:
                    target.detach().copy_(whole.detach()[tuple(map(slice, target.shape))])
                target.requires_grad_(whole.requires_grad)
        for new, old in zip(model.blocks(), self.blocks(subnet), strict=True):
            new.copy_from(old)
        if stored := getattr(self, "generation_config", None):
            model.generation_config = copy.deepcopy(stored)
        model.source_files = self.source_files
        return model.train(self.training)

    def count_parameters(self, subnet: Architecture | None = None, embeddings: bool = True) -> int:
        costs = self._costs(self.checked(subnet), length=0)
        return costs.all_parameters if embeddings else costs.parameters

    def count_flops(
        self, subnet: Architecture | None = None, length: int = 30, output_layer: bool = False
    ) -> int:
        """Twice the multiply-adds of one sequence through every row of every layer."""
        if length < 1:
            raise InputError(f"length must be at least 1, not {length}")
        costs = self._costs(self.checked(subnet), length)
        return 2 * (costs.macs + costs.head_macs if output_layer else costs.macs)

    def count_targets(self, batch: Mapping[str, Tensor]) -> Tensor:
        """Counts the terms that each sequence adds to the mean loss."""
        return (inputs := batch[self.main_input_name]).new_ones(len(inputs), dtype=torch.int64)

    def collate_labels(self, examples: Sequence[Example], batch: Batch) -> Batch:
        """The labels that go with a batch of these examples, checked and as the loss takes them."""
        raise NotImplementedError

    def masking(self, tokenizer: Tokenizer | None, rate: float) -> Masking | None:
        return None

    @property
    def input_format(self) -> InputFormat:
        raise NotImplementedError

    def served_format(self, subnet: Architecture | None) -> InputFormat:
        """What the subnet's export reads."""
        return self.input_format

    def example_inputs(self, count: int, length: int, subnet: Architecture | None = None) -> Batch:
        """A random batch without padding, on the model's device."""
        batch = self.served_format(subnet).random_batch(count, length)
        return {name: values.to(self.device) for name, values in batch.items()}

    @property
    def class_names(self) -> list[str]:
        """The classes in the order of the outputs. It is empty for a head without classes."""
        return []

    def scored(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """The part of a batch's logits and labels that metrics are computed on."""
        return logits, labels

    def check_teacher(self, teacher: Self) -> None:
        """Refuses a teacher whose outputs cannot be compared with this model's."""
        for key in self._shared_with_teacher:
            theirs, ours = (getattr(model.config, key, None) for model in (teacher, self))
            if theirs != ours:
                raise InputError(f"the teacher's {key} is {theirs}, but the model's is {ours}")

    def check_examples(self, examples: Sequence[Example], has_teacher: bool) -> None:
        """Refuses corpora that it cannot learn from, by an example of each."""

    def probe_loss(self, batch: Batch) -> Callable[[ModelOutput], Tensor]:
        """Gives the loss by whose gradient kernels are checked, also if the batch has none."""
        return loss_of

    def scoring_options(self, batch: Mapping[str, object]) -> dict[str, bool]:
        """The keywords for a batch whose logits are needed only if they are few."""
        only_loss = self.is_language_model and "labels" in batch
        plain = {"return_dict": True, "output_hidden_states": False}
        return plain | ({"output_logits": False} if only_loss else {})

    def checked(self, subnet: object) -> Architecture:
        shape = (self._default_subnet or self.full_subnet) if subnet is None else as_subnet(subnet)
        shape.check_fits(self.full_subnet)
        return shape

    def sizes_for(self, subnet: object) -> ModelSizes:
        """What the forward pass needs, in the model's present mode."""
        check_nothing_added(self)
        if getattr(self.config, "output_attentions", False):
            raise InputError("the config has output_attentions, but those weights are never formed")
        if isinstance(subnet, ModelSizes):
            return subnet
        return self.sizes_of(self.checked(subnet), with_dropout=self.training)

    def sizes_of(self, subnet: Architecture, with_dropout: bool) -> ModelSizes:
        raise NotImplementedError

    def _resize_config(self, config: Config, subnet: Architecture) -> None:
        raise NotImplementedError

    def _costs(self, subnet: Architecture, length: int) -> ModelCounts:
        raise NotImplementedError

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        getattr(module, "initialise", lambda: super(Supernet, self)._init_weights(module))()

    def _returned(self, out: Output, return_dict: bool | None) -> Output | tuple[Tensor, ...]:
        as_dict = self.config.return_dict if return_dict is None else return_dict
        return out if as_dict else out.to_tuple()


def loss_of(out: ModelOutput) -> Tensor:
    if "loss" not in out:
        raise InputError("the batch gives the model no loss; it needs labels")
    return out["loss"]
