"""Shards and batches whose columns are in another order are read by the table's column numbers."""

import pandas as pd
import pytest

from oocgbm.readers.source import TextInEmptyColumns
from table_reading import batches, matrix, opened, parts_of_pieces, read

FIRST = pd.DataFrame({"x": [1], "town": ["Oslo"], "day": [pd.Timestamp(0)], "late": [None]})
SECOND = pd.DataFrame({"day": [pd.Timestamp("1970-01-02")], "late": [None], "x": [2], "town": ["Rome"]})


@pytest.mark.parametrize("form", ["csv", "parquet", "batches"])
def test_columns_in_another_order(tmp_path, form):
    for number, frame in enumerate([FIRST, SECOND, SECOND] if form != "batches" else []):
        getattr(frame, f"to_{form}")(tmp_path / f"{number}.{form}", index=False)
    source = opened((lambda: [FIRST, SECOND, SECOND]) if form == "batches" else tmp_path)
    expected = {"x": [1, 2, 2], "town": ["Oslo", "Rome", "Rome"], "day": [0, 86400, 86400], "late": [None] * 3}
    assert read(source) == expected
    if source.pieces is not None:
        assert read(source, parts=parts_of_pieces(source)) == expected
    towns = [town for batch in batches(source, [0], verbatim=(1,)) for town in batch.verbatim[0].to_pylist()]
    assert towns == expected["town"]


def test_late_text_is_reported_by_the_tables_column():
    with pytest.raises(TextInEmptyColumns) as found:
        matrix(opened(lambda: [FIRST, SECOND.assign(late="word")]), [0, 3])
    assert found.value.args == ([3],)
