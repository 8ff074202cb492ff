"""A subnet of HAT's encoder-decoder, in plain PyTorch. It needs only transformers."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from transformers.modeling_outputs import Seq2SeqLMOutput
from transformers.utils import can_return_tuple

PAD, EOS = 1, 2


class HatConfig(transformers.PreTrainedConfig):
    model_type = "ehat_translation"


class Attention(nn.Module):
    def __init__(self, width: int, key_width: int, inner: int, heads: int) -> None:
        super().__init__()
        self.inner, self.heads, self.is_stacked = inner, heads, width == key_width
        shapes = {"q": (inner, width), "k": (inner, key_width), "v": (inner, key_width)}
        for part, shape in ({"in": (3 * inner, width)} if self.is_stacked else shapes).items():
            self.register_parameter(f"{part}_proj_weight", nn.Parameter(torch.zeros(shape)))
        self.in_proj_bias = nn.Parameter(torch.zeros(3 * inner))
        self.out_proj = nn.Linear(inner, width)

    def project(self, x: Tensor, part: int) -> Tensor:
        """Projects to the query (part 0), the key (1) or the value (2)."""
        rows = slice(part * self.inner, (part + 1) * self.inner)
        weight = getattr(self, f"{'in' if self.is_stacked else 'qkv'[part]}_proj_weight")
        return F.linear(x, weight[rows] if self.is_stacked else weight, self.in_proj_bias[rows])

    def split(self, x: Tensor) -> Tensor:
        return x.unflatten(2, (self.heads, self.inner // self.heads)).transpose(1, 2)

    def forward(self, x: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
        mixed = F.scaled_dot_product_attention(self.split(self.project(x, 0)), keys, values, mask)
        return self.out_proj(mixed.transpose(1, 2).flatten(2))


class Layer(nn.Module):
    def __init__(self, config: HatConfig, side: str, number: int) -> None:
        super().__init__()
        shape, inner = config.ehat_shape, config.qkv_dim or getattr(config, f"{side}_embed_dim")
        width, ffn = shape[f"{side}_width"], shape[f"{side}_ffn_sizes"][number]
        self.self_attn = Attention(width, width, inner, shape[f"{side}_heads"][number])
        self.self_attn_layer_norm, self.final_layer_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        if side == "decoder":
            heads, self.attended = shape["cross_heads"][number], shape["attended_layers"][number]
            self.encoder_attn = Attention(width, shape["encoder_width"], inner, heads)
            self.encoder_attn_layer_norm = nn.LayerNorm(width)
        self.fc1, self.fc2 = nn.Linear(width, ffn), nn.Linear(ffn, width)
        self.activation = getattr(F, config.activation_fn)
        self.pre_norm, self.rate = getattr(config, f"{side}_normalize_before"), config.dropout

    def forward(
        self, x: Tensor, mask: Tensor, past: Sequence[Tensor] = (), source: Sequence[Tensor] = ()
    ) -> tuple[Tensor, list[Tensor]]:
        """Returns the layer's output, and its keys and values so far."""
        attention, y = self.self_attn, self.self_attn_layer_norm(x) if self.pre_norm else x
        cache = [attention.split(attention.project(y, part)) for part in (1, 2)]
        if past:
            cache = [torch.cat(pair, 2) for pair in zip(past, cache, strict=True)]
        x = self.add(x, attention(y, *cache, mask), self.self_attn_layer_norm)
        if source:
            y = self.encoder_attn_layer_norm(x) if self.pre_norm else x
            x = self.add(x, self.encoder_attn(y, *source), self.encoder_attn_layer_norm)
        y = self.final_layer_norm(x) if self.pre_norm else x
        return self.add(x, self.fc2(self.activation(self.fc1(y))), self.final_layer_norm), cache

    def add(self, x: Tensor, change: Tensor, norm: nn.Module) -> Tensor:
        x = x + F.dropout(change, self.rate, self.training)
        return x if self.pre_norm else norm(x)


class Stack(nn.Module):
    def __init__(self, config: HatConfig, side: str) -> None:
        super().__init__()
        shape = config.ehat_shape
        self.width, self.wave_width = shape[f"{side}_width"], getattr(config, f"{side}_embed_dim")
        depth = len(shape[f"{side}_heads"])
        self.layers: Any = nn.ModuleList(Layer(config, side, number) for number in range(depth))
        self.layer_norm = nn.LayerNorm(self.width) if self.layers[0].pre_norm else nn.Identity()

    def embed(self, table: nn.Module, ids: Tensor, positions: Tensor) -> Tensor:
        """Embeds ids. Sinusoids are built at the supernet's width, then cut, and start at 2."""
        half, x = self.wave_width // 2, table(ids)[..., : self.width] * math.sqrt(self.width)
        steps = torch.arange(half, device=ids.device) * -(math.log(10000) / max(half - 1, 1))
        angles = (positions[..., None] + 2) * steps.exp()
        waves = F.pad(torch.cat([angles.sin(), angles.cos()], -1), (0, 1))[..., : self.width]
        return F.dropout(x + waves.to(x.dtype), self.layers[0].rate, self.training)


class HatForTranslation(transformers.PreTrainedModel):
    """The encoder-decoder. Sources may be padded on either side, and targets on the right."""

    config_class = HatConfig

    def __init__(self, config: HatConfig) -> None:
        super().__init__(config)
        self.encoder: Any = Stack(config, "encoder")
        self.decoder: Any = Stack(config, "decoder")
        e, d, is_shared = self.encoder.width, self.decoder.width, config.share_all_embeddings
        self.encoder.embed_tokens = nn.Embedding(config.source_vocab_size, max(e, d * is_shared))
        if not is_shared:
            self.decoder.embed_tokens = nn.Embedding(config.vocab_size, d)
            if not config.share_decoder_input_output_embed:
                self.decoder.embed_out = nn.Parameter(torch.zeros(config.vocab_size, d))
        self.post_init()

    def encode(self, input_ids: Tensor, attention_mask: Tensor) -> list[Tensor]:
        """The keys and the values that each decoder layer attends to."""
        stack, outputs, positions = self.encoder, [], (attention_mask.cumsum(1) - 1).clamp(min=0)
        x = stack.embed(stack.embed_tokens, input_ids, positions)
        for layer in stack.layers:
            outputs.append(x := layer(x, attention_mask[:, None, None] != 0)[0])
        outputs[-1], memory = stack.layer_norm(x), []
        for layer in self.decoder.layers:
            seen, cross = torch.cat(outputs[-layer.attended :], 1), layer.encoder_attn
            memory += [cross.split(cross.project(seen, part)) for part in (1, 2)]
        return memory

    def decode(
        self, ids: Tensor, attention_mask: Tensor, memory: Sequence[Tensor], past: Sequence[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        """The logits after the new `ids`, and each layer's keys and values so far."""
        stack, cache, known = self.decoder, [], past[0].size(2) if past else 0
        table = getattr(stack, "embed_tokens", self.encoder.embed_tokens)
        places = torch.arange(known + ids.size(1), device=ids.device)
        x, causal = stack.embed(table, ids, places[known:]), places <= places[known:, None]
        for number, layer in enumerate(stack.layers):
            part, real = slice(2 * number, 2 * number + 2), attention_mask.repeat(1, layer.attended)
            x, pair = layer(x, causal, past[part], [*memory[part], real[:, None, None] != 0])
            cache += pair
        weight = getattr(stack, "embed_out", table.weight)
        return F.linear(stack.layer_norm(x), weight[:, : stack.width]), cache

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        decoder_input_ids: Tensor | None = None,
        labels: Tensor | None = None,
        decoder_attention_mask: Tensor | None = None,
        use_cache: bool | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
    ) -> Seq2SeqLMOutput:
        if output_attentions or output_hidden_states:
            raise ValueError("this model returns neither attentions nor hidden states")
        if decoder_attention_mask is not None and (decoder_attention_mask.long().diff() > 0).any():
            raise ValueError("targets must be padded on the right")
        mask = (input_ids != PAD).long() if attention_mask is None else attention_mask
        if decoder_input_ids is None:
            if labels is None:
                raise ValueError("a translation needs decoder_input_ids or labels")
            decoder_input_ids = F.pad(labels[:, :-1], (1, 0), value=EOS).clamp(min=PAD)
        logits, _ = self.decode(decoder_input_ids, mask, self.encode(input_ids, mask), ())
        if labels is None:
            return Seq2SeqLMOutput(logits=logits)
        targets, smoothing = labels.flatten().clamp(min=PAD), self.config.label_smoothing
        rows = logits.flatten(0, 1)
        loss = F.cross_entropy(rows, targets, ignore_index=PAD, label_smoothing=smoothing)
        return Seq2SeqLMOutput(loss=loss, logits=logits)

    @torch.no_grad()
    def generate(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        *,
        num_beams: int = 1,
        max_new_tokens: int = 200,
        length_penalty: float = 1.0,
    ) -> Tensor:
        """HAT's beam search, sentence by sentence."""
        real = input_ids != PAD if attention_mask is None else attention_mask != 0
        limit = min(max_new_tokens, self.config.max_target_positions)
        sources = (ids[mask][None] for ids, mask in zip(input_ids, real, strict=True))
        results = [self._search(source, num_beams, limit, length_penalty) for source in sources]
        return nn.utils.rnn.pad_sequence(results, batch_first=True, padding_value=PAD)

    def _search(self, source: Tensor, beams: int, limit: int, penalty: float) -> Tensor:
        mask = torch.ones_like(source)
        memory, past, ended = self.encode(source, mask), list[Tensor](), []
        tokens, totals = source.new_full((1, 1), EOS), torch.zeros(1, device=source.device)
        for length in range(1, limit + 1):
            shared = [x.expand(len(tokens), -1, -1, -1) for x in memory]
            logits, past = self.decode(tokens[:, -1:], mask, shared, past)
            scores = logits[:, 0].float().log_softmax(1) + totals[:, None]
            vocabulary = torch.arange(scores.size(1), device=source.device)
            banned = (vocabulary == PAD) | (vocabulary == EOS) & (length == 1)
            banned = vocabulary != EOS if length == limit else banned
            scores = scores.masked_fill(banned, -math.inf).flatten()
            totals, best = scores.topk(min(2 * beams, len(scores)))
            parents, is_end = best // len(vocabulary), best % len(vocabulary) == EOS
            tokens = torch.cat([tokens[parents], best[:, None] % len(vocabulary)], 1)
            for row in is_end[:beams].nonzero()[:, 0]:
                ended.append((totals[row] / length**penalty, tokens[row]))
            if len(ended) >= beams:
                break
            going = (~is_end).nonzero()[:beams, 0]
            tokens, totals, past = tokens[going], totals[going], [x[parents[going]] for x in past]
        return max(ended[:beams], key=lambda result: result[0])[1]
