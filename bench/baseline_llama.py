"""Llama as a competent user slices it in plain PyTorch."""

import torch.nn.functional as F
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from .baseline_generators import split_heads


def llama_loss(model, subnet, input_ids, labels):
    """Slices the parameters of Hugging Face's Llama. Blocks of text have no padding."""
    config, body, hidden = model.config, model.model, subnet.hidden_size
    size, boost = config.head_dim, (config.hidden_size / hidden) ** 0.5

    def norm(module, x):
        return F.rms_norm(x, [hidden], module.weight[:hidden] * boost, config.rms_norm_eps)

    def dense(module, x, out_features):
        return F.linear(x, module.weight[:out_features, : x.size(-1)])

    x = body.embed_tokens(input_ids)[..., :hidden]
    cos_sin = body.rotary_emb(x, input_ids.new_ones(1, input_ids.size(1)).cumsum(1) - 1)
    for (number, heads, width, ffn_size), group in zip(
        subnet.layer_shapes(), subnet.group_sizes(), strict=True
    ):
        layer, keys = body.layers[number], heads // group
        attn, mlp, groups = layer.self_attn, layer.mlp, (config.num_key_value_heads, -1)
        query = attn.q_proj.weight.unflatten(0, groups)[:keys, : group * size, :hidden]
        out = attn.o_proj.weight.unflatten(1, groups)[:hidden, :keys, : group * size]
        y = norm(layer.input_layernorm, x)
        q = split_heads(F.linear(y, query.reshape(width, hidden)), heads)
        k, v = (
            split_heads(dense(part, y, keys * size), keys) for part in (attn.k_proj, attn.v_proj)
        )
        q, k = apply_rotary_pos_emb(q, k, *(part.to(q.dtype) for part in cos_sin))
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + F.linear(y.transpose(1, 2).flatten(2), out.reshape(hidden, width))
        y = norm(layer.post_attention_layernorm, x)
        y = F.silu(dense(mlp.gate_proj, y, ffn_size)) * dense(mlp.up_proj, y, ffn_size)
        x = x + dense(mlp.down_proj, y, hidden)
    logits = F.linear(norm(body.norm, x[:, :-1]), model.lm_head.weight[:, :hidden])
    return F.cross_entropy(logits.flatten(0, 1).float(), labels[:, 1:].flatten())
