import io
import re
import subprocess

import pytest
from accelerate.state import AcceleratorState

import ehat

from .support.docs_workspace import fill_current_folder
from .support.runs import ROOT

PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
# These install or test eHAT, or need several ranks or a GPU.
# tests/gpu/test_check.py runs `ehat check`.
NOT_RUN = (
    "#",
    "make ",
    "pip ",
    "python3 -m venv",
    "source ",
    "accelerate ",
    "ehat check",
    "ehat tune",
)
# Pages that go on from where so many commands of another page have led.
AFTER = {"search.md": ("training.md", 1)}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page].read_text(), re.DOTALL)


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    return [line for line in lines if line and not line.startswith(NOT_RUN)]


@pytest.mark.usefixtures("clock")
@pytest.mark.parametrize("page", [p for p in PAGES if commands(p) or blocks(p, "python")])
def test_a_pages_commands_and_programs_run(page, ehat_says, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fill_current_folder()
    earlier, count = AFTER.get(page, (page, 0))
    for line in commands(earlier)[:count] + commands(page):
        shell, _, words = line.partition("ehat ")
        piped = subprocess.check_output(shell.rstrip("| "), shell=True, text=True)
        monkeypatch.setattr("sys.stdin", io.StringIO(piped))
        if words:
            ehat_says(words + " --space default" * ("original.yaml" in words))  # the model is tiny
        AcceleratorState._reset_state(True)  # as in a new process
    exec("\n".join(blocks(page, "python")), {})


def test_the_files_shown_fit_bert_base(tmp_path):
    (tmp_path / "space.yaml").write_text(*blocks("formats.md", "yaml"))
    (tmp_path / "subnet.json").write_text(*blocks("formats.md", "json"))
    base = ehat.SearchSpace.load("ehat").largest
    assert ehat.SearchSpace.load(tmp_path / "space.yaml", base).largest == base
    ehat.load_subnet(tmp_path / "subnet.json").check_fits(base)


@pytest.mark.parametrize("page", PAGES.values(), ids=PAGES)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (name or page.name)
        assert target.exists(), name
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w-]", "", title.replace(" ", "-")) for title in titles]
