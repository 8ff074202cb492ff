"""Every command, on images."""

import json
import threading
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

import ehat
from ehat.compression import distilling
from ehat.compression.shaping import image_stages
from ehat.distillation.augmentation import ImageViews
from ehat.distillation.divergence import TeacherDivergence
from ehat.models.families import IMAGE_MODELS
from ehat.models.image_format import ImageFormat
from ehat.training.steps.eager import EagerSteps

from ..support.images import save_image_model, save_pictures

TRAIN = "train --model_name_or_path model --output_dir runs --train_file pictures"
NAMES = {"id2label": {0: "red", 1: "green", 2: "blue"}}


def test_from_a_backbone_to_the_best_subnets_pipeline(ehat_says, records):
    save_image_model("model", "dinov2", "")
    save_pictures("pictures", each=20)
    files = save_pictures("new", each=3, first_seed=100)
    ehat_says(f"{TRAIN} --max_steps 30 --learning_rate 0.01 --per_gpu_train_batch_size 8")
    ehat_says("profile runs/image --output profile.csv --runtime ehat --samples 30 --repeats 1")
    assert "pixels" in ehat_says(
        "search runs/image --output_dir found --max_flops 300000 --profile profile.csv "
        "--evo_iter 1 --population_size 4 --parent_size 2 --mutation_size 2 --crossover_size 2"
    )
    ehat_says("export runs/image --subnet found/best.json --output_dir out --refit 32")
    assert ehat.load_subnet("found/best.json").resolution < 32
    classify = transformers.pipeline("image-classification", "out", trust_remote_code=True)
    answers = [classify(str(file))[0]["label"] for file in files]
    assert answers == [file.parent.name for file in files]
    assert answers == [row["label"] for row in records("predict out --input new")]
    assert ehat.evaluate("out", ehat.RunOptions(validation_file="new"))[0].scores["accuracy"] == 1


@pytest.mark.parametrize(
    ("folders", "classes"),
    [
        (("blue", "red"), ["red", "green", "blue"]),
        (("0", "2"), ["red", "green", "blue"]),
        (("0", "1"), ["0", "1"]),
        (("cold", "warm"), ["cold", "warm"]),
    ],
)
def test_a_head_stays_if_it_has_the_classes(ehat_says, folders, classes):
    stock = save_image_model("model", "vit", **NAMES)
    save_pictures("pictures")
    for old, new in zip(("blue", "red"), folders, strict=True):
        Path("pictures", old).rename(Path("pictures", new))
    ehat_says(f"{TRAIN} --max_steps 1 --learning_rate 0 --space full")
    model = ehat.SupernetForImageClassification.from_pretrained("runs/image/best")
    assert model.class_names == classes
    assert model.classifier.weight.equal(stock.classifier.weight) == (len(classes) == 3)


def test_a_run_resumes_exactly_and_decodes_ahead_of_its_steps(ehat_says, monkeypatch):
    save_image_model("model", "vit")
    save_pictures("pictures/train"), save_pictures("pictures/validation", 1, first_seed=50)
    collate, on_main = ImageFormat.collate, []

    def noting(self, examples):
        on_main.extend(
            [threading.current_thread() is threading.main_thread()] * (len(examples) == 4)
        )
        return collate(self, examples)

    monkeypatch.setattr(ImageFormat, "collate", noting)
    train = "train --model_name_or_path model --data_dir pictures --per_gpu_train_batch_size 4"
    train += " --sampling uniform --lr_scheduler_type constant --warmup_steps 0 --output_dir"
    ehat_says(f"{train} whole --max_steps 4")
    assert on_main == [True, False, False, False]
    ehat_says(f"{train} parts --max_steps 2")
    ehat_says("train --task image --output_dir parts --resume --max_steps 4")
    assert (
        len({Path(x, "image/last/model.safetensors").read_bytes() for x in ("whole", "parts")}) == 1
    )


def test_an_embedder_learns_from_its_source_and_is_sorted(ehat_says):
    save_image_model("model", "vit", "")
    save_pictures("pictures")
    said = ehat_says(f"{TRAIN} --task image_embed --max_steps 2")
    assert "source_cosine_smallest" in said
    ehat_says("sort model --train_file pictures --output_dir sorted")
    vectors = (next(ehat.predict(x, "pictures"))["embedding"] for x in ("model", "sorted"))
    assert next(vectors) == pytest.approx(next(vectors), abs=1e-5)


@pytest.mark.parametrize("name", IMAGE_MODELS)
@pytest.mark.parametrize("head", ["ImageClassification", ""])
def test_compress_lowers_the_resolution_first(clock, name, head):
    source = save_image_model("model", name, head)
    save_pictures("pictures", each=40)
    done = ehat.compress("model", "pictures/red", "small", ehat.Target(speedup=1.7))
    assert done.speedup >= 1.7 and done.subnet.resolution == 24
    assert done.metric == ("agreement by class" if head else "agreement of neighbours")
    assert not Path("small/order.safetensors").exists()
    small = getattr(transformers, done.loader).from_pretrained(done.path)
    assert type(small) is type(source) and small.config.image_size == 24
    assert ehat.evaluate("small/run")[0].scores
    faster = ehat.compress("model", "pictures/red", "small", ehat.Target(speedup=2.4))
    assert faster.subnet.resolution == 20 and faster.speedup >= 2.4


@pytest.mark.parametrize("name", IMAGE_MODELS)
@pytest.mark.parametrize("any_shape", [False, True])
def test_compress_cuts_weights_too_beyond_what_a_resolution_gives(clock, name, any_shape):
    save_image_model("model", name, **NAMES)
    save_pictures("pictures", each=15)
    done = ehat.compress("model", "pictures", "small", ehat.Target(speedup=11, any_shape=any_shape))
    full = ehat.SupernetForImageClassification.from_pretrained("model").full_subnet
    assert done.speedup >= 11 and done.subnet.approx_parameters < full.approx_parameters
    assert done.needs_remote_code <= any_shape


def test_compress_orders_at_the_first_cuts_resolution(clock, monkeypatch):
    save_image_model("model", "vit", **NAMES)
    save_pictures("pictures", each=15)
    sides, find = [], image_stages.find_ordering

    def find_ordering(model, batches):
        sides.append(model.full_subnet.resolution)
        return find(model, batches)

    monkeypatch.setattr(image_stages, "find_ordering", find_ordering)
    for speedup in 11, 9:
        done = ehat.compress("model", "pictures", "small", ehat.Target(speedup=speedup))
        assert done.speedup >= speedup
    stored = load_file("small/order.safetensors")
    assert len(sides) == 1 and sides[0] < 32
    assert stored["token_weights"].size(1) == len(stored["rows"]) * (1 + (32 // 4) ** 2)


def test_a_resolution_that_is_just_too_slow_may_give_way_to_the_next(clock, monkeypatch):
    """The weights are not cut to save it, where that would lose more."""
    source = save_image_model("model", "dinov2", "")
    for name, weight in source.named_parameters():  # so that only the FFNs matter
        weight *= "layer_scale1" not in name
    source.save_pretrained("model")
    save_pictures("pictures", each=20)
    latency = clock.latency
    monkeypatch.setattr(clock, "latency", lambda x: latency(x) * (1 + 0.2 * (x.resolution == 24)))
    subnet = ehat.compress("model", "pictures/red", "small", ehat.Target(speedup=1.7)).subnet
    assert subnet.resolution == 20 and subnet.ffn_sizes == (64,) * 4


def test_the_teacher_labels_the_views_that_the_student_learns(clock, monkeypatch):
    save_image_model("model", "vit")
    save_pictures("pictures", each=20)
    seen = {"run_teacher": [], "accumulate": []}

    def noting(method):
        def noted(steps, batch, *args):
            seen[method.__name__].append(batch["pixel_values"].numpy().tobytes())
            return method(steps, batch, *args)

        return noted

    for name in seen:
        monkeypatch.setattr(EagerSteps, name, noting(getattr(EagerSteps, name)))
    ehat.compress("model", "pictures/red", "small", ehat.Target(speedup=1.7))
    assert seen["run_teacher"] == seen["accumulate"]
    assert len({*seen["accumulate"]}) == len(seen["accumulate"]) == 4  # two passes


@pytest.mark.parametrize(
    ("name", "harmless", "has_time", "sharpens"),
    [
        ("vit", 1e9, True, True),
        ("vit", 0, True, False),
        ("vit", 1e9, False, False),
        ("dinov2", 1e9, True, False),
    ],
)
def test_compress_sharpens_what_it_will_train_after_bilinear_scaling(
    clock, monkeypatch, name, harmless, has_time, sharpens
):
    source = save_image_model("model", name)
    save_pictures("pictures", each=20)
    monkeypatch.setattr(image_stages, "_HARMLESS", harmless)
    monkeypatch.setattr(distilling.Distillation, "is_worth_a_trial", lambda *_: has_time)
    monkeypatch.setattr(distilling, "learning_rate", lambda _: 0.0)
    done = ehat.compress("model", "pictures/red", "small", ehat.Target(speedup=1.7))
    small = transformers.AutoModelForImageClassification.from_pretrained(done.path)
    ours, theirs = (x.base_model.embeddings.patch_embeddings.projection for x in (small, source))
    assert ours.weight.equal(theirs.weight) != sharpens


@pytest.mark.parametrize("name", IMAGE_MODELS)
@pytest.mark.parametrize("power", [0, 0.5, 1])
def test_compress_softens_attention_as_far_as_that_helps(clock, monkeypatch, name, power):
    source = save_image_model("model", name)
    save_pictures("pictures", each=20)

    def queries(model):
        named = model.named_parameters()
        return torch.cat([x.flatten() for key, x in named if "query" in key or "q_proj" in key])

    def divergence(_, model, *args, **options):
        factor = queries(model).norm() / queries(source).norm()
        return 1 + abs(factor.item() - (model.full_subnet.resolution / 32) ** power)

    monkeypatch.setattr(TeacherDivergence, "__call__", divergence)
    monkeypatch.setattr(distilling, "learning_rate", lambda _: 0.0)
    monkeypatch.setattr(image_stages, "_NEAR", 0)  # so that no cut competes
    for speedup, side in (1.7, 24), (2.4, 20):
        done = ehat.compress("model", "pictures/red", "small", ehat.Target(speedup=speedup))
        small = transformers.AutoModelForImageClassification.from_pretrained(done.path)
        torch.testing.assert_close(queries(small), queries(source) * (side / 32) ** power)


def test_a_view_is_a_large_crop_with_a_strip_of_an_earlier_image():
    ramps = {"pixel_values": torch.arange(100.0).expand(40, 1, 100, 100)}

    def fourth_view():
        views = ImageViews(first_step=3, seed=0)
        assert views(2, ramps) is ramps
        views(3, {"pixel_values": torch.full((7, 1, 100, 100), -50.0)})
        return views(4, ramps)["pixel_values"][:, 0]

    pixels = fourth_view()
    assert torch.equal(pixels, fourth_view())
    covered = (pixels < -40).float().mean((1, 2))
    assert covered.min() < 0.1 and 0.4 < covered.max() <= 0.5
    slopes = pixels.where(pixels > -40, torch.nan).diff().nanmean((1, 2))
    assert 0.65 < slopes.abs().min() < 0.8 and slopes.abs().max() < 1.01
    assert 10 < (slopes < 0).sum() < 30


def test_compress_teaches_a_backbone_in_memory_the_classes_first(clock):
    model = save_image_model("model", "vit", "")
    save_pictures("pictures", each=15)
    done = ehat.compress(model, "pictures", "small", options=ehat.RunOptions(task="image"))
    stated = json.loads((done.path / "config.json").read_text())
    assert [*stated["id2label"].values()] == ["blue", "red"] and done.speedup >= 2


@pytest.mark.parametrize(("name", "head"), [("vit", "ImageClassification"), ("dinov2", "")])
def test_an_export_runs_in_onnx_runtime_and_in_int8(name, head):
    save_image_model("model", name, head)
    subnet = ehat.Subnet(16, [2, 1], [24, 64], [8, 8], resolution=20) if head else "largest"
    differences = ehat.export("model", "out", subnet=subnet, quantize="int8").differences
    assert differences["ONNX Runtime"] < 1e-5 < differences["ONNX Runtime with int8"] < 0.3


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (f"{TRAIN}/red", "have no labels"),
        (f"{TRAIN} --task text", "is a folder, but the task text"),
        ("train --model_name_or_path model --data_dir pictures", "give it as --train_file"),
        ("predict model --input model", "holds no images"),
        ("profile model --output p.csv --length 9", "follows from the subnet's resolution"),
        ("compress model --data pictures --output_dir small --trim_vocabulary", "of text"),
    ],
)
def test_mistakes_are_named(ehat_says, command, cause):
    save_image_model("model", "vit")
    save_pictures("pictures")
    assert cause in ehat_says(command, status=2)
