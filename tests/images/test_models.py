"""ViT and DINOv2 against transformers, whole and cut."""

import dataclasses
import json
from pathlib import Path

import pytest
import torch
import transformers
from scipy.ndimage import convolve1d
from torch.testing import assert_close

import ehat
import ehat_kernels as ek
from ehat.models.backbones.image import PatchProjection
from ehat.models.families import IMAGE_MODELS
from ehat.pruning.importance import order_by_importance, order_by_scores
from ehat.pruning.ordering import find_ordering
from ehat.pruning.refitting import refitted

from ..fidelity.test_config_fields import ACCEPTED, REFUSED, UNDECLARED, allows_none, edit_config
from ..support.images import save_image_model

PIXELS = torch.randn(3, 3, 32, 32, generator=torch.Generator().manual_seed(0))
LABELS = torch.tensor([1, 0, 1])
ORDINARY = ehat.Subnet(8, [1] * 2, [24] * 2, layers=[0, 3], resolution=20)
FREE = ehat.Subnet(16, [1, 0, 2], [0, 9, 64], [8] * 3, [0, 1, 3], resolution=12)
IMAGE_FIELDS = {
    **{"image_size": [32], "patch_size": [8, 5], "num_channels": [3], "encoder_stride": [2]},
    **{"pooler_output_size": [5], "pooler_act": ["relu"], "mlp_ratio": [2]},
    **{"layerscale_value": [0.1], "drop_path_rate": [0.2], "use_mask_token": [False]},
    **{"_out_features": [None], "_out_indices": [None], "intermediate_size": [9]},
    **{"apply_layernorm": [False], "reshape_hidden_states": [False]},
}
REFUSED_FIELDS = {"qkv_bias": False, "use_swiglu_ffn": True, "patch_size": [4, 8]}
each_family = pytest.mark.parametrize("name", IMAGE_MODELS)


def both(name, **changes):
    stock = save_image_model("model", name, **changes)
    return stock, ehat.SupernetForImageClassification.from_pretrained("model", dtype="float32")


@each_family
def test_logits_states_gradients_and_counts_are_those_of_transformers(name):
    stock, ours = both(name)
    got, expected = (
        model(PIXELS, labels=LABELS, output_hidden_states=True)
        for model in (ours, stock.requires_grad_())
    )
    assert_close((got.logits, got.hidden_states), (expected.logits, expected.hidden_states))
    ours(PIXELS, LABELS).loss.backward()  # whose last layer computes fewer rows
    expected.loss.backward()
    for model, folder in (ours, "ours"), (stock, "theirs"):  # which names them as checkpoints do
        grads = {k: x * 0 if x.grad is None else x.grad for k, x in model.named_parameters()}
        model.save_pretrained(folder, state_dict=grads)
    assert_close(*(type(ours).from_pretrained(x).state_dict() for x in ("ours", "theirs")))
    assert ours.count_parameters() == stock.num_parameters()


@each_family
def test_images_of_another_size_are_taken_as_they_come(name):
    (stock, ours), pixels = both(name), torch.randn(2, 3, 26, 48)
    options = {"interpolate_pos_encoding": True} if name == "vit" else {}
    assert_close(ours(pixels).logits, stock(pixels, **options).logits)
    for wrong, cause in (
        (pixels, "square"),
        (PIXELS[:, :2], r"\[batch, 3,"),
        (PIXELS.byte(), "uint8"),
    ):
        with pytest.raises(ehat.InputError, match=cause):
            ours(wrong, subnet=ORDINARY)


@each_family
def test_each_field_of_the_config_is_followed_or_refused(name):
    fields = {x.name: x.type for x in dataclasses.fields(transformers.CONFIG_MAPPING[name])}
    accepted, refused = ACCEPTED | IMAGE_FIELDS, REFUSED | REFUSED_FIELDS
    assert not fields.keys() - accepted.keys() - refused.keys()
    for key, kind in fields.items():
        for value in accepted.get(key, ()):
            if value is not None or allows_none(kind):
                stock, ours = both(name, **{key: value})
                stock.config.return_dict = True
                got = ours(PIXELS, return_dict=True).logits
                assert_close(got, stock(PIXELS).logits, msg=f"{key}={value}")
    for key, value in ({k: x for k, x in refused.items() if k in fields} | UNDECLARED).items():
        save_image_model("model", name)
        edit_config(**{key: value})
        with pytest.raises(ehat.InputError, match=key):
            ehat.SupernetForImageClassification.from_pretrained("model")


@each_family
@pytest.mark.parametrize("subnet", [ORDINARY, FREE], ids=["ordinary", "free"])
def test_a_subnet_is_its_export(name, subnet):
    _, ours = both(name)
    assert ehat.export("model", "out", subnet=subnet).needs_remote_code == (subnet is FREE)
    loader = transformers.AutoModelForImageClassification
    stock, pixels = loader.from_pretrained("out", trust_remote_code=True), PIXELS[..., :20, :20]
    pixels = pixels[..., : subnet.resolution, : subnet.resolution]
    assert stock.config.image_size == subnet.resolution
    assert stock.num_parameters() == ours.count_parameters(subnet)
    assert_close(ours(pixels, subnet=subnet).logits, stock(pixels).logits)
    assert_close(type(ours).from_pretrained("out")(pixels).logits, stock(pixels).logits)


def test_a_cut_dinov2_is_still_a_backbone():
    save_image_model("model", "dinov2", "", out_indices=[2, 4])
    ehat.export(
        "model",
        "out",
        subnet=dataclasses.replace(ORDINARY, hidden_size=16, num_heads=[2] * 2, ffn_sizes=[32] * 2),
    )
    assert json.loads(Path("out/config.json").read_text())["mlp_ratio"] == 2
    assert transformers.Dinov2Backbone.from_pretrained("out").out_features == ["stage1", "stage2"]


@each_family
@pytest.mark.parametrize("many_rows", [1, 1000], ids=["recomputed", "kept"])
def test_every_back_end_gives_the_reference_gradients(family, name, many_rows, monkeypatch):
    monkeypatch.setattr("ehat.models.backbones.image._MANY_ROWS", many_rows)
    model, grads = both(name)[1].to(family.device), []
    for backend in "torch", ek.active_backend(family.device):
        with ek.use_backend(backend):
            loss = model(PIXELS[:2], LABELS[:2], subnet=FREE).loss
            grads.append(torch.autograd.grad(loss, [*model.parameters()], allow_unused=True))
    assert_close(*grads, atol=1e-4, rtol=1e-3)


@each_family
@torch.no_grad()
def test_orders_keep_the_outputs_and_a_fit_is_nearer_than_a_cut(name):
    stock, model = both(name)
    batches = [
        {"pixel_values": x, "labels": torch.arange(8) % 2} for x in torch.randn(8, 8, 3, 32, 32)
    ]
    with torch.enable_grad():
        order_by_importance(model, map(model.importance_loss, batches[:1]), True).apply(model)
    ordering = find_ordering(model, batches)
    order_by_scores(model, ordering.scores, None).apply(model)
    assert_close(model(PIXELS).logits, stock(PIXELS).logits)
    uncut = dataclasses.replace(model.full_subnet, resolution=16)
    cut = dataclasses.replace(uncut, ffn_sizes=[16] * 4)
    whole, fit = refitted(model, [uncut, cut], batches, ordering.token_weights)
    pixels = torch.randn(64, 3, 16, 16)
    expected = model(pixels, subnet=uncut).logits
    assert_close(whole(pixels).logits, expected)
    fitted, unfitted = (x.logits - expected for x in (fit(pixels), model(pixels, subnet=cut)))
    assert fitted.norm() < 0.7 * unfitted.norm()


def test_a_large_batch_keeps_under_half_of_its_activations(monkeypatch):
    model, pixels = (
        both("vit", hidden_size=64, intermediate_size=256)[1],
        torch.randn(16, 3, 32, 32),
    )

    def kept():
        sizes = {}
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x: sizes.setdefault(x.data_ptr(), x), lambda x: x
        ):
            assert model(pixels, torch.arange(16) % 2).loss.requires_grad
        return sum(x.numel() for x in sizes.values() if not isinstance(x, torch.nn.Parameter))

    recomputing = kept()
    monkeypatch.setattr("ehat.models.backbones.image._MANY_ROWS", 10**6)
    assert recomputing < 0.5 * kept()


def test_spaces_have_resolutions():
    _, model = both("vit")
    space = model.load_space()
    assert space.resolutions == (16, 20, 24, 28, 32) and space.largest == model.full_subnet
    assert {x.resolution for x in space.sample_distinct(50, seed=0)} == {*space.resolutions}
    assert model.load_space("stock").smallest.resolution == 16
    space.save("space.json")
    assert model.load_space("space.json") == space
    flops = [model.count_flops(dataclasses.replace(space.largest, resolution=x)) for x in (16, 32)]
    assert flops[1] > 3.8 * flops[0]
    for side, cause in (18, "whole number of patches"), (36, "the resolution is 36"):
        with pytest.raises(ehat.SubnetError, match=cause):
            model(PIXELS, subnet=dataclasses.replace(ORDINARY, resolution=side))


@pytest.mark.parametrize("name", ["google/vit-base-patch16-224", "facebook/dinov2-small"])
def test_the_real_models_answer_as_their_pipelines_do(name, from_the_hub, shared):
    file = min(shared("data/photos/images").iterdir())
    (row,) = ehat.predict(from_the_hub(name), file)
    if "embedding" in row:
        expected = transformers.pipeline("image-feature-extraction", name)(str(file), pool=True)[0]
        assert row["embedding"] == pytest.approx(expected, abs=1e-4)
    else:
        best = transformers.pipeline("image-classification", name)(str(file))[0]
        assert (row["label"], row["probability"]) == (
            best["label"],
            pytest.approx(best["score"], abs=1e-5),
        )


def test_a_sharpened_projection_reads_each_patch_through_an_unsharp_mask():
    projection, pixels = PatchProjection(3, 8, 4, stride=4), torch.randn(5, 3, 4, 4)
    sharp = pixels.numpy()
    for axis in 2, 3:
        sharp = sharp + 0.8 * (sharp - convolve1d(sharp, [0.25, 0.5, 0.25], axis, mode="nearest"))
    expected = projection(torch.from_numpy(sharp), 8)
    projection.sharpen(0.8)
    torch.testing.assert_close(projection(pixels, 8), expected)
