"""T5 as a competent user slices it in plain PyTorch, on the parameters of transformers' class."""

import torch
import torch.nn.functional as F

from .baseline_generators import attend


def t5_loss(model, subnet, input_ids, attention_mask, labels):
    config = model.config

    def drop(x):
        return F.dropout(x, config.dropout_rate, model.training)

    def norm(module, x):
        return F.rms_norm(x, x.shape[-1:], module.weight, config.layer_norm_epsilon)

    def attention(module, x, source, heads, mask):
        width, rate = heads * config.d_kv, config.dropout_rate * model.training
        pairs = (module.q, x), (module.k, source), (module.v, source)
        qkv = (F.linear(rows, linear.weight[:width]) for linear, rows in pairs)
        mixed = attend(*qkv, heads, attn_mask=mask[:, :heads], dropout_p=rate, scale=1.0)
        return drop(F.linear(mixed, module.o.weight[:, :width]))

    def run(stack, ids, hidden_keys, layers, memory=None):
        length, x = ids.size(1), drop(model.shared(ids))
        bias = stack.block[0].layer[0].SelfAttention.compute_bias(length, length)
        bias = bias.masked_fill(hidden_keys, -torch.inf)
        for number, (heads, *cross_heads, ffn_size) in layers.items():
            own, *cross, ffn = stack.block[number].layer
            y = norm(own.layer_norm, x)
            x = x + attention(own.SelfAttention, y, y, heads, bias)
            for part, count in zip(cross, cross_heads, strict=True):
                x = x + attention(
                    part.EncDecAttention, norm(part.layer_norm, x), memory, count, real
                )
            up, down = ffn.DenseReluDense.wi.weight, ffn.DenseReluDense.wo.weight
            y = drop(F.linear(norm(ffn.layer_norm, x), up[:ffn_size]).relu())
            x = x + drop(F.linear(y, down[:, :ffn_size]))
        return drop(norm(stack.final_layer_norm, x))

    real, (encoder, decoder) = attention_mask[:, None, None] != 0, subnet.stack_units()
    later = labels.new_ones(labels.size(1), labels.size(1), dtype=torch.bool).triu(1)
    memory = run(model.encoder, input_ids, ~real, encoder)
    x = run(model.decoder, model._shift_right(labels), later, decoder, memory)
    logits = F.linear(x * config.d_model**-0.5, model.shared.weight)
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())
