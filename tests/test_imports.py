"""Imports point one way."""

import ast
import graphlib

import pytest
from conftest import ROOT

# A part may import only from the rows below its own.
PARTS = [
    ["cli"],
    ["server", "convert", "lm_eval"],
    ["llm"],
    ["evaluation"],
    ["engine"],
    ["chat_template", "loops"],
    ["sampling", "tokenizer", "model"],
    ["kernels"],
    ["system"],
    ["errors"],
]
DEPTH = {part: depth for depth, row in enumerate(PARTS) for part in row}
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for package in ("ternary", "ggufio")
    for path in (ROOT / package).rglob("*.py")
}


def imports_of(module):
    """Also those inside functions."""
    found = set()
    for node in ast.walk(ast.parse(MODULES[module].read_text("utf-8"))):
        if isinstance(node, ast.Import):
            found.update(name.name for name in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            full_names = (f"{node.module}.{name.name}" for name in node.names)
            found.update(name if name in MODULES else node.module for name in full_names)
    return found


def test_a_part_imports_only_those_below_it():
    for module in MODULES.keys() - {"ternary", "ternary.__main__"}:
        package, *inside = module.split(".")
        for other in imports_of(module):
            if other.startswith("ternary."):
                assert package == "ternary", f"{module} imports {other}"
                own, theirs = inside[0], other.split(".")[1]
                assert own == theirs or DEPTH[own] < DEPTH[theirs], f"{module} imports {other}"


def test_no_modules_import_each_other():
    graph = {module: imports_of(module) & MODULES.keys() for module in MODULES}
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        pytest.fail(" <- ".join(error.args[1]))


def test_numba_is_imported_in_one_file():
    users = [module for module in MODULES if any(name.startswith("numba") for name in imports_of(module))]
    assert users == ["ternary.kernels.source.compiler"]
