"""`python -m tools.store_promises` records today's public names and flags in tests/stored, and adds
what a new model or format version gives. What is there of earlier ones is never touched."""

import json
import math
import os
import shutil
from pathlib import Path

import yaml

import ehat
from ehat.cli import main as ehat_command
from ehat.storage.files import FORMAT_VERSION
from tests.support import corpora, generators, models, pins, promises

SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
COMMANDS = [
    "train --task text --train_file table.csv --validation_file table.csv --text_columns text"
    " --model_name_or_path bert --space space.json --max_steps 2 --output_dir .",
    "train --task clm --train_file prose.txt --validation_file prose.txt --max_seq_length 8"
    " --model_name_or_path gpt --max_steps 2 --output_dir .",
    "train --config hat.yml --data_dir parallel --vocab_size 30 --output_dir .",
    "profile text --length 8 --repeats 3 --output profile.csv",
    "search text --profile profile.csv --latency_ms 1000 --output_dir search",
    "export text --subnet subnet.json --output_dir export",
]
# Either only inputs, or never read back, or the same format as the task text's.
NOT_KEPT = [
    "bert",
    "gpt",
    "hat.yml",
    "*/.lock",
    "*/*.py",
    "*/*.html",
    "clm/last",
    "translation/last",
]


def write_inputs():
    models.tiny_tokenizer().save_pretrained("bert")
    models.tiny_model(**SIZES).save_pretrained("bert")
    generators.tiny_gpt_tokenizer().save_pretrained("gpt")
    generators.tiny_gpt(n_embd=8, n_layer=1, n_head=2, n_inner=8).save_pretrained("gpt")
    ehat.SearchSpace([8], [1, 2], [4, 8], [1], head_size=4).save("space.json")
    ehat.Subnet(8, [1, 2], [4, 8], head_sizes=[4, 4]).save("subnet.json")
    Path("table.csv").write_text("text,label\na b,yes\nc d e,no\nb,yes\nd,no\n")
    Path("prose.txt").write_text("a cat sat on a mat. a dog sat on a log.\n")
    corpora.write_text(Path("parallel"), (("train", 6), ("valid", 2)))
    narrow = {}
    for side in "encoder", "decoder":
        narrow |= {f"{side}-embed-dim": 8, f"{side}-embed-choice": [8, 4], "qkv-dim": 4}
        narrow |= {f"{side}-ffn-embed-dim": 4, f"{side}-ffn-embed-dim-choice": [4, 2]}
    corpora.write_config(Path("hat.yml"), **narrow)


def write_samples(folder):
    folder.mkdir()
    os.chdir(folder)
    write_inputs()
    for command in COMMANDS:
        assert ehat_command(command.split()) == 0
    for path in [match for pattern in NOT_KEPT for match in folder.glob(pattern)]:
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    for file in folder.rglob("*.json"):  # so that the runs find their data in any copy
        file.write_text(file.read_text().replace(f"{folder}/", ""))
    logits = {name: promises.logits_of(folder, name) for name in promises.MODELS}
    Path("logits.json").write_text(json.dumps(logits, indent=2) + "\n")


def write_compression(folder):
    """Without what a later target does not read."""
    folder.mkdir()
    os.chdir(folder)
    models.tiny_tokenizer().save_pretrained("model")
    models.tiny_model(**SIZES | {"num_hidden_layers": 4}).save_pretrained("model")
    Path("texts.txt").write_text("".join(f"{a} {b}\n" for a in "abcd" for b in "efghi"))
    ehat.compress("model", "texts.txt", "small", ehat.Target(speedup=1.2), minutes=0.1)
    for name in "1.2x", "search-1.2x", "run/best":
        shutil.rmtree(Path("small", name))
    for file in [*folder.rglob(".lock"), folder / "small/run/last/optimizer.safetensors"]:
        file.unlink()
    for file in folder.rglob("*.json"):
        file.write_text(file.read_text().replace(f"{folder}/", ""))


def main():
    file = promises.STORED / "names.yaml"
    names = [*yaml.safe_load(file.read_text()), *promises.documented_names()]
    arguments = {name: " ".join(promises.arguments_of(name)) for name in names}
    file.write_text(yaml.safe_dump(arguments, width=math.inf))
    file = promises.STORED / "models.yaml"
    known = yaml.safe_load(file.read_text()) if file.exists() else {}
    new = {name: pins.pins_of(name) for name in pins.MAKERS if name not in known}
    file.write_text(yaml.safe_dump(known | new, default_flow_style=None, width=100))
    if not (folder := promises.STORED / f"v{FORMAT_VERSION}").exists():
        write_samples(folder)
    if not (folder / "compression").exists():
        write_compression(folder / "compression")


if __name__ == "__main__":
    main()
