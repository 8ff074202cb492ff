"""What a search spends its time on: scoring subnets of BERT-base on a dev set of MRPC's size."""

import statistics

import torch
import transformers

import ehat
from ehat.data.collate import Collator
from ehat.evaluation.evaluator import Evaluator, plain_forward

from . import baseline
from .machine import DEVICE
from .workload import examples_of, stream, useful_flops

ROWS, BATCH, ROUNDS = 408, 64, 6


def test_scoring(compare_times, setting, dtype, rehearsal):
    config, space = setting
    examples = examples_of(stream(space, 13))[: 8 if rehearsal else ROWS]
    model = ehat.SupernetForSequenceClassification(config).to(DEVICE).eval()
    hf_model = transformers.BertForSequenceClassification(config).to(DEVICE).eval()
    autocast, collate = None if dtype == torch.float32 else dtype, Collator(model)
    sets = {"dev": (examples, None)}
    score = Evaluator(
        model, sets, plain_forward(model, autocast), collate, BATCH, keep_batches=True
    )
    batches = [collate(examples[i : i + BATCH], []) for i in range(0, len(examples), BATCH)]
    batches = [{key: x.to(DEVICE) for key, x in batch.items()} for batch in batches]
    subnets = [space.smallest, *space.sample_distinct(ROUNDS, seed=0)]

    @torch.no_grad()
    def plain(number):
        with torch.autocast(DEVICE.type, autocast, enabled=autocast is not None):
            return float(sum(baseline.bert_loss(hf_model, subnets[number], **b) for b in batches))

    flops = statistics.mean(sum(useful_flops(s, b) for b in batches) / 3 for s in subnets[1:])
    compare_times(
        {"baseline": plain, "ehat": lambda n: score(subnets[n])},
        ROUNDS,
        dtype,
        flops,
        statistics.mean,
    )
