"""A training step of the whole DeBERTa-v3-base, against transformers' own."""

import pytest
import transformers

import ehat

from .machine import DEVICE
from .test_generators import compare_steps
from .workload import stream

BASE = {"hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12}
BASE |= {"intermediate_size": 3072, "position_buckets": 256, "norm_rel_ebd": "layer_norm"}
BASE |= {"relative_attention": True, "share_att_key": True, "pos_att_type": ["p2c", "c2p"]}
BASE |= {"position_biased_input": False}
SMALL = {"hidden_size": 24, "num_hidden_layers": 2, "intermediate_size": 32, "vocab_size": 30522}
SHAPES, ROUNDS = {"mrpc": {"sequences": 16}, "long": {"sequences": 2, "length": 512}}, 3


@pytest.mark.parametrize("shape", SHAPES)
def test_deberta_step(compare_times, dtype, rehearsal, shape):
    """On batches of MRPC's lengths, and on long texts without padding."""
    config = transformers.DebertaV2Config(**BASE | (SMALL if rehearsal else {}))
    model = ehat.SupernetForSequenceClassification(config).to(DEVICE)
    hf_model = model.hf_model().requires_grad_()
    items = stream(model.load_space("full"), 1 + ROUNDS, **SHAPES[shape])

    def own_loss(hf_model, subnet, **batch):
        return hf_model(**batch).loss

    compare_steps(compare_times, dtype, model, hf_model, own_loss, items, flops_of)


def flops_of(model, subnet, batch):
    lengths = batch["attention_mask"].sum(1).tolist()
    return 3 * sum(model.count_flops(subnet, length) for length in lengths)
