import runpy
from pathlib import Path

from oocgbm.params import PARAMETERS
from oocgbm.params.table import help_texts

REPOSITORY = Path(__file__).parents[2]


def test_every_parameter_has_help_that_ends_its_sentence():
    assert list(help_texts()) == list(PARAMETERS)
    assert [name for name, text in help_texts().items() if not text.endswith(".")] == []


def test_the_generated_pages_are_current():
    script = REPOSITORY / "scripts" / "write_parameter_reference.py"
    for name, text in runpy.run_path(str(script))["pages"]().items():
        assert (REPOSITORY / "docs" / name).read_text("utf-8") == text, f"run {script}"
