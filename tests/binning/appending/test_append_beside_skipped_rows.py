"""`append=columns` puts each value beside its own row, whichever rows either table skipped."""

import numpy as np
import pytest

from command_line import call, error_of, succeeded
from oocgbm_storage import Store
from skipped_samples import ROWS, STAYING, binned, bins_of, forget_skips, more_columns, table


def append(path, text, *words):
    path.with_name("more.csv").write_text(text)
    return call("bin", path.with_name("more.csv"), "-o", path, "append=columns", *words)


@pytest.mark.parametrize("text", [more_columns(), more_columns(bad=[130]), more_columns(STAYING)], ids=range(3))
@pytest.mark.parametrize("kept", ["d", "c,d"])
def test_new_columns_may_have_the_rows_of_the_input_or_of_the_store(tmp_path, text, kept):
    path = binned(tmp_path, "store", table())
    succeeded(append(path, text, f"keep_columns={kept}"))
    store = Store.open(path)
    assert list(map(int, store.read_kept("d").to_pylist())) == STAYING.tolist()
    if kept == "d":
        assert np.array_equal(bins_of(store, 2), STAYING % 3)
    assert store.manifest.row_segments[0].input_rows == ROWS


@pytest.mark.parametrize("kept", ["d", "c,d"])
def test_as_many_other_skipped_rows_are_refused(tmp_path, kept):
    result = append(binned(tmp_path, "store", table()), more_columns(bad=range(10, 15)), f"keep_columns={kept}")
    assert "has skipped its row 10 " in error_of(result)


def test_skipped_rows_are_not_guessed_for_a_store_without_the_record(tmp_path):
    path, text = forget_skips(binned(tmp_path, "store", table())), more_columns(bad=range(10, 15))
    assert "row_numbers=stored" in error_of(append(path, text))
    succeeded(append(path, text, "row_numbers=stored"))
