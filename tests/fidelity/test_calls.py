"""A call does what it says, or raises."""

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

import ehat
import ehat_kernels as ek

from ..support.generators import tiny_gpt, tiny_translator
from ..support.models import tiny_model
from ..support.runs import assert_identical, make_trainer, train, weights_in

IDS = torch.tensor([[5, 6, 2]])


class Adapted(nn.Module):
    """As PEFT wraps a linear layer."""

    def __init__(self, base):
        super().__init__()
        self.base_layer, self.lora = base, nn.Linear(*reversed(base.weight.shape))

    weight, bias = (
        property(lambda self, n=n: getattr(self.base_layer, n)) for n in ("weight", "bias")
    )

    def forward(self, x):
        return self.base_layer(x) + self.lora(x)


@pytest.mark.parametrize("make", [tiny_model, tiny_gpt, tiny_translator])
def test_every_hook_fires_or_raises(make):
    model = make()
    more = {"decoder_input_ids": IDS} if model.is_encoder_decoder else {}
    for name, module in model.named_modules():
        calls = []
        with module.register_forward_hook(lambda *_, calls=calls: calls.append(1)):
            try:
                model(IDS, **more)
            except ehat.InputError as error:
                assert str(error).startswith(f"{name} has a hook")
            else:
                assert calls, name


def test_an_adapter_is_refused_wherever_it_would_be_left_out():
    model = tiny_gpt("gpt_neo")
    attention = model.transformer.h[1].attn["attention"]
    attention["q_proj"] = Adapted(attention["q_proj"])
    for call in model, model.generate, lambda _: model.get_active_subnet():
        with pytest.raises(ehat.InputError, match=r"h\.1\.attn\.attention\.q_proj has a hook or"):
            call(IDS)
    module = ek.SlicedMultiheadAttention(8, 2)
    module.out_proj = Adapted(module.out_proj)
    with pytest.raises(RuntimeError, match="out_proj is never called"):
        module(torch.ones(3, 8))


def test_decoding_refuses_a_hook_on_a_layer():
    model = tiny_gpt()
    model.blocks()[1].register_forward_hook(lambda *_: None)
    with pytest.raises(ehat.InputError, match="layer 1 has a hook"):
        model.generate(IDS)


def test_a_parametrisation_is_followed():
    model = tiny_model()
    dense = nn.utils.parametrizations.weight_norm(model.blocks()[0].output["dense"])
    model(IDS).logits.sum().backward()
    assert dense.parametrizations.weight.original0.grad.any()


def test_higher_derivatives_raise_on_the_kernels_and_work_on_the_reference():
    weight, x = torch.randn(8, 8), torch.randn(3, 8, requires_grad=True)

    def second():
        out = ek.sliced_linear(x, weight, activation="gelu").sum()
        return torch.autograd.grad(torch.autograd.grad(out, x, create_graph=True)[0].sum(), x)[0]

    @torch.no_grad()
    def forward():
        with forward_ad.dual_level():
            out = ek.sliced_linear(forward_ad.make_dual(x, torch.ones_like(x)), weight)
            return forward_ad.unpack_dual(out).tangent

    for derivative in second, forward:
        with pytest.raises(RuntimeError, match=f"no {derivative.__name__} derivative"):
            derivative()
        with ek.use_backend("torch"):
            assert derivative().any()


@pytest.mark.parametrize("edited", ["key_mask", "offsets", "scale", "rate", "size"])
def test_device_data_edited_before_backward_is_refused(edited):
    x, weights = torch.randn(6, 8, requires_grad=True), [torch.randn(8, 8)] * 4
    data = {"key_mask": torch.ones(6, dtype=torch.bool), "offsets": torch.tensor([0, 2, 6])}
    data |= {"scale": torch.tensor(0.5), "rate": torch.tensor(0.1)}
    data |= {"size": torch.tensor(2, dtype=torch.int32)}
    options = {key: data[key] for key in ("key_mask", "offsets", "scale")}
    options |= {"dropout": data["rate"], "num_heads": ek.Size(data["size"], 4)}
    outs = [
        ek.attention(x, x, x, **options),
        ek.sliced_multi_head_attention(x, weights, None, **options),
    ]
    if edited == "rate":
        outs += [ek.dropout(x, data["rate"]), ek.sliced_layer_norm(x, dropout=data["rate"])]
    if edited == "size":
        outs += [ek.sliced_feed_forward(x, weights[:2], None, options["num_heads"])]
    data[edited].fill_(1)
    for out in outs:
        with pytest.raises(RuntimeError, match="modified in place"):
            out.sum().backward()


def test_a_16_bit_model_trains_in_32_bits_and_says_so(tmp_path):
    with pytest.warns(UserWarning, match="become float32"):
        train(tmp_path / "narrow", tiny_model().bfloat16(), max_steps=3, learning_rate=1e-5)
    train(tmp_path / "wide", tiny_model().bfloat16().float(), max_steps=3, learning_rate=1e-5)
    assert_identical(weights_in(tmp_path / "narrow"), weights_in(tmp_path / "wide"))


def test_the_trainer_leaves_no_autocast_on_the_model(tmp_path):
    trainer = make_trainer(tmp_path, max_steps=1, mixed_precision="bf16")
    trainer.train()
    saved = type(trainer.model).from_pretrained(tmp_path / "last")
    assert_identical(trainer.model.eval()(IDS).logits, saved(IDS).logits)
    assert "forward" not in vars(trainer.model)


def test_the_launchers_accumulation_does_not_scale_the_gradient(tmp_path, monkeypatch):
    train(tmp_path / "plain", max_steps=2, adam_epsilon=1.0)
    monkeypatch.setenv("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "8")
    with pytest.warns(UserWarning, match="8 accumulation steps are not used"):
        train(tmp_path / "launched", max_steps=2, adam_epsilon=1.0)
    assert_identical(weights_in(tmp_path / "plain"), weights_in(tmp_path / "launched"))
