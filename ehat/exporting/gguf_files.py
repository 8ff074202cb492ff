"""Writes a Llama-style model as a GGUF file, which llama.cpp runs."""

from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor
from transformers import GenerationConfig

from ..errors import InputError
from ..models.backbones.base import layer_dims
from ..models.decoding.defaults import with_defaults
from ..models.family import ACTIVATIONS
from ..models.heads.causal_lm import SupernetForCausalLM, as_causal_lm
from ..models.layers.rotary import Rotary, frequencies
from ..models.supernet import Supernet
from ..models.windows import global_period
from ..spaces import Subnet
from ..types import Tokenizer

if TYPE_CHECKING:
    from gguf import GGUFWriter

GGUF_FILE, GGUF_TYPES = "model.gguf", ("f16", "q8_0", "q4_0")
_BLOCK = 32
# Of a generation config: what the file holds, and the lengths, which llama.cpp's caller sets.
_STATABLE = {
    *("do_sample", "temperature", "top_k", "top_p", "repetition_penalty"),
    *("eos_token_id", "pad_token_id", "max_length", "max_new_tokens"),
}
_TABLES = "token_embd.weight", "output.weight"


def check_writable(supernet: Supernet, subnet: Subnet, tokenizer: Tokenizer, kind: str) -> None:
    """Refuses what llama.cpp could not run, before any work is done."""
    model = _with_architecture(supernet)
    if not find_spec("gguf"):
        raise InputError("GGUF needs: pip install gguf")
    if kind not in GGUF_TYPES:
        raise InputError(f"gguf must be one of {', '.join(GGUF_TYPES)}, not {kind!r}")
    dims, *others = set(layer_dims(subnet))
    if others:
        raise InputError("llama.cpp needs all layers alike: export a subnet of the space stock")
    key, is_gemma = model.family.activation, model.family.gguf_architecture == "gemma3"
    wanted, name = ("gelu_tanh", "GELU") if is_gemma else ("silu", "SiLU")
    if ACTIVATIONS[act := getattr(model.config, key)] != wanted:
        raise InputError(f"llama.cpp runs such a model with {name}, but its {key} is {act}")
    layers = [shape.layer for shape in subnet.layer_shapes()]
    if is_gemma and not global_period(model.config, layers, first=False):
        raise InputError(
            "llama.cpp needs a Gemma's global layers at even steps, as in the space stock"
        )
    if model.family.heads_must_fill_width and dims.attention != dims.hidden:
        raise InputError(
            f"llama.cpp needs a {model.config.model_type}'s heads to fill its width, as in the "
            f"space stock"
        )
    has_band = any(rotary.band for rotary in model.backbone.rotaries)
    if has_band and model.family.gguf_architecture != "llama":
        raise InputError(f"llama.cpp has no llama3 scaling for a {model.config.model_type}")
    if kind != "f16" and (odd := [n for n in dims[:3] if n % _BLOCK]):
        raise InputError(f"{kind} needs widths that {_BLOCK} divides, unlike {odd[0]}; choose f16")
    _writer_of(model, tokenizer, path=None)


def write_gguf(supernet: Supernet, tokenizer: Tokenizer, kind: str, folder: Path) -> None:
    import gguf

    writer = _writer_of(model := _with_architecture(supernet), tokenizer, folder / GGUF_FILE)
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{kind.upper()}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _add_shape(writer, model)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[writer.arch.upper()], len(model.blocks()))
    for key, weight in model.state_dict().items():
        name = str(names.get_name(key, (".weight", ".bias")))
        if writer.arch == "llama" and name.endswith(("attn_q.weight", "attn_k.weight")):
            weight = _in_adjacent_pairs(weight, model.config.head_dim)
        if writer.arch == "gemma3" and weight.dim() == 1:
            weight = _gemma_gain(name, weight, model)
        stored = gguf.GGMLQuantizationType["F32" if weight.dim() == 1 else kind.upper()]
        if kind == "q4_0" and name in _TABLES:  # four bits there cost much for what they save
            stored = gguf.GGMLQuantizationType.Q8_0
        data = gguf.quantize(weight.float().cpu().numpy(), stored)
        writer.add_tensor(name, data, raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _writer_of(model: SupernetForCausalLM, tokenizer: Tokenizer, path: Path | None) -> "GGUFWriter":
    """Returns a writer that holds all that does not depend on the subnet."""
    from gguf import GGUFWriter

    from .gguf_vocabulary import add_vocabulary

    writer = GGUFWriter(path, str(model.family.gguf_architecture))
    add_vocabulary(writer, tokenizer, model)
    _add_sampling(writer, model.generation_config or GenerationConfig())
    return writer


def _add_sampling(writer: "GGUFWriter", config: GenerationConfig) -> None:
    """States the sampling, with transformers' defaults, or llama.cpp would use its own."""
    stated = {key: value for key, value in vars(config).items() if value is not None}
    without_min_p = GenerationConfig(**{key: x for key, x in stated.items() if key != "min_p"})
    decoding = with_defaults({}, without_min_p)
    if odd := [key for key in decoding.keys() - _STATABLE if decoding[key] not in (0, 1)]:
        raise InputError(f"llama.cpp has no {min(odd)}, which the model's generation config sets")
    writer.add_sampling_temp(float(stated.get("temperature", 1) if config.do_sample else 0))
    writer.add_sampling_top_k(stated.get("top_k", 50))
    writer.add_sampling_top_p(float(stated.get("top_p", 1)))
    writer.add_sampling_min_p(float(stated.get("min_p", 0)))
    if stated.get("repetition_penalty", 1) != 1:
        writer.add_sampling_penalty_repeat(float(stated["repetition_penalty"]))
        writer.add_sampling_penalty_last_n(-1)  # the whole context


def _with_architecture(model: Supernet) -> SupernetForCausalLM:
    return as_causal_lm(model, "GGUF", lambda family: family.gguf_architecture)


def _gemma_gain(name: str, weight: Tensor, model: SupernetForCausalLM) -> Tensor:
    """A norm's whole gain. The queries' also makes up for the scale that llama.cpp assumes."""
    config, gain = model.config, 1 + weight.float()
    if not name.endswith("attn_q_norm.weight"):
        return gain
    is_27b = config.num_hidden_layers == 62  # which is all that llama.cpp goes by
    assumed = config.hidden_size // config.num_attention_heads if is_27b else config.head_dim
    return gain * (assumed / config.query_pre_attn_scalar) ** 0.5


def _add_gemma_windows(writer: "GGUFWriter", model: SupernetForCausalLM) -> None:
    config = model.config
    local = Rotary.of(config, config.rope_parameters["sliding_attention"])
    if local.factor != 1:
        raise InputError("llama.cpp scales the rotary positions of a Gemma's global layers only")
    writer.add_sliding_window(config.sliding_window)
    writer.add_sliding_window_pattern(
        cast(int, global_period(config, range(config.num_hidden_layers), first=False))
    )
    writer.add_rope_freq_base_swa(float(local.theta))


def _in_adjacent_pairs(weight: Tensor, head_size: int) -> Tensor:
    """Reorders rows for RoPE: llama.cpp pairs neighbours, transformers those half a head apart."""
    return weight.unflatten(0, (-1, 2, head_size // 2)).transpose(1, 2).flatten(0, 2)


def _add_shape(writer: "GGUFWriter", model: SupernetForCausalLM) -> None:
    from gguf import RopeScalingType

    config, rotary = model.config, model.backbone.rotaries[0]
    # Only Gemma has its windows there. The others are right only within theirs.
    windows = [layer.layer_config.attention_options.window for layer in model.blocks()]
    if writer.arch == "gemma3":
        _add_gemma_windows(writer, model)
        rotary, windows = Rotary.of(config, config.rope_parameters["full_attention"]), []
    writer.add_context_length(min([model.max_length, *filter(None, windows)]))
    writer.add_block_count(config.num_hidden_layers)
    writer.add_vocab_size(config.vocab_size)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    dims = layer_dims(model.full_subnet)[0]
    writer.add_head_count(dims.attention // dims.head)
    writer.add_head_count_kv(dims.keys // dims.head)
    writer.add_key_length(dims.head)
    writer.add_value_length(dims.head)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(dims.head)
    writer.add_rope_freq_base(float(rotary.theta))
    if rotary.band:
        slowed = rotary.unscaled() / frequencies(rotary, torch.device("cpu"))
        writer.add_tensor("rope_freqs.weight", slowed.numpy())
    elif rotary.factor != 1:
        writer.add_rope_scaling_type(RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(float(rotary.factor))
