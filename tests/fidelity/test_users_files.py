"""eHAT removes only what it wrote, never writes over an input, and each output is whole and from
one command, whatever is killed or runs beside it."""

import itertools
import json
import os
import shutil
import threading
from pathlib import Path

import pytest

import ehat
from ehat.storage import folders
from ehat.storage.files import replacing

from ..support.stock import save_stock

TRAIN = (
    "train --task text --text_columns text --train_file rows.csv --validation_file rows.csv "
    "--model_name_or_path bert --space dynabert --max_steps 3 --save_steps 1 --save_total_limit 2"
)
# Each writes into out/text, or one file there.
COMMANDS = {
    "train": f"{TRAIN} --output_dir out --best_metrics accuracy loss --finetune_subnets 1",
    "export": "export text --subnet smallest --output_dir out/text",
    "average": "average text --last 2 --output_dir out/text",
    "search": "search text --output_dir out/text",
    "profile": "profile text --samples 2 --repeats 1 --output out/text/new.csv",
    "eval": "eval text --output out/text/new.csv",
    "predict": "predict text --input rows.csv --output out/text/new.csv",
    "generate": "generate gpt --input rows.csv --max_new_tokens 2 --output out/text/new.csv",
}
WITH_FOLDERS = ["train", "export", "average", "search"]
USERS = [
    *("notes.txt", "README.md", "best-notes.txt", "best-copy/model.safetensors", "best.yml"),
    *("model.onnx", "subnets/mine.json", "best/README.md", "checkpoints/step-2/notes.txt"),
    *("ehat/notes.txt", "replaced-run/notes.txt", ".partial/notes.txt", ".new.csv.partial"),
]


@pytest.fixture(autouse=True)
def run(in_empty_folder, ehat_says):
    save_stock("bert", "bert", None), save_stock("gpt", "gpt2", "CausalLM")
    Path("rows.csv").write_text("text,label\n" + "red,a\nboat,b\n" * 4)
    ehat_says(f"{TRAIN} --output_dir .")
    Path("out/text").mkdir(parents=True)


def plant(*names):
    for file in (files := [Path("out/text", name) for name in names]):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text('{"mine": 1}')
    return files


def contents(folder):
    files = (file for file in Path(folder).rglob("*") if file.is_file() and file.name != ".lock")
    return {str(file.relative_to(folder)): file.read_bytes() for file in files}


@pytest.mark.parametrize("command", COMMANDS)
def test_the_users_files_outlast_every_command(ehat_says, command):
    planted, inputs = plant(*USERS), contents("text")
    flag = "--overwrite" if command in (*WITH_FOLDERS, "profile") else ""
    ehat_says(COMMANDS[command])
    if command in WITH_FOLDERS:
        assert "--overwrite" in ehat_says(COMMANDS[command], 2)
    written = contents("out").keys()
    ehat_says(f"{COMMANDS[command]} {flag}")
    assert [file.read_text() for file in planted] == ['{"mine": 1}'] * len(planted)
    assert contents("out").keys() == written and contents("text") == inputs


@pytest.mark.parametrize(
    ("command", "name"),
    [
        *(("train", name) for name in ("results.json", "space.json", "best/config.json")),
        *(("export", name) for name in ("config.json", "tokenizer.json", "run.json")),
        *(("average", name) for name in ("config.json", "tokenizer_config.json")),
        *(("search", name) for name in ("results.json", "scores.jsonl", "search-profile.csv")),
    ],
)
def test_a_users_file_in_the_way_is_refused_whatever_the_flags(ehat_says, command, name):
    plant(name)
    resuming = ["--resume"] if command in ("train", "search") else []
    for flag in "", "--overwrite", *resuming:
        assert "is in the way" in ehat_says(f"{COMMANDS[command]} {flag}", 2)
        assert contents("out/text") == {name: b'{"mine": 1}'}


@pytest.mark.parametrize(
    "command",
    [
        "eval text --output rows.csv",
        "eval text --output link.csv",
        "eval text --output text/metrics.jsonl",
        "eval text --subnet subnet.json --output subnet.json",
        "eval bert --task mlm --data_dir . --output valid.txt",
        "predict text --input other.csv --output rows.csv",
        "predict text --input other.csv --output text/best/config.json",
        "generate gpt --input rows.csv --output gpt/tokenizer.json",
        "profile text --overwrite --output rows.csv",
        "average text/best text/last --overwrite --output_dir text/last",
        "export bert --task mlm --tokenizer_name gpt --overwrite --output_dir gpt",
        f"{TRAIN} --output_dir . --overwrite --model_name_or_path text",
    ],
)
def test_no_input_is_replaced(ehat_says, command):
    save_stock("bert", "bert", "MaskedLM")
    Path("link.csv").symlink_to("rows.csv"), shutil.copy("rows.csv", "other.csv")
    Path("valid.txt").write_text("a b c")
    ehat.Subnet(16, [2], [8]).save("subnet.json")
    before = contents(".")
    assert "replace" in ehat_says(command, 2)
    assert contents(".") == before


def test_a_run_knows_its_files_from_others_of_the_usual_names(ehat_says):
    ehat_says(f"{TRAIN} --output_dir out")
    planted = plant("best/vocab.txt", "last/generation_config.json", "comparison.csv")
    ehat_says(f"{TRAIN} --output_dir out --overwrite")
    assert all(file.exists() for file in planted)


def test_an_average_of_stock_checkpoints_replaces_its_own(ehat_says):
    for _ in range(2):
        ehat_says("average gpt gpt --output_dir mean --overwrite")


def test_other_data_of_the_same_name_is_not_scored_in_silence(ehat_says):
    shutil.copytree("text", "other/text")
    Path("other/rows.csv").write_text("text,label\nred,b\n")
    assert "which differs from it" in ehat_says("eval other/text")


@pytest.mark.parametrize("command", ["eval", "predict", "generate"])
def test_an_output_goes_through_a_link_or_a_pipe(ehat_says, command):
    output, target = Path("out/text/new.csv"), Path("target.csv")
    target.touch(0o600), output.symlink_to(target.resolve())
    ehat_says(COMMANDS[command])
    assert output.is_symlink() and target.read_text() and target.stat().st_mode & 0o777 == 0o600
    output.unlink(), os.mkfifo(output)
    reader = os.open(output, os.O_RDONLY | os.O_NONBLOCK)
    ehat_says(COMMANDS[command])
    assert output.is_fifo() and os.read(reader, 2**16) == target.read_bytes()
    os.close(reader)


class Killed(BaseException):
    pass


def test_a_killed_export_is_the_old_one_or_the_new_one(ehat_says, monkeypatch):
    ehat_says("export text --output_dir old"), ehat_says(COMMANDS["export"])
    old, new, outcomes = contents("old"), contents("out/text"), []

    def dying(change):
        def call(path, *args, **options):
            if "out/text" in str(path) and path.name != folders._LOCK and next(changes) == moment:
                raise Killed
            return change(path, *args, **options)

        return call

    for moment in itertools.count():
        shutil.rmtree("out/text"), shutil.copytree("old", "out/text")
        changes = itertools.count()
        with monkeypatch.context() as patch, pytest.raises(Killed):
            for name in "rename", "replace", "unlink", "rmdir":
                patch.setattr(Path, name, dying(getattr(Path, name)))
            ehat_says(f"{COMMANDS['export']} --overwrite")
            raise Killed
        seen = {name: x for name, x in contents("out/text").items() if not name.startswith(".")}
        assert seen.items() <= old.items() or seen.items() <= new.items()
        assert "config.json" not in seen or seen in (old, new)
        ehat_says("predict out/text --input rows.csv")
        outcomes.append([old, new].index(contents("out/text")))
        if next(changes) <= moment:
            break
    assert outcomes == sorted(outcomes) and outcomes[0] == 0 and sum(outcomes) > 8


def test_writers_never_overlap():
    def write(mark):
        for _ in range(20):
            with folders.staged(
                "shared", lambda folder: [x.name for x in folder.glob("*.json")]
            ) as draft:
                for name in "config.json", f"{mark}.json":
                    (draft / name).write_text(mark)
            with replacing("one.txt") as draft:
                draft.write_text(mark * 9999)
            done.append(mark)

    done, writers = [], [threading.Thread(target=write, args=mark) for mark in "abc"]
    [writer.start() for writer in writers], [writer.join() for writer in writers]
    mark = Path("shared/config.json").read_text()
    assert contents("shared") == dict.fromkeys(["config.json", f"{mark}.json"], mark.encode())
    assert len(done) == 60 and len({*Path("one.txt").read_text()}) == 1


@pytest.mark.parametrize("is_released", [False, True])
def test_a_run_copied_with_its_data_scores_searches_and_resumes(
    ehat_says, records, monkeypatch, is_released
):
    Path("first/data").mkdir(parents=True), shutil.copy("rows.csv", "first/data")
    shutil.copytree("text/best", "first/teacher")
    files = "--train_file first/data/rows.csv --validation_file first/data/rows.csv"
    teacher = "" if is_released else "--teacher first/teacher"
    ehat_says(f"{TRAIN} {files} --output_dir first/runs {teacher}")
    ehat_says("search first/runs/text --validation_file first/data/rows.csv --output_dir first/s")
    expected = records("eval first/runs/text")
    for file in Path("first").rglob("run.json") if is_released else ():
        file.write_text(json.dumps({**json.loads(file.read_text()), "written_in": None}))
    Path("first").rename("second"), Path("rows.csv").unlink(), monkeypatch.chdir("out")
    assert records("eval ../second/runs/text") == expected
    ehat_says("search ../second/runs/text --resume --output_dir ../second/s")
    Path("../second/runs/text/results.json").write_text('{"steps"')
    ehat_says("train --task text --output_dir ../second/runs --resume --max_steps 4")
    assert json.loads(Path("../second/runs/text/results.json").read_text())["steps"] == 4
    shutil.rmtree("../second/data"), Path("in.txt").write_text("red")
    assert len(records("predict ../second/runs/text --input in.txt")) == 1


def test_a_large_listed_space_is_read_back():
    shapes = ([1 + n % 32, 1 + n // 32] + [8] * 10 for n in range(4000))
    space = ehat.SearchSpace.of(ehat.Subnet(16, [4] * 12, ffn) for ffn in shapes)
    space.save("space.json")
    assert Path("space.json").stat().st_size > 2**20
    assert ehat.SearchSpace.load("space.json") == space
