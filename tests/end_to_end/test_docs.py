"""The manual's examples work, and its links, its names and the source's references to it all lead somewhere.

The `python` and `sh` blocks of a page run in order, in an empty folder. A comment on the line above a block, which
readers do not see, says otherwise:

    <!-- not run: REASON -->                      The block is only parsed.
    <!-- given: FILE ... [with COLUMNS]; ... -->  The test first makes these tables, which stand for the reader's own.
    <!-- given: a genetic study -->               It makes the cohorts and tables that docs/genotypes.md describes.
"""

import itertools
import os
import pkgutil
import re
import shlex
import subprocess
import sys
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest

import oocgbm
from command_line import call, succeeded
from genotype_samples import write_study
from oocgbm.cli.arguments import parse_arguments
from oocgbm.cli.commands import COMMANDS
from oocgbm.cli.config import parse_config

REPOSITORY = Path(__file__).parents[2]
README = REPOSITORY / "README.md"
PAGES = [README, *sorted((REPOSITORY / "docs").glob("*.md"))]

BLOCK = re.compile(r"^(?:<!-- (not run|given): (.+) -->\n)?```(\w*)\n((?s:.*?))^```$", re.MULTILINE)
COMMAND = re.compile(r"^(?:srun )?oocgbm (.*)$", re.MULTILINE)
PAGE_NAME = re.compile(r"\b(docs/[\w-]+\.md)(?:#([\w-]+))?")
FILE_NAME = re.compile(r"(?<![\w/])(?:oocgbm|kernels|storage|scripts|tests)/[a-z0-9_/]+(?:\.\w+)?")
PYTHON_NAME = re.compile(r"(?<![\w./-])oocgbm(?:_storage|_kernels)?(?:\.\w+)+")
SOURCE_TYPES = (".py", ".cu", ".cuh", ".sh")


class Example(NamedTuple):
    place: str
    language: str
    code: str
    is_run: bool
    given: str


def examples_of(page):
    text = page.read_text("utf-8")
    for block in BLOCK.finditer(text):
        mark, note, language, code = block.groups()
        line = text.count("\n", 0, block.start(4)) + 1
        if language in ("python", "sh"):
            yield Example(f"{page.name}:{line}", language, code, mark != "not run", note if mark == "given" else "")


def prose_of(page):
    return BLOCK.sub("", page.read_text("utf-8"))


def make_tables(given):
    """Writes the tables of a `given` comment: small whole numbers, after a label of 0 or 1 that depends on the last."""
    if given == "a genetic study":
        return write_study()
    names, _, columns = given.partition(" with ")
    label, *features = (columns or "y,a,b,c").split(",")
    for path in map(Path, names.split()):
        random = np.random.default_rng(zlib.crc32(path.name.encode()))
        table = pd.DataFrame(random.integers(10, size=(600, len(features))), columns=features)
        table.insert(0, label, (table[features[-1]] > random.normal(4.5, 3, len(table))).astype(int))
        path.parent.mkdir(exist_ok=True)
        if path.suffix == ".zarr":
            oocgbm.build_store(table, path, {"label": label})
        else:
            {".csv": table.to_csv, ".parquet": table.to_parquet}[path.suffix](path, index=False)


def bash(script, *options):
    if os.name != "posix":
        pytest.skip("the page has examples that need bash")
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    arguments = ["bash", "-e", *options, "-c", script]
    succeeded(subprocess.run(arguments, capture_output=True, text=True, env=os.environ | {"PATH": path}, timeout=60))


def parse_command(words):
    if "=" in words[0]:
        parse_config(words)
    else:
        parse_arguments(COMMANDS[words[0]], words[1:])


def check_shell(example):
    """Runs or parses a shell block. Its `oocgbm` lines run in this process, which saves starting one for each."""
    if not example.is_run:
        bash(example.code, "-n")
    pieces = COMMAND.split(example.code.replace("\\\n", ""))
    for script, line in itertools.zip_longest(pieces[::2], pieces[1::2]):
        if example.is_run and script.strip():
            bash(script)
        if line and example.is_run:
            assert "warning" not in (printed := succeeded(call(*shlex.split(line, comments=True))).stderr), printed
        elif line:
            parse_command(shlex.split(line, comments=True))


@pytest.mark.parametrize("page", [page for page in PAGES if any(examples_of(page))], ids=lambda page: page.name)
def test_the_examples_work(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    names = {"__name__": "example"}
    try:
        for example in examples_of(page):
            print(example.place)
            for given in example.given.split(";"):
                make_tables(given)
            if example.language == "sh":
                check_shell(example)
            elif (code := compile(example.code, example.place, "exec")) and example.is_run:
                exec(code, names)
    finally:
        if pyplot := sys.modules.get("matplotlib.pyplot"):
            pyplot.close("all")


def test_most_examples_are_run():
    are_run = [example.is_run for page in PAGES for example in examples_of(page)]
    assert sum(are_run) > 2 / 3 * len(are_run)


def test_no_example_escapes_in_a_block_without_a_language():
    for page in PAGES:
        for _, _, language, code in BLOCK.findall(page.read_text("utf-8")):
            assert language in ("python", "sh") or not re.search(r"^(import )?oocgbm\b", code, re.MULTILINE), page.name


def anchors_of(page):
    """Returns the anchors that GitHub makes from the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def links_of(page):
    """Yields the file and the anchor of each link within the repository."""
    for target in re.findall(r"\]\(([^)]+)\)", re.sub(r"`[^`]*`", "", prose_of(page))):
        if not target.startswith("https://"):
            path, _, anchor = target.partition("#")
            yield page.parent / path if path else page, anchor


def exists(path, anchor):
    return path.exists() and (not anchor or anchor in anchors_of(path))


def test_every_link_leads_somewhere():
    broken = [
        f"{page.name}: {path.name}#{anchor}"
        for page in [*PAGES, REPOSITORY / "CHANGELOG.md"]
        for path, anchor in links_of(page)
        if not exists(path, anchor)
    ]
    assert broken == []


def test_every_page_that_the_source_names_exists():
    folders = ("oocgbm", "kernels", "storage", "scripts", "tests")
    sources = [path for folder in folders for path in (REPOSITORY / folder).rglob("*") if path.suffix in SOURCE_TYPES]
    references = [(path, *found) for path in sources for found in PAGE_NAME.findall(path.read_text("utf-8"))]
    assert references
    assert [
        f"{path}: {page}#{anchor}" for path, page, anchor in references if not exists(REPOSITORY / page, anchor)
    ] == []


def test_every_file_that_the_manual_names_exists():
    paths = {path for page in PAGES for path in FILE_NAME.findall(page.read_text("utf-8"))}
    assert paths
    assert [path for path in paths if not (REPOSITORY / path).exists()] == []


def test_every_python_name_in_the_manual_exists():
    names = {name for page in PAGES for name in PYTHON_NAME.findall(page.read_text("utf-8"))}
    assert names
    for name in names:
        pkgutil.resolve_name(name)


def test_the_readme_links_to_every_page():
    assert set(PAGES[1:]) <= {path for path, _ in links_of(README)}
