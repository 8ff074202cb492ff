"""What every supernet does, whatever its family and task head."""

import copy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from ..compat.original_bert import find_pickled_weights, read_pickled_checkpoint
from ..errors import InputError
from ..files import FORMAT_VERSION, PathLike, check_version
from ..folders import finish_writing, staged
from ..spaces import Architecture, SearchSpace, Space
from ..spaces.subnet import as_subnet
from .additions import check_nothing_added
from .configs import check_sizes, hub_keywords, read_config
from .layer import Block
from .model_files import DESCRIPTION_FILES
from .parts import owner
from .sizes import Sizes, TranslationSizes
from .stored_weights import check_is_no_adapter, check_tied, stored_tensors


class Supernet(PreTrainedModel):
    """A `subnet` of None is the one from `set_sample_config`, or else the full model."""

    _no_split_modules = ["BertLayer", "Gpt2Layer", "NeoLayer", "HatLayer"]  # noqa: RUF012
    _supports_sdpa = True  # only so that a config which Hugging Face has marked is accepted
    supports_gradient_checkpointing = True

    label_names: tuple[str, ...] = ("labels",)
    # Where there is a label for each token: whether it is that token, the next one or a target's.
    token_labels: Literal["masked", "next", "target"] | None = None
    token_types = 0  # none are passed to a model that has no table of them

    def __init__(self, config: Any) -> None:
        check_version(getattr(config, "ehat_format_version", FORMAT_VERSION), "the model")
        check_sizes(vars(config))
        config.ehat_format_version = FORMAT_VERSION
        super().__init__(config)
        self._default_subnet: Architecture | None = None

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: PathLike, **kwargs: Any) -> Any:
        """Loads a Hugging Face checkpoint, with the keywords of `transformers`."""
        name, config = pretrained_model_name_or_path, kwargs.pop("config", None)
        finish_writing(name)
        check_is_no_adapter(name)
        hub, weights = hub_keywords(kwargs), None
        if file := find_pickled_weights(name):
            weights, config, kwargs = read_pickled_checkpoint(file, config, kwargs)
            loaded = super().from_pretrained(None, config=config, state_dict=weights, **kwargs)
        else:
            if not isinstance(config, PreTrainedConfig):
                config, kwargs = read_config(config or name, return_unused_kwargs=True, **kwargs)
            loaded = super().from_pretrained(name, config=config, **kwargs | hub)
        model = loaded[0] if isinstance(loaded, tuple) else loaded
        if tied := model.tied_outputs():
            check_tied(weights or stored_tensors(name, tied, hub), tied, name)
        model._read_defaults(file.parent if file else name, hub)
        return loaded

    def tied_outputs(self) -> dict[str, Tensor]:
        """The output layer's tensors, under the names that transformers may store them by."""
        return {}

    def _read_defaults(self, name: PathLike, hub: Mapping[str, Any]) -> None:
        """Reads what else the checkpoint says of how to run the model."""

    def save_pretrained(self, save_directory: PathLike, **kwargs: Any) -> None:
        """Saves in Hugging Face's format. The folder never holds parts of two saves."""
        if not kwargs.get("is_main_process", True):
            return
        # Weights of an earlier save with other shards could be loaded instead of these.
        stem = "model" + (f".{kwargs['variant']}" if kwargs.get("variant") else "")
        index = f"model.safetensors.index{stem.removeprefix('model')}.json"
        patterns = f"{stem}.safetensors", f"{stem}-*-of-*.safetensors", index, *DESCRIPTION_FILES

        def earlier_save(folder: Path) -> list[str]:
            return [file.name for pattern in patterns for file in folder.glob(pattern)]

        with staged(save_directory, earlier_save) as draft:
            super().save_pretrained(draft, **kwargs)
            self.save_description(draft, self.dtype)

    def save_description(self, folder: Path, dtype: torch.dtype) -> None:
        """All but the weights: the configs, and any code that transformers needs to load them."""
        from .plain import plain_twin

        twin = plain_twin(self)
        twin.config.architectures, twin.config.dtype = [self.plain_class().__name__], dtype
        twin.save(folder)

    def _set_gradient_checkpointing(self, *args: Any, **options: Any) -> None:
        """Every version of transformers comes here, whatever it calls its public method."""
        keywords = getattr(options.get("gradient_checkpointing_func"), "keywords", {})
        if keywords.get("use_reentrant"):  # it would miss the tensors inside a layer's tuples
            raise InputError("eHAT's activation checkpointing needs use_reentrant=False")
        super()._set_gradient_checkpointing(*args, **options)

    @classmethod
    def plain_class(cls) -> "type[Supernet]":
        """FSDP gives a model a class of its own making. This is the one that it had before."""
        return next(kind for kind in cls.__mro__ if not kind.__name__.startswith("FSDP"))

    @property
    def full_subnet(self) -> Any:
        """The whole model, as a subnet."""
        raise NotImplementedError

    @property
    def max_length(self) -> int:
        raise NotImplementedError

    def blocks(self, subnet: Any = None) -> Sequence[Block]:
        """The layers that a subnet uses, or all."""
        raise NotImplementedError

    def load_space(self, name_or_path: PathLike = "default") -> Space:
        return SearchSpace.load(name_or_path, self.full_subnet)

    def set_sample_config(self, subnet: Any) -> None:
        """Sets the default subnet: a subnet, the original scripts' config object, or None."""
        self._default_subnet = None if subnet is None else self.checked(subnet)

    def get_active_subnet(self, subnet: Architecture | None = None) -> Self:
        """A standalone model with a copy of only the subnet's weights, and unscaled dropout."""
        check_nothing_added(self)
        subnet = self.checked(subnet)
        config = copy.deepcopy(self.config)
        self._resize_config(config, subnet)
        with torch.device("meta"):
            model = self.plain_class()(config)
        model.to(self.dtype).to_empty(device=self.device)
        in_blocks = {parameter for block in model.blocks() for parameter in block.parameters()}
        pairs: list[tuple[Tensor, Tensor]] = [
            (parameter, self.get_parameter(name))
            for name, parameter in model.named_parameters()
            if parameter not in in_blocks
        ]
        for new, old in zip(model.blocks(), self.blocks(subnet), strict=True):
            for own, source in zip(new.sublayers(), old.sublayers(), strict=True):
                pairs += zip(own.tensors(), source.tensors(), strict=True)
        for target, whole in pairs:
            target.detach().copy_(whole.detach()[tuple(map(slice, target.shape))])
            owner(target).requires_grad_(owner(whole).requires_grad)
        if stored := getattr(self, "generation_config", None):
            model.generation_config = copy.deepcopy(stored)
        return model.train(self.training)

    def count_parameters(self, subnet: Architecture | None = None, embeddings: bool = True) -> int:
        return self._count_parameters(self.checked(subnet), embeddings)

    def count_flops(
        self, subnet: Architecture | None = None, length: int = 30, output_layer: bool = False
    ) -> int:
        """Twice the multiply-adds of one sequence through every row of every layer."""
        if length < 1:
            raise InputError(f"length must be at least 1, not {length}")
        return 2 * self._count_macs(self.checked(subnet), length, output_layer)

    def count_targets(self, batch: Mapping[str, Tensor]) -> Tensor:
        """For each sequence, how many terms it adds to the mean loss."""
        return torch.ones_like(batch["input_ids"][:, 0])

    def checked_labels(self, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """A collated batch's labels, which arrive as float64, in the dtype that the loss takes."""
        raise NotImplementedError

    def scoring_options(self, batch: Mapping[str, Any]) -> dict[str, bool]:
        """The keywords for a batch whose logits are needed only if they are few."""
        only_loss = self.token_labels and "labels" in batch
        plain = {"return_dict": True, "output_hidden_states": False}
        return plain | ({"output_logits": False} if only_loss else {})

    def checked(self, subnet: Any) -> Any:
        subnet = (self._default_subnet or self.full_subnet) if subnet is None else as_subnet(subnet)
        subnet.check_fits(self.full_subnet)
        return subnet

    def sizes_for(self, subnet: Any) -> Any:
        """What the forward pass needs, in the model's present mode."""
        check_nothing_added(self)
        if getattr(self.config, "output_attentions", False):
            raise InputError("the config has output_attentions, but those weights are never formed")
        if isinstance(subnet, Sizes | TranslationSizes):
            return subnet
        return self.sizes_of(self.checked(subnet), self.training)

    def sizes_of(self, subnet: Any, with_dropout: bool) -> Any:
        raise NotImplementedError

    def _resize_config(self, config: Any, subnet: Any) -> None:
        raise NotImplementedError

    def _count_parameters(self, subnet: Any, embeddings: bool) -> int:
        raise NotImplementedError

    def _count_macs(self, subnet: Any, length: int, output_layer: bool) -> int:
        raise NotImplementedError

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        getattr(module, "initialise", lambda: super(Supernet, self)._init_weights(module))()

    def _wants_states(self, asked: bool | None) -> bool:
        return bool(self.config.output_hidden_states if asked is None else asked)

    def _returned(self, out: Any, return_dict: bool | None) -> Any:
        as_dict = self.config.return_dict if return_dict is None else return_dict
        return out if as_dict else out.to_tuple()


def check_matrix(name: str, ids: Tensor) -> None:
    if ids.dim() != 2:
        raise InputError(f"{name} must be [batch, length], not {list(ids.shape)}")


def beside(input_ids: Tensor, name: str, given: Tensor | None, default: int) -> Tensor:
    """A tensor with an entry for each token."""
    if given is None:
        return torch.full_like(input_ids, default)
    if given.shape != input_ids.shape or given.device != input_ids.device:
        raise InputError(
            f"{name} is {list(given.shape)} on {given.device}, but input_ids is "
            f"{list(input_ids.shape)} on {input_ids.device}"
        )
    return given
