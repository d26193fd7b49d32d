"""Folders named key=value."""

import pandas as pd
import pyarrow as pa
import pyarrow.dataset
import pytest

from oocgbm.errors import InputError
from table_reading import batches, kinds, matrix, opened, parts_of_pieces, read

ROWS = {"x": [1, 2, 3, 4], "c": list("abcd"), "year": [9, 9, 10, None], "_town": ["a/b c", "x=y", None, "7"]}


@pytest.fixture(params=["parquet", "ipc", "csv"])
def root(request, tmp_path):
    options = {"format": request.param, "partitioning": ["year", "_town"], "partitioning_flavor": "hive"}
    pyarrow.dataset.write_dataset(pa.table(ROWS), tmp_path / "run=1", **options)
    (tmp_path / "run=1" / "year=11").mkdir()
    (tmp_path / "run=1" / "_temporary").mkdir()
    (tmp_path / "run=1" / "_temporary" / "part-0").write_text("half,written\n")
    return tmp_path / "run=1"


def test_keys_are_the_last_columns(root):
    listed = [*sorted(root.glob("year=9/*/*")), root / "year=10", *root.glob("year=_*")]
    for data in root, f"{root}/**", f"{root}/year=*", f"{root}/*/*/part-*", listed:
        source = opened(data)
        assert kinds(source) == {"x": "NUMBER", "c": "TEXT", "year": "NUMBER", "_town": "TEXT"}
        assert read(source) == ROWS
    assert read(source, parts=parts_of_pieces(source)) == ROWS
    assert "the folders' keys 'year', '_town' are columns" in source.notes
    assert opened(root / "year=9").schema.names == ["x", "c", "_town"]


def test_keys_can_be_read_alone_kept_and_as_text(root):
    source = opened(root)
    first = next(batches(source, [2], as_text=frozenset([2]), verbatim=(3, 1)))
    assert [each.to_pylist() for each in (first.dictionaries[0], *first.verbatim)] == [["9"], ["a/b c"], ["a"]]
    with pytest.raises(InputError, match="column '_town': the folder's 'a/b c' is not a number"):
        matrix(source, [3])


def test_a_column_in_the_file_comes_before_the_folders(tmp_path):
    for name, columns in [("day=1970-01-02", {"x": [1]}), ("day=1970-01-09", {"day": [pd.Timestamp(0)], "x": [2]})]:
        (tmp_path / name).mkdir()
        pd.DataFrame(columns).to_parquet(tmp_path / name / "0.parquet")
    assert read(opened(tmp_path)) == {"x": [1, 2], "day": [86400, 0]}
    pd.DataFrame({"x": [3]}).to_parquet(tmp_path / "loose.parquet")
    with pytest.raises(InputError, match=r"loose\.parquet has no column 'day'"):
        opened(tmp_path)
