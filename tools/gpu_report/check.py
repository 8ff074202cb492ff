"""Is it right? These come before any timing."""

import copy
import tempfile
import warnings
from functools import partial

import torch
import transformers
from accelerate.state import AcceleratorState

import ehat
import ehat_kernels as ek
from bench.workload import examples_of, replayed_step, stream
from ehat_kernels.check.cases import checks

from .worker import DEVICE, ON_GPU

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
PARTS = 3
SIZES = {"hidden_size": 128, "num_hidden_layers": 3, "num_attention_heads": 2}
SPACE = ehat.SearchSpace([60, 128], [1, 2], [100, 256], [1, 2, 3])


def cases(once):
    repeats = 1 if once or not ON_GPU else 5  # a race shows only now and then
    # Compiling takes over a minute for one dtype's kernels, so several processes share that.
    checks = {
        f"own kernels, {name}, {part + 1} of {PARTS}": partial(
            kernels, None, dtype, repeats, slice(part, None, PARTS)
        )
        for name, dtype in DTYPES.items()
        for part in range(PARTS)
        if ON_GPU or name == "bf16"
    }
    checks["replay against eager"] = partial(replay_against_eager, 50 if repeats > 1 else 3)
    checks |= {
        f"{backend}, {name}": partial(kernels, backend, dtype, repeats)
        for backend in ("library", "library:torch")
        for name, dtype in DTYPES.items()
        if ON_GPU or name == "bf16"
    }
    checks["an fp16 overflow"] = overflow
    checks["generate"] = generate
    checks["a large layer"] = large_layer
    return checks | {f"a run's trial, {name}": partial(trial, name) for name in ("bf16", "fp16")}


def kernels(backend, dtype, repeats, chosen=slice(None)):
    """What `ehat check` runs, with outputs that start as NaN."""
    backend, failures = backend or (ek.active_backend(DEVICE) if ON_GPU else "triton"), {}
    assert backend in ("cuda", "triton", "library", "library:torch"), backend
    for kernel, check in [*checks(backend, DEVICE.type, dtype)][chosen] * repeats:
        try:
            check()
        except AssertionError as error:
            failures[kernel] = str(error)
    assert not failures, failures


def small_bert(**changes):
    config = transformers.BertConfig(intermediate_size=256, **SIZES | changes)
    return ehat.SupernetForSequenceClassification(config).to(DEVICE).train()


def replay_against_eager(steps):
    model = small_bert(hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    reference, settings = copy.deepcopy(model), {"lr": 1e-3, "eps": 1e-3, "weight_decay": 0}
    step = replayed_step(
        model, SPACE, torch.float32, ek.SlicedAdamW(model.parameters(), **settings)
    )
    optimizer = torch.optim.AdamW(reference.parameters(), **settings)
    for subnet, batch in stream(SPACE, steps):
        with ek.use_backend("torch"):
            (loss := reference(**batch, subnet=subnet).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.testing.assert_close(step(batch, subnet), loss.detach(), rtol=1e-3, atol=0)
    assert step.can_replay, "a capture failed"
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=1e-4)


def overflow():
    model = small_bert()
    step, [(subnet, batch)] = replayed_step(model, SPACE, torch.float16), stream(SPACE, 1)
    for scale in 8.0, 8.0, 2.0**60, 8.0:
        before = model.classifier.bias.clone()
        step.steps._update.loss_scale.fill_(scale)
        step(batch, subnet)
        assert torch.equal(model.classifier.bias, before) == (scale > 8), scale
    assert all(parameter.isfinite().all() for parameter in model.parameters())


def generate():
    config = transformers.GPT2Config(n_embd=128, n_layer=2, n_head=2, initializer_range=0.1)
    model = ehat.SupernetForCausalLM(config).to(DEVICE).eval()
    for beams, rows in [(1, 1), (4, 1), (5, 3)] * 2:
        prompts = torch.randint(config.vocab_size, (rows, 9), device=DEVICE)
        call = partial(model.generate, prompts, num_beams=beams, max_new_tokens=12)
        with ek.use_backend("torch"):
            expected = call(return_dict_in_generate=True)
        got = call(return_dict_in_generate=True)
        torch.testing.assert_close(dict(got), dict(expected), rtol=1e-4, atol=1e-4)


def large_layer():
    """One of BERT-base's at 32 × 384 tokens, on Triton alone. ncu profiles this too."""
    width, shape = (768, (32, 384)) if ON_GPU else (24, (1, 3))
    config = transformers.BertConfig(hidden_size=width, intermediate_size=4 * width, vocab_size=9)
    config.num_hidden_layers, config.num_attention_heads = 1, max(width // 64, 1)
    model, results = ehat.SupernetForQuestionAnswering(config).to(DEVICE).eval(), []
    ids, spans = torch.randint(9, shape), torch.randint(shape[1], (2, shape[0]))
    for backend in "triton", "library:torch":
        with ek.use_backend(backend), torch.autocast(DEVICE.type, torch.bfloat16):
            loss = model(ids, start_positions=spans[0], end_positions=spans[1]).loss
        results.append(
            torch.cat([g.flatten() for g in torch.autograd.grad(loss, model.parameters())])
        )
    error = float((results[0] - results[1]).norm() / results[1].norm())
    assert error < 0.05, f"the gradient is off by {error:.1%}"
    return {"note": f"the gradients differ by {error:.1%}"}


def trial(precision):
    """The trainer's own check and choice, on the sandwich rule with distillation. Its times are
    not from a quiet card."""
    if not ON_GPU:
        return {"skipped": "it needs a GPU"}
    AcceleratorState._reset_state(True)
    model = ehat.SupernetForSequenceClassification(transformers.BertConfig())
    data = examples_of(stream(model.load_space("ehat"), 4))
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.filterwarnings("error", "training on|running without|eHAT falls back")
        recipe = {"sampling": "sandwich", "distill": True, "mixed_precision": precision}
        config = ehat.TrainingConfig(output_dir=folder, max_steps=4, **recipe)
        trainer = ehat.Trainer(model, config, data, data[:8], space="dynabert")
        trainer.train()
    return {"note": str(trainer._step.tier)}
