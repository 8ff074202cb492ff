"""The peer: Minitron's recipe in plain PyTorch. It scores by activations, cuts one model for each
size, and distils the source's logits into it."""

import copy
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, get_linear_schedule_with_warmup

from . import setup
from .setup import FULL, Shape, Texts

Scores = dict[tuple[str, int], Tensor]


@torch.no_grad()
def importance(model: Any, blocks: Sequence[Tensor]) -> Scores:
    """A channel's score is the root of the sum, over samples, of its squared mean size."""
    sums: Scores = defaultdict(lambda: torch.zeros(()))

    def add(key: tuple[str, int], x: Tensor) -> None:
        sums[key] = sums[key] + x.abs().mean(1).square().sum(0)

    def add_change(n: int, _: nn.Module, args: tuple, out: Tensor) -> None:
        sums["layer", n] = sums["layer", n] + 1 - F.cosine_similarity(args[0], out, dim=2).mean()

    hooks = []
    for n, layer in enumerate(model.model.layers):
        for name, proj in ("heads", layer.self_attn.o_proj), ("ffn", layer.mlp.down_proj):
            hooks.append(proj.register_forward_pre_hook(lambda _, x, k=(name, n): add(k, x[0])))
        for i, norm in enumerate((layer.input_layernorm, layer.post_attention_layernorm)):
            hook = lambda _, x, y, k=("norm", 2 * n + i): add(k, y)  # noqa: E731
            hooks.append(norm.register_forward_hook(hook))
        hooks.append(layer.register_forward_hook(partial(add_change, n)))
    for ids in blocks:
        model.model(ids)
    for hook in hooks:
        hook.remove()
    return {key: total.sqrt() for key, total in sums.items()}


def _best(scores: Tensor, count: int) -> Tensor:
    return scores.topk(count).indices.sort().values


def _keep(module: nn.Module, *kept: Tensor | None) -> None:
    for dim, numbers in enumerate(kept):
        if numbers is not None:
            module.weight = nn.Parameter(module.get_parameter("weight").index_select(dim, numbers))


@torch.no_grad()
def cut(source: Any, scores: Scores, shape: Shape) -> Any:
    model, size = copy.deepcopy(source), source.config.head_dim
    hidden = _best(sum(x for key, x in scores.items() if key[0] == "norm"), shape.hidden)
    layers = _best(torch.stack([scores["layer", n] for n in range(FULL.depth)]), shape.depth)
    for n, layer in enumerate(model.model.layers):
        heads = scores["heads", n].view(FULL.groups, FULL.per_group, size).norm(dim=2)
        groups = _best(heads.norm(dim=1), shape.groups)
        members = torch.cat([g * FULL.per_group + _best(heads[g], shape.per_group) for g in groups])
        q, kv = ((x[:, None] * size + torch.arange(size)).flatten() for x in (members, groups))
        attention, mlp, neurons = layer.self_attn, layer.mlp, _best(scores["ffn", n], shape.ffn)
        attention.num_key_value_groups = shape.per_group
        for proj, rows in (attention.q_proj, q), (attention.k_proj, kv), (attention.v_proj, kv):
            _keep(proj, rows, hidden)
        for proj in mlp.gate_proj, mlp.up_proj:
            _keep(proj, neurons, hidden)
        _keep(attention.o_proj, hidden, q)
        _keep(mlp.down_proj, hidden, neurons)
        for norm in layer.input_layernorm, layer.post_attention_layernorm:
            _keep(norm, hidden)
    model.model.layers = nn.ModuleList(model.model.layers[n] for n in layers)
    _keep(model.model.norm, hidden)
    _keep(model.model.embed_tokens, None, hidden)
    model.lm_head.weight = model.model.embed_tokens.weight
    assert model.num_parameters() == shape.parameters()
    return model


def _step(student: Any, teacher: Any, optimizer: torch.optim.Optimizer, ids: Tensor) -> None:
    with torch.no_grad():
        taught = teacher(ids).logits[0].softmax(1)
    F.cross_entropy(student(ids).logits[0], taught).backward()
    nn.utils.clip_grad_norm_(student.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()


def _optimizer(model: nn.Module, rate: float) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), rate, eps=1e-8, weight_decay=0, fused=True)


def run(texts: Texts, minutes: float, _: Path) -> Iterator[dict[str, object]]:
    source = AutoModelForCausalLM.from_pretrained(setup.MODEL, dtype=torch.float32, use_cache=False)
    scores, chosen = importance(source, texts.train[: setup.CALIBRATION]), {}
    for share in setup.SHARES:
        shape = min(
            setup.candidates(share),
            key=lambda shape: setup.perplexity(cut(source, scores, shape), texts.held_out),
        )
        model = cut(source, scores, shape)
        pace = setup.seconds_per_step(
            partial(_step, model, source, _optimizer(model, 0.0), texts.train[0])
        )
        chosen[share] = shape, model, max(round(60 * minutes / len(setup.SHARES) / pace), 1)
        print(share, shape, f"{pace:.2f} s for each update", flush=True)
    yield {"method": "Source", "share": 1.0, "shape": FULL, **setup.scores(source, texts)}
    for share, (shape, model, steps) in chosen.items():
        row = {"share": share, "shape": shape}
        yield row | {"method": "Minitron", **setup.scores(model, texts)}
        optimizer = _optimizer(model, setup.LEARNING_RATE)
        schedule = get_linear_schedule_with_warmup(optimizer, round(setup.WARMUP * steps), steps)
        for ids in islice(cycle(texts.train), steps):
            _step(model, source, optimizer, ids)
            schedule.step()
        yield row | {"method": "Minitron, trained", "updates": steps, **setup.scores(model, texts)}
