"""Graph replay: real on a GPU, and otherwise simulated over Triton's interpreter."""

import copy
from contextlib import closing, nullcontext
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from accelerate import DistributedType

import ehat
import ehat_kernels as ek
from ehat import Subnet
from ehat.graphs import Recorder
from ehat.training.steps.eager import make_optimizer
from ehat.training.steps.graph_inputs import configured_capacity
from ehat.training.train_step import graphs_obstacle
from ehat_kernels.check.masks import kernel_masks

from ..support.backends import HAS_GPU, needs_triton
from ..support.generators import GENERATORS, sentences
from ..support.gpu import DEVICE, gpu
from ..support.graphs import Graph, HostRead, NoHostReads
from ..support.models import HEADS, NO_DROPOUT, examples_for, tiny_batch, tiny_model, tiny_tokenizer
from ..support.runs import launch_two_ranks, logged, weights_in

pytestmark = [pytest.mark.replay, needs_triton, *([pytest.mark.gpu] if HAS_GPU else [])]

SPACE = ehat.SearchSpace([12, 20, 24], [1, 2, 4], [8, 40], [1, 2])
LARGE, SMALL = Subnet(24, [4, 2], [40, 40]), Subnet(12, [1, 4], [8, 8])
SHALLOW, OTHER_SHALLOW = Subnet(20, [2], [40]), Subnet(24, [1], [8])
SETTINGS = {"per_gpu_train_batch_size": 3, "per_gpu_eval_batch_size": 3, "max_seq_length": 8}
SETTINGS |= {"adam_epsilon": 1e-3, "weight_decay": 0.1, "max_grad_norm": 2.0}


@pytest.fixture(autouse=True)
def card():
    """A back end that is named replays without a trial."""
    with gpu() as seen, ek.use_backend(ek.active_backend(DEVICE)):
        yield seen


def graph_steps(model, autocast=None):
    """The trainer's steps, at a learning rate of 0.01."""
    config = ehat.TrainingConfig(learning_rate=0.01, **SETTINGS)
    step = ehat.TrainStep(
        model.to(DEVICE),
        make_optimizer(model, config, {}),
        SPACE,
        autocast=autocast,
        max_grad_norm=config.max_grad_norm,
        capacity=partial(configured_capacity, config),
    )
    return step.steps


def set_learning_rate(steps, lr):
    for group in steps._update.optimizer.param_groups:
        group["lr"] = lr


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
            loss = self.model(**batch, subnet=sizes).loss * weight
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
        set_learning_rate(steps, lr := 0.01 / (1 + number))
        for part, (subnet, lengths) in enumerate(parts, 1):
            seed += 1
            batch = tiny_batch(lengths, seed=seed)
            batch["labels"] = batch["labels"] * label_scale
            torch.manual_seed(seed)
            expected = reference.backward(batch, subnet, 1 / len(parts))
            torch.manual_seed(seed)
            steps.accumulate(batch, subnet, 1 / len(parts), last=part == len(parts))
            torch.testing.assert_close(steps.take_loss(), expected)
            if part < len(parts):
                pairs = zip(steps._update._grads, reference.model.parameters(), strict=True)
                for grad, parameter in pairs:
                    torch.testing.assert_close(
                        grad, 0 * parameter if parameter.grad is None else parameter.grad
                    )
        reference.update(lr)
        torch.testing.assert_close(model.state_dict(), reference.model.state_dict())
    return steps


def test_one_graph_serves_every_subnet_with_the_same_layers(card):
    updates = [
        [(LARGE, (8, 8, 8))],
        [(SMALL, (2, 5, 1)), (LARGE, (3, 8))],
        [(SHALLOW, (4,))],
        [(OTHER_SHALLOW, (6, 2, 7)), (SMALL, (8, 1, 3))],
        [(OTHER_SHALLOW, (1, 1))],
        [(LARGE, (5, 7, 2))],
    ]
    assert_follows_the_reference(tiny_model().train(), updates)
    assert (card.captures, card.warm_ups) == (4, 3)  # the shallow pass compiles nothing new


def test_a_warm_up_that_might_not_fit_has_the_graphs_dropped_first(monkeypatch, card):
    monkeypatch.setattr(Recorder, "is_crowded", lambda _: True)
    updates = [[(SHALLOW, (3, 4))], [(LARGE, (5,))], [(OTHER_SHALLOW, (2,))], [(SMALL, (2, 2))]]
    assert_follows_the_reference(tiny_model().train(), updates)
    assert card.captures == 2 + 2 + 2


def test_an_autograd_graph_that_the_user_kept_is_left_alone():
    model = tiny_model().train().to(DEVICE)
    steps, kept = graph_steps(model), model(**tiny_batch()).loss
    for parameter in model.parameters():
        parameter.register_hook(lambda _: pytest.fail("the pass reached the user's leaf"))
    for _ in range(2):
        steps.accumulate(tiny_batch(), SHALLOW, 1.0, last=True)
    assert steps.has_graphs and kept.grad_fn is not None


def test_a_bad_id_in_a_replay_is_reported():
    steps, batch = graph_steps(tiny_model().train()), tiny_batch()
    steps.accumulate(batch, SHALLOW, 1.0, last=False)
    batch["input_ids"][0, 0] = 77
    steps.accumulate(batch, SHALLOW, 1.0, last=False)
    steps.take_loss().item()
    with pytest.raises(IndexError, match="id 77 is out of range"):
        steps.accumulate(tiny_batch(), SHALLOW, 1.0, last=False)


def test_batches_by_tokens_take_under_one_and_a_half_times_their_room():
    config, shapes = ehat.TrainingConfig(max_tokens=4096, max_seq_length=512), set()
    for length in range(1, 513):
        rows, room = configured_capacity(config, False, 4096 // length, length)
        assert rows >= 4096 // length and room >= length and rows * room < 1.5 * 4096
        shapes.add((rows, room))
    assert len(shapes) == 18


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
    set_learning_rate(steps, 0.0)
    for number in range(3):
        with NoHostReads() if number else nullcontext():
            steps.accumulate(tiny_batch(), SHALLOW, 1.0, last=True)
        losses.append(steps.take_loss().item())
    assert len(set(losses)) == 3


def test_evaluation_replays_too():
    model = tiny_model()
    steps, reference = graph_steps(model), copy.deepcopy(model)
    for subnet, lengths in (LARGE, (8, 8, 3)), (SMALL, (2, 5)), (LARGE, (1, 4, 6)):
        batch = tiny_batch(lengths)
        del batch["labels"]
        with ek.use_backend("torch"):
            expected = reference(**batch, subnet=subnet).logits
        torch.testing.assert_close(steps.predict(batch, subnet)["logits"], expected)
    assert len(steps._graphs.graphs) == 1


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_an_fp16_overflow_skips_the_update():
    model = tiny_model().train()
    steps = graph_steps(model, torch.float16)
    state, scale = steps._update.optimizer.state, steps._update.loss_scale
    for loss_scale, overflows in (8.0, False), (2.0**40, True), (8.0, False):
        scale.fill_(loss_scale)
        before = copy.deepcopy([model.state_dict(), list(state.values())])
        steps.accumulate(tiny_batch(), SHALLOW, 1.0, last=True)
        assert scale.item() == (loss_scale / 2 if overflows else loss_scale)
        if overflows:
            torch.testing.assert_close(
                [model.state_dict(), list(state.values())], before, rtol=0, atol=0
            )
        else:
            assert not torch.equal(model.classifier.bias, before[0]["classifier.bias"])
    assert state[model.classifier.bias]["step"] == 2


def train(folder, graphs, batch_size, head="classes", teacher=None, space=SPACE, **changes):
    model = tiny_model(HEADS[head], **NO_DROPOUT)
    settings = SETTINGS | {"per_gpu_train_batch_size": batch_size, "max_seq_length": 9}
    settings |= {"max_steps": 4, "learning_rate": 0.01, "warmup_steps": 1, "mixed_precision": "no"}
    config = ehat.TrainingConfig(output_dir=folder, cuda_graphs=graphs, **settings | changes)
    data = examples_for(head, 13), examples_for(head, 5, 1)
    parts = {"space": space, "tokenizer": tiny_tokenizer(), "teacher": teacher}
    return ehat.Trainer(model, config, *data, **parts).train()


def assert_same_run(first, second):
    torch.testing.assert_close(weights_in(first), weights_in(second))


@pytest.mark.parametrize(
    ("head", "changes"),
    [
        ("classes", {"full_size_steps": 2, "importance_examples": 4}),
        ("both", {"sampling": "sandwich", "max_steps": 2}),
        ("spans", {}),
        ("mlm", {"max_tokens": 16}),
    ],
)
def test_the_trainer_agrees_with_and_without_graphs(tmp_path, card, head, changes):
    replayed = train(tmp_path / "graphs", True, 4, head, **changes)
    with ek.use_backend("torch"):
        eager = train(tmp_path / "eager", False, 4, head, **changes)
    assert replayed["tier"] == "replay" and card.replays > 0
    assert replayed["last"] == pytest.approx(eager["last"], rel=1e-5)
    assert_same_run(tmp_path / "graphs", tmp_path / "eager")


SANDWICH = {"sampling": "sandwich", "distill": True}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("head", "changes"),
    [
        ("classes", SANDWICH | {"max_steps": 5}),
        ("both", SANDWICH | {"max_steps": 4, "random_subnets": 0}),
        ("spans", {"distill": True}),
        ("mlm", {"distill": True, "max_steps": 3, "max_tokens": 16}),
        ("classes", {"teacher": True}),
    ],
)
def test_distillation_agrees_with_and_without_graphs(tmp_path, card, head, changes):
    """The fourth batch is short, so that a graph has spare sequences."""
    changes = changes | {"teacher": ("teacher" in changes and tiny_model(num_labels=2)) or None}
    train(tmp_path / "graphs", True, 4, head, logging_steps=1, **changes)
    replays = card.replays
    with ek.use_backend("torch"):
        train(tmp_path / "eager", False, 4, head, logging_steps=1, **changes)
    losses = [
        [r["train_loss"] for r in logged(tmp_path / n, "train_loss")] for n in ("graphs", "eager")
    ]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5) and replays >= len(losses[0]) - 2
    assert_same_run(tmp_path / "graphs", tmp_path / "eager")


@pytest.mark.parametrize("kind", ["gpt2", "gpt_neo", "post-norm", "pre-norm"])
def test_generating_models_train_alike_with_and_without_graphs(tmp_path, card, kind):
    pairs = zip(sentences([7, 2, 5, 3, 8]), sentences([3, 6, 4, 8, 2], seed=1), strict=True)
    data = [{"input_ids": x} | ({"labels": y} if "norm" in kind else {}) for x, y in pairs]

    def run(name, graphs):
        settings = SETTINGS | {"max_steps": 4, "eval_steps": 4, "learning_rate": 0.01}
        settings |= {"warmup_steps": 1, "mixed_precision": "no", "cuda_graphs": graphs}
        settings |= {"distill": kind in ("gpt2", "post-norm")}
        config = ehat.TrainingConfig(output_dir=tmp_path / name, **settings)
        space = SPACE if "gpt" in kind else "default"
        return ehat.Trainer(GENERATORS[kind](), config, data, data, space=space).train()["last"]

    replayed = run("graphs", True)
    with ek.use_backend("torch"):
        assert replayed == pytest.approx(run("eager", False), rel=1e-5)
    assert card.replays > 0
    assert_same_run(tmp_path / "graphs", tmp_path / "eager")


def test_a_run_resumes_into_graphs(tmp_path):
    schedule = {"lr_scheduler_type": "constant"}
    with ek.use_backend("torch"):
        train(tmp_path / "whole", False, 4, **schedule)
    train(tmp_path / "parts", True, 4, max_steps=2, **schedule)
    train(tmp_path / "parts", True, 4, resume=True, **schedule)
    assert_same_run(tmp_path / "parts", tmp_path / "whole")


RANK = """
import sys, ehat_kernels as ek
from tests.support.gpu import gpu
from tests.support.interpreter import speed_up_the_interpreter
from tests.training.test_replay import train
speed_up_the_interpreter()
with gpu(), ek.use_backend("triton"):
    assert train(sys.argv[1] + "/graphs", True, 2)["tier"] == "replay"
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
    model, accelerator = tiny_model(), SimpleNamespace(distributed_type=kind)
    obstacle = graphs_obstacle(model, ek.SlicedAdamW(model.parameters()), accelerator)
    assert obstacle == f"{kind.value} moves parameters between steps"


@pytest.mark.parametrize("read", [torch.Tensor.item, lambda x: x.tolist(), torch.nonzero, bool])
def test_the_simulation_catches_host_reads(read):
    if HAS_GPU:
        pytest.skip("the graphs are real")
    (graph := Graph()).begin()
    with pytest.raises(HostRead), closing(SimpleNamespace(close=graph.end)):
        read(torch.ones(1))
