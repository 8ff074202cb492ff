"""A Llama of 1B parameters at 8 × 2,048 tokens, against `torch.compile` and Liger.

eHAT and plain slicing train a subnet of the whole model. The two peers cannot, so they get an
ordinary model of just that shape, which also leaves their optimizer less to do. Each side is a case
of its own, so that a deadline costs only the last ones.
"""

from functools import partial
from importlib.util import find_spec

import torch
import torch.nn.functional as F
import transformers

import ehat
import ehat_kernels as ek
from bench.baseline_llama import llama_loss
from bench.workload import Loop, choose_sdpa

from .measuring import attempt, model_flops, seconds
from .worker import DEVICE, ON_GPU

# Llama 3.2's smallest
SIZES = {"hidden_size": 2048, "num_hidden_layers": 16, "intermediate_size": 8192}
SIZES |= {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256}
TINY = {"hidden_size": 32, "num_hidden_layers": 2, "intermediate_size": 32, "vocab_size": 99}
TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2}
BATCH = (8, 2048) if ON_GPU else (2, 8)


def cases(once, is_cut=False):
    sides = {"TrainStep": train_step, "plain": plain, "torch.compile": compiled}
    sides["Liger"] = liger  # last, since it patches transformers for the whole process
    name = f"Llama of 1B, 8 × 2,048, {'cut' if is_cut else 'whole'}"
    return {f"{name}: {side}": partial(run, name, side, sides[side], is_cut) for side in sides}


def supernet():
    """With the same weights for every side."""
    torch.manual_seed(0)
    with DEVICE:
        config = transformers.LlamaConfig(**SIZES if ON_GPU else TINY, tie_word_embeddings=True)
        return ehat.SupernetForCausalLM(config).train()


def subnet_of(model, is_cut):
    """The cut one has three quarters of the layers and of their FFN, and half of the heads."""
    if not is_cut:
        return model.full_subnet
    config, depth = model.config, model.config.num_hidden_layers * 3 // 4
    group = config.num_attention_heads // config.num_key_value_heads
    layer = [config.num_key_value_heads // 2], [group], [config.intermediate_size * 3 // 4]
    return ehat.GroupedSpace([config.hidden_size], *layer, [depth], config.head_dim).largest


def run(name, side, make, is_cut):
    if side == "Liger" and not (ON_GPU and find_spec("liger_kernel")):
        return {"skipped": "it needs liger_kernel and a GPU"}
    with torch.device("meta"):
        shell = ehat.SupernetForCausalLM(transformers.LlamaConfig(**SIZES if ON_GPU else TINY))
    subnet, generator = subnet_of(shell, is_cut), torch.Generator().manual_seed(0)
    ids = torch.randint(shell.config.vocab_size, (2, *BATCH), generator=generator)
    items = [
        (subnet, {"input_ids": x, "attention_mask": torch.ones_like(x), "labels": x}) for x in ids
    ]
    measured = attempt(partial(make, items), items, once=False)
    return {"step": name, "sides": {side: measured}, "flops": model_flops(shell, items)}


def train_step(items):
    """On the library tier, which its trial gives a pass of this size."""
    model = supernet()
    optimizer, space = ek.SlicedAdamW(model.parameters(), 2e-5), ehat.SearchSpace.of([items[0][0]])
    step = ehat.TrainStep(model, optimizer, space, autocast=torch.bfloat16)
    return ek.use_backend("library")(lambda subnet, batch: step(batch, subnet))


def stock_loop(subnet, loss_of):
    """`loss_of(model)` gives the loss as a function of a subnet and the ids."""
    source = supernet() if subnet is None else supernet().get_active_subnet(subnet)
    with DEVICE:
        model = transformers.LlamaForCausalLM(source.config)
    model.load_state_dict(source.state_dict(), strict=False)
    loop = Loop(model, torch.optim.AdamW(model.parameters(), 2e-5, fused=True), torch.bfloat16)
    loss = loss_of(model)
    loop.loss = lambda subnet, batch: loss(subnet, batch["input_ids"])
    return loop


def with_fastest_sdpa(loop, item):
    if ON_GPU:
        choose_sdpa(loop, partial(seconds, lambda: loop.forward(*item).backward()), with_math=False)
        loop.optimizer.zero_grad()
    return loop.step


def plain(items):
    loop = stock_loop(None, lambda model: lambda subnet, ids: llama_loss(model, subnet, ids, ids))
    return with_fastest_sdpa(loop, items[0])


def liger(items):
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    def loss_of(model):
        apply_liger_kernel_to_llama(model=model)
        return lambda _, ids: model(input_ids=ids, labels=ids, use_cache=False).loss

    return with_fastest_sdpa(stock_loop(items[0][0], loss_of), items[0])


def compiled(items):
    """Layer by layer, and the output layer with its loss, which compiles in a fraction of the time
    that the whole model would take."""
    backend = "inductor" if ON_GPU else "eager"

    def loss_of(model):
        for layer in model.model.layers:
            layer.compile(backend=backend)

        @torch.compile(backend=backend)
        def cross_entropy(states, ids):
            logits = model.lm_head(states[:, :-1]).flatten(0, 1)
            return F.cross_entropy(logits.float(), ids[:, 1:].flatten())

        return lambda _, ids: cross_entropy(model.model(ids, use_cache=False)[0], ids)

    return stock_loop(items[0][0], loss_of).step
