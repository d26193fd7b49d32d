"""Imports run one way. Those inside functions count too, but not those that are only for type checkers."""

import ast
import functools
import graphlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGES = {"oocgbm": ROOT, "oocgbm_kernels": ROOT / "kernels", "oocgbm_storage": ROOT / "storage"}
# `Dataset.subset` makes an instance of its own subclass.
BACKWARD = {"oocgbm.datasets.dataset": {"oocgbm.datasets.subset"}}


def nodes_that_run(node):
    yield node
    is_for_types = isinstance(node, ast.If) and ast.unparse(node.test).split(".")[-1] == "TYPE_CHECKING"
    for child in node.orelse if is_for_types else ast.iter_child_nodes(node):
        yield from nodes_that_run(child)


def read_imports(packages):
    """For each module of these packages, those of their modules that it imports."""
    files = {
        ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__"): path
        for name, root in packages.items()
        for path in sorted((root / name).rglob("*.py"))
    }

    def imported(module, path):
        for node in nodes_that_run(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{module} has a relative import, which this test cannot follow"
                for alias in node.names:
                    yield inner if (inner := f"{node.module}.{alias.name}") in files else node.module

    return {module: {*imported(module, path)} & files.keys() - {module} for module, path in files.items()}


@functools.cache
def our_imports():
    return read_imports(PACKAGES)


def find_cycle(imports):
    try:
        graphlib.TopologicalSorter(imports).prepare()
    except graphlib.CycleError as error:
        return error.args[1][::-1]
    return None


@pytest.mark.parametrize("package", ["oocgbm_kernels", "oocgbm_storage"])
def test_storage_and_kernels_import_only_themselves(package):
    own = {module: found for module, found in our_imports().items() if module.partition(".")[0] == package}
    assert len(own) > 10
    assert [(module, other) for module, found in own.items() for other in found - own.keys()] == []


def test_no_modules_import_each_other():
    imports = {module: found - BACKWARD.get(module, set()) for module, found in our_imports().items()}
    assert find_cycle(imports) is None


def test_no_folders_import_each_other():
    """A module directly in `oocgbm` counts as a folder of its own."""
    imports = {}
    for module, found in our_imports().items():
        own, *others = (".".join(name.split(".")[:2]) for name in (module, *found - {"oocgbm"}))
        imports.setdefault(own, set()).update(set(others) - {own})
    assert "oocgbm.model" in imports["oocgbm.ingest"]
    assert find_cycle(imports) is None


def test_the_architecture_page_names_every_folder_and_nothing_that_is_gone():
    page = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    folders = [path.parent.name for path in (ROOT / "oocgbm").glob("*/__init__.py")]
    assert [name for name in folders if f"`oocgbm/{name}`" not in page] == []
    paths = re.findall(r"`((?:oocgbm|kernels|storage|tests|scripts)/[\w/.]+)`", page)
    assert len(paths) > len(folders)
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_imports_are_found_wherever_they_run(tmp_path):
    sources = {
        "__init__": "import os, example.first",
        "first": "def late():\n    from example import second",
        "second": "if TYPE_CHECKING:\n    import example.first\nelse:\n    from example.third import name",
        "third": "class Holder:\n    from example import name",
    }
    (tmp_path / "example").mkdir()
    for name, source in sources.items():
        (tmp_path / "example" / f"{name}.py").write_text(source)
    ring = ["example", "example.first", "example.second", "example.third"]
    imports = read_imports({"example": tmp_path})
    assert imports == {module: {following} for module, following in zip(ring, ring[1:] + ring[:1], strict=True)}
    assert set(find_cycle(imports)) == set(ring)
