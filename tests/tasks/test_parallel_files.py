import os

import pytest

from ehat import InputError
from ehat.data.options import DataOptions
from ehat.data.readers.parallel_files import find_sides, read_pairs
from ehat.data.readers.text_files import read_lines
from ehat.data.vocabulary import Subwords, Vocabularies

from ..support.corpora import binarise, write_text


def read(folder, split="train", limit=1024, languages=("de", "en")):
    """The pairs as text."""
    options = DataOptions(data_dir=folder, source_lang=languages[0], target_lang=languages[1])
    (sides,) = find_sides(options, split)
    if sides.is_binarised:
        vocabs = sides.dictionaries()
    else:
        vocabs = Vocabularies(*[Subwords.train(sides, 100)] * 2)
    pairs = read_pairs(sides, vocabs, limit, split == "train")
    examples = (pairs[number].values() for number in range(len(pairs)))
    return [tuple(w.decode(ids) for w, ids in zip(vocabs, e, strict=True)) for e in examples]


@pytest.mark.parametrize("layout", ["mmap", "cached"])
def test_hat_s_binarised_folders_read_back_as_their_text(shared, layout):
    folder = shared("golden/hat-binarised")
    sides = [[*read_lines(folder / "text" / f"train.{language}")] for language in ("de", "en")]
    assert read(folder / layout, languages=(None, None)) == list(zip(*sides, strict=True))
    assert read(folder / layout, languages=("en", None)) == list(zip(*sides[::-1], strict=True))
    for side, language in enumerate(("de", "en")):
        known = {word for line in sides[side] for word in line.split()}
        lines = read_lines(folder / "text" / f"valid.{language}")
        expected = [" ".join(w if w in known else "<unk>" for w in line.split()) for line in lines]
        assert [pair[side] for pair in read(folder / layout, "validation")] == expected


def test_text_as_people_save_it(tmp_path):
    expected, file = read(write_text(tmp_path)), tmp_path / "train.de"
    assert expected == read(binarise(write_text(tmp_path / "binary")))
    untidy = file.read_text("utf-8").strip().replace(" ", "\u2028", 1).replace("\n", " \r\n")
    file.write_bytes(untidy.replace("ü", "u\u0308").encode("utf-8-sig"))
    assert read(tmp_path) == expected
    file.write_bytes(file.read_bytes() + b"\n \n\n")
    assert read(tmp_path) == expected
    file.write_bytes(file.read_bytes().replace(b"\n", b""))
    with pytest.raises(InputError, match=r"train.de ends its lines with CR alone"):
        read(tmp_path)


def test_punctuation_keeps_its_spacing_and_special_tokens_are_only_text(tmp_path):
    (tmp_path / "train.de").write_text(line := "„Ja“, sagt's - (er) </s> <pad>.", "utf-8")
    vocab = Subwords.train([tmp_path / "train.de"], 60)
    (ids,) = vocab.encode([line])
    assert min(ids[:-1]) > 2 and vocab.decode(ids) == line


def test_empty_and_long_pairs_are_left_out_of_training_only(tmp_path, caplog):
    for split in "train", "valid":
        (tmp_path / f"{split}.de").write_text("a\n\nb\nc\n")
        (tmp_path / f"{split}.en").write_text("a\nb\nb b b b\nc\n")
    assert read(tmp_path, limit=4) == [("a", "a"), ("c", "c")]
    said = caplog.text
    assert "an empty side, the first at line 2" in said and "4 tokens, the first at line 3" in said
    assert len(read(tmp_path, "validation")) == 4
    with pytest.raises(InputError, match=r"valid.en, line 3 has 5 tokens, but the limit is 4"):
        read(tmp_path, "validation", limit=4)


def test_files_of_unequal_length(tmp_path):
    with (write_text(tmp_path) / "train.en").open("a") as file:
        file.write("one\n")
    with pytest.raises(InputError, match=r"train.de has 40 lines, but .*train.en has 41"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("name", "size", "message"),
    [
        ("train.de-en.de.idx", 0, "de.idx is not one of fairseq's indexes"),
        ("train.de-en.de.idx", 20, "de.idx is truncated or damaged"),
        ("train.de-en.de.idx", 400, "de.idx is truncated or damaged"),
        ("train.de-en.en.bin", 11, "en.bin is truncated: it has 5 tokens"),
        ("dict.en.txt", 12, "en.bin holds the id 8, but its dictionary has 6 entries"),
        ("dict.en.txt", 9, "dict.en.txt, line 2: expected a symbol, a space and a count"),
    ],
)
def test_truncated_files(tmp_path, name, size, message):
    os.truncate(binarise(write_text(tmp_path)) / name, size)
    with pytest.raises(InputError, match=message):
        read(tmp_path)
