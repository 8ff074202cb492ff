"""Each of these files would take terabytes or hours, if it were not refused first."""

import json

import pytest

import ehat

from ..support.generators import HAT_SETTINGS
from ..support.models import tiny_config

HUGE = 10**12
SUBNET = {"hidden_size": 24, "num_heads": [2], "ffn_sizes": [8]}
SPACE = {"hidden_sizes": [24], "num_heads": [2], "ffn_sizes": [8], "num_layers": [1]}


def written(path, content):
    path.write_text(json.dumps(content))
    return path


@pytest.mark.parametrize(
    "key",
    [
        "hidden_size",
        "num_hidden_layers",
        "intermediate_size",
        "max_position_embeddings",
        "vocab_size",
        "type_vocab_size",
        "num_labels",
    ],
)
def test_a_models_config(tmp_path, key):
    written(tmp_path / "config.json", tiny_config().to_dict() | {key: HUGE})
    with pytest.raises(ehat.InputError, match=f"{key} is {HUGE}"):
        ehat.SupernetForSequenceClassification.from_pretrained(tmp_path)


def test_sizes_that_are_only_too_large_together():
    config = tiny_config(hidden_size=2**15, intermediate_size=2**17, num_hidden_layers=1024)
    with pytest.raises(ehat.InputError, match="parameters, but the limit is 17,179,869,184"):
        ehat.SupernetForSequenceClassification(config)


@pytest.mark.parametrize(
    "key",
    [
        "encoder-embed-dim",
        "decoder-layers",
        "encoder-ffn-embed-dim",
        "qkv-dim",
        "max-source-positions",
    ],
)
def test_hats_config(tmp_path, key):
    file = written(tmp_path / "model.json", HAT_SETTINGS | {key: HUGE})
    with pytest.raises(ehat.InputError, match=str(HUGE)):
        ehat.SupernetForTranslation.from_hat_config(file, vocab_size=30)


@pytest.mark.parametrize("key", SPACE)
def test_a_space(tmp_path, key):
    with pytest.raises(ehat.SubnetError, match=str(HUGE)):
        ehat.SearchSpace.load(written(tmp_path / "space.json", SPACE | {key: [HUGE]}))


def test_a_space_that_lists_too_many_subnets(tmp_path):
    with pytest.raises(ehat.SubnetError, match=r"10,?000"):
        ehat.SearchSpace.load(written(tmp_path / "space.json", {"subnets": [SUBNET] * 10_001}))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hidden_size": HUGE}, str(HUGE)),
        ({"ffn_sizes": [HUGE]}, str(HUGE)),
        ({"num_heads": [2] * 1025, "ffn_sizes": [8] * 1025}, "1,?024"),
    ],
)
def test_a_subnet(tmp_path, change, message):
    with pytest.raises(ehat.SubnetError, match=message):
        ehat.load_subnet(written(tmp_path / "subnet.json", SUBNET | change))
