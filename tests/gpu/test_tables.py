"""Reading the tables that `ehat tune` stores, and those that eHAT ships."""

import codecs
import json
import warnings
from pathlib import Path

import pytest
import torch

import ehat_kernels as ek
from ehat_kernels.backends.interface import LinearSpec
from ehat_kernels.backends.library import GpuAuto
from ehat_kernels.backends.library.abilities import Abilities
from ehat_kernels.backends.triton import TritonKernels, tables, tiles

from ..support.backends import HAS_GPU
from ..support.tiles import forget_tables, noted_launches

DEVICE = torch.device("cuda", 0) if HAS_GPU else torch.device("cpu")
ROW, DESCRIBED_ROW = "forward, small", "forward, small" + tiles.DESCRIBED
TILES = {
    ROW: tiles.PORTABLE_CANDIDATES[ROW][-1],
    DESCRIBED_ROW: tiles.DESCRIPTOR_CANDIDATES[DESCRIBED_ROW][-1],
}
SOUND = tables.empty_table(DEVICE)._replace(tiles=TILES, thresholds={"product": 10**6})

pytestmark = pytest.mark.skipif(
    DESCRIBED_ROW not in tiles.candidates(DEVICE), reason="descriptors need sm_90"
)


@pytest.fixture
def path(tmp_path, monkeypatch):
    """Where the user's table would be."""
    monkeypatch.setenv("EHAT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tables, "SHIPPED", tmp_path / "shipped")
    (tmp_path / "tuned").mkdir()
    forget_tables()
    yield tables.users_path(SOUND)
    forget_tables()


def behaviour():
    """Whether a product takes descriptors, whether `auto` gives the library one of two million
    multiply-adds, and the warnings."""
    x = torch.ones(8, 8, dtype=torch.float16, device=DEVICE)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):  # as a second card would read it again
            forget_tables()
            with ek.use_backend("triton"), noted_launches() as launches:
                ek.sliced_linear(x, x)
            auto = GpuAuto(TritonKernels(), Abilities(True, True, True))
    chosen = auto.for_product(LinearSpec(128, 128, 128, x.dtype), for_backward=True)
    messages = [str(warning.message) for warning in caught if "tuned table" in str(warning.message)]
    return launches[-1]["DESCRIPTORS"], chosen is auto, messages


def test_no_table_means_no_descriptors_and_no_warning(path):
    assert behaviour() == (False, False, [])
    assert tiles.table(DEVICE) == tiles.DEFAULTS


@pytest.mark.parametrize(
    "resave",
    [bytes, lambda text: codecs.BOM_UTF8 + text, lambda text: text.replace(b"\n", b"\r\n")],
)
def test_a_sound_table_is_used(path, resave):
    tables.write(SOUND, path)
    path.write_bytes(resave(path.read_bytes()))
    assert behaviour() == (True, True, [])
    assert tiles.table(DEVICE) == tiles.DEFAULTS | TILES


def changed(**parts):
    return json.dumps(SOUND._asdict() | parts).encode()


def with_tile(name, tile):
    return changed(tiles=TILES | {name: tile})


UNUSABLE = {
    "empty": (b"", "not JSON"),
    "cut short": (changed()[:-9], "not JSON"),
    "binary": (b"\xff\x00\xfe\x80\x81", "not JSON"),
    "deep": (b"[" * 10**6, "not JSON"),
    "a list": (b"[]", "just the keys"),
    "another key": (changed(more=1), "just the keys"),
    "a list of tiles": (changed(tiles=[]), "objects"),
    "unknown row": (with_tile("sideways", TILES[ROW]), "no candidate for the row 'sideways'"),
    "unknown tile": (with_tile(ROW, TILES[ROW]._replace(rows=48)), "no candidate"),
    "a float": (with_tile(ROW, TILES[ROW]._replace(rows=64.0)), "no candidate"),
    "a truth value": (with_tile(ROW, TILES[ROW]._replace(splits=True)), "no candidate"),
    "no tile": (with_tile(ROW, None), "no candidate"),
    "a threshold in words": (changed(thresholds={"product": "1"}), "no threshold"),
    "a negative threshold": (changed(thresholds={"product": -1}), "no threshold"),
    "another card": (changed(card="NVIDIA H0"), "for the card 'NVIDIA H0'"),
    **{
        f"another {name}": (changed(versions=SOUND.versions | {name: "0"}), "for the versions")
        for name in ("torch", "triton", "kernels")
    },
}


@pytest.mark.parametrize(("content", "cause"), UNUSABLE.values(), ids=UNUSABLE)
def test_a_damaged_or_foreign_table_gives_one_warning_and_nothing_else(path, content, cause):
    path.write_bytes(content)
    is_described, is_for_library, (message,) = behaviour()
    assert not is_described and not is_for_library and tiles.table(DEVICE) == tiles.DEFAULTS
    assert str(path) in message and cause in message


def test_so_does_one_that_cannot_be_opened(path):
    path.mkdir()
    assert len(behaviour()[2]) == 1


def test_a_card_before_sm_90_has_no_descriptors(path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 9))
    tables.write(SOUND, path)
    with pytest.raises(ValueError, match="no candidate"):
        tables.read(path, tiles.candidates(torch.device("cuda", 0)))


def test_a_shipped_table_gives_descriptors_only_under_its_versions(path):
    tables.write(SOUND._replace(card="NVIDIA H0"), tables.SHIPPED / "other.json")
    assert behaviour() == (False, False, [])
    tables.write(SOUND, tables.SHIPPED / "this.json")
    assert behaviour() == (True, True, [])
    tables.write(SOUND._replace(versions={"triton": "0"}), tables.SHIPPED / "this.json")
    assert behaviour() == (False, True, [])
    assert tiles.table(DEVICE) == tiles.DEFAULTS | {ROW: TILES[ROW]}


def test_the_tables_in_the_package_are_sound():
    for file in tables.SHIPPED.glob("*.json"):
        tables.read(file, tiles.candidates(torch.device("cpu")))


def test_the_cache_follows_xdg_and_the_tests_have_another(monkeypatch, tmp_path):
    assert not tables.users_path(SOUND).is_relative_to(Path.home() / ".cache" / "ehat")
    monkeypatch.delenv("EHAT_CACHE_DIR")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", "")
    assert tables.users_path(SOUND).parent == tmp_path / ".cache" / "ehat" / "tuned"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert tables.users_path(SOUND).parent == tmp_path / "ehat" / "tuned"
    other_triton = SOUND._replace(versions=SOUND.versions | {"triton": "0"})
    assert tables.users_path(other_triton) != tables.users_path(SOUND)
