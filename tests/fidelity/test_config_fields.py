"""Every field of each family's config, with each type that it allows, is followed or refused."""

import dataclasses
import json
import types
import typing
from pathlib import Path

import pytest
import torch
import transformers

import ehat
from ehat.models.families import DECODERS, ENCODERS

from ..support.stock import save_stock

RATES = [0, 0.3]
ACTIVATION_KEYS = "hidden_act", "activation_function", "activation", "hidden_activation"
# Values that must give transformers' logits, whether or not the field changes them.
ACCEPTED = {
    "transformers_version": ["4.2.0", None],
    "architectures": [["Anything"], None],
    "output_hidden_states": [True, None],
    "return_dict": [False, None],
    "dtype": ["float16", None],
    "chunk_size_feed_forward": [3],
    "id2label": [{"0": "b", "1": "a"}, None],
    "label2id": [{"b": "0", "a": "1"}, {"LABEL_0": 0, "LABEL_1": 1}, None],
    "problem_type": ["regression", "multi_label_classification", None],
    "vocab_size": [300],
    **{key: [12] for key in ("hidden_size", "n_embd", "dim")},
    **{key: [2] for key in ("num_layers", "num_attention_heads", "n_head", "n_heads", "num_heads")},
    **{key: [1] for key in ("num_hidden_layers", "n_layer", "n_layers", "type_vocab_size")},
    **{key: [9, None] for key in ("intermediate_size", "n_inner", "hidden_dim")},
    **{key: [40] for key in ("max_position_embeddings", "n_positions")},
    **{key: ["relu", "gelu", "gelu_new"] for key in ACTIVATION_KEYS},
    **{key: [0.1] for key in ("layer_norm_eps", "layer_norm_epsilon", "initializer_range")},
    **dict.fromkeys(("hidden_dropout_prob", "attention_probs_dropout_prob"), RATES),
    **dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop", "summary_first_dropout"), RATES),
    **dict.fromkeys(("resid_dropout", "embed_dropout", "attention_dropout"), RATES),
    **dict.fromkeys(("dropout", "qa_dropout", "seq_classif_dropout"), RATES),
    "sinusoidal_pos_embds": [True],
    "classifier_dropout": [*RATES, None],
    "pad_token_id": [7, None],
    "bos_token_id": [7, None],
    "eos_token_id": [7, [7, 8], None],
    **{key: [False] for key in ("use_cache", "scale_attn_weights", "tie_word_embeddings")},
    **{key: [False] for key in ("summary_use_proj", "summary_proj_to_labels")},
    "summary_type": ["mean"],
    "summary_last_dropout": RATES,
    "embedding_size": [6, 16],  # the latter is the hidden size, which needs no projection
    "summary_activation": ["tanh", None],
    "reorder_and_upcast_attn": [True],
    "attention_types": [[[["local"], 2]], ((("global",), 2),)],
    "window_size": [2],
    "hidden_dropout": RATES,
    "pretraining_tp": [2, None],
    **{key: [0.1] for key in ("rms_norm_eps", "norm_eps", "initializer_cutoff_factor")},
    **dict.fromkeys(("embedding_dropout", "mlp_dropout"), RATES),
    **{key: [7, None] for key in ("cls_token_id", "sep_token_id")},
    "num_key_value_heads": [2, None],
    "head_dim": [6, None],
    "rope_parameters": [None],  # test_llama.py has the scalings, and the windows of a Qwen
    "sliding_window": [3, None],
    "use_sliding_window": [True],
    "max_window_layers": [1],
    "layer_types": [["full_attention"] * 2, None],
    "local_attention": [2, 7],
    "classifier_pooling": ["mean"],
    "deterministic_flash_attn": [True],
    "sparse_pred_ignore_index": [-1],
    "max_relative_positions": [9],
    "pos_att_type": ["c2p|p2c"],
    "pooler_dropout": RATES,
    "query_pre_attn_scalar": [3],
    "original_max_position_embeddings": [40],
}
REFUSED = {
    "is_encoder_decoder": True,
    "is_decoder": True,
    "add_cross_attention": True,
    "scale_attn_by_inverse_layer_idx": True,
    "relative_attention_num_buckets": 64,
    "apply_residual_connection_post_layernorm": True,
    "slow_but_exact": True,
    **dict.fromkeys(ACTIVATION_KEYS, "mish"),
    **{f"{part}_bias": True for part in ("attention", "mlp", "norm", "classifier")},
    "decoder_bias": False,
    "classifier_activation": "silu",
    "sparse_prediction": True,
    **dict.fromkeys(("relative_attention", "legacy"), False),
    **dict.fromkeys(("position_biased_input", "use_bidirectional_attention"), True),
    "pooler_hidden_act": "tanh",
    **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping"), 30.0),
}
# transformers has no field for these, but reads them, or once did.
UNDECLARED = {
    "quantization_config": {"quant_method": "bitsandbytes"},
    "pruned_heads": {"0": [1]},
    "auto_map": {"AutoModel": "modeling_custom.Model"},
}
FAMILIES = [*ENCODERS, *DECODERS]
# No model of transformers' can be built with these, or it ignores them.
IMPOSSIBLE = {
    ("roberta", "pad_token_id"),
    ("xlm-roberta", "pad_token_id"),
    ("camembert", "pad_token_id"),
    ("mpnet", "pad_token_id"),
    ("deberta-v2", "pos_att_type"),
}
# Accepted in other families.
REFUSED_IN = {"deberta-v2": {"type_vocab_size": 2}}
NOT_NONE = {("gemma3_text", "sliding_window"), ("gemma3_text", "attention_dropout")}


def fields_of(family):
    return {
        spec.name: spec.type for spec in dataclasses.fields(transformers.CONFIG_MAPPING[family])
    }


def allows_none(kind):
    is_union = typing.get_origin(kind) in (typing.Union, types.UnionType)
    return "None" in kind if isinstance(kind, str) else is_union and type(None) in kind.__args__


def edit_config(**changes):
    config = Path("model/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))


@pytest.mark.parametrize("family", FAMILIES)
def test_no_field_is_unaccounted_for(family):
    assert not fields_of(family).keys() - ACCEPTED.keys() - REFUSED.keys()


@pytest.mark.parametrize("family", FAMILIES)
def test_each_accepted_value_gives_the_logits_of_transformers(family):
    ids, checked = torch.tensor([[5, 6, 9, 10, 7, 7]]), 0
    for key, kind in fields_of(family).items():
        for value in ACCEPTED.get(key, ()):
            if value is None and (not allows_none(kind) or (family, key) in IMPOSSIBLE | NOT_NONE):
                continue
            if (family, key) == ("mpnet", "pad_token_id") or key in REFUSED_IN.get(family, ()):
                continue
            stock, _ = save_stock("model", family, "SequenceClassification", **{key: value})
            ours = ehat.SupernetForSequenceClassification.from_pretrained("model", dtype="float32")
            stock.config.return_dict = True  # without which its GPT-2 fails
            got, expected = (model(ids, return_dict=True) for model in (ours, stock))
            torch.testing.assert_close(got.logits, expected.logits, msg=f"{key}={value}")
            assert (got.hidden_states is None) == (expected.hidden_states is None)
            ours.train()(ids, return_dict=True).logits.sum().backward()
            checked += 1
    assert checked > len(fields_of(family))


@pytest.mark.parametrize("family", FAMILIES)
def test_each_other_value_is_refused_by_name(family):
    changes = {key: value for key, value in REFUSED.items() if key in fields_of(family)}
    changes |= UNDECLARED | {"is_causal": family in ENCODERS}
    changes |= REFUSED_IN.get(family, {})
    is_berts = "type_vocab_size" in fields_of(family) and family != "deberta-v2"
    changes |= {"position_embedding_type": "relative_key"} if is_berts else {}
    changes |= {key: None for name, key in IMPOSSIBLE if name == family}
    for key, value in changes.items():
        save_stock("model", family, "SequenceClassification")
        edit_config(**{key: value})
        with pytest.raises(ehat.InputError, match=key):
            ehat.SupernetForSequenceClassification.from_pretrained("model")


@pytest.mark.parametrize(
    ("family", "head"),
    [
        ("bert", "SequenceClassification"),
        ("gpt2", "SequenceClassification"),
        ("roberta", "MaskedLM"),
        ("bert", "QuestionAnswering"),
        ("gpt_neo", "CausalLM"),
        ("qwen3", "CausalLM"),
        ("gemma3_text", "CausalLM"),
        ("deberta-v2", "MaskedLM"),
    ],
)
def test_hidden_states_are_those_of_transformers(family, head):
    stock, _ = save_stock("model", family, head, output_hidden_states=True, pad_token_id=1)
    ours = getattr(ehat, f"SupernetFor{head}").from_pretrained("model")
    ids = torch.tensor([[5, 6, 9, 10], [7, 8, 1, 1]])
    got, expected = (model(ids, attention_mask=(ids != 1).long()) for model in (ours, stock))
    for state, theirs in zip(got.hidden_states, expected.hidden_states, strict=True):
        torch.testing.assert_close(state, theirs * (ids != 1)[..., None])
    plain = ours(ids, ids != 1, output_hidden_states=False)
    assert plain.hidden_states is None
    torch.testing.assert_close(got[0], plain[0])


def test_attentions_are_refused_by_a_model_and_not_needed_by_a_command(ehat_says):
    save_stock("model", "bert", "SequenceClassification")
    edit_config(output_attentions=True, return_dict=False)
    with pytest.raises(ehat.InputError, match="output_attentions"):
        ehat.SupernetForSequenceClassification.from_pretrained("model")(torch.tensor([[5]]))
    ehat_says("export model --task text --output_dir out")
