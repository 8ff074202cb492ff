"""The space `stock`: ordinary checkpoints, cut from hidden channels that are sorted."""

import pytest
import torch
import transformers
from torch.testing import assert_close

import ehat
from ehat.models.families import DECODERS, FAMILIES, TEXT_MODELS
from ehat.pruning.importance import channels_of, cuts_channels, order_by_importance

from ..support.generators import randomised
from ..support.models import NO_DROPOUT, tiny_batch, tiny_model
from ..support.runs import assert_identical, logged, make_trainer, weights_in
from ..support.stock import stock_config

IDS = torch.tensor([[5, 6, 9, 10, 12], [7, 8, 11, 4, 3]])
LABELS = {
    "SequenceClassification": {"labels": torch.tensor([0, 1])},
    "ClassificationAndRegression": {"labels": torch.tensor([[0, 0.5], [1, 2]])},
    "TokenClassification": {"labels": IDS % 2},
    "QuestionAnswering": dict.fromkeys(("start_positions", "end_positions"), torch.tensor([1, 3])),
    "MaskedLM": {"labels": IDS},
    "CausalLM": {"labels": IDS},
    "Embedding": {},
}


def model_of(name, head):
    return randomised(getattr(ehat, f"SupernetFor{head}")(stock_config(name)))


@pytest.mark.parametrize("name", TEXT_MODELS)
def test_every_subnet_is_a_stock_checkpoint(name):
    model = model_of(name, head := "CausalLM" if name in DECODERS else "TokenClassification")
    space = model.load_space("stock")
    assert space.largest == model.full_subnet
    # With grouped queries, the channels must be rotated first.
    assert cuts_channels(model, space) != FAMILIES[name].has_grouped_queries
    for subnet in space:
        model.get_active_subnet(subnet).save_pretrained("out")
        loader = getattr(transformers, f"AutoModelFor{head}")
        stock, report = loader.from_pretrained(
            "out", trust_remote_code=False, output_loading_info=True
        )
        assert not any(report.values()) and not hasattr(stock.config, "auto_map")
        assert_close(stock(IDS).logits, model(IDS, subnet=subnet).logits)


@pytest.mark.parametrize(
    ("name", "head"),
    [(name, head) for head in LABELS for name in getattr(ehat, f"SupernetFor{head}").model_types],
)
def test_sorting_changes_no_output_of_the_full_model(name, head):
    model, batch = model_of(name, head), {"input_ids": IDS, **LABELS[head]}
    before = model(**batch)
    moves, channels = order_by_importance(model, [model.importance_loss(batch)], True)
    for key, dim, order in moves:
        parameter = model.get_parameter(key)
        parameter.data = parameter.data.index_select(dim, order)
    assert channels != sorted(channels)
    assert_close(dict(model(**batch)), dict(before))


def test_a_channel_that_does_nothing_goes_last():
    model = tiny_model()
    for norm in (x for x in model.modules() if isinstance(x, torch.nn.LayerNorm)):
        norm.weight.data[5] = norm.bias.data[5] = 0
    assert order_by_importance(model, [model(**tiny_batch()).loss], True).channels[-1] == 5
    assert not cuts_channels(model, model.load_space("dynabert"))
    assert not cuts_channels(model, ehat.SearchSpace([12, 24], [2, 4], [40], [3]))


def test_a_teacher_follows_the_channels_also_after_resuming(tmp_path):
    teacher = tiny_model(**NO_DROPOUT)
    settings = {"importance_examples": 8, "lr_scheduler_type": "constant", "logging_steps": 1}
    settings |= {"space": "stock", "teacher": teacher, "distill_weight": 1.0}
    settings |= {"sampling": "sandwich", "random_subnets": 0}

    def train(name, steps, **more):
        trainer = make_trainer(
            tmp_path / name, tiny_model(**NO_DROPOUT), max_steps=steps, **settings | more
        )
        trainer.train()
        return trainer.model

    whole = train("whole", 4)
    train("parts", 2)
    assert channels_of(train("parts", 4, resume=True)) == channels_of(whole) != [*range(24)]
    assert_identical(weights_in(tmp_path / "parts"), weights_in(tmp_path / "whole"))
    assert channels_of(whole.get_active_subnet()) == channels_of(whole)
    assert_identical(teacher.state_dict(), tiny_model(**NO_DROPOUT).state_dict())

    # A sorted copy of the teacher has nothing to learn from it.
    again = tiny_model(**NO_DROPOUT)
    trainer = make_trainer(tmp_path / "idle", again, max_steps=1, **settings | {"learning_rate": 0})
    trainer.train()
    settings |= {"space": "full", "importance_examples": 0}
    make_trainer(tmp_path / "same", again, max_steps=1, **settings).train()
    assert logged(tmp_path / "same", "train_loss")[0]["train_loss"] < 1e-6
