"""Small image models of transformers' making, and folders of pictures."""

import json
from pathlib import Path

import numpy as np
import transformers
from PIL import Image

from .generators import randomised

# As the released models state them. DINOv2's positions are for a larger image than it is given.
PROCESSORS = {
    "vit": {"do_resize": True, "size": 32, "image_mean": [0.4, 0.5, 0.6], "image_std": [0.3] * 3},
    "dinov2": {
        **{"image_processor_type": "BitImageProcessor", "do_center_crop": True, "resample": 3},
        **{"size": {"shortest_edge": 40}, "crop_size": {"height": 32, "width": 32}},
    },
}
COLOURS = {"blue": (40, 40, 200), "red": (200, 40, 40)}


def image_config(family, **changes):
    sizes = {"hidden_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2, "patch_size": 4}
    sizes |= {"intermediate_size": 64, "image_size": 32} if family == "vit" else {"image_size": 44}
    return transformers.AutoConfig.for_model(family, **sizes | changes)


def save_image_model(folder, family, head="ImageClassification", **changes):
    """Returns the model as transformers loads it again."""
    loader = getattr(transformers, f"AutoModelFor{head}" if head else "AutoModel")
    randomised(loader.from_config(image_config(family, **changes))).save_pretrained(folder)
    Path(folder, "preprocessor_config.json").write_text(json.dumps(PROCESSORS[family]))
    return loader.from_pretrained(folder, dtype="float32").requires_grad_(False)


def picture(seed, colour=(128, 128, 128), size=(50, 37)):
    noise = np.random.default_rng(seed).normal(colour, 60, (5, 5, 3))
    return Image.fromarray(noise.clip(0, 255).astype("u1")).resize(size)


def save_pictures(folder, each=6, first_seed=0):
    """A folder for each colour. Returns the files."""
    files = []
    for name, colour in COLOURS.items():
        Path(folder, name).mkdir(parents=True)
        for number in range(each):
            files.append(file := Path(folder, name, f"{number:03}.png"))
            picture(first_seed + len(files), colour).save(file)
    return files
