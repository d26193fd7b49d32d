"""Hostile files are refused before they take the memory that they ask for."""

import gzip
import pickle
import re
import tracemalloc

import pytest

import oocgbm
from oocgbm.errors import InputError, ParameterError
from oocgbm.params import Params
from oocgbm.readers.inputs import open_source
from oocgbm.readers.source import one_by_one
from text_tables import read_table


def bomb(start, repeated):
    """Return a small gzip file that unpacks to 500 MB, far more than the budget."""
    return gzip.compress(start) + gzip.compress(repeated * (2**20 // len(repeated)), 9) * 500


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: bomb(b"", b"1"), "line 1: the record does not end within"),
        (lambda: bomb(b"", b"1, ;"), "line 1: the record does not end within"),
        (lambda: bomb(b"", b"\n"), "has no row in its first"),
        (lambda: bomb(b"", b"\0"), "neither text nor a table"),
        (lambda: bomb(b"1,2\n1,", b"2"), "line 2: the record does not end within .*host_memory"),
        (lambda: bomb(b'1,2\n1,"', b"2,3\n"), "line 2: the record does not end .*quote that is never closed"),
        (lambda: bomb(b"1 1:1\n1", b" 1:1"), "line 2: the record does not end"),
        (lambda: b"1," * 2_000_000, "line 1 has 2,000,001 columns, too many for host_memory"),
        (lambda: b"1 1:1\n1 1000000000000:1\n", "line 2: with the index 1000000000000.* the limit is 10,000,000"),
        (lambda: b"1 9000000:1\n", "line 1: with the index 9000000.*too many for host_memory"),
    ],
)
def test_refusal_within_the_budget(save, make, message):
    read_table(save("a,b\n1,x\n"))
    read_table(save("1 1:1\n"))
    paths = save(make())
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=message):
            read_table(paths, host_memory="40MB", memory=15_000_000)
        assert tracemalloc.get_traced_memory()[1] < 40e6
    finally:
        tracemalloc.stop()


def test_a_piece_of_a_wide_file_pickles_small(save):
    paths = save(",".join(f"x{column}" for column in range(5000)) + "\n" + "1," * 4999 + "1\n")
    (piece,) = open_source(paths, Params.parse(), header=None).pieces(1 << 20, one_by_one)
    assert len(pickle.dumps(piece)) < 2000


@pytest.mark.parametrize("line", ["1," * 120_000 + "1\n", "1 110000:1\n0 120000:1\n"], ids=["CSV", "LibSVM"])
def test_a_refusal_gives_the_least_memory_that_will_do(save, tmp_path, line):
    paths = save(line * 2)
    with pytest.raises(InputError, match="too many for host_memory; the least that would do") as refusal:
        oocgbm.build_store(paths, tmp_path / "store", {"host_memory": "20MB"})
    least = int(re.search(r"host_memory=(\d+)MB", str(refusal.value))[1])
    assert least < 100
    with pytest.raises(ParameterError, match=f"host_memory={least}MB"):
        oocgbm.build_store(paths, tmp_path / "store", {"host_memory": f"{least - 1}MB"})
    oocgbm.build_store(paths, tmp_path / "store", {"host_memory": f"{least}MB"})
