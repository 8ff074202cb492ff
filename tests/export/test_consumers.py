"""Each family's exports give eHAT's answers from raw text, in the libraries that serve them."""

import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

import ehat
from ehat.loading.loaded_model import LoadedModel
from ehat.models.checkpoints.export_spec import can_be_lean, set_lean
from ehat.models.families import DECODERS, ENCODERS, FAMILIES, IMAGE_MODELS

from ..support.images import picture, save_image_model
from ..support.stock import TEXTS, save_stock

OLD = os.environ.get("EHAT_OLD_TRANSFORMERS", "")
pytestmark = pytest.mark.skipif(not OLD, reason="make test installs transformers 4.57")
# Nothing here is a default, so a key that gets lost changes the answers.
OLDER_KEYS = {
    "llama": {"rope_theta": 50.0, "rope_scaling": {"rope_type": "linear", "factor": 2.0}},
    "mistral": {"rope_theta": 50.0, "sliding_window": 5},
    "qwen2": {"rope_theta": 50.0, "use_sliding_window": True, "sliding_window": 5},
    "qwen3": {"rope_theta": 50.0},
    "phi3": {"rope_theta": 50.0, "sliding_window": 5},
    "gemma3_text": {
        **{"rope_theta": 50.0, "rope_local_base_freq": 7.0, "sliding_window_pattern": 2},
        "rope_scaling": {"rope_type": "linear", "factor": 2.0},
    },
    "modernbert": {"global_rope_theta": 50.0, "local_rope_theta": 7.0, "reference_compile": False},
}


def consumers(is_old, *arguments):
    more = {"HF_MODULES_CACHE": str(Path(f"modules-{is_old}").resolve()), "OMP_NUM_THREADS": "1"}
    python = f"{OLD}/bin/python" if is_old else sys.executable
    command = [python, Path(__file__).with_name("consumers.py"), *arguments]
    done = subprocess.run(command, env=os.environ | more, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]


def save_source(family):
    aliases = transformers.CONFIG_MAPPING[family].attribute_map
    sizes = {"num_hidden_layers": 4, "num_attention_heads": 4, "hidden_size": 32}
    sizes |= {"attention_types": [[["global", "local"], 2]]} if family == "gpt_neo" else {}
    key_heads = 4 if family == "phi3" else 2  # Optimum gives Phi-3's cache a key head for each head
    sizes |= {"num_key_value_heads": key_heads} if FAMILIES[family].has_grouped_queries else {}
    head = "CausalLM" if family in DECODERS else "SequenceClassification"
    save_stock(family, family, head, **{aliases.get(key, key): x for key, x in sizes.items()})
    stated = json.loads((file := Path(family, "config.json")).read_text())
    stated = {key: x for key, x in stated.items() if key not in ("rope_parameters", "layer_types")}
    stated |= {"max_window_layers": 2} if family == "qwen2" else {}
    stated |= {"global_attn_every_n_layers": 2} if family == "modernbert" else {}
    file.write_text(json.dumps(stated | OLDER_KEYS.get(family, {})))
    if family == "modernbert":  # as its released tokenizers state
        stated = json.loads((file := Path(family, "tokenizer_config.json")).read_text())
        file.write_text(json.dumps(stated | {"model_input_names": ["input_ids", "attention_mask"]}))


def subnets_of(run):
    """The whole, an ordinary shape, and one whose layers differ."""
    full, stock = run.model.full_subnet, [*run.model.load_space("stock")]
    ordinary = next(x for x in stock if x.num_layers == 3 and x.hidden_size == 8 * x.num_heads[0])
    key_heads = [2, 1, 2] if full.key_heads else None
    free = ehat.Subnet(32, [4, 2, 4], [8, 16, 24], [8] * 3, [0, 2, 3], key_heads)
    return {"full": full, "ordinary": ordinary, "free": free}


@torch.no_grad()
def answers_of_ehat(run, subnet):
    if run.task.name != "clm":
        rows = [*ehat.predict(run, "texts.txt", subnet=subnet)]
        return [x for row in rows for x in row.get("embedding") or [row["probability"]]]
    ids = torch.tensor(run.prompts(TEXTS[:1], chat=False))
    later = run.model.generate(ids, subnet=subnet, max_new_tokens=3)[0, ids.size(1) :]
    return [float(run.model(ids, labels=ids, subnet=subnet).loss), *later.tolist()]


@pytest.mark.parametrize("families", [ENCODERS, DECODERS], ids=["encoders", "decoders"])
def test_exports_answer_as_ehat_does(families, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("texts.txt").write_text("\n".join(TEXTS[:3]))
    for family in families:
        save_source(family)
    consumers(True, "resave", *families)
    jobs = {}
    for family in families:
        for task in "clm" if family in DECODERS else "text", "embed":
            run = LoadedModel(family, options := ehat.RunOptions(task=task))
            for name, subnet in subnets_of(run).items():
                folder, onnx = f"{family}-{task}-{name}", name == "ordinary" and task != "text"
                done = ehat.export(family, folder, options, subnet=subnet, onnx=onnx)
                assert done.needs_remote_code == (name == "free")
                for backend in ("torch", "onnx") if onnx else ["torch"]:
                    jobs[folder, task, backend] = answers_of_ehat(run, subnet)
            if can_be_lean(run.model.config):
                set_lean(run.model.config, True)
                run.model.save_pretrained(f"{folder}-source")
                run.tokenizer.save_pretrained(f"{folder}-source")
                ehat.export(f"{folder}-source", f"{folder}-lean", options, subnet=subnet)
                jobs[f"{folder}-lean", task, "torch"] = jobs[folder, task, "torch"]
    assert_served_alike(jobs)


def test_exports_of_image_models_answer_as_ehat_does(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    picture(0).save("picture.png")
    subnets = {
        "full": "largest",
        "ordinary": ehat.Subnet(16, [2] * 2, [32] * 2, layers=[0, 3], resolution=20),
        "free": ehat.Subnet(16, [1, 0, 2], [0, 9, 64], [8] * 3, [0, 1, 3], resolution=12),
    }
    jobs = {}
    for family, task in itertools.product(IMAGE_MODELS, ("image", "image_embed")):
        source = f"{family}-{task}"
        save_image_model(source, family, "ImageClassification" if task == "image" else "")
        for name, subnet in subnets.items():
            folder, onnx = f"{source}-{name}", (name, task) == ("ordinary", "image")
            done = ehat.export(source, folder, subnet=subnet, onnx=onnx)
            assert done.needs_remote_code == (name == "free")
            (row,) = ehat.predict(source, "picture.png", subnet=subnet)
            for backend in ("torch", "onnx") if onnx else ["torch"]:
                jobs[folder, task, backend] = row.get("embedding") or [row["probability"]]
    assert_served_alike(jobs)


def assert_served_alike(jobs):
    wrong = []
    for is_old in True, False:  # Optimum needs transformers 4
        served = [job for job in jobs if is_old or job[2] == "torch"]
        Path("jobs").write_text(json.dumps(served))
        consumers(is_old, "serve", "jobs")
        answers = zip(served, json.loads(Path("jobs.answers").read_text()), strict=True)
        wrong += [
            f"{job} in transformers {4 if is_old else 5}: {str(got)[-300:]}"
            for job, got in answers
            if got != pytest.approx(jobs[job], abs=1e-4)
        ]
    assert not wrong, "\n".join(wrong)
