"""GPT-2 and HAT as a competent user slices them in plain PyTorch."""

import functools
import math

import torch
import torch.nn.functional as F

from . import baseline
from .baseline import norm


def split_heads(x, heads):
    return x.unflatten(-1, (heads, -1)).transpose(-3, -2)


def attend(q, k, v, heads, **options):
    mixed = F.scaled_dot_product_attention(*(split_heads(x, heads) for x in (q, k, v)), **options)
    return mixed.transpose(-3, -2).flatten(-2)


def gpt_loss(model, subnet, input_ids, labels):
    """Slices the parameters of Hugging Face's GPT-2. Blocks of text have no padding."""
    config, body, hidden = model.config, model.transformer, subnet.hidden_size
    rate, share = config.resid_pdrop * model.training, hidden / config.n_embd

    def dense(module, x, out_features, start=0):
        outputs = slice(start, start + out_features)
        return F.linear(x, module.weight[: x.size(-1), outputs].T, module.bias[outputs])

    x = body.wte(input_ids)[..., :hidden] + body.wpe.weight[: input_ids.size(1), :hidden]
    x = F.dropout(x, config.embd_pdrop * share, model.training)
    for number, heads, width, ffn_size in subnet.layer_shapes():
        layer = body.h[number]
        y = norm(layer.ln_1, x)
        q, k, v = (dense(layer.attn.c_attn, y, width, part * config.n_embd) for part in range(3))
        attention_rate = config.attn_pdrop * model.training * heads / config.n_head
        y = attend(q, k, v, heads, is_causal=True, dropout_p=attention_rate)
        x = x + F.dropout(dense(layer.attn.c_proj, y, hidden), rate * share)
        y = F.gelu(dense(layer.mlp.c_fc, norm(layer.ln_2, x), ffn_size), approximate="tanh")
        ffn_rate = rate * ffn_size / layer.mlp.c_fc.nf
        x = x + F.dropout(dense(layer.mlp.c_proj, y, hidden), ffn_rate)
    logits = F.linear(norm(body.ln_f, x[:, :-1]), body.wte.weight[:, :hidden])
    return F.cross_entropy(logits.flatten(0, 1), labels[:, 1:].flatten())


class Hat:
    """Slices the parameters of a post-norm translation model with one shared table."""

    def __init__(self, model, subnet):
        self.model, self.subnet, self.config = model, subnet, model.config
        self.table = model.encoder.embed_tokens.weight
        self.attention_rate = self.config.attention_dropout * model.training

    def drop(self, x):
        rate = self.config.dropout * x.size(-1) / self.table.size(1)
        return F.dropout(x, rate, self.model.training)

    def embed(self, ids, positions, width):
        waves = sinusoids(self.table.size(1), self.table.dtype, ids.device)[positions, :width]
        return self.drop(F.embedding(ids, self.table)[..., :width] * math.sqrt(width) + waves)

    def project(self, module, x, first, count):
        """`count` of query, key and value, as one matmul."""
        rows = slice(first * self.config.qkv_dim, (first + count) * self.config.qkv_dim)
        weight = module.in_proj_weight[rows, : x.size(-1)]
        return F.linear(x, weight, module.in_proj_bias[rows]).chunk(count, -1)

    def close(self, x, y, linear, norm_module):
        change = baseline.linear(y, linear.weight, linear.bias, x.size(-1))
        return norm(norm_module, x + self.drop(change))

    def feed_forward(self, layer, x, size):
        y = F.relu(baseline.linear(x, layer.fc1.weight, layer.fc1.bias, size))
        return self.close(x, y, layer.fc2, layer.final_layer_norm)

    def encode(self, ids, real=None):
        """For each decoder layer, the keys, values and mask of what it attends to."""
        subnet, outputs = self.subnet, []
        mask = None if real is None else real[:, None, None]
        x = self.embed(ids, ((ids != 1).cumsum(1) - 1).clamp(min=0), subnet.encoder_width)
        shapes = zip(subnet.encoder_heads, subnet.encoder_ffn_sizes, strict=True)
        for layer, (heads, size) in zip(self.model.encoder.layers, shapes, strict=False):
            qkv = self.project(layer.self_attn, x, 0, 3)
            y = attend(*qkv, heads, attn_mask=mask, dropout_p=self.attention_rate)
            x = self.close(x, y, layer.self_attn.out_proj, layer.self_attn_layer_norm)
            outputs.append(x := self.feed_forward(layer, x, size))
        return [
            (
                *self.project(layer.encoder_attn, torch.cat(outputs[-count:], 1), 1, 2),
                None if mask is None else mask.repeat(1, 1, 1, count),
            )
            for layer, count in zip(self.model.decoder.layers, subnet.attended_layers, strict=False)
        ]

    def logits(self, ids, positions, sources, cache=None):
        """With a cache, `ids` are one token for each beam of one sentence."""
        subnet, options = self.subnet, {"dropout_p": self.attention_rate}
        x = self.embed(ids, positions, subnet.decoder_width)
        for number, (keys, values, mask) in enumerate(sources):
            layer = self.model.decoder.layers[number]
            q, k, v = self.project(layer.self_attn, x, 0, 3)
            if cache is not None:
                cache[number, 0, :, positions], cache[number, 1, :, positions] = k, v
                k, v = cache[number, :, :, : positions.stop]
            y = attend(q, k, v, subnet.decoder_heads[number], is_causal=cache is None, **options)
            x = self.close(x, y, layer.self_attn.out_proj, layer.self_attn_layer_norm)
            (q,) = self.project(layer.encoder_attn, x, 0, 1)
            q = q.view(len(keys), -1, q.size(-1))  # beams share their sentence's keys
            y = attend(q, keys, values, subnet.cross_heads[number], attn_mask=mask, **options)
            y = y.reshape(*x.shape[:2], -1)
            x = self.close(x, y, layer.encoder_attn.out_proj, layer.encoder_attn_layer_norm)
            x = self.feed_forward(layer, x, subnet.decoder_ffn_sizes[number])
        return F.linear(x, self.table[:, : subnet.decoder_width])


@functools.cache
def sinusoids(width, dtype, device):
    frequencies = 10000 ** -(torch.arange(width // 2) / (width // 2 - 1))
    angles = torch.arange(2, 1026)[:, None] * frequencies
    return torch.cat([angles.sin(), angles.cos()], 1).to(device, dtype)


def hat_loss(model, subnet, input_ids, attention_mask, decoder_input_ids, labels):
    hat = Hat(model, subnet)
    sources = hat.encode(input_ids, attention_mask.bool())
    logits = hat.logits(decoder_input_ids, slice(0, labels.size(1)), sources)
    smoothing = model.config.label_smoothing
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), label_smoothing=smoothing)


@torch.no_grad()
def hat_decode(model, subnet, source, tokens):
    """The last logits, after the encoder and a cached step for each row of `tokens`."""
    hat, (steps, beams) = Hat(model, subnet), tokens.shape
    sources = hat.encode(source)
    cache = hat.table.new_empty(len(sources), 2, beams, steps, model.config.qkv_dim)
    for step in range(steps):
        logits = hat.logits(tokens[step, :, None], slice(step, step + 1), sources, cache)
    return logits[:, 0]
