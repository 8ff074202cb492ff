"""An FFN takes the neurons of dropped ones."""

import pytest
import torch

import ehat
from ehat.pruning.curvature import token_weights
from ehat.pruning.merging import merged_ffns, neuron_slots
from ehat.pruning.refitting import refitted
from ehat.spaces.architecture import Place

from ..support.stock import save_stock


def test_an_ffn_merges_only_up_to_the_next_kept_sublayer_and_within_its_stack():
    whole = {Place(stack, n, k): 10 + n for stack in (0, 1) for n in range(4) for k in (0, 1)}
    first, last = Place(0, 0, 1), Place(0, 3, 1)
    kept = {first, Place(0, 2, 0), last}
    assert merged_ffns(first, whole, kept) == {first: 10, Place(0, 1, 1): 11}
    assert merged_ffns(last, whole, kept) == {last: 13}


def test_a_narrower_merged_ffn_is_the_start_of_a_wider_one():
    sizes = {Place(0, 0, 1): 40, Place(0, 1, 1): 40, Place(0, 2, 1): 2}
    wide, narrow = neuron_slots(sizes, 40), neuron_slots(sizes, 12)
    assert sorted(torch.cat([*wide.values()]).tolist()) == [*range(40)]
    assert [*map(len, wide.values())] == [24, 14, 2]
    assert all(narrow[place].tolist() == x[x < 12].tolist() for place, x in wide.items())


def fits_distance(stock, folder):
    """How far the fit of the first layer alone is from transformers' vectors, on new texts."""
    stock.save_pretrained(folder)
    model = ehat.SupernetForEmbedding.from_pretrained(folder).eval()
    ids = torch.randint(6, 30, (9, 16, 12), generator=torch.Generator().manual_seed(0))
    *batches, new = ({"input_ids": x, "attention_mask": torch.ones_like(x)} for x in ids)
    subnet = model.full_subnet.only_layers([0])
    (fit,) = refitted(model, [subnet], batches, token_weights(model, batches))
    return float((fit(**new).embeddings - stock(**new).last_hidden_state.mean(1)).square().mean())


@pytest.mark.parametrize(
    ("family", "layers", "out", "down"),
    [
        ("llama", "layers", "self_attn.o_proj", "mlp.down_proj"),
        ("phi3", "layers", "self_attn.o_proj", "mlp.down_proj"),
        ("gpt2", "h", "attn.c_proj", "mlp.c_proj"),
        ("bert", "encoder.layer", "attention.output.dense", "output.dense"),
    ],
)
@torch.no_grad()
def test_one_layer_does_the_work_of_two_whose_last_neurons_are_idle(
    tmp_path, monkeypatch, family, layers, out, down
):
    stock, _ = save_stock(tmp_path, family, "")
    for number, layer in enumerate(stock.get_submodule(layers)):
        weight = layer.get_submodule(down).weight
        (weight.T if family == "gpt2" else weight)[:, 6:] = 0
        weight *= 1 if number else 0.1  # so that both FFNs read much the same stream
        layer.get_submodule(out).weight *= not number
    for norm in (x for x in stock.modules() if isinstance(x, torch.nn.LayerNorm)):
        norm.reset_parameters()
    merged = fits_distance(stock, tmp_path)
    monkeypatch.setattr("ehat.pruning.merging._DECAY", 1e-6)
    assert merged < 0.5 * fits_distance(stock, tmp_path)


@torch.no_grad()
def test_a_projection_before_a_norm_makes_up_for_the_dropped_layer(tmp_path, monkeypatch):
    stock, _ = save_stock(tmp_path, "bert", "")
    stock.encoder.layer[1].attention.output.dense.weight *= 0
    whole = fits_distance(stock, tmp_path)
    monkeypatch.setattr("ehat.pruning.refitting.before_norm", lambda norm, sums, *_: sums)
    assert whole < 0.7 * fits_distance(stock, tmp_path)
