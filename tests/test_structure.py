"""The layout that docs/internals.md describes."""

import ast
import graphlib
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
SOURCES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
        path.read_bytes()
    )
    for path in (ROOT / "ebr_lightning").rglob("*.py")
}


def imports_of(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            whole = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (
                name if name in SOURCES or node.module not in SOURCES else node.module for name in whole
            )


def test_imports_have_no_circle():
    graph = {name: set(imports_of(tree)) & SOURCES.keys() for name, tree in SOURCES.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(SOURCES)


def test_packages_import_only_those_below_them_in_the_docs():
    table = re.findall(r"^\| (`.*?) \|", (ROOT / "docs" / "internals.md").read_text("utf-8"), re.MULTILINE)
    order = re.findall(r"`(\w+)", " ".join(table))
    for name, tree in SOURCES.items():
        used = {each.split(".")[1] for each in imports_of(tree) if each.startswith("ebr_lightning.")}
        for package in used if "." in name else ():
            assert order.index(package) >= order.index(name.split(".")[1]), f"{name} imports {package}"


def test_private_names_of_pytorch_live_in_one_file():
    for name, tree in SOURCES.items():
        dotted = [ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
        private = [
            each
            for each in (*imports_of(tree), *dotted)
            if re.match(r"(torch|lightning)\b[\w.]*\._(?!_)", each)
        ]
        assert name == "ebr_lightning._core.private" or not private, name
