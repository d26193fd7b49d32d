"""Imports run one way, as the table in docs/architecture.md says. Those for type checkers count too."""

import ast
import functools
import graphlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGES = {"oocgbm": ROOT, "oocgbm_kernels": ROOT / "kernels", "oocgbm_storage": ROOT / "storage"}
PAGE = ROOT / "docs" / "architecture.md"

# Each part may import those listed for it, whatever they may import, and the parts in EVERYWHERE.
EVERYWHERE = ("errors", "version", "selection")
MAY_IMPORT = {
    "errors": [],
    "version": [],
    "selection": [],
    "params": [],
    "runtime": ["params"],
    "model": ["params"],
    "files": ["runtime"],
    "dask_cluster": ["runtime"],
    "training_data": ["runtime"],
    "callback": ["runtime"],
    "streaming": ["runtime"],
    "trees": ["model", "runtime"],
    "objectives": ["training_data"],
    "metrics": ["objectives", "model"],
    "scan": ["streaming", "trees", "objectives"],
    "modes": ["scan"],
    "planning": ["modes"],
    "boosting": ["planning", "metrics"],
    "distributed": ["boosting", "dask_cluster"],
    "readers": ["files", "model"],
    "columns": ["readers"],
    "binning": ["columns", "dask_cluster"],
    "datasets": ["binning", "training_data"],
    "prediction": ["datasets", "planning"],
    "runs": ["distributed", "datasets", "callback"],
    "api": ["runs", "prediction"],
    "sklearn": ["api"],
    "dask": ["sklearn"],
    "plotting": ["api"],
    "inspection": ["api"],
    "doctor": ["api"],
    "__init__": ["dask", "plotting"],
    "cli": ["__init__", "inspection", "doctor"],
}
TRAINING = ("streaming", "trees", "objectives", "metrics", "scan", "modes", "planning", "boosting", "distributed")
FOLDERS = {path.parent.name for path in (ROOT / "oocgbm").glob("*/__init__.py")}


def read_imports(packages):
    """For each module of these packages, those of their modules that it imports."""
    files = {
        ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__"): path
        for name, root in packages.items()
        for path in sorted((root / name).rglob("*.py"))
    }

    def imported(module, path):
        for node in ast.walk(ast.parse(path.read_bytes())):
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


def part_of(module):
    """The row of the table that a module of `oocgbm` belongs to. `__main__` only starts the command line."""
    name = (*module.split("."), "__init__")[1].replace("__main__", "cli")
    return name if name in MAY_IMPORT or name in FOLDERS else "api"


def reach_of(part):
    return {part}.union(*map(reach_of, MAY_IMPORT[part]))


def forbidden_imports(imports):
    return sorted(
        (module, other)
        for module, found in imports.items()
        for other in found
        if module.partition(".")[0] == other.partition(".")[0] == "oocgbm"
        and part_of(other) not in {*EVERYWHERE, *reach_of(part_of(module))}
    )


@pytest.mark.parametrize("package", ["oocgbm_kernels", "oocgbm_storage"])
def test_storage_and_kernels_import_only_themselves(package):
    own = {module: found for module, found in our_imports().items() if module.partition(".")[0] == package}
    assert len(own) > 10
    assert [(module, other) for module, found in own.items() for other in found - own.keys()] == []


def test_every_import_is_in_the_table():
    assert MAY_IMPORT.keys() >= FOLDERS
    assert forbidden_imports(our_imports()) == []


def test_the_table_keeps_training_and_input_apart():
    imports = {
        "oocgbm.scan.finder": {"oocgbm.runtime.team", "oocgbm.errors", "oocgbm.readers.source"},
        "oocgbm.datasets.dataset": {"oocgbm.model.tree", "oocgbm.boosting.trainer", "oocgbm"},
    }
    assert forbidden_imports(imports) == [
        ("oocgbm.datasets.dataset", "oocgbm"),
        ("oocgbm.datasets.dataset", "oocgbm.boosting.trainer"),
        ("oocgbm.scan.finder", "oocgbm.readers.source"),
    ]


def test_no_modules_import_each_other():
    assert find_cycle(our_imports()) is None


def test_no_folders_import_each_other():
    """Subfolders count too. A folder's own modules may use its subfolders, and be used by them."""
    imports = {}
    for module, found in our_imports().items():
        own = module.split(".")[:-1]
        for other in (name.split(".")[:-1] for name in found):
            if own[: len(other)] != other and other[: len(own)] != own:
                imports.setdefault(".".join(own), set()).add(".".join(other))
    assert "oocgbm.scan" in imports["oocgbm.modes"]
    assert find_cycle(imports) is None


def test_only_the_choice_of_device_and_the_doctor_name_a_gpu_back_end():
    back_ends = ("oocgbm_kernels.cuda", "oocgbm_kernels.opencl")
    naming = {
        module
        for module, found in our_imports().items()
        if module.startswith("oocgbm.") and any(other.startswith(back_ends) for other in found)
    }
    assert {module for module in naming if part_of(module) != "doctor"} == {"oocgbm.runtime.devices"}


def names_in_training():
    """Each name and attribute in the training folders, with its module and the function that it stands in."""
    for folder in TRAINING:
        for path in sorted((ROOT / "oocgbm" / folder).glob("*.py")):
            tree = ast.parse(path.read_bytes())
            functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
            inside = {node: function.name for function in functions for node in ast.walk(function)}
            for node in ast.walk(tree):
                if isinstance(node, ast.Name | ast.Attribute):
                    yield ast.unparse(node), f"{folder}.{path.stem}", inside.get(node)


def test_training_takes_the_whole_parameters_only_to_narrow_them():
    assert {function for name, _, function in names_in_training() if name == "Params"} == {"from_params"}


def test_only_streaming_knows_the_packing_and_only_its_page_launches_kernels_on_bins():
    names = list(names_in_training())
    assert {module.split(".")[0] for name, module, _ in names if name in ("GROUP_BITS", "GROUP_BYTES")} == {"streaming"}
    kernels = ("route_rows", "add_trees", "build_histograms", "add_entries", "copy_bits", "pack_columns")
    launches = tuple(f"kernels.{kernel}" for kernel in kernels)
    assert {module for name, module, _ in names if name.endswith(launches)} == {"streaming.bins"}


def test_the_architecture_page_has_the_same_table():
    rows = re.findall(r"^\| `oocgbm/(\w+)` \|.*\| ?([\w`, ]*?) ?\|$", PAGE.read_text("utf-8"), re.MULTILINE)
    listed = {name: re.findall(r"\w+", imports) for name, imports in rows}
    assert listed == {name: MAY_IMPORT[name] for name in FOLDERS}


def test_the_architecture_page_names_nothing_that_is_gone():
    paths = re.findall(r"`((?:oocgbm|kernels|storage|tests|scripts)/[\w/.]+)`", PAGE.read_text("utf-8"))
    assert len(paths) > len(FOLDERS)
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_imports_are_found_wherever_they_stand(tmp_path):
    sources = {
        "__init__": "import os, example.first",
        "first": "def late():\n    from example import second",
        "second": "if TYPE_CHECKING:\n    from example.third import name",
        "third": "class Holder:\n    from example import name",
    }
    (tmp_path / "example").mkdir()
    for name, source in sources.items():
        (tmp_path / "example" / f"{name}.py").write_text(source)
    ring = ["example", "example.first", "example.second", "example.third"]
    imports = read_imports({"example": tmp_path})
    assert imports == {module: {following} for module, following in zip(ring, ring[1:] + ring[:1], strict=True)}
    assert set(find_cycle(imports)) == set(ring)
