import json
import re
from pathlib import Path

import numpy as np
import pandas as pd

from command_line import call, succeeded
from oocgbm import build_store


def info(*words):
    return succeeded(call("info", *words)).stdout


def test_features_and_kept_columns_are_described(tmp_path):
    frame = pd.DataFrame(
        {
            "y": ["no", "yes"] * 30,
            "key": range(60),
            "x\n[red]": [-1.5, np.inf, np.nan] * 20,
            "colour": ["\x1b[2J"] * 30 + ["b"] * 15 + ["c"] * 10 + ["d"] * 5,
            "query": np.arange(60) // 20,
        }
    )
    build_store(frame, tmp_path / "store", {"label": "y", "id_column": "key", "group": "query", "verbosity": -1})
    text = info(tmp_path / "store")
    lines = [re.split(r"\s{2,}", line) for line in text.splitlines()]
    assert lines[-3][:3] + lines[-3][4:] == ["0", r"x\n[red]", "numerical", "yes", "-1.5 to inf"]
    assert lines[-2] == ["1", "colour", "categorical", "5", "no", r"\x1b[2J, b, c, and 1 more"]
    assert lines[-1][:3] == ["2", "query", "unused"]
    for line in (["Rows", "60 in 3 queries"], ["Label", "y (0 is no, 1 is yes)"], ["Kept columns", "key (the id)"]):
        assert line in lines

    facts = json.loads(info(tmp_path / "store", "--json", "--all"), parse_constant=lambda word: 1 / 0)
    assert (facts["kept_columns"], facts["queries"], facts["row_segments"]) == (["key"], 3, 1)
    assert facts["feature_table"][0]["range"] == [-1.5, "inf"]
    assert facts["feature_table"][1]["categories"] == ["\x1b[2J", "b", "c", "d"]


def test_a_wide_store_is_cut_short_unless_all_is_asked_for(tmp_path):
    build_store(np.eye(6, 2000), tmp_path / "store", {"verbosity": -1})
    short = info(tmp_path / "store")
    assert (short.count("Column_"), "1,960 more; --all" in short, "Column_1999" in short) == (40, True, True)
    assert info(tmp_path / "store", "--all").count("Column_") == 2000
    assert len(json.loads(info(tmp_path / "store", "--json", "--all"))["feature_table"]) == 2000


def test_info_and_verify_describe_a_store(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("table.csv").write_text("y,[bold]a\x1b[2J,b\n" + "".join(f"{row % 2},{row},\n" for row in range(90)))
    succeeded(call("bin", "table.csv", "-o", "store"))
    facts = json.loads(info("store", "--json"))
    assert [facts[key] for key in ("rows", "features", "bytes", "format_version")] == [90, 2, 90 + 12, 2]
    assert " [bold]a\\x1b[2J " in info("store")
    assert "intact" in succeeded(call("verify", "store")).stdout


def test_sparse_features_and_the_format_are_described(tmp_path):
    table = np.zeros((1000, 5))
    table[:, 0], table[np.arange(40), 1 + np.arange(40) % 4] = np.arange(1000) % 2, 1
    build_store(table, tmp_path, {"verbosity": -1})
    lines = [re.split(r"\s{2,}", line.strip()) for line in info(tmp_path).splitlines()]
    for line in (["dense", "1"], ["sparse", "4 (40 entries in 160 B)"], ["Format version", "2"]):
        assert line in lines
    assert [line[2] for line in lines[-5:]] == ["numerical"] + ["numerical, sparse"] * 4
    facts = json.loads(info(tmp_path, "--json"))
    assert [facts[key] for key in ("dense_features", "sparse_features", "entries", "bytes")] == [1, 4, 40, 125 + 160]
    assert "1; `oocgbm rewrite` converts it" in info(Path(__file__).parents[1] / "storage/format_1.zarr")
