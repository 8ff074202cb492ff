"""The class that holds an extracted subnet without eHAT: a stock one, or a modelling file's."""

import copy
import pprint
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import torch
import transformers
from safetensors.torch import save_file
from transformers import GenerationConfig, PreTrainedModel

from ...process import quiet_transformers
from ...remote_code import modeling_lean, modeling_subnet
from ...storage.model_files import WEIGHTS_FILE
from ...types import Batch, Config
from .config_file import CONFIG_FILE, save_config

LEAN_KEY = "ehat_lean"  # in a config: whether its exports have lean layers


class ExportSpec(NamedTuple):
    """A class of transformers with its config, and the files that go beside the weights."""

    kind: type[PreTrainedModel]
    config: Config
    files: dict[str, str]  # the modelling file, if one is needed
    generation_config: GenerationConfig | None = None
    source_files: Mapping[str, bytes] = {}

    def save(self, folder: Path) -> None:
        """Saves all but the weights."""
        for name, content in self.source_files.items():
            (folder / name).write_bytes(content)
        save_config(self.config, folder, self.source_files.get(CONFIG_FILE))
        for name, code in self.files.items():
            (folder / name).write_text(code, encoding="utf-8")
        if self.generation_config is not None:  # its own saving refuses settings that loading takes
            self.generation_config.to_json_file(folder / "generation_config.json")

    def save_with(self, weights: Batch, folder: Path, dtype: torch.dtype | None) -> None:
        if dtype is not None:
            self.config.dtype, weights = dtype, {key: x.to(dtype) for key, x in weights.items()}
        self.save(folder)
        save_weights(weights, folder, like=folder / CONFIG_FILE)

    def instantiate(
        self, subnet_model: PreTrainedModel, only: Batch | None = None
    ) -> PreTrainedModel:
        weights = dict(only or subnet_model.state_dict())
        config = copy.deepcopy(self.config)
        with quiet_transformers():  # which warns of every Flan-T5's own output layer
            model = self.kind.from_pretrained(None, config=config, state_dict=weights)
        return model.to(subnet_model.device, subnet_model.dtype)


def save_weights(weights: Batch, folder: Path, like: Path) -> None:
    """Saves them with the mode of the file `like`, since safetensors makes its files private."""
    save_file(weights, folder / WEIGHTS_FILE, metadata={"format": "pt"})
    shutil.copymode(like, folder / WEIGHTS_FILE)


def loader_of(head: str) -> str:
    return f"AutoModelFor{head}" if head else "AutoModel"


def is_lean(config: Config) -> bool:
    return bool(getattr(config, LEAN_KEY, False))


def can_be_lean(config: Config) -> bool:
    return config.model_type in modeling_lean.MODEL_TYPES


def set_lean(config: Config, lean: bool) -> None:
    if lean:
        setattr(config, LEAN_KEY, True)
    else:
        config.__dict__.pop(LEAN_KEY, None)


def export_config(model: PreTrainedModel) -> Config:
    config = copy.deepcopy(model.config)
    for key in "auto_map", "custom_pipelines":
        config.__dict__.pop(key, None)
    config.chunk_size_feed_forward = 0  # it only saves memory, and fails on other lengths
    config._attn_implementation = None  # each plain class picks its own
    config.dtype = model.dtype
    return config


def stock_spec(config: Config, layout: object, head: str, mixins: Sequence[type]) -> ExportSpec:
    """transformers' class for the head, behind the `mixins` and whatever the shape needs, which
    finds the layers' parts by the `layout`."""
    table = re.sub("(?<=[a-z])(?=[A-Z])", "_", head).upper()
    table = table.replace("SEQ2SEQ_LM", "SEQ_TO_SEQ_CAUSAL_LM")
    mapping = getattr(transformers, f"MODEL_FOR_{table}_MAPPING" if head else "MODEL_MAPPING")
    stock = mapping[type(config)]
    if is_lean(config):
        mixins = [*mixins, modeling_lean.Lean]
    if hasattr(config, "ehat_shape"):
        has_two_stacks = config.is_encoder_decoder
        mixins = [
            *mixins,
            modeling_subnet.TwoStacks if has_two_stacks else modeling_subnet.Reshaped,
        ]
    config.architectures = [name := stock.__name__]
    if not mixins:
        return ExportSpec(stock, config, files={})
    # It keeps the stock name, by which pipelines know what it can do.
    kind = type(name, (*mixins, stock), {"__module__": modeling_subnet.__name__, "layout": layout})
    bases, config.auto_map = ", ".join(mixin.__name__ for mixin in mixins), {}
    definition = f"\n\nclass {name}({bases}, transformers.{name}):\n    layout = "
    definition += pprint.pformat(layout, sort_dicts=False).replace("\n", "\n" + " " * 13) + "\n"
    if not is_lean(config):
        return remote_code_spec(kind, config, head, modeling_subnet, definition)
    definition = f"\n\nfrom .modeling_lean import Lean\n{definition}"
    spec = remote_code_spec(kind, config, head, modeling_subnet, definition)
    return spec._replace(files=spec.files | _file_of(modeling_lean))


def remote_code_spec(
    kind: type[PreTrainedModel], config: Config, head: str, module: ModuleType, definition: str = ""
) -> ExportSpec:
    config.architectures = [kind.__name__]
    config.auto_map[loader_of(head)] = f"{module.__name__.rpartition('.')[2]}.{kind.__name__}"
    return ExportSpec(kind, config, _file_of(module, definition))


def _file_of(module: ModuleType, definition: str = "") -> dict[str, str]:
    file = Path(str(module.__file__))
    return {file.name: file.read_text("utf-8") + definition}
