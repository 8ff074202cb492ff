"""Graph replay: real on a GPU, and otherwise simulated over Triton's interpreter."""

import copy
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from accelerate import DistributedType

import ehat
import ehat_kernels as ek
from ehat import Subnet
from ehat.graphs import CudaRecorder
from ehat.training import capture
from ehat.training.graph_steps import GraphSteps
from ehat.training.steps import moved
from ehat_kernels.check.masks import kernel_masks

from ..support.backends import HAS_GPU, needs_triton
from ..support.generators import GENERATORS, sentences
from ..support.graphs import Graph, HostRead, NoHostReads, SimulatedRecorder
from ..support.models import HEADS, NO_DROPOUT, examples_for, tiny_batch, tiny_model, tiny_tokenizer
from ..support.runs import launch_two_ranks, weights_in

pytestmark = [pytest.mark.replay, needs_triton, *[pytest.mark.gpu] * HAS_GPU]

DEVICE = "cuda" if HAS_GPU else "cpu"
SPACE = ehat.SearchSpace([12, 20, 24], [1, 2, 4], [8, 40], [1, 2])
LARGE, SMALL = Subnet(24, [4, 2], [40, 40]), Subnet(12, [1, 4], [8, 8])
SHALLOW, OTHER_SHALLOW = Subnet(20, [2], [40]), Subnet(24, [1], [8])
SETTINGS = {"per_gpu_train_batch_size": 3, "per_gpu_eval_batch_size": 3, "max_seq_length": 8}
SETTINGS |= {"adam_epsilon": 1e-3, "weight_decay": 0.1, "max_grad_norm": 2.0}


@pytest.fixture(autouse=True)
def on_the_gpu_back_end():
    with ek.use_backend("auto" if HAS_GPU else "triton"):
        yield


def make_recorder():
    return CudaRecorder() if HAS_GPU else SimulatedRecorder()


def graph_steps(model, precision="no", **settings):
    accelerator = SimpleNamespace(
        device=torch.device(DEVICE), num_processes=1, mixed_precision=precision
    )
    config = ehat.TrainingConfig(**SETTINGS | settings)
    return GraphSteps(accelerator, model, config, SPACE, make_recorder())


class Reference:
    """Plain slicing and torch's AdamW, with the kernels' dropout masks."""

    def __init__(self, model):
        self.model = copy.deepcopy(model).to(DEVICE)
        parameters = list(self.model.parameters())
        groups = [
            {"params": [p for p in parameters if p.dim() > 1], "weight_decay": 0.1},
            {"params": [p for p in parameters if p.dim() == 1], "weight_decay": 0.0},
        ]
        self.optimizer = torch.optim.AdamW(groups, eps=1e-3)

    def backward(self, batch, subnet, weight):
        def on_device(value):  # rates on the device draw their seeds there, as in a graph
            return (
                torch.tensor(value, device=DEVICE) if isinstance(value, float) and value else value
            )

        sizes = torch.utils._pytree.tree_map(on_device, self.model.sizes_for(subnet))
        with ek.use_backend("torch"), kernel_masks():
            loss = self.model(**moved(batch, DEVICE), subnet=sizes).loss * weight
        loss.backward()
        return loss.detach()

    def update(self, lr):
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 2.0)
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        self.optimizer.step()
        self.optimizer.zero_grad()


def assert_follows_the_reference(model, updates, label_scale=1):
    """`updates` holds, for each update, the subnets and sequence lengths of its batches."""
    reference, steps = Reference(model), graph_steps(model)
    seed = 0
    for number, parts in enumerate(updates):
        lr = 0.01 / (1 + number)
        for part, (subnet, lengths) in enumerate(parts, 1):
            seed += 1
            batch = tiny_batch(lengths, seed=seed)
            batch["labels"] = batch["labels"] * label_scale
            torch.manual_seed(seed)
            expected = reference.backward(batch, subnet, 1 / len(parts))
            torch.manual_seed(seed)
            steps.accumulate(batch, subnet, 1 / len(parts), lr, last=part == len(parts))
            torch.testing.assert_close(steps.take_loss(), expected)
            if part < len(parts):
                pairs = zip(steps._update._grads, reference.model.parameters(), strict=True)
                for grad, twin in pairs:
                    torch.testing.assert_close(grad, 0 * twin if twin.grad is None else twin.grad)
        reference.update(lr)
        torch.testing.assert_close(model.state_dict(), reference.model.state_dict())
    return steps


def test_one_graph_serves_every_subnet_with_the_same_layers():
    updates = [
        [(LARGE, (8, 8, 8))],
        [(SMALL, (2, 5, 1)), (LARGE, (3, 8))],
        [(SHALLOW, (4,))],
        [(OTHER_SHALLOW, (6, 2, 7)), (SMALL, (8, 1, 3))],
        [(OTHER_SHALLOW, (1, 1))],
        [(LARGE, (5, 7, 2))],
    ]
    steps = assert_follows_the_reference(tiny_model().train(), updates)
    assert sorted(key[0] for key in steps._graphs) == ["gradient"] * 2 + ["update"] * 2


def test_regression_with_a_short_last_batch():
    updates = [[(SHALLOW, (3, 4, 5))], [(OTHER_SHALLOW, (2, 6))]]
    assert_follows_the_reference(tiny_model(num_labels=1).train(), updates, label_scale=2.5)


def test_what_does_not_fit_runs_eagerly_and_says_so_once():
    updates = [
        [(SHALLOW, (3,))],
        [(SHALLOW, (12, 2))],
        [(Subnet(18, [3], [8]), (3,))],
        [(SHALLOW, (4,))],
    ]
    with pytest.warns(
        UserWarning, match=r"shape \[2, 12\] is over the capacity of \[3, 8\]"
    ) as said:
        assert_follows_the_reference(tiny_model(**NO_DROPOUT).train(), updates)
    assert sum("CUDA graphs" in str(warning.message) for warning in said) == 1


def test_each_replay_draws_fresh_masks_and_reads_nothing_back():
    steps, losses = graph_steps(tiny_model().train()), []
    for number in range(3):
        with NoHostReads() if number else nullcontext():
            steps.accumulate(tiny_batch(), SHALLOW, 1.0, 0.0, last=True)
        losses.append(steps.take_loss().item())
    assert len(set(losses)) == 3


def test_evaluation_replays_too():
    model = tiny_model()
    steps, reference = graph_steps(model), copy.deepcopy(model)
    for subnet, lengths in (LARGE, (8, 8, 3)), (SMALL, (2, 5)), (LARGE, (1, 4, 6)):
        batch = tiny_batch(lengths)
        del batch["labels"]
        with ek.use_backend("torch"):
            expected = reference(**moved(batch, DEVICE), subnet=subnet).logits
        torch.testing.assert_close(steps.predict(batch, subnet)["logits"], expected)
    assert len(steps._graphs) == 1


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_an_fp16_overflow_skips_the_update():
    model = tiny_model().train()
    steps = graph_steps(model, "fp16")
    state, scale = steps._update.optimizer.state, steps._update.loss_scale
    for loss_scale, overflows in (8.0, False), (2.0**40, True), (8.0, False):
        scale.fill_(loss_scale)
        before = copy.deepcopy([model.state_dict(), list(state.values())])
        steps.accumulate(tiny_batch(), SHALLOW, 1.0, 0.01, last=True)
        assert scale.item() == (loss_scale / 2 if overflows else loss_scale)
        if overflows:
            torch.testing.assert_close(
                [model.state_dict(), list(state.values())], before, rtol=0, atol=0
            )
        else:
            assert not torch.equal(model.classifier.bias, before[0]["classifier.bias"])
    assert state[model.classifier.bias]["step"] == 2


def train(folder, graphs, batch_size, head="classes", **changes):
    model = tiny_model(HEADS[head], **NO_DROPOUT)
    settings = SETTINGS | {"per_gpu_train_batch_size": batch_size, "max_seq_length": 9}
    settings |= {"max_steps": 4, "learning_rate": 0.01, "warmup_steps": 1, "mixed_precision": "no"}
    config = ehat.TrainingConfig(output_dir=folder, cuda_graphs=graphs, **settings | changes)
    data = examples_for(head, 13), examples_for(head, 5, 1)
    return ehat.Trainer(model, config, *data, space=SPACE, tokenizer=tiny_tokenizer()).train()


def assert_same_run(first, second):
    torch.testing.assert_close(weights_in(first), weights_in(second))


@pytest.fixture
def recorders(monkeypatch):
    made = []
    monkeypatch.setattr(capture, "recorder_for", lambda _: made.append(make_recorder()) or made[-1])
    return made


@pytest.mark.parametrize(
    ("head", "changes"),
    [
        ("classes", {"full_size_steps": 2, "importance_examples": 4}),
        ("both", {"sampling": "sandwich", "max_steps": 2}),
        ("spans", {}),
        ("words", {"max_tokens": 16}),
    ],
)
def test_the_trainer_agrees_with_and_without_graphs(tmp_path, recorders, head, changes):
    replayed = train(tmp_path / "graphs", True, 4, head, **changes)
    with ek.use_backend("torch"):
        eager = train(tmp_path / "eager", False, 4, head, **changes)
    assert len(recorders) == 1
    assert replayed["last"] == pytest.approx(eager["last"], rel=1e-5)
    assert_same_run(tmp_path / "graphs", tmp_path / "eager")


@pytest.mark.parametrize("kind", ["gpt2", "gpt_neo", "post-norm", "pre-norm"])
def test_generating_models_train_alike_with_and_without_graphs(tmp_path, recorders, kind):
    pairs = zip(sentences([7, 2, 5, 3, 8]), sentences([3, 6, 4, 8, 2], seed=1), strict=True)
    data = [{"input_ids": ids} | ({"labels": own} if "norm" in kind else {}) for ids, own in pairs]

    def run(name, graphs):
        settings = SETTINGS | {"max_steps": 4, "eval_steps": 4, "learning_rate": 0.01}
        settings |= {"warmup_steps": 1, "mixed_precision": "no", "cuda_graphs": graphs}
        config = ehat.TrainingConfig(output_dir=tmp_path / name, **settings)
        space = SPACE if "gpt" in kind else "default"
        return ehat.Trainer(GENERATORS[kind](), config, data, data, space=space).train()["last"]

    replayed = run("graphs", True)
    with ek.use_backend("torch"):
        assert replayed == pytest.approx(run("eager", False), rel=1e-5)
    assert HAS_GPU or any(graph.replays for graph in recorders[0].graphs)
    assert_same_run(tmp_path / "graphs", tmp_path / "eager")


def test_a_run_resumes_into_graphs(tmp_path, recorders):
    schedule = {"lr_scheduler_type": "constant"}
    with ek.use_backend("torch"):
        train(tmp_path / "whole", False, 4, **schedule)
    train(tmp_path / "parts", True, 4, max_steps=2, **schedule)
    train(tmp_path / "parts", True, 4, resume=True, **schedule)
    assert_same_run(tmp_path / "parts", tmp_path / "whole")


def test_distillation_runs_eagerly_and_says_so(tmp_path, recorders):
    with pytest.warns(UserWarning, match="without CUDA graphs, because of distillation"):
        assert train(tmp_path, True, 4, distill=True, max_steps=1)["steps"] == 1


RANK = """
import sys, ehat_kernels as ek
from ehat.training import capture
from tests.support.interpreter import patch_language_once_per_launch
from tests.training.test_replay import make_recorder, train
patch_language_once_per_launch()
capture.recorder_for = lambda _: make_recorder()
with ek.use_backend("triton"):
    train(sys.argv[1] + "/graphs", True, 2)
train(sys.argv[1] + "/ddp", False, 2)
"""


@pytest.mark.skipif(HAS_GPU, reason="runs two ranks on the CPU")
def test_two_ranks_equal_one_with_graphs_and_with_ddp(tmp_path):
    (tmp_path / "rank.py").write_text(RANK)
    launch_two_ranks(tmp_path / "rank.py", tmp_path)
    with ek.use_backend("torch"):
        train(tmp_path / "alone", False, 4)
    assert_same_run(tmp_path / "graphs", tmp_path / "alone")
    assert_same_run(tmp_path / "ddp", tmp_path / "alone")


@pytest.mark.parametrize("kind", [DistributedType.FSDP, DistributedType.DEEPSPEED])
def test_sharded_training_is_not_captured(kind):
    accelerator = SimpleNamespace(
        device=torch.device("cuda"), distributed_type=kind, is_main_process=True
    )
    with pytest.warns(UserWarning, match=f"without CUDA graphs, because {kind.value}"):
        assert capture.recorder_for(accelerator) is None


@pytest.mark.parametrize("read", [torch.Tensor.item, lambda x: x.tolist(), torch.nonzero, bool])
def test_the_simulation_catches_host_reads(read):
    if HAS_GPU:
        pytest.skip("the graphs are real")
    with pytest.raises(HostRead):
        Graph(lambda: read(torch.ones(1)))
