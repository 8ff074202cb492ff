"""Reads and writes a sentence-transformers folder: all in it beside the transformer."""

import json
import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

import torch
from torch import Tensor, nn

from ...errors import InputError
from ...limits import MAX_POSITIONS, MAX_WIDTH
from ...storage.files import PathLike
from ...storage.model_files import (
    EMBEDDER_KEY,
    LIMITS_FILE,
    LIMITS_FILES,
    MODULES_FILE,
    PROMPTS_FILE,
    SETFIT_FILES,
    WEIGHTS_FILE,
)
from ...types import Record, RecordLike
from ..checkpoints.export_spec import save_weights
from ..checkpoints.hub import stored_file, stored_json, stored_tensors
from .pooling import ACTIVATIONS, MODES, SIMILARITIES, Dense, Step

_VECTOR = (None, "sentence_embedding")
# The values that change nothing. Any other key's must be empty.
_PLAIN: dict[str, Sequence[object]] = {
    "module_output_name": _VECTOR,
    "module_input_name": _VECTOR,
    "unpad_inputs": [True, False, None],
}
_TASK = {"transformer_task": "feature-extraction", "module_output_name": "token_embeddings"}
# Of the Transformer module. They change only the inputs, which the library then prepares.
_INPUT_KEYS = ["processing_kwargs", "processor_kwargs", "tokenizer_args"]
_INPUT_KEYS += ["query_length", "document_length"]
_SHARED_KEYS = "__version__", "model_type", "prompts", "default_prompt_name"
_POOLING_KEYS = "word_embedding_dimension", "embedding_dimension", "pooling_mode", "include_prompt"


@dataclass
class EmbedderConfig:
    """What a config keeps of that folder. A step is a Dense's settings, or None to normalise."""

    pooling: list[str] = field(default_factory=lambda: ["mean"])
    steps: list[Record | None] = field(default_factory=list)
    pooled_size: int = 0  # for each way of pooling; the source's hidden size
    truncate_dim: int | None = None
    similarity: str = "cosine"
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt_name: str | None = None
    max_seq_length: int | None = None
    do_lower_case: bool = False
    input_settings: Record = field(default_factory=dict)


def module_list(name: PathLike, hub: RecordLike) -> list[tuple[str, str]]:
    """Each module's kind and folder. It is empty for a plain checkpoint."""
    modules = []
    for entry in stored_json(name, MODULES_FILE, hub, list):
        stated = entry if isinstance(entry, dict) else {}
        kind, path = stated.get("type"), stated.get("path")
        if not isinstance(kind, str) or not isinstance(path, str):
            raise InputError(f"each module in the {MODULES_FILE} of {name} needs a type and a path")
        if path.startswith("/") or ".." in PurePosixPath(path).parts:
            raise InputError(f"the module {kind} of {name} lies outside its folder, at {path}")
        is_stock = kind.startswith("sentence_transformers.")
        modules.append((kind.rpartition(".")[2] if is_stock else kind, path))
    return modules


def files_of_modules(name: PathLike, hub: RecordLike) -> list[str]:
    inner = "config.json", WEIGHTS_FILE, "pytorch_model.bin"
    folders = [path for _, path in module_list(name, hub) if path]
    files = [posixpath.join(folder, file) for folder in folders for file in inner]
    return [MODULES_FILE, *LIMITS_FILES, PROMPTS_FILE, *SETFIT_FILES, *files]


def modalities(output: str, uses_template: bool) -> Record:
    kinds = ("text", "message") if uses_template else ("text",)
    return {kind: {"method": "forward", "method_output_name": output} for kind in kinds}


def input_settings(limits: RecordLike, name: PathLike, output: str, task: RecordLike) -> Record:
    """The settings of a Transformer module by which the library does more than tokenise."""
    what, kinds = f"the {LIMITS_FILE} of {name}", limits.get("modality_config") or {}
    others = {key: value for key, value in limits.items() if value != task.get(key)}
    _check_plain(others, what, "max_seq_length", "do_lower_case", "modality_config", *_INPUT_KEYS)
    _size(limits, "max_seq_length", MAX_POSITIONS, name)
    allowed = modalities(output, uses_template=True)
    is_supported = isinstance(kinds, dict) and all(
        isinstance(x, dict) and {key: x[key] for key in x.keys() - {"format"}} == allowed.get(kind)
        for kind, x in kinds.items()
    )
    if not is_supported:
        raise InputError(f"{what} has modality_config: {kinds!r}, which eHAT does not support")
    settings = {key: limits[key] for key in _INPUT_KEYS if limits.get(key)}
    return settings | ({"modality_config": kinds, **task} if "message" in kinds else {})


def shared_settings(name: PathLike, hub: RecordLike, *followed: str) -> Record:
    shared, what = stored_json(name, PROMPTS_FILE, hub), f"the {PROMPTS_FILE} of {name}"
    if (kind := shared.get("model_type")) not in (None, "SentenceTransformer", "CrossEncoder"):
        raise InputError(f"{what} has the model_type {kind}, which eHAT does not support")
    _check_plain(shared, what, *_SHARED_KEYS, *followed)
    return shared


def read_embedder(name: PathLike, hub: RecordLike) -> EmbedderConfig:
    """Reads an embedder's modules. As in sentence-transformers, a plain checkpoint takes the mean
    of its tokens, and reads a text through any chat template."""
    if not (modules := module_list(name, hub)):
        stated = stored_json(name, "tokenizer_config.json", hub).get("chat_template")
        if not stated and not stored_file(name, "chat_template.jinja", hub):
            return EmbedderConfig()
        kinds = modalities("last_hidden_state", uses_template=True)
        return EmbedderConfig(input_settings={"modality_config": kinds, **_TASK})
    for place, (kind, path) in enumerate(modules):
        allowed = [["Transformer"], ["Pooling"], ["Dense", "Normalize"]][min(place, 2)]
        if kind not in allowed or (place == 0 and path):
            raise InputError(
                f"{name} has the sentence-transformers module {kind} at {path or 'its root'}, but "
                f"eHAT takes a Transformer at the root, a Pooling, and then Dense and Normalize"
            )
    if len(modules) < 2:
        raise InputError(f"{name} has no Pooling module, so it gives no embedding")
    limits: Record = next(filter(None, (stored_json(name, x, hub) for x in LIMITS_FILES)), {})
    shared = shared_settings(name, hub, "truncate_dim", "similarity_fn_name")
    pooling, *later = (stored_json(name, f"{path}/config.json", hub) for _, path in modules[1:])
    embedder = EmbedderConfig(
        pooling=_modes(pooling, name),
        steps=[_step(kind, x, name) for (kind, _), x in zip(modules[2:], later, strict=True)],
        truncate_dim=_size(shared, "truncate_dim", MAX_WIDTH, name),
        similarity=str(shared.get("similarity_fn_name") or "cosine").removesuffix("_product"),
        prompts={key: text or "" for key, text in (shared.get("prompts") or {}).items()},
        default_prompt_name=shared.get("default_prompt_name"),
        max_seq_length=_size(limits, "max_seq_length", MAX_POSITIONS, name),
        do_lower_case=bool(limits.get("do_lower_case")),
        input_settings=input_settings(limits, name, output="last_hidden_state", task=_TASK),
    )
    if embedder.similarity not in SIMILARITIES:
        raise InputError(
            f"{name} has the similarity_fn_name {embedder.similarity}, which eHAT lacks"
        )
    return embedder


def read_steps(name: PathLike, hub: RecordLike) -> list[Step]:
    steps: list[Step] = []
    modules = module_list(name, hub)[2:]
    for (_, path), step in zip(modules, read_embedder(name, hub).steps, strict=True):
        if step is None:
            steps.append(None)
            continue
        shapes = {"linear.weight": [step["out_features"], step["in_features"]]}
        shapes |= {"linear.bias": [step["out_features"]]} if step["bias"] else {}
        stored = stored_tensors(name, shapes, hub, inside=path)
        if {key: [*x.shape] for key, x in stored.items()} != shapes:
            module = f"the module {path} of {name}"
            raise InputError(f"{module} lacks the weights that its config states")
        steps.append(Dense(stored["linear.weight"], stored.get("linear.bias"), step["activation"]))
    return steps


def _check_plain(settings: RecordLike, what: str, *followed: str) -> None:
    for key, value in settings.items():
        if key not in followed and (value not in _PLAIN[key] if key in _PLAIN else value):
            raise InputError(f"{what} has {key}: {value!r}, which eHAT does not support")


def _size(settings: RecordLike, key: str, most: int, name: PathLike) -> int | None:
    value = settings.get(key)
    if value is not None and not (type(value) is int and 1 <= value <= most):
        raise InputError(f"{name} has the {key} {value!r}, but eHAT takes 1 to {most:,}")
    return value


def _modes(settings: RecordLike, name: PathLike) -> list[str]:
    if not settings:
        raise InputError(f"{name} lacks the config.json of its Pooling module")
    _check_plain(settings, f"the Pooling module of {name}", *_POOLING_KEYS, *MODES)
    switched_on = [mode for key, mode in MODES.items() if settings.get(key)]
    named = settings.get("pooling_mode") or switched_on
    modes = named if isinstance(named, list) else [named]
    if not modes or any(mode not in MODES.values() for mode in modes):
        raise InputError(f"{name} pools by {named}, but eHAT has {', '.join(MODES.values())}")
    if not settings.get("include_prompt", True):
        raise InputError(f"{name} pools with include_prompt off, which eHAT does not support")
    return modes


def _step(kind: str, settings: RecordLike, name: PathLike) -> Record | None:
    sizes = "in_features", "out_features"
    _check_plain(settings, f"a {kind} module of {name}", *sizes, "bias", "activation_function")
    if kind == "Normalize":
        return None
    activation = str(settings.get("activation_function", "torch.nn.Tanh"))
    home, _, short = activation.rpartition(".")
    if not home.startswith("torch.nn") or short not in ACTIVATIONS:
        raise InputError(f"a Dense module of {name} ends in {activation}, which eHAT lacks")
    stated = {key: _size({key: 0, **settings}, key, MAX_WIDTH, name) for key in sizes}
    return stated | {"bias": bool(settings.get("bias", True)), "activation": short}


def steps_of(embedder: EmbedderConfig, weights: Mapping[str, Tensor]) -> list[Step]:
    """The steps of a supernet's head. Its projection is one, unless it changes nothing."""
    weight, bias = weights["projection.weight"], weights["projection.bias"]
    is_idle = torch.equal(weight, torch.eye(len(weight)).to(weight)) and not bias.any()
    count, steps = len(embedder.pooling), list[Step]()
    if not is_idle:
        steps.append(Dense(torch.block_diag(*[weight] * count), bias.repeat(count)))
    for number, step in enumerate(embedder.steps):
        matrix, shift = (weights.get(f"dense.{number}.{part}") for part in ("weight", "bias"))
        if step is None or matrix is None:
            steps.append(None)
        else:
            steps.append(Dense(matrix, shift, step["activation"]))
    return steps


def add_modules(folder: Path) -> None:
    """Adds the modules' files to the embedder's supernet that eHAT has saved there."""
    embedder = EmbedderConfig(**stored_json(folder, "config.json", hub={})[EMBEDDER_KEY])
    dense = [f"dense.{number}" for number, step in enumerate(embedder.steps) if step]
    keys = [f"{path}.{part}" for path in ("projection", *dense) for part in ("weight", "bias")]
    write_modules(folder, embedder, stored_tensors(folder, keys, hub={}))


def write_modules(folder: Path, embedder: EmbedderConfig, weights: Mapping[str, Tensor]) -> None:
    """Writes the modules under the library's older names, which its newer releases read too."""
    pooling: Record = {"word_embedding_dimension": weights["projection.weight"].size(1)}
    if embedder.pooling == [mode for mode in MODES.values() if mode in embedder.pooling]:
        pooling |= {key: mode in embedder.pooling for key, mode in MODES.items()}
    else:
        pooling |= {"pooling_mode": embedder.pooling}
    files: dict[str, object] = {"1_Pooling/config.json": pooling}
    paths = {"": "Transformer", "1_Pooling": "Pooling"}
    for number, step in enumerate(steps_of(embedder, weights), 2):
        kind = "Normalize" if step is None else "Dense"
        paths[path := f"{number}_{kind}"] = kind
        if step is not None:
            files[f"{path}/config.json"] = _saved_dense(step, folder / path)
    files[MODULES_FILE] = [
        {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for n, (path, kind) in enumerate(paths.items())
    ]
    limit = {"max_seq_length": embedder.max_seq_length} if embedder.max_seq_length else {}
    files[LIMITS_FILE] = limit | {"do_lower_case": embedder.do_lower_case} | embedder.input_settings
    files[PROMPTS_FILE] = {
        "prompts": embedder.prompts,
        "default_prompt_name": embedder.default_prompt_name,
        "similarity_fn_name": embedder.similarity,
        **({"truncate_dim": embedder.truncate_dim} if embedder.truncate_dim else {}),
    }
    for file, content in files.items():
        (folder / file).parent.mkdir(exist_ok=True)
        (folder / file).write_text(json.dumps(content, indent=2), encoding="utf-8")


def _saved_dense(step: Dense, folder: Path) -> Record:
    folder.mkdir(exist_ok=True)
    tensors = {"linear.weight": step.weight}
    tensors |= {} if step.bias is None else {"linear.bias": step.bias}
    save_weights(tensors, folder, like=folder.parent / "config.json")
    return {
        "in_features": step.weight.size(1),
        "out_features": len(step.weight),
        "bias": step.bias is not None,
        "activation_function": f"{getattr(nn, step.activation).__module__}.{step.activation}",
    }
