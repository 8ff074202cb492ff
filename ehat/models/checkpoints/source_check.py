"""Each file of a model's folder and each key of its config is followed, known to be harmless, or
refused. Whatever eHAT does not know may be something that the model's server reads."""

import re
from fnmatch import fnmatch
from pathlib import Path

from transformers import GenerationConfig
from transformers.models.auto import CONFIG_MAPPING

from ...errors import InputError
from ...storage import model_files
from ...storage.files import PathLike
from ...storage.model_files import PROCESSOR_FILE, SETFIT_FILES, SETTINGS_FILE
from ...types import RecordLike
from ..families import FAMILIES, IMAGE_MODELS, TWO_STACKS
from .config_file import CONFIG_FILE
from .hub import stored_json, stored_names

_FOLLOWED_FILES = (
    *(*model_files.DESCRIPTION_FILES, *model_files.TOKENIZER_FILES, *model_files.LIMITS_FILES),
    *(model_files.MODULES_FILE, model_files.PROMPTS_FILE),
    *("model*.safetensors*", "pytorch_model*.bin*", "adapter_config.json", "adapter_model.*"),
)
_HARMLESS_FILES = (
    # Documents, pictures, data and programs, which no loader reads
    *(".*", "readme*", "licen[sc]e*", "notice*", "citation*", "makefile", "dockerfile"),
    *(f"*.{x}" for x in ("md", "txt", "rst", "pdf", "html", "log", "out", "sig", "lock")),
    *(f"*.{x}" for x in ("png", "jpg", "jpeg", "gif", "svg", "webp", "zip", "tar", "gz")),
    *(f"*.{x}" for x in ("csv", "tsv", "jsonl", "parquet", "xlsx", "conll", "yaml", "yml")),
    *(f"*.{x}" for x in ("py", "ipynb", "sh", "toml")),
    # The same model for other runtimes
    *(f"*.{x}" for x in ("onnx", "onnx?data", "gguf", "tflite", "mlmodel", "ot", "h5", "msgpack")),
    *("*.ckpt*", "openvino*", "consolidated*", "params.json", "tekken.json", "tokenizer.model.v*"),
    *("bert_config.json", "configuration.json", "generation_config_*.json", "ort_config.json"),
    # What training leaves behind
    *("optimizer*", "scheduler*", "scaler*", "rng_state*", "events.out.*", "data_config.json"),
    *("train*_args.*", "train*_state.json", "train*_params.json", "args.json", "model_args.json"),
    *("*results*.json", "*metrics*.json", "*predictions*.json", "*null_odds*.json", "space.json"),
)
_SERVING_CODE = ("handler.py", "pipeline.py")  # which Inference Endpoints run

# Beside the fields of the config's class: older spellings, and what other modules here check.
_FOLLOWED_KEYS = re.compile(
    r"ehat_.*|model_type|num_labels|torch_dtype|n_embed|(global_|local_)?rope_theta|rope_scaling"
    r"|global_attn_every_n_layers|attention_layers|auto_map|quantization_config|pruned_heads"
    r"|is_causal|is_decoder|add_cross_attention|tie_word_embeddings|tokenizer_class|.*_token_ids?"
    r"|sentence_transformers|sbert_ce_default_activation_function|output_attentions"
    r"|head_dim|max_position_embeddings"
)
_HARMLESS_KEYS = re.compile(
    # Notes, and settings of training or of speed
    r"_.*|.*_version|(unsloth|neuron|openvino).*|transformers\.js_config|finetuning_task|.*dropout.*"
    r"|task_specific_params|custom_pipelines|gradient_checkpointing|attn_implementation|use_cache"
    r"|output_past|torchscript|use_bfloat16|tf_legacy_loss|reference_compile|repad_logits_with_grad"
    r"|(is_)?matryoshka.*|max_length|prefix|language|name|pretraining_tp|classifier_bias_init"
    # Left over from the programs that first trained the released models
    r"|directionality|pooler_(fc_size|num_.*|size_per_head|type)|tie_weights_|n_ctx|n_special"
    r"|predict_special_tokens|is_llama_config|summary_.*|layer_norm_eps|n_inner|seq_length"
    r"|offset_alibi|skip_bias_add(_qkv)?|bias_dropout_fusion|masked_softmax_fusion"
    r"|attention_softmax_in_fp32|tie_encoder_decoder|embedding_size|max_window_layers"
)
_PLAIN_VALUES: dict[str, object] = {
    **dict.fromkeys(("rope_interleaved", "use_mrope", "use_bidirectional_attention"), False),
    **dict.fromkeys(("attention_bias", "mlp_bias", "use_sliding_window"), False),
    "causal_mask": False,
    "partial_rotary_factor": 1,
}


def check_source(name: PathLike, hub: RecordLike, is_embedder: bool = False) -> None:
    """Refuses unknown files and keys. What eHAT has written is exempt: it was checked when it was
    read, and may lie among the user's files."""
    if Path(name).is_file() or SETTINGS_FILE in (names := stored_names(name, hub)):
        return
    if (setfit := sorted({*names} & {*SETFIT_FILES})) and not is_embedder:
        raise InputError(f"{name} has a SetFit head ({setfit[0]}), so its only task is embed")
    stated = stored_json(name, CONFIG_FILE, hub)
    own = [*setfit, PROCESSOR_FILE] if stated.get("model_type") in IMAGE_MODELS else setfit
    for file in (entry for entry in names if "/" not in entry and entry not in own):
        is_known = any(fnmatch(file.lower(), x) for x in (*_FOLLOWED_FILES, *_HARMLESS_FILES))
        if not is_known or file in _SERVING_CODE:
            raise InputError(
                f"{name} holds {file}, which eHAT does not know and would leave out. If it is no "
                f"part of the model, {_remedy(name, 'move it out of')}"
            )
    if unknown := _unknown_keys(stated):
        raise InputError(
            f"the {CONFIG_FILE} of {name} has {', '.join(unknown)}, which eHAT does not know. If "
            f"that changes no answer, {_remedy(name, 'delete it in')}"
        )


def _unknown_keys(stated: RecordLike) -> list[str]:
    family = (FAMILIES | TWO_STACKS).get(str(stated.get("model_type")))
    if family is None or "ehat_format_version" in stated:
        return []
    usual = CONFIG_MAPPING[stated["model_type"]]()
    plain = {key: [value] for key, value in _PLAIN_VALUES.items()}
    plain["hidden_act"] = [stated.get(family.activation)]  # beside the family's own key
    plain["position_embedding_type"] = ["absolute", "sans_pos"]  # the latter is mmBERT's
    known = {*vars(usual), *usual.attribute_map, *family.supported, *vars(GenerationConfig())}
    known |= {*family.other_keys}
    return [
        key
        for key, value in stated.items()
        if key not in known
        and value not in (None, *plain.get(key, ()))
        and not (_FOLLOWED_KEYS.fullmatch(key) or _HARMLESS_KEYS.fullmatch(key))
    ]


def _remedy(name: PathLike, action: str) -> str:
    if Path(name).exists():
        return f"{action} the folder"
    return f"{action} a copy: hf download {name} --local-dir FOLDER"
