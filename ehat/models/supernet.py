"""What every supernet does, whatever its family and task head."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel

from ..errors import InputError
from ..files import FORMAT_VERSION, PathLike, check_version, staged
from ..spaces import Subnet
from ..spaces.subnet import as_subnet
from .bert import BertBody
from .original import find_pickled_weights, read_pickled_checkpoint
from .packing import Read, Rows
from .roberta import RobertaBody
from .sizes import DropoutRates, Sizes, sizes_of
from .trace import Trace

BODIES = {"bert": BertBody, "roberta": RobertaBody, "xlm-roberta": RobertaBody}


class Supernet(PreTrainedModel):
    """A body, chosen by the config's model type, under a head that a subclass adds.

    Methods whose `subnet` is None use the one from `set_sample_config`, or else the full model.
    """

    _no_split_modules = ["BertLayer"]  # noqa: RUF012
    _supports_sdpa = True  # only so that a config which Hugging Face has marked is accepted

    label_names: tuple[str, ...] = ("labels",)
    predicts_tokens = False  # then there is a label per token, and the loss gives a perplexity

    def __init__(self, config: Any) -> None:
        if config.model_type not in BODIES:
            raise InputError(
                f"the model type is {config.model_type!r}, but eHAT knows {', '.join(BODIES)}"
            )
        check_version(getattr(config, "ehat_format_version", FORMAT_VERSION), "the model")
        config.ehat_format_version = FORMAT_VERSION
        super().__init__(config)
        body = BODIES[config.model_type](config)
        self.base_model_prefix = body.prefix
        self.add_module(body.prefix, body)
        self._default_subnet = body.full_subnet

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: PathLike, **kwargs: Any) -> Any:
        """Loads a Hugging Face checkpoint, with the keywords of `transformers`."""
        config = kwargs.pop("config", None)
        if file := find_pickled_weights(pretrained_model_name_or_path):
            weights, config, kwargs = read_pickled_checkpoint(file, config, kwargs)
            return super().from_pretrained(None, config=config, state_dict=weights, **kwargs)
        if not isinstance(config, PreTrainedConfig):
            hub = {key: kwargs[key] for key in _HUB_KEYWORDS if key in kwargs}
            config, kwargs = AutoConfig.from_pretrained(
                config or pretrained_model_name_or_path, return_unused_kwargs=True, **kwargs
            )
            kwargs |= hub
        return super().from_pretrained(pretrained_model_name_or_path, config=config, **kwargs)

    def save_pretrained(self, save_directory: PathLike, **kwargs: Any) -> None:
        """Saves in Hugging Face's format. An interrupted save leaves the old files whole."""
        if not kwargs.get("is_main_process", True):
            return
        with staged(save_directory) as draft:
            super().save_pretrained(draft, **kwargs)
            written = {file.name for file in draft.iterdir()}
        # Weights of an earlier save with other shards could be loaded instead of these.
        for pattern in (
            "model.safetensors",
            "model.safetensors.index.json",
            "model-*-of-*.safetensors",
        ):
            for file in Path(save_directory).glob(pattern):
                if file.name not in written and "variant" not in kwargs:
                    file.unlink()

    def get_input_embeddings(self) -> nn.Embedding:
        return self.body.embeddings.word_embeddings

    def set_input_embeddings(self, table: nn.Embedding) -> None:
        """Takes over the table's weight, as `resize_token_embeddings` needs."""
        own = self.body.embeddings.word_embeddings
        own.weight, own.num_embeddings = table.weight, table.num_embeddings

    @property
    def body(self) -> BertBody:
        return getattr(self, self.base_model_prefix)

    @property
    def full_subnet(self) -> Subnet:
        """The whole model, as a subnet."""
        return self.body.full_subnet

    @classmethod
    def plain_class(cls) -> "type[Supernet]":
        """FSDP gives a model a class of its own making. This is the one that it had before."""
        return next(kind for kind in cls.__mro__ if not kind.__name__.startswith("FSDP"))

    def set_sample_config(self, subnet: Any) -> None:
        """Sets the default subnet: a `Subnet`, the original scripts' config object, or None."""
        self._default_subnet = self.full_subnet if subnet is None else self._checked(subnet)

    def get_active_subnet(self, subnet: Subnet | None = None) -> Self:
        """A standalone model with a copy of only the subnet's weights, and unscaled dropout."""
        subnet = self._checked(subnet)
        config = copy.deepcopy(self.config)
        self.body.resize_config(config, subnet)
        with torch.device("meta"):
            model = type(self)(config)
        prefix = f"{self.base_model_prefix}.{self.body.layer_names}."
        kept = [shape.layer for shape in subnet.layer_shapes()]
        blocks = {}
        for name, empty in model.named_parameters():
            source = name
            if name.startswith(prefix):
                number, rest = name.removeprefix(prefix).split(".", 1)
                source = f"{prefix}{kept[int(number)]}.{rest}"
            parameter = self.get_parameter(source)
            empty.requires_grad_(parameter.requires_grad)
            block = parameter.detach()[tuple(map(slice, empty.shape))]
            blocks[name] = block.clone(memory_format=torch.contiguous_format)
        model.load_state_dict(blocks, assign=True)
        return model.train(self.training)

    def count_parameters(self, subnet: Subnet | None = None, embeddings: bool = True) -> int:
        subnet = self._checked(subnet)
        return self.body.count_parameters(subnet, embeddings) + self._head_parameters(subnet)

    def count_flops(
        self, subnet: Subnet | None = None, length: int = 30, output_layer: bool = False
    ) -> int:
        """Twice the multiply-adds of one sequence through every row of every layer."""
        subnet = self._checked(subnet)
        if length < 1:
            raise InputError(f"length must be at least 1, not {length}")
        head = self._head_macs(subnet, length) if output_layer else 0
        return 2 * (self.body.count_macs(subnet, length) + head)

    def count_targets(self, batch: Mapping[str, Tensor]) -> Tensor:
        """For each sequence, how many terms it adds to the mean loss."""
        return torch.ones_like(batch["input_ids"][:, 0])

    def checked_labels(self, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """A collated batch's labels, which arrive as float64, in the dtype that the loss takes."""
        raise NotImplementedError

    def _head_parameters(self, subnet: Subnet) -> int:
        raise NotImplementedError

    def _head_macs(self, subnet: Subnet, length: int) -> int:
        raise NotImplementedError

    def _checked(self, subnet: Any) -> Subnet:
        subnet = self._default_subnet if subnet is None else as_subnet(subnet)
        subnet.check_fits(self.full_subnet)
        return subnet

    def sizes_for(self, subnet: Subnet | Sizes | None) -> Sizes:
        """What the forward pass needs, in the model's present mode."""
        if isinstance(subnet, Sizes):
            return subnet
        rates = self.body.dropout_rates() if self.training else DropoutRates()
        return sizes_of(self._checked(subnet), self.full_subnet, rates)

    def _encode(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None,
        token_type_ids: Tensor | None,
        sizes: Sizes,
        read: Read,
        trace: Trace | None,
    ) -> Rows:
        if input_ids.dim() != 2:
            raise InputError(f"input_ids must be [batch, length], not {list(input_ids.shape)}")
        mask = beside(input_ids, "attention_mask", attention_mask, 1)
        types = beside(input_ids, "token_type_ids", token_type_ids, 0)
        return self.body(input_ids, mask, types, sizes, read, trace)

    def _returned(self, out: Any, return_dict: bool | None) -> Any:
        as_dict = self.config.return_dict if return_dict is None else return_dict
        return out if as_dict else out.to_tuple()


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


_HUB_KEYWORDS = (
    "cache_dir",
    "force_download",
    "local_files_only",
    "revision",
    "subfolder",
    "token",
)
