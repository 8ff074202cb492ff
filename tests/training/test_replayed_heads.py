"""Taggers, embedders, multi-label heads and distance biases train alike with and without graphs."""

import copy

import pytest
import torch

import ehat
import ehat_kernels as ek
from ehat.models.families import DECODERS, IMAGE_MODELS

from ..support import seq2seq
from ..support.generators import randomised
from ..support.images import image_config
from ..support.llamas import save_llama
from ..support.models import NO_DROPOUT, tiny_config, tiny_examples
from .test_replay import SANDWICH, SETTINGS, assert_same_run, card, pytestmark  # noqa: F401

EMBEDDER = {"pooling": ["mean", "max"], "steps": [None]}
CASES = {
    "tags": (
        "TokenClassification",
        "mpnet",
        {},
        lambda e, _: {"labels": [(0, 1, -100)[x % 3] for x in e]},
    ),
    "labels": (
        "SequenceClassification",
        "bloom",
        {"problem_type": "multi_label_classification"},
        lambda e, _: {"labels": [e[0] % 2, e[1] % 2]},
    ),
    "projected embeddings": (
        "SequenceClassification",
        "electra",
        {"embedding_size": 8},
        lambda e, _: {"labels": e[0] % 2},
    ),
    "distances": ("SequenceClassification", "deberta-v2", {}, lambda e, _: {"labels": e[0] % 2}),
    "scored": (
        "Embedding",
        "bert",
        {"ehat_embedder": EMBEDDER},
        lambda e, pair: {"pair_input_ids": pair, "labels": e[0] / 9},
    ),
    "pairs": (
        "Embedding",
        "bert",
        {"ehat_embedder": {"pooling": ["cls"]}},
        lambda _, pair: {"pair_input_ids": pair},
    ),
}
SPACE = ehat.SearchSpace([12, 24], [2, 4], [40], [1, 2], head_size=6)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("case", CASES)
def test_with_and_without_graphs(tmp_path, card, case):  # noqa: F811
    """The second batch is short, so that a graph has spare sequences."""
    head, name, changes, labelled = CASES[case]
    texts = [example["input_ids"] for example in tiny_examples(5)]
    data = [{"input_ids": ids, **labelled(ids, texts[n % 2 - 2])} for n, ids in enumerate(texts)]

    def run(folder, graphs):
        config = tiny_config(
            name, num_hidden_layers=2, **changes, **({} if name in DECODERS else NO_DROPOUT)
        )
        model = randomised(getattr(ehat, f"SupernetFor{head}")(config))
        settings = (
            SETTINGS | SANDWICH | {"max_steps": 2, "random_subnets": 0, "cuda_graphs": graphs}
        )
        settings |= {"learning_rate": 0.01, "warmup_steps": 0, "mixed_precision": "no"}
        settings |= {"importance_examples": 4, "output_dir": tmp_path / folder}
        return ehat.Trainer(model, ehat.TrainingConfig(**settings), data, data, space=SPACE).train()

    replayed = run("graphs", True)
    with ek.use_backend("torch"):
        assert replayed["last"] == pytest.approx(run("eager", False)["last"], rel=1e-4)
    assert replayed["tier"] == "replay" and card.replays > 0
    assert_same_run(tmp_path / "graphs", tmp_path / "eager")


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_student_without_some_sublayers_learns_its_teachers_states(tmp_path, card):  # noqa: F811
    config = tiny_config("bert", num_hidden_layers=4, **NO_DROPOUT)
    teacher, data = randomised(ehat.SupernetForSequenceClassification(config)), tiny_examples(5)
    subnet = ehat.Subnet(24, [2, 1, 0], [0, 20, 40], [6] * 3, layers=[0, 2, 3])

    def run(folder, graphs):
        student = teacher.get_active_subnet(subnet)
        student.match_layers(subnet, teacher.full_subnet)
        assert student.backbone.teacher_layers == {0: 0, 1: 2, 3: 4}
        settings = SETTINGS | {"max_steps": 2, "cuda_graphs": graphs, "distill_hidden_weight": 3}
        settings |= {"learning_rate": 0.01, "warmup_steps": 0, "mixed_precision": "no"}
        config = ehat.TrainingConfig(**settings, output_dir=tmp_path / folder)
        return ehat.Trainer(student, config, data, data, space="full", teacher=teacher).train()

    assert run("graphs", True)["tier"] == "replay" and card.replays > 0
    with ek.use_backend("torch"):
        run("eager", False)
    assert_same_run(tmp_path / "graphs", tmp_path / "eager")


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("kind", ["llama", "qwen3", "gemma3_text", "phi3"])
def test_a_llama_distils_and_decodes_with_and_without_graphs(tmp_path, card, kind):  # noqa: F811
    start = save_llama(kind, tmp_path / "start", num_hidden_layers=2, vocab_size=50)[1]
    space = ehat.GroupedSpace([32, 48], [1, 2], [2, 3], [24, 40], [1, 2], 8, [1, 0])
    data = [{"input_ids": example["input_ids"]} for example in tiny_examples(5)]

    def run(folder, graphs):
        settings = SETTINGS | SANDWICH | {"max_steps": 2, "random_subnets": 0}
        settings |= {"learning_rate": 0.01, "warmup_steps": 0, "mixed_precision": "no"}
        config = ehat.TrainingConfig(**settings, cuda_graphs=graphs, output_dir=tmp_path / folder)
        return ehat.Trainer(copy.deepcopy(start), config, data, data, space=space).train()

    replayed = run("graphs", True)
    with ek.use_backend("torch"):
        assert replayed["last"] == pytest.approx(run("eager", False)["last"], rel=1e-4)
    assert replayed["tier"] == "replay" and card.replays > 0
    assert_same_run(tmp_path / "graphs", tmp_path / "eager")

    ids, lengths = torch.tensor([[5, 6, 7]]), {"max_new_tokens": 4, "min_new_tokens": 4}
    for _ in range(2):  # the second call replays, and must see the weights that were regrouped anew
        plain = randomised(start).get_active_subnet(space.smallest).hf_model().cpu()
        assert torch.equal(
            start.generate(ids, subnet=space.smallest, **lengths), plain.generate(ids, **lengths)
        )


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", IMAGE_MODELS)
def test_each_resolution_is_replayed_from_a_graph_of_its_own(tmp_path, card, name, monkeypatch):  # noqa: F811
    monkeypatch.setattr("ehat.models.backbones.image._MANY_ROWS", 30)  # which only one has
    space = ehat.SearchSpace([8, 16], [1, 2], [32], [2], head_size=8, resolutions=[8, 16])
    data = [{"pixel_values": x, "labels": n % 2} for n, x in enumerate(torch.randn(5, 3, 16, 16))]

    def run(folder, graphs):
        config = image_config(name, num_hidden_layers=2, image_size=16)
        model = randomised(ehat.SupernetForImageClassification(config))
        settings = SETTINGS | SANDWICH | {"max_steps": 2, "random_subnets": 0}
        settings |= {"learning_rate": 0.01, "warmup_steps": 0, "mixed_precision": "no"}
        settings |= {
            "importance_examples": 4,
            "cuda_graphs": graphs,
            "output_dir": tmp_path / folder,
        }
        return ehat.Trainer(model, ehat.TrainingConfig(**settings), data, data, space=space).train()

    replayed = run("graphs", True)
    with ek.use_backend("torch"):
        assert replayed["last"] == pytest.approx(run("eager", False)["last"], rel=1e-4)
    assert replayed["tier"] == "replay" and card.replays > 0
    assert_same_run(tmp_path / "graphs", tmp_path / "eager")


def test_single_texts_pass_the_trial_and_train_the_correction(tmp_path):
    model = randomised(ehat.SupernetForEmbedding(tiny_config(num_hidden_layers=2, **NO_DROPOUT)))
    texts = [{"input_ids": example["input_ids"]} for example in tiny_examples(3)]
    pairs = [text | {"pair_input_ids": text["input_ids"][::-1]} for text in texts]
    settings = SETTINGS | SANDWICH | {"max_steps": 1, "random_subnets": 0, "warmup_steps": 0}
    config = ehat.TrainingConfig(
        output_dir=tmp_path, mixed_precision="no", **settings | {"weight_decay": 0}
    )
    before = model.correction.weight.detach().clone()
    with ek.use_backend("auto"):
        trainer = ehat.Trainer(
            model, config, texts, pairs, space=SPACE, teacher=copy.deepcopy(model)
        )
        trainer.train()
    assert not trainer._step.tier.is_fault and not model.correction.weight.cpu().equal(before)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("kind", "head"), [("flan", "Seq2SeqLM"), ("bart", "SequenceClassification")]
)
def test_two_stacks_train_with_and_without_graphs(tmp_path, card, kind, head):  # noqa: F811
    depths = {"num_layers": 2} if kind == "flan" else {"encoder_layers": 2, "decoder_layers": 2}
    seq2seq.save_source(kind, tmp_path / "start", head, **depths)
    rows = [[*example["input_ids"][:6], seq2seq.END] for example in tiny_examples(5)]
    data = [{"input_ids": x, "labels": x[::-2] if kind == "flan" else x[0] % 3} for x in rows]

    def run(folder, graphs):
        model = getattr(ehat, f"SupernetFor{head}").from_pretrained(tmp_path / "start")
        settings = SETTINGS | SANDWICH | {"max_steps": 2, "random_subnets": 0}
        settings |= {"learning_rate": 0.01, "warmup_steps": 0, "mixed_precision": "no"}
        settings |= {"importance_examples": 4, "output_dir": tmp_path / folder}
        config = ehat.TrainingConfig(**settings, cuda_graphs=graphs)
        return ehat.Trainer(model, config, data, data).train()

    replayed = run("graphs", True)
    with ek.use_backend("torch"):
        assert replayed["last"] == pytest.approx(run("eager", False)["last"], rel=1e-4)
    assert replayed["tier"] == "replay" and card.replays > 0
    assert_same_run(tmp_path / "graphs", tmp_path / "eager")
