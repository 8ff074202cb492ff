import copy

import pytest
import torch
import torch.nn.functional as F
import transformers

import ehat
from ehat.data.collate import Collator
from ehat.distillation.loss import DistillationLoss, DistillationSettings
from ehat.models.layers.captured import CapturedOutputs
from ehat.pruning.importance import order_by_importance

from ..support.models import HEADS, NO_DROPOUT, examples_for, tiny_batch, tiny_model, tiny_tokenizer
from ..support.runs import SPACE, assert_identical, logged, make_trainer, train, weights_in

EXACT = {"adam_epsilon": 1e-3, "warmup_steps": 0, "lr_scheduler_type": "constant"}


def test_the_distillation_loss_from_hugging_faces_hidden_states():
    model, batch = tiny_model(num_labels=3), tiny_batch()
    subnet = ehat.Subnet(24, [4, 4], [9, 9], layers=[0, 2])
    settings = DistillationSettings(weight=0.7, temperature=3, hidden_weight=2)
    taught, learned = CapturedOutputs(), CapturedOutputs()
    model(**batch, captured=taught)
    loss = model(**batch, subnet=subnet, captured=learned).loss
    got = DistillationLoss(settings, model.count_targets(batch), taught)(loss, learned)

    def stock(source):
        reference = transformers.BertForSequenceClassification(copy.deepcopy(source.config)).eval()
        reference.load_state_dict(source.state_dict())
        return reference(**batch, output_hidden_states=True)

    teacher, student, mask = (
        stock(model),
        stock(model.get_active_subnet(subnet)),
        batch["attention_mask"],
    )
    inner = (student.hidden_states[1] - teacher.hidden_states[2]).square().mean(2)
    inner = ((inner * mask).sum(1) / mask.sum(1)).mean()
    final = F.mse_loss(student.hidden_states[2][:, 0], teacher.hidden_states[3][:, 0])
    soft = (student.logits / 3).log_softmax(1), (teacher.logits / 3).softmax(1)
    outputs = 9 * F.kl_div(*soft, reduction="batchmean")
    torch.testing.assert_close(got, 0.3 * student.loss + 0.7 * outputs + (inner + final))


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("sampling", ["uniform", "sandwich"])
def test_distilling_does_not_depend_on_how_an_update_is_cut(tmp_path, head, sampling):
    space = ehat.SearchSpace([12, 24], [2], [8, 40], [1, 3])
    for name, size, distill in ("whole", 12, True), ("cut", 4, True), ("plain", 12, False):
        settings = {"per_gpu_train_batch_size": size, "gradient_accumulation_steps": 12 // size}
        settings |= EXACT | {"sampling": sampling, "distill": distill, "space": space}
        train(tmp_path / name, tiny_model(HEADS[head], **NO_DROPOUT), head=head, **settings)
    torch.testing.assert_close(weights_in(tmp_path / "cut"), weights_in(tmp_path / "whole"))
    assert logged(tmp_path / "whole", "train_loss") != logged(tmp_path / "plain", "train_loss")


@pytest.mark.parametrize(("head", "is_relative"), [*((x, False) for x in HEADS), ("classes", True)])
def test_distilling_with_sizes_on_the_device(family, head, is_relative, monkeypatch):
    """As on a GPU, where the buffers' spare rows are undefined."""
    from ehat_kernels.check.compare import poisoned_buffers

    model = tiny_model(HEADS[head]).to(family.device)
    batch = Collator(model, tiny_tokenizer())(examples_for(head, 3), [[0]] * 3)
    batch = {key: value.to(family.device) for key, value in batch.items()}

    def gradients():
        settings = DistillationSettings(0.5, 1, 1, is_relative)
        distillation = DistillationLoss(settings, model.count_targets(batch))
        for subnet in SPACE.largest, SPACE.smallest:
            captured = distillation.student_outputs()
            loss = distillation(model(**batch, subnet=subnet, captured=captured).loss, captured)
        return torch.autograd.grad(loss, [*model.parameters()], materialize_grads=True)

    expected = gradients()
    monkeypatch.setattr("ehat.models.layers.packing.counts_on_device", lambda *_: True)
    with poisoned_buffers():
        torch.testing.assert_close(gradients(), expected)


def test_a_frozen_teacher_teaches_without_labels(tmp_path):
    teacher = tiny_model(hidden_size=16, num_hidden_layers=1)
    with torch.no_grad():
        teacher.classifier.bias.copy_(torch.tensor([9.0, -9.0]))
    before, student = copy.deepcopy(teacher.state_dict()), tiny_model()
    with pytest.raises(ehat.InputError, match=r"width 16.*set distill_hidden_weight to 0"):
        train(tmp_path, student, teacher=teacher)
    train(tmp_path, student, 640, teacher=teacher, distill_weight=1, distill_hidden_weight=0)
    assert student.eval()(**tiny_batch()).logits.softmax(1)[:, 0].min() > 0.9
    assert_identical(teacher.state_dict(), before)


def test_a_sandwich_update_follows_the_mean_gradient(tmp_path):
    model, reference = tiny_model(**NO_DROPOUT), tiny_model(**NO_DROPOUT)
    train(tmp_path, model, sampling="sandwich", random_subnets=0, max_steps=1, **EXACT)
    batch = Collator(reference)(examples_for("classes", 21), [])
    (sum(reference(**batch, subnet=s).loss for s in (SPACE.largest, SPACE.smallest)) / 2).backward()
    torch.optim.AdamW(reference.parameters(), 3e-3, eps=1e-3, weight_decay=0).step()
    torch.testing.assert_close(model.state_dict(), reference.state_dict())


def test_units_that_do_nothing_are_sorted_last():
    model = tiny_model()
    layer = model.bert.encoder["layer"][1]
    with torch.no_grad():
        layer.attention["output"]["dense"].weight[:, 6:12] = 0
        layer.output["dense"].weight[:, 3] = 0
    moves = order_by_importance(model, [model(**tiny_batch()).loss]).moves
    orders = {name: (dim, order) for name, dim, order in moves}
    assert orders["bert.encoder.layer.1.attention.self.key.bias"][1][-6:].tolist() == [
        *range(6, 12)
    ]
    assert orders["bert.encoder.layer.1.intermediate.dense.weight"][1][-1] == 3


def test_sorting_moves_weights_and_moments_but_not_the_full_model(tmp_path):
    scores, name = [], "bert.encoder.layer.0.intermediate.dense.bias"
    for examples in 0, 16:
        settings = {"full_size_steps": 2, "max_steps": 5, "importance_examples": examples, **EXACT}
        trainer = make_trainer(
            tmp_path / str(examples), tiny_model(**NO_DROPOUT), space="full", **settings
        )
        scores.append(trainer.train()["last"]["loss"])
    assert scores[0] == pytest.approx(scores[1], rel=1e-5)
    plain, moved = (weights_in(tmp_path / folder)[name] for folder in ("0", "16"))
    assert not torch.allclose(plain, moved, atol=0.01)
    torch.testing.assert_close(plain.sort().values, moved.sort().values)


def test_the_space_dynabert(tmp_path):
    base = ehat.SearchSpace.load("ehat").largest
    space = ehat.SearchSpace.load("dynabert", base)
    assert (space.size, space.largest, len(space.sample_distinct(25, 0))) == (12, base, 12)
    assert ehat.Subnet(768, [6] * 9, [1536] * 9, [64] * 9, [0, 1, 2, 4, 5, 6, 8, 9, 10]) in space
    assert space.smallest == ehat.Subnet(768, [3] * 6, [768] * 6, [64] * 6, range(0, 12, 2))
    space.save(tmp_path / "space.json")
    assert (
        ehat.SearchSpace.load(tmp_path / "space.json")
        == space
        != ehat.SearchSpace.load("full", base)
    )
    assert len(set(SPACE)) == SPACE.size == 4 + 4**3
