"""A training step of ViT-B on 16 images, with a new subnet and resolution each time, and the memory
that a folder of images takes."""

import statistics
import sys
import time

import psutil
import pytest
import torch
import torch.nn.functional as F
import transformers
from PIL import Image

import ehat

from .baseline import attention, dense, norm
from .machine import DEVICE
from .test_generators import compare_steps
from .test_memory import bytes_after_and_at_peak

SMALL = {"hidden_size": 48, "intermediate_size": 64, "num_hidden_layers": 2, "image_size": 32}
IMAGES, ROUNDS = 16, 8


def vit_loss(model, subnet, pixel_values, labels):
    """Slices transformers' ViT, on images that it scales as eHAT does."""
    side, hidden = subnet.resolution, subnet.hidden_size
    pixels = F.interpolate(pixel_values, (side, side), mode="bilinear", antialias=True)
    x = model.vit.embeddings(pixels, interpolate_pos_encoding=True)
    for number, heads, width, ffn_size in subnet.layer_shapes():
        layer = model.vit.layers[number]
        y, inner = norm(layer.layernorm_before, x), layer.attention
        q, k, v = (dense(module, y, width) for module in (inner.q_proj, inner.k_proj, inner.v_proj))
        x = x + dense(inner.o_proj, attention(q, k, v, heads, None, 0.0), hidden)
        y = F.gelu(dense(layer.mlp.fc1, norm(layer.layernorm_after, x), ffn_size))
        x = x + dense(layer.mlp.fc2, y, hidden)
    return F.cross_entropy(model.classifier(norm(model.vit.layernorm, x[:, 0])), labels)


@pytest.fixture
def work(rehearsal):
    config = transformers.ViTConfig(num_labels=1000, **SMALL if rehearsal else {})
    model, side = ehat.SupernetForImageClassification(config), config.image_size
    space, count = model.load_space(), 2 if rehearsal else IMAGES
    batch = {"pixel_values": torch.randn(count, 3, side, side), "labels": torch.arange(count)}
    items = [(subnet, batch) for subnet in (space.largest, *space.sample_distinct(ROUNDS, seed=0))]
    return model.to(DEVICE), model.hf_model().requires_grad_(), items


def vit_flops(model, subnet, batch):
    """Forward and backward of every layer on every token, whoever computes them."""
    tokens, hidden = model.backbone.length_at(subnet.resolution), subnet.hidden_size
    shapes = subnet.layer_shapes()
    per_token = sum(
        hidden * (4 * width + 2 * size) + 2 * tokens * width for *_, width, size in shapes
    )
    return 6 * len(batch["labels"]) * tokens * per_token


def test_vit_step(compare_times, dtype, work):
    model, hf_model, items = work
    compare_steps(compare_times, dtype, model, hf_model, vit_loss, items, vit_flops)


def test_vit_memory(benchmark, report, dtype, work):
    """The activations, which forward keeps for backward."""
    model, hf_model, items = work

    def kept(loss):
        def forward(subnet, batch):
            with torch.autocast(DEVICE.type, dtype, dtype != torch.float32):
                return loss(subnet=subnet, **{key: x.to(DEVICE) for key, x in batch.items()})

        sizes = (bytes_after_and_at_peak(lambda item=item: forward(*item))[0] for item in items[1:])
        return statistics.mean(sizes) / 2**20

    plain = kept(lambda **inputs: vit_loss(hf_model, **inputs))
    ours = benchmark.pedantic(kept, (lambda **inputs: model(**inputs).loss,))
    report("MiB", {"baseline": plain, "ehat": ours})


def test_memory_by_images(benchmark, report, rehearsal, tmp_path):
    """An epoch of `ehat train`, on a model so small that images which were kept would show."""
    config = transformers.ViTConfig(**SMALL | {"image_size": 224, "patch_size": 32})
    transformers.ViTForImageClassification(config).save_pretrained(tmp_path / "model")
    (tmp_path / "model/preprocessor_config.json").write_text('{"size": 224}')

    def peak_mib(count):
        for number in range(count):
            (folder := tmp_path / f"{count}/{number % 2}").mkdir(parents=True, exist_ok=True)
            Image.new("RGB", (224, 224), number).save(folder / f"{number}.png")
        command = f"-m ehat train --model_name_or_path model --train_file {count} --space full "
        command += f"--num_epochs 1 --output_dir run-{count}"
        process, peak = psutil.Popen([sys.executable, *command.split()], cwd=tmp_path), 0
        while process.poll() is None:
            peak = max(peak, process.memory_info().rss)
            time.sleep(0.01)
        assert process.returncode == 0
        return peak / 2**20

    few = 10 if rehearsal else 1000
    report("MiB", {"baseline": peak_mib(few), "ehat": benchmark.pedantic(peak_mib, (10 * few,))})
