"""A binary Dataset that is damaged, cut short or of another version gets an error, and never a crash."""

import gzip
import shutil
import tracemalloc

import lightgbm
import numpy as np
import pytest

import oocgbm
from binning_reference import assert_same_store
from lightgbm_binaries import QUIET, SAVED, save
from oocgbm.errors import InputError
from oocgbm.readers.lightgbm.binary_file import BinaryFile
from oocgbm.readers.lightgbm.columns import Columns
from oocgbm.readers.lightgbm.features import convert_mappers
from oocgbm.readers.lightgbm.fields import TOKEN

TRAIN = SAVED / "3.3.5" / "train.bin"


def read_all(path, batch_bytes=1 << 20):
    """Reads every part of a file, and checks that each listed bin and row exists."""
    file = BinaryFile(path, check_width=int)
    header, groups = file.header, file.read_groups(1 << 20)
    if file.has_queries:
        file.query_sizes()
    with file.explaining():
        table, ranges = convert_mappers(header, groups, np.ones(len(header.names), bool))
        columns = Columns(header, groups.columns, ranges, table, file.read_ranges)
        for batch in map(columns.read, columns.jobs(batch_bytes, 1 << 16)[1]):
            features, rows, bins = batch.entries
            assert ((bins < table.num_bins[features]) & (rows >= 0) & (rows < len(batch.rows))).all()
    return file, groups


def changed(folder, offset, content, source=TRAIN):
    whole = source.read_bytes()
    (path := folder / "changed.bin").write_bytes(whole[:offset] + content + whole[offset + len(content) :])
    return path


def test_an_older_version_is_refused(binned):
    with pytest.raises(InputError, match=r"train\.bin is a binary Dataset of LightGBM, .* versions 2\.3 to 4\.7"):
        binned(SAVED / "2.2.3" / "train.bin")


def test_a_file_whose_token_is_cut_or_changed_is_called_damaged(binned, tmp_path):
    (cut := tmp_path / "cut.bin").write_bytes(TOKEN[:30])
    for path in (cut, changed(tmp_path, 30, b"2")):
        with pytest.raises(InputError, match="it is damaged, cut short, or from another version"):
            binned(path)


def test_a_file_that_is_cut_anywhere_or_is_too_long_is_refused(tmp_path):
    whole, path = TRAIN.read_bytes(), tmp_path / "cut.bin"
    for size in [*range(len(TOKEN), len(whole), 397), len(whole) - 1]:
        path.write_bytes(whole[:size])
        with pytest.raises(InputError, match=r"cut\.bin .* cut short"):
            read_all(path)
    path.write_bytes(whole + b"\n")
    with pytest.raises(InputError, match=f"it has {len(whole) + 1:,} bytes, but its sections call for {len(whole):,}"):
        read_all(path)


@pytest.mark.parametrize("version", ["2.3.1", "3.3.5"])
def test_no_damaged_count_crashes_or_takes_much_memory(version, tmp_path):
    source = SAVED / version / "train.bin"
    file, groups = read_all(source)
    random, refused = np.random.default_rng(0), 0
    # These are the header's counts, the labels' counts, and what lies just before and in each column.
    near_columns = groups.columns["offset"][:, None] + random.integers(-110, 30, (len(groups.columns), 4))
    offsets = [*range(len(TOKEN), 130, 4), *range(file.header.stop, file.header.stop + 32, 4), *near_columns.flat]
    tracemalloc.start()
    try:
        for number, offset in enumerate(offsets):
            content = [b"\xff\xff\xff\x7f", b"\xff\xff\xff\xff", b"\0\0\0\0", b"\0\0\x40\0"][number % 4]
            try:
                read_all(changed(tmp_path, offset, content, source), 60_000 if number % 5 == 0 else 1 << 20)
            except InputError:
                refused += 1
        assert tracemalloc.get_traced_memory()[1] < 5_000_000
    finally:
        tracemalloc.stop()
    assert refused > len(offsets) / 3


@pytest.mark.parametrize("batch_bytes", [1000, 1 << 20])
@pytest.mark.parametrize(
    ("feature", "skipped", "content"),
    [("genotype", 9, b"\x0f"), ("fine", 9, b"\xff\xff"), ("word_0", 1, b"\xff" * 9), ("word_0", 1, b"\0")],
    ids=["4 bits", "16 bits", "row past the end", "row twice"],
)
def test_an_impossible_bin_or_row_is_refused(feature, skipped, content, batch_bytes, tmp_path):
    file, groups = read_all(TRAIN)
    (column,) = groups.columns[file.header.used[groups.columns["first_mapper"]] == file.header.names.index(feature)]
    with pytest.raises(InputError, match=f"the column of the feature '{feature}' has a bin or a row that does not"):
        read_all(changed(tmp_path, column["offset"] + skipped, content), batch_bytes)


def test_edges_out_of_order_repeated_categories_and_wrong_queries_are_refused(tmp_path):
    whole, (_, groups) = TRAIN.read_bytes(), read_all(TRAIN)
    cases = {
        "the bin edges of the feature": (whole.index(groups.bounds[:2].tobytes()), np.float64(np.nan)),
        "the categories of the feature": (whole.index(groups.codes[:3].tobytes()) + 4, groups.codes[2]),
        "its queries do not cover its rows": (whole.index(np.int32([701, 1001]).tobytes()), np.int32(1002)),
    }
    for message, (offset, number) in cases.items():
        with pytest.raises(InputError, match=message):
            read_all(changed(tmp_path, offset, number.tobytes()))


def test_a_feature_with_more_bins_than_a_store_holds_is_refused(binned, tmp_path):
    values = np.arange(1.0, 70_000)[:, None]
    dataset = lightgbm.Dataset(values, values[:, 0], params=QUIET | {"max_bin": 70_000, "min_data_in_bin": 1})
    with pytest.raises(InputError, match="'Column_0' has 70,000 bins, but the limit is 65,535"):
        binned(save(dataset, tmp_path / "train.bin"))


def test_names_in_another_encoding_and_repeated_ones_become_distinct_text(tmp_path):
    whole = TRAIN.read_bytes()
    (path := tmp_path / "names.bin").write_bytes(whole.replace(b"normal", b"gr\xf6\xdfen").replace(b"fine", b"flag"))
    assert list(read_all(path)[0].header.names[:6]) == ["größen", "flag", "with_nan", "genotype", "constant", "flag_5"]


def test_where_values_are_needed_the_file_is_refused_with_advice(binned, tmp_path):
    (packed := tmp_path / "train.bin.gz").write_bytes(gzip.compress(TRAIN.read_bytes()))
    booster = oocgbm.Booster(model_file=TRAIN.with_name("model.txt"))
    for refused in (
        lambda: binned(packed),
        lambda: binned([TRAIN, TRAIN.with_name("valid.bin")]),
        lambda: booster.predict(TRAIN),
    ):
        with pytest.raises(InputError, match="is a binary Dataset of LightGBM, which holds bins and no values"):
            refused()
    assert len(booster.predict(oocgbm.Dataset(TRAIN))) == 1501


def test_the_file_is_known_under_any_name(binned, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    shutil.copy(TRAIN, tmp_path / "train [1].csv")
    assert_same_store(binned("~/train [1].csv"), binned(TRAIN))
