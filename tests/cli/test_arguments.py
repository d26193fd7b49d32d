from pathlib import Path

import pytest

from command_line import call, error_of
from oocgbm.cli.arguments import parse_arguments
from oocgbm.cli.commands import COMMANDS
from oocgbm.params import Params


def parsed(line):
    name, *words = line.split()
    return parse_arguments(COMMANDS[name], words)


@pytest.mark.parametrize(
    "line",
    [
        "bin a b -o out max_bin=15 overwrite=true verbosity=-1",
        "bin --max-bin 15 --overwrite a --verbose -1 b --output out",
        "bin a --output=out --max_bins=15 --overwrite true verbose=-1 -- b",
    ],
)
def test_every_way_to_write_a_parameter_means_the_same(line):
    arguments = parsed(line)
    assert (arguments.inputs, arguments.output) == (["a", "b"], "out")
    assert arguments.params == Params.parse({"max_bin": 15, "overwrite": True, "verbosity": -1})


def test_partition_folders_are_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("year=2024").mkdir()
    assert parsed("bin year=2024 year=* ./a=b -o out").inputs == ["year=2024", "year=*", "./a=b"]


def test_settings_that_do_nothing_are_reported(caplog):
    assert parsed("bin a -o out max_bin=15 max_bins=15 num_leaves=4").params.max_bin == 15
    assert caplog.messages == ["num_leaves has no effect on `oocgbm bin`"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("trian a", "did you mean 'train'"),
        ("train -o model", "DATA is missing"),
        ("train a", "-o MODEL is missing"),
        ("train a -o", "-o needs a value"),
        ("train a b -o model", "unexpected argument 'b'"),
        ("train a -o model --num-leaves", "--num-leaves needs a value"),
        ("train a -o model --overwite", "did you mean 'overwrite'"),
        ("train a -o model -x", "unknown option '-x'"),
        ("train a -o model ignore_column=b ignore_column=c", "ignore_column=b and ignore_column=c set the same"),
        ("train a -o model learning_rate=0.1 --eta 0.3", "learning_rate=0.1 and eta=0.3 set the same parameter"),
        ("train a -o model -o other", "output=model and output=other set the same parameter"),
        ("predict model a -o out num_iteration=3", "give num_iteration_predict"),
        ("train a -o model num_leafs=3", "unknown parameter 'num_leafs'; did you mean"),
        ("train a -o model learning_rate=nan", "learning_rate=nan: expected a number > 0"),
        ("train a -o model linear_tree=true", "linear_tree=true is not implemented"),
        ("train a -o model objective=\x1b[2J", "objective=\\x1b[2J"),
        ("info a -o out", "takes no -o"),
        ("bin a -o out rows=0:5", "rows=0:5 does not apply to `oocgbm bin`"),
        ("predict model a -o out valid_rows=0:5", "valid_rows=0:5 does not apply to `oocgbm predict`"),
        ("train a -o model fold_file=folds", "fold_file=folds does not apply to `oocgbm train`"),
        ("cv a valid=b", "valid=b does not apply to `oocgbm cv`"),
    ],
)
def test_a_bad_command_line_is_an_error(line, message):
    assert message in error_of(call(*line.split()))
