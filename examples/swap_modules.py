"""`python -m examples.swap_modules`: a plain PyTorch supernet, before and after swapping in eHAT's
modules and optimizer. The model's code, the padded batches and the loop stay the same."""

import random
import time

import torch
import torch.nn.functional as F
from torch import nn

import ehat_kernels as ek


class Linear(nn.Linear):
    def forward(self, x, width):
        return F.linear(x, self.weight[:width, : x.size(-1)], self.bias[:width])


class LayerNorm(nn.LayerNorm):
    def forward(self, x):
        width = x.size(-1)
        return F.layer_norm(x, [width], self.weight[:width], self.bias[:width])


class Embedding(nn.Embedding):
    def forward(self, ids, width):
        return super().forward(ids)[..., :width]


class Attention(nn.MultiheadAttention):
    def forward(self, x, num_heads):
        def project(x, weight, bias):
            return F.linear(x, weight[:width, :width], bias[:width])

        width, rate = x.size(-1), self.dropout * self.training
        qkv = map(project, [x] * 3, self.in_proj_weight.chunk(3), self.in_proj_bias.chunk(3))
        heads = (part.unflatten(2, (num_heads, -1)).transpose(1, 2) for part in qkv)
        mixed = F.scaled_dot_product_attention(*heads, dropout_p=rate).transpose(1, 2).flatten(2)
        return project(mixed, self.out_proj.weight, self.out_proj.bias), None


PLAIN = Linear, LayerNorm, Embedding, Attention
SWAPPED = ek.SlicedLinear, ek.SlicedLayerNorm, ek.SlicedEmbedding, ek.SlicedMultiheadAttention


class Supernet(nn.Module):
    def __init__(self, linear, norm, embedding, attention):
        super().__init__()
        self.embed, self.classify, self.layers = (
            embedding(1000, 512),
            linear(512, 2),
            nn.ModuleList(),
        )
        for _ in range(4):
            attend = attention(512, 8, dropout=0.1, batch_first=True)
            parts = attend, norm(512), linear(512, 2048), linear(2048, 512), norm(512)
            self.layers.append(nn.ModuleList(parts))

    def forward(self, ids, width, heads, ffn_size):
        x = self.embed(ids, width)
        for attend, first_norm, expand, contract, second_norm in self.layers:
            x = first_norm(x + attend(x, num_heads=heads)[0])
            x = second_norm(x + contract(F.gelu(expand(x, ffn_size)), width))
        return self.classify(x[:, 0], 2)


def timed_step(model, optimizer, ids, labels, subnet):
    started = time.perf_counter()
    F.cross_entropy(model(ids, *subnet), labels).backward()
    optimizer.step()
    optimizer.zero_grad()
    return time.perf_counter() - started


def main(steps=20):
    plain, swapped = Supernet(*PLAIN), Supernet(*SWAPPED)
    swapped.load_state_dict(plain.state_dict())
    loops = [
        (plain, torch.optim.AdamW(plain.parameters(), 1e-4, fused=True)),
        (swapped, ek.SlicedAdamW(swapped.parameters(), 1e-4)),
    ]
    rng, times = random.Random(0), []
    for _ in range(1 + steps):  # the first warms up
        batch = torch.randint(1000, (16, 64)), torch.randint(2, (16,))
        subnet = [rng.choice(sizes) for sizes in ((256, 384, 512), (4, 8), (512, 1024, 2048))]
        times.append([timed_step(*loop, *batch, subnet) for loop in loops])
    before, after = 1e3 * torch.tensor(times[1:]).mean(0)
    print(f"A step takes {before:.0f} ms, and swapped {after:.0f} ms: {before / after:.2f}×")


if __name__ == "__main__":
    main()
