"""What every supernet does, whatever its family and task head."""

import copy
from typing import Any, Self

import torch
from transformers import AutoConfig, PreTrainedModel

from ..errors import InputError
from ..files import FORMAT_VERSION, PathLike, check_version, staged
from ..spaces import Subnet
from ..spaces.subnet import as_subnet
from .bert import BertBody
from .sizes import DropoutRates, Sizes, sizes_of

BODIES = {"bert": BertBody}


class Supernet(PreTrainedModel):
    """A body, chosen by the config's model type, under a head that a subclass adds.

    Methods whose `subnet` is None use the one from `set_sample_config`, or else the full model.
    """

    _no_split_modules = ["BertLayer"]  # noqa: RUF012
    _supports_sdpa = (
        True  # accept a config that a Hugging Face model has marked so; it has no effect
    )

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
    def from_pretrained(cls, name_or_path: PathLike, **kwargs: Any) -> Any:
        """Loads a Hugging Face checkpoint, with the keywords of `transformers`."""
        if kwargs.get("config") is None:
            kwargs.pop("config", None)
            hub = {key: kwargs[key] for key in _HUB_KEYWORDS if key in kwargs}
            config, kwargs = AutoConfig.from_pretrained(
                name_or_path, return_unused_kwargs=True, **kwargs
            )
            kwargs |= {"config": config, **hub}
        return super().from_pretrained(name_or_path, **kwargs)

    def save_pretrained(self, save_directory: PathLike, **kwargs: Any) -> None:
        """Saves in Hugging Face's format. An interrupted save leaves the old files whole."""
        if kwargs.get("is_main_process", True):
            with staged(save_directory) as draft:
                super().save_pretrained(draft, **kwargs)

    @property
    def body(self) -> BertBody:
        return getattr(self, self.base_model_prefix)

    @property
    def full_subnet(self) -> Subnet:
        """The whole model, as a subnet."""
        return self.body.full_subnet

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
            block = self.get_parameter(source).detach()[tuple(map(slice, empty.shape))]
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
        head = self._head_macs(subnet, length) if output_layer else 0
        return 2 * (self.body.count_macs(subnet, length) + head)

    def _head_parameters(self, subnet: Subnet) -> int:
        raise NotImplementedError

    def _head_macs(self, subnet: Subnet, length: int) -> int:
        raise NotImplementedError

    def _checked(self, subnet: Any) -> Subnet:
        subnet = self._default_subnet if subnet is None else as_subnet(subnet)
        subnet.check_fits(self.full_subnet)
        return subnet

    def _sizes(self, subnet: Subnet | Sizes | None) -> Sizes:
        """What the forward pass needs, in the model's present mode."""
        if isinstance(subnet, Sizes):
            return subnet
        rates = self.body.dropout_rates() if self.training else DropoutRates()
        return sizes_of(self._checked(subnet), self.full_subnet, rates)


_HUB_KEYWORDS = (
    "cache_dir",
    "force_download",
    "local_files_only",
    "revision",
    "subfolder",
    "token",
)
