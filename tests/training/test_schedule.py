import tracemalloc
from collections import Counter

import pytest
import torch
import transformers
from hypothesis import given, strategies as st

import ehat
from ehat.data.sampling import Mixture, Shuffle
from ehat.training.schedule import Schedule

from ..support.models import tiny_examples

SPACE = ehat.SearchSpace.load("ehat")


def schedules(data, ranks=1, **settings):
    config = ehat.TrainingConfig(**settings)
    return [Schedule(config, SPACE, {"train": data}, rank, ranks) for rank in range(ranks)]


def batches(of_ranks, epoch):
    steps = [s for s in range(of_ranks[0].steps) if int(of_ranks[0].epochs_after(s)) == epoch]
    drawn = [batch for step in steps for schedule in of_ranks for batch in schedule.batches(step)]
    return [[draw.example for draw in batch] for batch in drawn if batch]


@pytest.mark.parametrize(
    "name", ["linear", "cosine", "cosine_with_restarts", "inverse_sqrt", "constant"]
)
def test_the_schedules_are_hugging_faces(name):
    (schedule,) = schedules(
        range(9), max_steps=40, warmup_ratio=0.1, lr_scheduler_type=name, num_cycles=3
    )
    optimizer = torch.optim.SGD([torch.zeros(1)], 2e-5)
    options = {"num_cycles": 3} if "restarts" in name else None
    name = "constant_with_warmup" if name == "constant" else name
    (share,) = transformers.get_scheduler(name, optimizer, 4, 40, options).lr_lambdas
    assert list(map(schedule.learning_rate, range(40))) == pytest.approx(
        [2e-5 * share(s) for s in range(40)]
    )


@given(st.integers(1, 3000))
def test_a_shuffle_is_a_permutation(count):
    shuffle = Shuffle(count, "seed")
    assert sorted(shuffle[place] for place in range(count)) == list(range(count))


def test_shuffles_favour_no_order():
    pairs = Counter((s[0], s[1]) for s in (Shuffle(5, str(seed)) for seed in range(4000)))
    assert len(pairs) == 20 and 150 < min(pairs.values()) <= max(pairs.values()) < 250


@pytest.mark.parametrize("settings", [{"per_gpu_train_batch_size": 4}, {"max_tokens": 20}])
def test_an_epoch_has_each_example_once_in_a_new_order(settings):
    both = schedules(tiny_examples(37), 2, gradient_accumulation_steps=2, **settings)
    first, second = batches(both, 0), batches(both, 1)
    assert (
        sorted(i for b in first for i in b) == sorted(i for b in second for i in b) == [*range(37)]
    )
    assert sorted(map(sorted, first)) != sorted(map(sorted, second))
    assert both[0].subnets(3) == both[1].subnets(3)


def test_batches_by_tokens_are_full_but_never_over():
    data = tiny_examples(500)
    lengths = [
        [len(data[i]["input_ids"]) for i in b] for b in batches(schedules(data, max_tokens=64), 0)
    ]
    assert max(len(batch) * max(batch) for batch in lengths) <= 64
    assert sum(map(sum, lengths)) > 0.9 * 64 * len(lengths)


def test_a_mixture_reads_each_corpus_through_before_repeating_it():
    order = Mixture({"small": range(10), "large": range(90), "off": range(20)}, [1, 1, 0], 0, 1)
    draws = [order.group(epoch, place)[0] for epoch in range(3) for place in range(120)]
    counts = Counter((draw.corpus, draw.example) for draw in draws)
    assert counts == {(0, i): 18 for i in range(10)} | {(1, i): 2 for i in range(90)}
    assert 5 < sum(draw.corpus for draw in draws[:30]) < 25


def test_the_order_takes_no_memory_for_a_large_corpus():
    tracemalloc.start()
    (batch,) = schedules(range(10**12))[0].batches(10**9)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(set(batch)) == 32 and peak < 2**17


def test_the_sandwich_follows_the_warm_up():
    (schedule,) = schedules(range(99), sampling="sandwich", random_subnets=2, full_size_steps=3)
    assert schedule.subnets(2) == [SPACE.largest]
    assert (
        schedule.subnets(3)[:2] == [SPACE.largest, SPACE.smallest] and len(schedule.subnets(3)) == 4
    )
