"""eHAT inside other people's loops."""

import copy
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import ehat
import ehat_kernels as ek
from examples import hugging_face_trainer, swap_modules

from .support.backends import HAS_GPU
from .support.generators import GPT_SUBNETS, padded, sentences, tiny_gpt, tiny_translator
from .support.models import tiny_batch, tiny_model
from .support.runs import assert_identical

SUBNET = ehat.Subnet(18, [3, 2], [7, 40])


def gpt_case():
    ids, mask = padded(sentences([7, 2, 5]), 0)
    batch = {"input_ids": ids, "attention_mask": mask, "labels": ids.where(mask == 1, -100)}
    return tiny_gpt(resid_pdrop=0.1, attn_pdrop=0.1), batch | {"subnet": SUBNET}


def translation_case():
    model, (ids, mask) = tiny_translator(dropout=0.1), padded(sentences([7, 2, 5]), 1)
    batch = {"input_ids": ids, "attention_mask": mask, "labels": ids}
    return model, batch | {"subnet": model.load_space().smallest}


CASES = {
    "bert": lambda: (tiny_model(), tiny_batch() | {"subnet": SUBNET}),
    "gpt": gpt_case,
    "translation": translation_case,
}
every_family = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def loss_and_grads(model, batch):
    torch.manual_seed(1)
    model.zero_grad()
    loss = model(**batch).loss
    loss.backward()
    return loss, {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def test_swapping_modules_changes_no_result(capsys):
    plain = swap_modules.Supernet(*swap_modules.PLAIN).eval()
    swapped = swap_modules.Supernet(*swap_modules.SWAPPED).eval()
    swapped.load_state_dict(plain.state_dict())
    ids, results = torch.randint(1000, (3, 9)), []
    for model in plain, swapped:
        logits = model(ids, 384, 4, 512)
        results.append([logits, torch.autograd.grad(logits.sum(), list(model.parameters()))])
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-4)
    swap_modules.main(steps=1)
    assert re.search(r"swapped \d+ ms", capsys.readouterr().out)


def test_hugging_faces_trainer_trains_every_size(small_bert, capsys):
    hugging_face_trainer.main(small_bert)
    scores = re.findall(r"subnet's accuracy is ([\d.]+)", capsys.readouterr().out)
    assert len(scores) == 2 and min(map(float, scores)) > 0.9


def test_a_whole_step_inside_torch_compile():
    """Every op, with dropout and changing sizes, and with backward and the update inside too."""

    def step(optimizer, ids, width):
        table, first, second, gain, shift = optimizer.param_groups[0]["params"]
        x = ek.dropout(ek.sliced_embedding(ids, table, width), 0.1).sin()
        x = x + ek.attention(*ek.sliced_qkv(x, [first] * 3, None, width), 2, dropout=0.1)
        x = ek.sliced_multi_head_attention(x * 2, [first, second] * 2, None, 2, causal=True)
        x = ek.sliced_feed_forward(x.cos(), [first, second], None, 9)
        x = ek.sliced_linear(ek.sliced_layer_norm(x + 1, gain, shift), second, shift, width)
        loss = ek.sliced_cross_entropy(x.flatten(0, 1).tanh(), table, None, ids.flatten())
        loss.backward()
        grads = [weight.grad for weight in optimizer.param_groups[0]["params"]]
        optimizer.step()
        optimizer.zero_grad()
        return loss, grads

    results = []
    for run in step, torch.compile(step, dynamic=True, options={"fallback_random": True}):
        torch.manual_seed(0)
        shapes = (30, 16), (16, 16), (16, 16), (16,), (16,)
        weights = [(0.3 * torch.randn(shape)).requires_grad_() for shape in shapes]
        optimizer, ids = ek.SlicedAdamW(weights, 0.01), torch.randint(30, (3, 7))
        results.append([weights, *(run(optimizer, ids, width) for width in (16, 6, 12))])
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-4)


@every_family
def test_a_compiled_model(case):
    model, batch = case()
    expected = loss_and_grads(model.train(), batch)
    model.compile(backend="aot_eager")
    torch.testing.assert_close(loss_and_grads(model, batch), expected)


@every_family
@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
def test_gradient_checkpointing_repeats_the_dropout_and_saves_less(case):
    (model, batch), results, saved = case(), [], []
    for _ in range(2):
        saved.append(sizes := [])
        keep = lambda x, sizes=sizes: sizes.append(x.numel()) or x  # noqa: E731
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
            results.append(loss_and_grads(model.train(), batch))
        model.gradient_checkpointing_enable()
    assert_identical(*results)
    assert sum(saved[1]) < sum(saved[0]) / 2
    with pytest.raises(ehat.InputError, match="use_reentrant=False"):
        model.gradient_checkpointing_enable({"use_reentrant": True})


@every_family
def test_a_copy_has_its_own_weights_and_default_subnet(case):
    model, batch = case()
    model.set_sample_config(batch.pop("subnet"))
    expected, duplicate = loss_and_grads(model, batch), copy.deepcopy(model)
    model.set_sample_config(None)
    for parameter in model.parameters():
        parameter.detach().fill_(torch.nan)
    assert_identical(loss_and_grads(duplicate, batch), expected)


@every_family
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
def test_a_used_model_moves_between_dtypes_and_devices(case, dtype):
    model, batch = case()
    model.to(dtype).float()  # rounds the weights
    expected, weights = model(**batch).loss, copy.deepcopy(model.state_dict())
    moved = model.to(dtype)(**batch).loss.float()
    torch.testing.assert_close(moved, expected, atol=0, rtol=max(4 * torch.finfo(dtype).eps, 1e-6))
    model.float().to("cuda" if HAS_GPU else "meta").to_empty(device="cpu").load_state_dict(weights)
    assert_identical(model(**batch).loss, expected)


def test_two_threads_use_one_model_with_their_own_subnets_and_back_ends():
    model, batch = tiny_model(), tiny_batch()

    def work(subnet, backend):
        with ek.use_backend(backend):
            loss = model(**batch, subnet=subnet).loss
        return loss, torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)

    jobs = [(subnet, backend) for subnet in GPT_SUBNETS for backend in ("cpu", "torch")] * 10
    with ThreadPoolExecutor(2) as pool:
        together = list(pool.map(work, *zip(*jobs, strict=True)))
    assert_identical(together, [work(*job) for job in jobs])


def sliced_encoder():
    """torch's own, and a copy with each module swapped."""
    layer = torch.nn.TransformerEncoderLayer(32, 4, 64, 0.0, batch_first=True)
    swapped = copy.deepcopy(stock := torch.nn.TransformerEncoder(layer, 2).eval())
    for layer in swapped.layers:
        layer.self_attn = ek.SlicedMultiheadAttention(32, 4, batch_first=True)
        layer.linear1, layer.norm1 = ek.SlicedLinear(32, 64), ek.SlicedLayerNorm(32)
    swapped.load_state_dict(stock.state_dict())
    return stock, swapped.eval()


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@torch.no_grad()
def test_torchs_encoder_evaluates_a_padded_batch():
    (stock, swapped), x = sliced_encoder(), torch.randn(2, 5, 32)
    padding = {"src_key_padding_mask": torch.arange(5) >= torch.tensor([[5], [3]])}
    torch.testing.assert_close(swapped(x, **padding), expected := stock(x, **padding))
    real = ~padding["src_key_padding_mask"]
    plain = ek.to_plain(swapped, x, **padding)
    torch.testing.assert_close(plain(x, **padding)[real], expected[real])


@pytest.mark.parametrize("name", ["key_padding_mask", "attn_mask"])
def test_an_integer_mask_is_refused_as_in_torch(name):
    with pytest.raises(TypeError, match=f"{name} must be bool"):
        ek.SlicedMultiheadAttention(8, 2)(torch.randn(3, 3, 8), **{name: torch.ones(3, 3).long()})


def test_flops_are_counted_as_for_plain_slicing():
    counts = []
    for modules in swap_modules.PLAIN, swap_modules.SWAPPED:
        model = swap_modules.Supernet(*modules)
        with FlopCounterMode(display=False) as counter:
            model(torch.randint(1000, (3, 9)), 384, 4, 512).sum().backward()
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


class Narrow(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm = ek.SlicedEmbedding(50, 32), ek.SlicedRMSNorm(32)
        self.attend, self.skipped = ek.SlicedMultiheadAttention(32, 4), ek.SlicedLinear(32, 32)
        self.add_norm, self.out = ek.SlicedLayerNorm(32), ek.SlicedLinear(32, 16)

    def forward(self, ids):
        x = self.norm(self.embed(ids, 24).to(self.norm.weight.dtype), full_width=32)
        mixed, _ = self.attend(x, key_padding_mask=ids.T == 0, num_heads=2, head_size=8)
        return self.out(self.add_norm(mixed, residual=x), 10, activation="gelu")


@pytest.mark.filterwarnings("ignore")
@torch.no_grad()
def test_a_plain_copy_has_one_size_and_goes_to_onnx_and_int8():
    model, ids = Narrow().eval(), torch.tensor([[5, 6], [7, 8], [9, 0]])
    plain, expected = ek.to_plain(model, ids), model(ids)
    torch.testing.assert_close(plain(ids), expected)
    kept = 50 * 24 + 3 * 24 + 3 * 25 * 16 + 17 * 24 + 25 * 10
    assert sum(x.numel() for x in plain.parameters()) == kept
    torch.testing.assert_close(torch.onnx.export(plain, (ids,), verbose=False)(ids)[0], expected)
    quantised = torch.ao.quantization.quantize_dynamic(plain, {torch.nn.Linear})
    assert not any(type(module) is torch.nn.Linear for module in quantised.modules())
    torch.testing.assert_close(quantised(ids), expected, atol=0.1, rtol=0)
