"""The baseline: what a competent user writes in plain PyTorch."""

import torch
import torch.nn.functional as F


def linear(x, weight, bias, out_features):
    return F.linear(x, weight[:out_features, : x.size(-1)], bias[:out_features])


def layer_norm(x, weight, bias, eps):
    width = x.size(-1)
    return F.layer_norm(x, (width,), weight[:width], bias[:width], eps)


def attention(q, k, v, heads, mask, dropout):
    q, k, v = (x.unflatten(2, (heads, -1)).transpose(1, 2) for x in (q, k, v))
    mask = None if mask is None else mask[:, None, None]
    mixed = F.scaled_dot_product_attention(q, k, v, mask, dropout_p=dropout)
    return mixed.transpose(1, 2).flatten(2)


def dense(module, x, out_features):
    return linear(x, module.weight, module.bias, out_features)


def norm(module, x):
    return layer_norm(x, module.weight, module.bias, module.eps)


def bert_layer(layer, x, mask, heads, width, ffn_size, rates):
    """`rates` are of the dropout on attention weights, after attention and after the FFN."""
    inputs, output, hidden = layer.attention.self, layer.attention.output, x.size(-1)
    q, k, v = (dense(module, x, width) for module in (inputs.query, inputs.key, inputs.value))
    mixed = dense(output.dense, attention(q, k, v, heads, mask, rates[0]), hidden)
    x = norm(output.LayerNorm, x + F.dropout(mixed, rates[1]))
    y = dense(layer.output.dense, F.gelu(dense(layer.intermediate.dense, x, ffn_size)), hidden)
    return norm(layer.output.LayerNorm, x + F.dropout(y, rates[2]))


def bert_states(model, subnet, input_ids, attention_mask, token_type_ids, run_layer=bert_layer):
    """Slices Hugging Face's BERT, on a padded batch. It also gives a head's dropout rate."""
    config, hidden = model.config, subnet.hidden_size
    mask = None if attention_mask is None else attention_mask.bool()
    rate = config.hidden_dropout_prob * model.training
    head_rate = config.attention_probs_dropout_prob * model.training / config.num_attention_heads
    hidden_rate = rate * hidden / config.hidden_size

    tables = model.embeddings
    # Slicing after the lookup spares backward a second table-sized tensor.
    x = tables.word_embeddings(input_ids)[..., :hidden]
    x = x + tables.token_type_embeddings(token_type_ids)[..., :hidden]
    x = x + tables.position_embeddings.weight[: input_ids.size(1), :hidden]
    x = F.dropout(norm(tables.LayerNorm, x), hidden_rate)
    for number, heads, width, ffn_size in subnet.layer_shapes():
        rates = head_rate * heads, hidden_rate, rate * ffn_size / config.intermediate_size
        x = run_layer(model.encoder.layer[number], x, mask, heads, width, ffn_size, rates)
    return x, hidden_rate


def bert_loss(
    model, subnet, input_ids, attention_mask, token_type_ids, labels, run_layer=bert_layer
):
    x, rate = bert_states(model.bert, subnet, input_ids, attention_mask, token_type_ids, run_layer)
    pooled = F.dropout(torch.tanh(dense(model.bert.pooler.dense, x[:, 0], x.size(2))), rate)
    return F.cross_entropy(dense(model.classifier, pooled, model.config.num_labels), labels)


def compiled_layer():
    """Its dropout rates are fixed. That is the same work, and spares it a graph for each rate."""
    compiled = torch.compile(bert_layer, dynamic=True, fullgraph=True)
    return lambda *arguments: compiled(*arguments[:-1], (0.1, 0.1, 0.1))
