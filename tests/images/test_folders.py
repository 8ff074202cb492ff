"""Images as people keep them."""

import shutil
import struct
import zlib
from pathlib import Path

import datasets
import pytest
import transformers
from PIL import Image

import ehat
from ehat.data.readers.image_folders import read_images
from ehat.models.families import IMAGE_MODELS

from ..support.images import picture, save_image_model, save_pictures


def as_datasets_reads(folder, split="train"):
    rows = datasets.load_dataset("imagefolder", data_dir=folder, cache_dir="cache")[split]
    names = getattr(rows.features.get("label"), "names", None)
    return sorted(
        (Path(row["image"].filename).resolve(), names[row["label"]] if names else row.get("label"))
        for row in rows
    )


def as_ehat_reads(folder, split="train"):
    rows = read_images(Path(folder), "label", [split])
    return sorted((Path(file).resolve(), label) for file, label in rows)


@pytest.mark.parametrize("layout", ["classes", "plain", "table", "splits"])
def test_a_folder_is_read_as_datasets_reads_it(layout):
    files = save_pictures("pictures/train" if layout == "splits" else "pictures", each=2)
    picture(0).save(files[0].with_name(".hidden.png"))
    files[0].with_name("notes.txt").write_text("no image")
    if layout == "plain":
        shutil.rmtree("pictures/red")
    elif layout == "table":
        rows = "".join(f"{x.parent.name}/{x.name},kind {x.stem}\n" for x in files)
        Path("pictures/metadata.csv").write_text(f"file_name,label\n{rows}")
    elif layout == "splits":
        save_pictures("pictures/val", each=1)
        assert as_ehat_reads("pictures", "validation") == as_datasets_reads(
            "pictures", "validation"
        )
    assert as_ehat_reads("pictures") == as_datasets_reads("pictures")


def test_a_train_among_other_vehicles_is_a_class():
    save_pictures("pictures", each=1)
    Path("pictures/red").rename("pictures/train")
    assert [label for _, label in as_ehat_reads("pictures")] == ["blue", "train"]


def test_a_table_as_a_spreadsheet_saves_it():
    files = save_pictures("pictures", each=1)
    text = "File Name;Label\r\nblue\\000.png;bleu ciel\r\nred/000.png;rosé\r\n\r\n"
    Path("pictures/metadata.csv").write_text(text, encoding="utf-8-sig")
    expected = [(files[0].resolve(), "bleu ciel"), (files[1].resolve(), "rosé")]
    assert as_ehat_reads("pictures") == as_ehat_reads("pictures/metadata.csv") == expected
    files[1].unlink()
    with pytest.raises(ehat.InputError, match=r"metadata.csv, line 3: there is no file .*000.png"):
        as_ehat_reads("pictures")


@pytest.mark.parametrize("name", IMAGE_MODELS)
def test_odd_photographs_give_what_the_pipeline_gives(name):
    save_image_model("model", name)
    Path("odd").mkdir()
    image, turned = picture(1), Image.Exif()
    turned[0x0112] = 6
    image.save("odd/turned.jpg", exif=turned)
    image.convert("L").save("odd/grey.JPG")
    image.convert("CMYK").save("odd/cmyk.jpeg")
    image.convert("P").save("odd/palette.gif")
    image.convert("I;16").save("odd/deep.png")
    image.resize((3, 70)).save("odd/thin.webp")
    image.putalpha(image.convert("L"))
    image.save("odd/transparent.png")
    classify, rows = (
        transformers.pipeline("image-classification", "model"),
        [*ehat.predict("model", "odd")],
    )
    assert len(rows) == 7
    for row in rows:
        best = classify(row["image"])[0]
        assert (row["label"], row["probability"]) == (
            best["label"],
            pytest.approx(best["score"], abs=1e-5),
        )


def png_of_size(width, height):
    def chunk(kind, content):
        return (
            struct.pack(">I", len(content))
            + kind
            + content
            + struct.pack(">I", zlib.crc32(kind + content))
        )

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", b"")


@pytest.mark.filterwarnings("ignore:Image size")
@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda content: b"", "is not an image"),
        (lambda content: b"<html>Not found</html>", "is not an image"),
        (lambda content: content[: len(content) // 2], "truncated"),
        (lambda content: png_of_size(12_000, 12_000), "has over 134,217,728 pixels"),
        (lambda content: png_of_size(90_000, 90_000), "has over 134,217,728 pixels"),
        (lambda content: png_of_size(90_000, 1), "times as long as it is wide"),
    ],
)
def test_a_broken_or_huge_file_is_named(ehat_says, spoil, cause):
    save_image_model("model", "vit")
    file = save_pictures("pictures")[3]
    file.write_bytes(spoil(file.read_bytes()))
    for command in "predict model --input", "train model --max_steps 2 --overwrite --train_file":
        said = ehat_says(
            f"{command} pictures".replace("train model", "train --model_name_or_path model"),
            status=2,
        )
        assert str(file) in said and cause in said


def test_copies_of_an_image_are_never_held_out_from_each_other(ehat_says):
    save_image_model("model", "vit")
    for file in save_pictures("pictures", each=10):
        shutil.copy(file, file.with_stem(f"{file.stem} copy"))
    ehat_says(
        "train --model_name_or_path model --train_file pictures --max_steps 1 --output_dir run"
    )
    parts = (read_images(x, "label") for x in Path("run/image").glob("split-*/*/*.jsonl"))
    first, second = ({Path(row.file).read_bytes() for row in rows} for rows in parts)
    assert len(first) + len(second) == 20
