"""Imports run one way, form no circle, and resolve in a checkout."""

import ast
import graphlib
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import dpyseg

ROOT = Path(__file__).parents[1]
#: Each folder may import from those before it.
FOLDERS = ["preprocessing", "models", "guides", "inference", "analysis", "api"]
FILES = {
    ".".join(["dpyseg", *path.relative_to(ROOT).with_suffix("").parts]).removesuffix(
        ".__init__"
    ): path
    for folder in FOLDERS
    for path in (ROOT / folder).rglob("*.py")
}


def imports_of(module):
    """The modules of dpyseg that one imports, also inside functions and for type checking."""
    found = set()
    for node in ast.walk(ast.parse(FILES[module].read_text("utf-8"))):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import"
            named = (f"{node.module}.{alias.name}" for alias in node.names)
            found |= {name if name in FILES else node.module for name in named}
    return {name for name in found if name.split(".")[0] == "dpyseg"}


GRAPH = {module: imports_of(module) for module in FILES}


def test_each_folder_imports_only_from_those_before_it():
    def level(module):
        return len(FOLDERS) if module == "dpyseg" else FOLDERS.index(module.split(".")[1])

    assert len(GRAPH) > 100 and "dpyseg.models.layers" in GRAPH["dpyseg.models.dpy"]
    assert [(a, b) for a in GRAPH for b in GRAPH[a] if level(b) > level(a)] == []


def test_no_modules_import_one_another_in_a_circle():
    assert set(graphlib.TopologicalSorter(GRAPH).static_order()) == set(FILES)


def test_only_its_own_modules_and_the_entrances_know_of_recursive_lda():
    def own(module):
        return any(word in module for word in ("rlda", "topic", "features"))

    entrances = {"dpyseg.api.fitting", "dpyseg.api.loading", "dpyseg.api.plots"}
    packages = {module for module, path in FILES.items() if path.name == "__init__.py"}
    shared = [m for m in FILES if not own(m) and m not in entrances | packages]
    assert [(a, b) for a in shared for b in GRAPH[a] if "rlda" in b or "topic" in b] == []
    assert [m for m in shared if "RLDAGuide" in FILES[m].read_text("utf-8")] == []
    assert not {"labels", "categories", "assignments", "collection"} & set(dir(dpyseg.TopicFit))


def test_every_package_is_listed_for_the_build():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    folders = {".".join(["dpyseg", *p.parent.relative_to(ROOT).parts]) for p in FILES.values()}
    assert set(settings["packages"]) == {"dpyseg", *folders}


@pytest.mark.skipif(not (ROOT / "src/dpyseg/models").is_dir(), reason="needs symbolic links")
def test_mypy_knows_the_types_in_a_checkout(tmp_path):
    (tmp_path / "use.py").write_text(
        "import dpyseg\n"
        "from dpyseg.models import DPY\n"
        "DPY(truncation=3)\n"
        "DPY(truncation='x')\n"
        "dpyseg.fit(DPY(), dpyseg.preprocess('a.jpg')).labels\n"
        "dpyseg.segment('a.jpg').lables\n"
        "dpyseg.plots.overlay(3)\n"
        "from dpyseg.models.nowhere import Nothing\n"
    )
    command = [sys.executable, "-m", "mypy", os.fspath(tmp_path / "use.py")]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    errors = [line.partition("use.py:")[2] for line in output.splitlines() if ": error:" in line]
    assert sorted(error.partition(":")[0] for error in errors) == ["4", "6", "7", "8"], output
