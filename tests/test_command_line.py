"""What all commands share: help, flags and errors."""

import re
import shlex
import subprocess
import sys
import tomllib

import pytest
import torch
from packaging.requirements import Requirement

from ehat.cli import COMMANDS, build_parsers, main
from ehat.cli.flags import parse

from .support.runs import ENVIRONMENT, ROOT


def parsed(words):
    return parse(*build_parsers(), shlex.split(words))


@pytest.mark.parametrize("command", COMMANDS)
def test_each_help_has_an_example_that_parses(command, capsys, monkeypatch):
    monkeypatch.chdir(ROOT)
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    example = capsys.readouterr().out.partition("Example: ehat ")[2].partition("\n")[0]
    assert parsed(example).command == command


def test_no_help_promises_a_fixed_length():
    actions = [action for parser in build_parsers()[1].values() for action in parser._actions]
    helps = [action.help for action in actions if action.dest == "max_seq_length"]
    assert helps and all(text.endswith("(default: by the model and the data)") for text in helps)


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "ehat", "--help"]
    done = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "ehat.cli" in imported and not imported & {"numpy", "torch", "transformers"}


@pytest.mark.parametrize(
    ("words", "is_on"),
    [
        ("--onnx run", True),
        ("run --onnx", True),
        ("--onnx 0 run", False),
        ("--onnx True run", True),
    ],
)
def test_a_switch_leaves_the_run_after_it_alone(words, is_on):
    args = parsed(f"export {words}")
    assert (args.run, args.onnx) == ("run", is_on)


@pytest.mark.parametrize(
    ("words", "cause"),
    [("train --seed x", "--seed"), ("train --sead 1", "--sead"), ("eval", "RUN"), ("fly", "fly")],
)
def test_a_wrong_flag_gets_one_line(words, cause, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(words.split())
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("ehat: error: ") and cause in line


def test_running_out_of_memory_gets_one_line(ehat_says, monkeypatch):
    monkeypatch.setattr(
        "ehat.loading.loaded_model.LoadedModel.__init__", lambda *_: torch.empty(2**60)
    )
    assert ehat_says("eval run", 2).startswith("ehat: error: out of memory")


@pytest.mark.parametrize(
    ("package", "words"),
    [
        ("triton", "eval run --backend triton"),
        ("onnxruntime", "export run --onnx --output_dir small"),
    ],
)
def test_a_missing_extra_names_its_install_command(package, words, tmp_path):
    program = f"import sys, ehat.cli; sys.modules['{package}'] = None; sys.exit(ehat.cli.main())"
    command = [sys.executable, "-c", program, *words.split()]
    done = subprocess.run(command, env=ENVIRONMENT, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 2 and done.stderr.endswith(f"pip install {package}\n")


def test_check_ignores_a_checkout_in_the_current_folder(ehat_says, tmp_path, monkeypatch):
    (tmp_path / "ehat_kernels").mkdir()
    (tmp_path / "ehat_kernels/__init__.py").write_text("raise SystemExit(1)")
    monkeypatch.chdir(tmp_path)
    assert "checks pass" in ehat_says("check --backend cpu")


@pytest.mark.parametrize("value", ["x" * 10**5, "x " * 10**5])
def test_an_error_stays_short_whatever_it_quotes(tmp_path, capsys, value):
    (tmp_path / "flags.yaml").write_text(f"? {value}\n: 1")
    assert main(["train", f"--config={tmp_path}/flags.yaml"]) == 2
    with pytest.raises(SystemExit):
        main(["train", "--seed", value])
    first, second = capsys.readouterr().err.splitlines()
    assert max(len(first), len(second)) < 1000 and first.endswith("not a flag of the command")


def test_every_imported_package_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = (group for name, group in project["optional-dependencies"].items() if name != "dev")
    declared = {Requirement(x).name for group in (project["dependencies"], *extras) for x in group}
    files = [*ROOT.glob("ehat/**/*.py"), *ROOT.glob("ehat_kernels/**/*.py")]
    pattern = re.compile(r"^ *(?:import (\w+)[\w., ]*$|from (\w+)[\w.]* import )", re.MULTILINE)
    imported = {"".join(names) for file in files for names in pattern.findall(file.read_text())}
    imported -= {*sys.stdlib_module_names, "ehat", "ehat_kernels"}
    renamed = {"yaml": "pyyaml", "sklearn": "scikit-learn", "PIL": "pillow"}
    hyphenated = "sentence_transformers", "lazy_loader", "rouge_score"
    renamed |= {name: name.replace("_", "-") for name in hyphenated}
    assert {renamed.get(name, name) for name in imported} <= declared
