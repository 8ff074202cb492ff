"""Whole steps, alone on the card: plain slicing against each of eHAT's tiers."""

import statistics
from functools import partial

import torch
import transformers

import ehat
import ehat_kernels as ek
from bench import baseline
from bench.baseline_generators import gpt_loss
from bench.baseline_llama import llama_loss
from bench.test_llama import SMALL, SMOLLM2, llama_items
from bench.workload import Loop, OwnLoop, choose_sdpa, recorder, replayed_step, stream

from .measuring import attempt, model_flops, seconds
from .worker import DEVICE, ON_GPU

BF16 = torch.bfloat16
SIDES = "replay", "plain", "library", "auto", "plain, graphed"
TINY = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 99}


def cases(once):
    """In order of value, in case time runs out."""
    steps = {
        "BERT-base, 1,700 tokens, largest": partial(bert, BF16, "full"),
        "GPT-2, 2 × 1,024": gpt,
        "SmolLM2, 4 × 512, random subnets": llama,
        "BERT-base, random subnets, fp16": partial(bert, torch.float16, "ehat"),
        "BERT-base, random subnets, fp32": partial(bert, torch.float32, "ehat"),
    }
    comparisons = side_by_side(steps, once)
    if once:
        return comparisons
    decoding = {"decoding, HAT": hat, "decoding, GPT-2": gpt_generate}
    return {"ceilings": ceilings, **comparisons, **decoding}


def side_by_side(workloads, once):
    """Each side is a case of its own, so that all can compile at once, and a deadline costs only
    the last ones. The baselines have nothing of Triton's to compile."""
    return {
        f"{name}: {side}": partial(time_side, name, workload, side, once)
        for name, workload in workloads.items()
        for side in SIDES
        if not (once and side.startswith("plain"))
    }


def ceilings():
    size = 8192 if ON_GPU else 64
    x, y = torch.randn(2, size, size, dtype=BF16, device=DEVICE)
    product, copy = (
        min(seconds(lambda op=op: [op() for _ in range(10)]) for _ in range(3)) / 10
        for op in (lambda: x @ y, lambda: y.copy_(x))
    )
    rates = f"{2 * size**3 / product / 1e12:.0f} TFLOP/s, copy {2 * x.nbytes / copy / 1e9:.0f} GB/s"
    return {"note": f"bf16 matmul {rates}"}


def bert(dtype, space, length=None):
    config = transformers.BertConfig(**{} if ON_GPU else TINY | {"intermediate_size": 32})
    with DEVICE:
        model = ehat.SupernetForSequenceClassification(config)
    space = model.load_space(space if ON_GPU else "full")
    shape = {"sequences": 32 if ON_GPU else 2, "length": length if ON_GPU else length and 8}
    items = stream(space, 4 if length or not ON_GPU else 16, config.vocab_size, **shape)

    def plain_loss(hf_model, subnet, attention_mask, **batch):
        mask = None if length else attention_mask  # which lets SDPA use flash attention
        return baseline.bert_loss(hf_model, subnet, attention_mask=mask, **batch)

    return model, transformers.BertForSequenceClassification, plain_loss, space, items, dtype


def gpt():
    config = transformers.GPT2Config(**{} if ON_GPU else TINY)
    with DEVICE:
        model = ehat.SupernetForCausalLM(config)
    ids = torch.randint(config.vocab_size, (2, 2, 1024) if ON_GPU else (2, 2, 8))
    batches = [{"input_ids": x, "attention_mask": torch.ones_like(x), "labels": x} for x in ids]

    def plain_loss(hf_model, subnet, input_ids, labels, **_):
        return gpt_loss(hf_model, subnet, input_ids, labels)

    items = [(model.full_subnet, batch) for batch in batches]
    return model, transformers.GPT2LMHeadModel, plain_loss, model.load_space("full"), items, BF16


def llama():
    config = transformers.LlamaConfig(**SMOLLM2 if ON_GPU else SMALL | {"vocab_size": 99})
    with DEVICE:
        model = ehat.SupernetForCausalLM(config)
    items = llama_items(model, (4, 512) if ON_GPU else (2, 8))[: None if ON_GPU else 2]
    for _, batch in items:
        batch["attention_mask"] = torch.ones_like(batch["input_ids"])

    def plain_loss(hf_model, subnet, input_ids, labels, **_):
        return llama_loss(hf_model, subnet, input_ids, labels)

    space = ehat.SearchSpace.of(subnet for subnet, _ in items)
    return model, transformers.LlamaForCausalLM, plain_loss, space, items, BF16


def time_side(name, workload, side, once):
    """Each side starts from the same weights, and has the card's memory to itself."""
    torch.manual_seed(0)
    source, stock, plain_loss, space, items, dtype = workload()
    if side == "plain, graphed" and not (space.size == 1 and ON_GPU):
        return {}

    def fresh(kind):
        with DEVICE:
            model = kind(source.config)
        model.load_state_dict(source.state_dict(), strict=False)
        return model.train()

    def plain(**options):
        hf_model = fresh(stock)
        loop = Loop(
            hf_model, torch.optim.AdamW(hf_model.parameters(), 2e-5, fused=True, **options), dtype
        )
        loop.loss = lambda subnet, batch: plain_loss(hf_model, subnet, **batch)
        if ON_GPU:
            passes = partial(seconds, lambda: [loop.forward(*item).backward() for item in items])
            choose_sdpa(loop, passes, with_math=items[0][1]["input_ids"].size(1) <= 512)
            loop.optimizer.zero_grad()
        return loop

    def eager(backend):
        model = fresh(type(source))
        loop = OwnLoop(model, ek.SlicedAdamW(model.parameters(), 2e-5), dtype)
        loop.loss = lambda subnet, batch: model(**batch, subnet=subnet).loss
        return ek.use_backend(backend)(loop.step)

    def replayed():
        train_step = replayed_step(fresh(type(source)), space, dtype)

        def step(subnet, batch):
            loss = train_step(batch, subnet)
            assert train_step.can_replay, "a capture failed"
            return loss

        return step

    make = {
        "plain": lambda: plain().step,
        "plain, graphed": lambda: graphed(plain(capturable=True), items),
        "replay": replayed,
    }.get(side, partial(eager, side))
    flops = None if dtype == torch.float32 else model_flops(source, items)
    return {"step": name, "sides": {side: attempt(make, items, once)}, "flops": flops}


def graphed(loop, items):
    """Plain PyTorch can capture one fixed subnet, on batches padded to one shape."""
    subnet, widest = max(items, key=lambda item: item[1]["input_ids"].size(1))
    inputs, loss = loop.to_device(widest), torch.zeros((), device=DEVICE)

    def work():
        loss.copy_(loop.step(subnet, inputs))

    (graph_recorder := recorder()).warm_up(work)
    replay = graph_recorder.capture(work)

    def step(_, batch):
        for name, x in batch.items():
            padding = (0, inputs[name].size(-1) - x.size(-1))
            inputs[name].copy_(torch.nn.functional.pad(x, padding), non_blocking=True)
        replay()
        return loss.clone()

    step.loop = loop  # the graph holds only the addresses of its weights
    return step


def interleaved(sides):
    times = {name: [] for name in sides}
    for _ in range(7 if ON_GPU else 2):
        for name, work in sides.items():
            times[name].append(seconds(work))
    rows = {
        n: {"ms": 1e3 * statistics.median(t[1:]), "first step s": t[0]} for n, t in times.items()
    }
    return {"sides": rows}


def hat():
    """HAT's latency protocol, with five beams and bf16 weights."""
    from bench.baseline_generators import hat_decode
    from bench.test_generators import cached_decode, hat_model

    model = hat_model(not ON_GPU).eval().to(BF16)
    source, tokens = (torch.randint(4, 99, s, device=DEVICE) for s in [(1, 30), (30, 5)])
    call = model, model.load_space().largest, source, tokens
    return interleaved({"plain": partial(hat_decode, *call), "auto": partial(cached_decode, *call)})


def gpt_generate():
    """Thirty new tokens for one prompt, against transformers' `generate`."""
    config = transformers.GPT2Config(**{} if ON_GPU else TINY)
    ids, sides = torch.randint(99, (1, 30), device=DEVICE), {}
    for name, kind in ("plain", transformers.GPT2LMHeadModel), ("auto", ehat.SupernetForCausalLM):
        model = kind(config).eval().to(DEVICE, BF16)
        lengths = {"min_new_tokens": 30, "max_new_tokens": 30}
        ends = {"eos_token_id": 0, "pad_token_id": 0}
        sides[name] = partial(model.generate, ids, **lengths, **ends)
    return interleaved(sides)
