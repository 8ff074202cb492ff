import json
import random

import numpy as np
import pytest

from ehat import InputError, SearchSpace, Subnet, SubnetError, load_subnet

BASE = Subnet(768, [12] * 12, [3072] * 12)


def test_a_subnet_is_a_value_with_one_spelling():
    plain = Subnet(24, [2, 4], [8, 16])
    spelled_out = Subnet(np.int64(24), (2, 4), np.array([8, 16]), head_sizes=[12, 6], layers=[0, 1])
    assert plain == spelled_out
    assert len({plain, spelled_out, Subnet(24, [2, 4], [8, 16], layers=[0, 2])}) == 2
    with pytest.raises(AttributeError):
        plain.hidden_size = 12


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((540, [4, 8], [1, 1]), "layer 1: 8 heads do not divide the hidden size 540"),
        ((24, [2, 2], [8]), "ffn_sizes has 1 entries, but the subnet has 2 layers"),
        ((24, [], []), "num_heads must have 1 to 1024 entries, not 0"),
        ((24, 2, [8]), "num_heads must be a list, not 2"),
        ((24.0, [2], [8]), "hidden_size takes whole numbers, not 24.0"),
        ((24, [2], [-1]), "ffn_sizes must be at least 0, not -1"),
        ((24, [2, 2], [8, 8], None, [1, 1]), "layers must increase"),
    ],
)
def test_malformed_subnets(arguments, message):
    with pytest.raises(SubnetError, match=message):
        Subnet(*arguments)


@pytest.mark.parametrize(
    ("subnet", "message"),
    [
        (Subnet(780, [12], [512]), "hidden size is 780, but the supernet's is only 768"),
        (Subnet(768, [12] * 13, [512] * 13), "is 13, but the supernet's is only 12"),
        (Subnet(768, [12], [512], layers=[12]), "is 13, but the supernet's is only 12"),
        (Subnet(768, [12, 16], [512, 512]), "layer 1's head count is 16, but .* only 12"),
        (Subnet(768, [12], [4096]), "layer 0's FFN size is 4096, but .* only 3072"),
        (Subnet(360, [12], [512], [65]), "attention width is 780, but .* only 768"),
    ],
)
def test_subnets_larger_than_their_supernet(subnet, message):
    with pytest.raises(SubnetError, match=message):
        subnet.check_fits(BASE)


def test_a_seed_gives_the_original_scripts_subnet():
    expected = Subnet(360, [2, 4, 6, 10, 10, 8], [2048, 2048, 1024, 512, 1024, 3072])
    assert SearchSpace.load("ehat").sample(random.Random(2)) == expected


def test_named_spaces():
    rng, limited = random.Random(0), SearchSpace.load("ehat-limited", BASE)
    samples = [limited.sample(rng) for _ in range(200)]
    assert {s.hidden_size for s in samples} == {600, 768}
    assert {s.num_layers for s in samples} == {8, 10, 12}
    assert SearchSpace.load("default", BASE).smallest == Subnet(
        768, [3] * 6, [768] * 6, [64] * 6, [0, 1, 2, 3, 4, 11]
    )
    assert SearchSpace.load("ehat").largest == SearchSpace.load("full", BASE).sample(rng) == BASE
    assert SearchSpace.load("ehat").smallest == Subnet(360, [2] * 6, [512] * 6)


def test_the_default_for_another_bert_keeps_its_hidden_size_and_head_size():
    mini = Subnet(384, [12] * 6, [1536] * 6)
    space = SearchSpace.load("default", mini)
    widths = [3, 6, 9, 12], [384, 768, 1152, 1536]
    assert space == SearchSpace([384], *widths, [3, 5, 6], 32, [0, 5, 1, 2, 3, 4])
    assert space.largest == mini
    with pytest.raises(SubnetError, match="does not fit the model: the hidden size is 768"):
        SearchSpace.load("ehat", mini)


def test_files_round_trip(tmp_path):
    subnet = Subnet(24, [2, 1], [8, 16], head_sizes=[6, 6], layers=[0, 2])
    space = SearchSpace([8], [1, 3], [4], [2], head_size=2)
    subnet.save(tmp_path / "subnet.json")
    space.save(tmp_path / "space.json")
    assert load_subnet(tmp_path / "subnet.json") == subnet
    assert SearchSpace.load(tmp_path / "space.json") == space
    assert json.loads((tmp_path / "subnet.json").read_text())["format_version"] == 1


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_yaml_space_as_editors_save_it(tmp_path, encoding):
    text = "hidden_sizes: [48, 24]\r\nnum_heads: [2]\r\nffn_sizes: [8]\r\nnum_layers: [1]\r\n"
    (tmp_path / "space.yaml").write_bytes(text.encode(encoding))
    assert SearchSpace.load(tmp_path / "space.yaml") == SearchSpace([24, 48], [2], [8], [1])


GOOD = '"hidden_sizes": [24], "num_heads": [2], "ffn_sizes": [8], "num_layers": [1]'


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{" + GOOD, "not valid JSON"),
        ("[1]", "must hold keys with values, not a list"),
        ('{"hidden_sizes": [24]}', "lacks the key 'num_heads'"),
        ("{" + GOOD + ', "depth": 2}', "unknown key 'depth'"),
        ("{" + GOOD + ', "format_version": 2}', "format version 2, but this eHAT reads 1"),
        ("{" + GOOD.replace("[2]", "[5]") + "}", r"none of .* \[5\] divides the hidden size 24"),
        ("{" + GOOD.replace("[1]", "[1000000000]") + "}", "1000000000, but the limit is 1024"),
        pytest.param(" " * 2**21, "larger than the limit", id="huge"),
    ],
)
def test_bad_space_files(tmp_path, text, message):
    (tmp_path / "space.json").write_text(text)
    with pytest.raises(InputError, match=f"space.json.*{message}"):
        SearchSpace.load(tmp_path / "space.json")


def test_missing_files(tmp_path):
    with pytest.raises(
        InputError, match="neither a file nor one of default, default-limited, dynabert"
    ):
        SearchSpace.load("ehta")
    with pytest.raises(InputError, match=r"cannot read .*none\.json"):
        load_subnet(tmp_path / "none.json")
