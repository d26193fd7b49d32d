"""Small shards are read as one batch, and every row keeps its values and its place."""

import numpy as np
import pytest

import oocgbm
from binning_reference import assert_same_store
from oocgbm.errors import InputError
from oocgbm.params import Params
from oocgbm.readers.inputs import open_source
from oocgbm.readers.source import ReadLimits, ReadRules


def test_many_shards_make_one_batch_and_the_store_of_one_file(save, binned):
    rows = [f"{row % 2},{row / 8},{'abc'[row % 3]}\n" for row in range(100)]
    paths = save(*("y,x,c\n" + "".join(rows[start : start + 2]) for start in range(0, 100, 2)))
    parts = open_source(paths, Params.parse(), header=None).parts()
    assert [
        batch.rows for part in parts for batch in part.batches(np.arange(2), ReadLimits(1 << 26, 1), ReadRules())
    ] == [100]
    assert_same_store(binned(paths), binned(save("y,x,c\n" + "".join(rows))))


@pytest.mark.parametrize("memory", [1 << 26, 2500, 100])
def test_places_and_line_ends(read, memory):
    table = read("y,x\n0,1\n\n0,2", "y,x\n", "y,x\n0,3\r", 'y,x\n\n"0\n",4\n0,5\n', "x,y\n6,0\n", memory=memory)
    assert table.rows == [[0, x] for x in range(1, 7)]
    places = [".csv, line 2", ".csv, line 4", "2.csv, line 2", "3.csv, line 3", "3.csv, line 5", "4.csv, line 2"]
    assert [place.rpartition("data")[2] for place in table.places] == places


def test_a_fault_stays_in_its_own_file(read):
    with pytest.raises(InputError, match=r"data1\.csv, line 3, column 'x': 'oops'"):
        read("y,x\n0,1\n", "y,x\n0,2\n0,oops\n")
    with pytest.raises(InputError, match=r"data1\.csv, line 3: a quote is never closed"):
        read("y,x\n0,a\n", 'y,x\n0,b\n0,"c\n', 'y,x\n0,d"\n')
    table = read("y,x\n0,1\n", "y,x\n0,oops\n0,2\n", bad_rows="skip")
    assert (table.rows, [bad[1:] for bad in table.bad_rows]) == ([[0, 1], [0, 2]], [(True, 1)])


def test_each_shard_keeps_its_side_file(save):
    paths = save("y,x\n0,1\n", "y,x\n0,2\n0,3\n")
    for path, weights in zip(paths, ["1\n", "2\n3\n"], strict=True):
        path.with_name(f"{path.name}.weight").write_text(weights)
    assert oocgbm.Dataset(paths).get_weight().tolist() == [1, 2, 3]
