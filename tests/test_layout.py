"""The packages stay easy to find one's way in."""

import ast
from collections import Counter
from importlib.util import resolve_name

from .support.runs import ROOT

FILES = [file for name in ("ehat", "ehat_kernels") for file in (ROOT / name).rglob("*.py")]


def imports_of(file):
    """Yields the modules that a file imports, also inside functions or for types alone."""
    package = ".".join(file.parent.relative_to(ROOT).parts)
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                path = ROOT / module.replace(".", "/") / alias.name
                is_module = path.is_dir() or path.with_suffix(".py").exists()
                yield f"{module}.{alias.name}" if is_module else module


def test_no_folder_has_over_twenty_files():
    assert max(Counter(file.parent for file in FILES).values()) <= 20


def test_no_two_files_import_each_other():
    names = (".".join(file.relative_to(ROOT).with_suffix("").parts) for file in FILES)
    pairs = {
        (name.removesuffix(".__init__"), imported)
        for name, file in zip(names, FILES, strict=True)
        for imported in imports_of(file)
    }
    assert len(pairs) > len(FILES) and not {pair for pair in pairs if pair[::-1] in pairs}
