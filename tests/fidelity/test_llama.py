"""Llama, Mistral, the Qwens and ModernBERT against transformers, whole and cut."""

import os
import random
from pathlib import Path

import pytest
import torch
import transformers

import ehat
import ehat_kernels as ek
from ehat.pruning.importance import order_by_importance
from ehat.training.steps.graph_inputs import StepInputs, numbers_in
from ehat_kernels.check.compare import poisoned_buffers

from ..support.llamas import IDS, LLAMAS, UNEVEN, UNIFORM, save_llama
from ..support.stock import save_stock

MASK = (IDS != 1).long()
LLAMA3 = {"rope_type": "llama3", "rope_theta": 100.0, "factor": 4.0, "low_freq_factor": 1.0}
LLAMA3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 32}
SCALINGS = [{"rope_type": "linear", "rope_theta": 50.0, "factor": 3.0}, LLAMA3]


def logits(model, **options):
    return model(IDS, attention_mask=MASK, **options).logits[MASK != 0]


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("kind", LLAMAS)
def test_logits_gradients_counts_and_text_are_those_of_transformers(kind, tied):
    stock, ours = save_llama(kind, tie_word_embeddings=tied)
    torch.testing.assert_close(logits(ours), logits(stock))
    for model in ours, stock.requires_grad_():
        model(IDS[:1], labels=IDS[:1]).loss.backward()
    for name, theirs in stock.named_parameters():
        gap = ours.get_parameter(name).grad - theirs.grad
        assert gap.norm() < 1e-5 * theirs.grad.norm(), name
    assert ours.count_parameters() == stock.num_parameters()
    settings = {"attention_mask": MASK, "max_new_tokens": 6, "min_new_tokens": 6}
    assert torch.equal(ours.generate(IDS, **settings), stock.generate(IDS, **settings))


@pytest.mark.parametrize("scaling", SCALINGS)
def test_rotary_scalings(scaling):
    stock, ours = save_llama(rope_parameters=dict(scaling))
    torch.testing.assert_close(logits(ours), logits(stock))


def test_other_scalings_are_refused_by_name():
    with pytest.raises(ehat.InputError, match="yarn"):
        save_llama(rope_parameters={"rope_type": "yarn", "rope_theta": 100.0, "factor": 2.0})


def test_a_sharded_checkpoint_in_16_bits():
    save_llama()[0].bfloat16().save_pretrained("shards", max_shard_size="20KB")
    assert len([*Path("shards").glob("*.safetensors")]) > 2
    kinds = ehat.SupernetForCausalLM, transformers.AutoModelForCausalLM
    torch.testing.assert_close(
        *(logits(k.from_pretrained("shards", dtype="float32")) for k in kinds)
    )
    assert logits(kinds[0].from_pretrained("shards")).dtype == torch.bfloat16


@pytest.mark.parametrize("subnet", [UNIFORM, UNEVEN], ids=["uniform", "uneven"])
@pytest.mark.parametrize("kind", LLAMAS)
def test_a_subnet_is_its_export(kind, subnet):
    _, ours = save_llama(kind, tie_word_embeddings=kind == "qwen2")
    done = ehat.export("model", "out", subnet=subnet)
    assert done.needs_remote_code == (subnet is UNEVEN)
    stock = transformers.AutoModelForCausalLM.from_pretrained("out", trust_remote_code=True)
    assert stock.num_parameters() == ours.count_parameters(subnet)
    torch.testing.assert_close(logits(ours, subnet=subnet), logits(stock))
    torch.testing.assert_close(logits(type(ours).from_pretrained("out")), logits(stock))
    settings = {"attention_mask": MASK, "max_new_tokens": 6, "min_new_tokens": 6}
    assert torch.equal(
        ours.generate(IDS, subnet=subnet, **settings), stock.generate(IDS, **settings)
    )


def test_an_export_runs_in_onnx_runtime():
    save_llama("qwen3", use_sliding_window=False)
    assert ehat.export("model", "out", subnet=UNIFORM, onnx=True).differences["ONNX Runtime"] < 1e-5


@pytest.mark.parametrize("kind", ["qwen2", "qwen3"])
def test_sizes_on_the_device_change_nothing(family, kind):
    model = save_llama(kind)[1].to(family.device)
    space = ehat.GroupedSpace([32, 48], [1, 2], [2, 3], [24, 40], [2], 8, [3, 1])
    subnet, batch = ehat.Subnet(32, [4, 3], [24, 40], [8, 8], [1, 3], [2, 1]), {"input_ids": IDS}
    extremes = [numbers_in(model.sizes_of(extreme, False)) for extreme in space.extremes()]
    inputs = StepInputs(extremes, {"input_ids": ((2, 8), torch.int32)}, model.device)
    inputs.upload(batch, numbers_in(sizes := model.sizes_of(subnet, False)))

    def gradients(sizes):
        ids, mask = IDS.to(model.device), MASK.to(model.device)
        loss = model(ids, mask, labels=ids, subnet=sizes, output_logits=False).loss
        return torch.autograd.grad(loss, [*model.parameters()], materialize_grads=True)

    expected = gradients(sizes)
    with poisoned_buffers():
        torch.testing.assert_close(gradients(inputs.following(sizes)), expected)


@pytest.mark.parametrize("kind", LLAMAS)
def test_the_named_spaces_fit_and_stock_needs_no_code(kind):
    _, ours = save_llama(kind, hidden_size=96, intermediate_size=128, head_dim=16)
    ours.config.ehat_rotation = "any"
    space = ours.load_space("default")
    assert space.largest == ours.full_subnet and space.smallest.num_layers == 3
    space.save("space.json")
    assert ours.load_space("space.json") == space
    ours.checked(space.sample(random.Random(0)))
    assert not any(ours.get_active_subnet(s).export_spec().files for s in ours.load_space("stock"))


def test_subnets_that_cannot_be_are_refused():
    _, ours = save_llama()
    for subnet, cause in [
        (ehat.Subnet(48, [6], [8]), "key_heads is 6"),
        (ehat.Subnet(48, [4], [8], [8], None, [1]), "for each key head is 4"),
        (ehat.Subnet(24, [6], [8], key_heads=[2]), "head_sizes of 8"),
    ]:
        with pytest.raises(ehat.SubnetError, match=cause):
            ours(IDS, subnet=subnet)


def modernbert(head, **changes):
    sizes = {"hidden_size": 24, "num_hidden_layers": 4, "num_attention_heads": 3}
    stock, _ = save_stock("model", "modernbert", head, **sizes | changes)
    return stock, getattr(ehat, f"SupernetFor{head}").from_pretrained("model")


@pytest.mark.parametrize("head", ["SequenceClassification", "TokenClassification", "MaskedLM"])
@pytest.mark.parametrize(
    "subnet",
    [
        ehat.Subnet(16, [2] * 2, [9] * 2, layers=[0, 3]),
        ehat.Subnet(20, [1, 3], [9, 24], [8] * 2),
    ],
    ids=["uniform", "uneven"],
)
def test_modernbert_whole_and_cut(head, subnet):
    (stock, ours), ids = modernbert(head), IDS % 50 * MASK.flip(1)
    small, real = ours.get_active_subnet(subnet), ids != 0
    assert ours.count_parameters() == stock.num_parameters()
    assert ours.count_parameters(subnet) == small.num_parameters()
    for shape, plain in (None, stock), (subnet, small.hf_model()):
        got, expected = ours(ids, real, subnet=shape).logits, plain(ids, attention_mask=real).logits
        torch.testing.assert_close(*(x[real] if x.dim() == 3 else x for x in (got, expected)))
    with pytest.raises(ehat.SubnetError, match="keep layer 0"):
        ours(ids, subnet=ehat.Subnet(24, [3], [9], layers=[1]))


@pytest.mark.parametrize("kind", ["qwen2", "qwen3", "modernbert"])
def test_sorting_by_importance_keeps_the_output(kind):
    ours, ids = (modernbert("MaskedLM") if kind == "modernbert" else save_llama(kind))[1], IDS % 50
    before = ours(ids).logits
    order_by_importance(ours, [ours(ids, labels=ids).loss], with_channels=True).apply(ours)
    torch.testing.assert_close(ours(ids).logits, before)


@pytest.mark.parametrize("kind", ["gpt2", "modernbert"])
def test_labelled_tokens_keep_their_places_in_the_last_layer(kind):
    save_stock("model", kind, "TokenClassification")
    ours, ids = ehat.SupernetForTokenClassification.from_pretrained("model"), IDS % 50
    labels = torch.full_like(ids, -100).index_fill(1, torch.tensor([1, 4]), 1)
    losses = (ours(ids, labels=labels, output_logits=wanted).loss for wanted in (False, True))
    torch.testing.assert_close(*losses)


@torch.no_grad()
def test_the_real_smollm2(from_the_hub):
    name = from_the_hub("HuggingFaceTB/SmolLM2-135M")
    kinds = ehat.SupernetForCausalLM, transformers.AutoModelForCausalLM
    ours, stock = (kind.from_pretrained(name, dtype=torch.float32) for kind in kinds)
    text = "The tower was built in 1887, and for forty years it was the tallest"
    ids = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    expected = stock(ids).logits
    with ek.use_backend("torch"):
        torch.testing.assert_close(ours(ids).logits, expected, rtol=0, atol=1e-4)
    gaps = (ours(ids).logits - expected)[0].abs().amax(1)
    # The first token's activations are huge. There, transformers' own logits move by 2e-4 with the
    # length of the text.
    assert gaps[1:].max() < 1e-4 and gaps[0] < 5e-4
    assert torch.equal(*(model.generate(ids, max_new_tokens=12) for model in (ours, stock)))


@pytest.mark.skipif(not os.environ.get("EHAT_ALL_MODELS"), reason="EHAT_ALL_MODELS is not set")
@torch.no_grad()
def test_the_real_modernbert(from_the_hub):
    name = from_the_hub("answerdotai/ModernBERT-base")
    kinds = ehat.SupernetForMaskedLM, transformers.AutoModelForMaskedLM
    text = "The capital of France is [MASK]. " + "It lies on a river, far from the sea. " * 9
    ids = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    got, expected = (kind.from_pretrained(name)(ids).logits for kind in kinds)
    print(f"{(got - expected).abs().max():.1e} of {expected.abs().max():.1f}")
    torch.testing.assert_close(got.softmax(2), expected.softmax(2), rtol=0, atol=1e-4)
