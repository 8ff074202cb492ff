import io
import re
import subprocess

import pytest
from accelerate.state import AcceleratorState

import ehat

from .support.docs_workspace import fill_current_folder
from .support.runs import ROOT

DOCS = sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("docs/**/*.md"))
PAGES = ["README.md", "CHANGELOG.md", *DOCS]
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
# Each of these pages uses the files that the one before it wrote.
WALKTHROUGH = ["docs/guides/training.md", "docs/guides/search.md", "docs/guides/export.md"]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    return [line for line in lines if line and not line.startswith(NOT_RUN)]


def has_examples(page):
    return commands(page) or blocks(page, "python")


@pytest.mark.usefixtures("clock")
@pytest.mark.parametrize(
    "pages",
    [WALKTHROUGH, *([page] for page in PAGES if has_examples(page) and page not in WALKTHROUGH)],
    ids="+".join,
)
def test_a_pages_commands_and_programs_run(pages, ehat_says, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fill_current_folder()
    for page in pages:
        for line in commands(page):
            shell, _, words = line.partition("ehat ")
            piped = subprocess.check_output(shell.rstrip("| "), shell=True, text=True)
            monkeypatch.setattr("sys.stdin", io.StringIO(piped))
            if "original.yaml" in words:
                words += " --space default"  # the model is too small for the space ehat
            if words:
                ehat_says(words)
            AcceleratorState._reset_state(True)  # as in a new process
        exec("\n".join(blocks(page, "python")), {})


def test_the_files_shown_fit_bert_base(tmp_path):
    (tmp_path / "space.yaml").write_text(*blocks("docs/reference/spaces.md", "yaml"))
    (tmp_path / "subnet.json").write_text(*blocks("docs/reference/spaces.md", "json"))
    base = ehat.SearchSpace.load("ehat").largest
    assert ehat.SearchSpace.load(tmp_path / "space.yaml", base).largest == base
    ehat.load_subnet(tmp_path / "subnet.json").check_fits(base)


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    path = ROOT / page
    for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", path.read_text()):
        target = path.parent / (name or path.name)
        assert target.exists(), name
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w-]", "", title.replace(" ", "-")) for title in titles]
