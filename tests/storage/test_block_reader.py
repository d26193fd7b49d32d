"""Reading a store by chunks, in every layout."""

import dataclasses
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import xxhash

from chunk_samples import MixedSample
from oocgbm_storage import Store, StoreError
from oocgbm_storage.dense_layout import plan_dense
from oocgbm_storage.repeat import repeat_rows
from oocgbm_storage.transaction import Transaction
from store_samples import files_in, make_features, read_bins

FORMAT_1 = Path(__file__).with_name("format_1.zarr")
SAMPLE = MixedSample.random()


@pytest.fixture(autouse=True, params=["python", "compiled"])
def reader(request, monkeypatch):
    monkeypatch.setattr(
        "oocgbm_storage.block_chunks._CHUNKS_BEFORE_COMPILING", np.inf if request.param == "python" else 0
    )


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    """Gives even these small stores several sparse tiles, index pages and batches."""
    monkeypatch.setattr("oocgbm_storage.sparse_layout.TILE_BYTES", 2000)
    monkeypatch.setattr("oocgbm_storage.chunk_index._PAGE_CHUNKS", 16)
    monkeypatch.setattr("oocgbm_storage.recent._MOST_BYTES", 20_000)
    monkeypatch.setattr("oocgbm_storage.chunks._LONG_COLUMN_ROWS", 128)
    monkeypatch.setattr("oocgbm_storage.block_reader._READ_BYTES", 3000)
    monkeypatch.setattr("oocgbm_storage.sparse_reader._STEP_ENTRIES", 500)
    monkeypatch.setattr("oocgbm_storage.bin_reader._BATCH_BYTES", 2000)


def decode(store, block, feature, **options):
    """Takes a feature's bins out of its chunk with Python's integers, as `ChunkPlaces` describes."""
    chunk, first, stride, bits = (int(field[0]) for field in store.find_chunks(block, [feature]))
    out = np.empty(store.chunk_sizes(block)[chunk], np.uint8)
    assert store.read_chunks(block, [chunk], out, **options) == len(out)
    assert xxhash.xxh3_64_intdigest(out) == store.chunk_checksums(block)[chunk]
    rows = store.block_starts[block + 1] - store.block_starts[block]
    if stride:
        number = int.from_bytes(out.tobytes(), "little")
        return [(number >> first + row * stride) % 2**bits for row in range(rows)]
    listed = {entry >> bits: entry % 2**bits for entry in out.view("<u4").tolist()}
    return [listed.get(first << 16 | row, store.features.omitted_bin[feature]) for row in range(rows)]


@pytest.mark.parametrize(("rows", "chunk_features"), [(1003, None), (512, 5), (3, None), (257, 1)])
@pytest.mark.parametrize("most_listed", [0, 1000])
def test_every_feature_is_where_its_place_says(tmp_path, monkeypatch, rows, chunk_features, most_listed):
    monkeypatch.setattr("oocgbm_storage.store_bins._MOST_LISTED_PLACES", most_listed)
    sample = MixedSample.random(rows, 60, seed=rows)
    store, last = sample.write(tmp_path, chunk_features=chunk_features), (rows - 1) // 256
    for block in {0, last}:
        found = [decode(store, block, feature, direct=feature % 2) for feature in range(60)]
        np.testing.assert_array_equal(found, sample.bins[:, 256 * block :][:, :256])
    chosen = np.random.default_rng(0).integers(60, size=100)
    np.testing.assert_array_equal(read_bins(store, chosen), sample.bins[chosen], strict=True)
    assert store.read_feature_bins(0, []).shape == (0, min(rows, 256))
    assert store.verify() == []


def test_format_1_is_read_by_the_same_calls():
    store = Store.open(FORMAT_1)
    blocks = range(len(store.block_starts) - 1)
    for block in blocks:
        found = [decode(store, block, feature) for feature in range(len(store.features))]
        np.testing.assert_array_equal(found, store.read_feature_bins(block, range(len(store.features))))
    assert sum(store.chunk_sizes(block).sum() for block in blocks) == store.nbytes
    assert store.feature_bytes.sum() == pytest.approx(store.nbytes)


def test_any_chunks_come_back_to_back(tmp_path):
    store, random = SAMPLE.write(tmp_path, chunk_features=7), np.random.default_rng(0)
    sizes, checksums = store.chunk_sizes(1), store.chunk_checksums(1)
    for share in (0, 0.3, 0.8, 1):
        chunks = np.flatnonzero(random.random(len(sizes)) < share)
        out = np.empty(sizes[chunks].sum(), np.uint8)
        assert store.read_chunks(1, chunks, out, check=False) == len(out)
        parts = np.split(out, np.cumsum(sizes[chunks]))[:-1]
        assert list(map(xxhash.xxh3_64_intdigest, parts)) == checksums[chunks].tolist()


def test_entries(tmp_path):
    store, chosen = SAMPLE.write(tmp_path), np.random.default_rng(0).choice(SAMPLE.features.sparse_features, 90)
    entries, bins = store.read_entries(3, chosen), SAMPLE.bins[chosen, 768:]
    lines, rows = np.nonzero(bins != SAMPLE.features.omitted_bin[chosen, None])
    assert entries.offsets.tolist() == lines.searchsorted(range(91)).tolist()
    assert (entries.rows.tolist(), entries.bins.tolist()) == (rows.tolist(), bins[lines, rows].tolist())
    with pytest.raises(ValueError, match="is dense"):
        store.read_entries(0, range(120))


def test_sizes_count_no_padding(tmp_path):
    store, table = SAMPLE.write(tmp_path, chunk_features=7), SAMPLE.features
    dense = ~table.is_sparse
    dense_bytes = table.bits[dense].astype(int) * 96 + np.ceil(235 * (table.bits[dense] / 8))
    entries = np.count_nonzero(SAMPLE.bins[~dense] != table.omitted_bin[~dense, None])
    assert store.nbytes == dense_bytes.sum() + 4 * entries
    np.testing.assert_allclose(store.feature_bytes[dense], dense_bytes)
    assert store.feature_bytes[~dense].sum() == pytest.approx(4 * entries)
    counted = []
    assert store.verify(on_bytes=counted.append) == []
    assert sum(counted) == store.nbytes


def test_repeated_rows_are_blocks_of_the_same_kinds(tmp_path):
    store = repeat_rows(SAMPLE.write(tmp_path / "once"), tmp_path / "twice", 2)
    shutil.rmtree(tmp_path / "once")
    assert store.block_kinds.tolist() == [0, 0, 0, 1] * 2
    np.testing.assert_array_equal(read_bins(store), np.tile(SAMPLE.bins, 2))
    assert store.verify() == []


def supersede(store, sample, features):
    with Transaction(store.path, overwrite=True) as transaction:
        [segment] = store.manifest.row_segments
        plans = plan_dense(sample.features, segment.rows, segment.block_rows, features=np.array(features))
        bins = [[*segment.bins[0], *(sample.write_dense(transaction, plan) for plan in plans)]]
        changes = {"feature_segments": transaction.write_features(sample.features)}
        changes["row_segments"] = [dataclasses.replace(segment, bins=bins)]
        return transaction.commit(dataclasses.replace(store.manifest, **changes))


def test_a_later_array_supersedes_an_earlier_one(tmp_path):
    sample = MixedSample.random(300, 10, bin_counts=[3], densities=[1])
    store = sample.write(tmp_path)
    # Feature 5 gains bits, but keeps its old array.
    sample.features = make_features([3, 3, 300, 3, 3, 300, 3, 3, 3, 3])
    sample.bins[[2, 7]] = sample.bins[[2, 7], ::-1] * np.array([[100], [1]])
    store = supersede(store, sample, [2, 7])
    np.testing.assert_array_equal(read_bins(store), sample.bins)
    assert store.find_chunks(0, [2, 5]).bits.tolist() == [16, 2]
    assert store.feature_bytes.tolist() == [75, 75, 600, *[75] * 7]


def test_arrays_must_fit_the_feature_table(tmp_path):
    sample = MixedSample.random(300, 10, densities=[0.1])
    store = sample.write(tmp_path)
    sample.features = dataclasses.replace(sample.features, omitted_bin=np.r_[-1, sample.features.omitted_bin[1:]])
    store = supersede(store, sample, [0])
    with pytest.raises(StoreError, match="its bins do not fit its feature table"):
        store.read_feature_bins(0, [3])
    assert len(store.verify()) == 1


def test_bad_requests_are_refused(tmp_path):
    store = SAMPLE.write(tmp_path)
    for features in ([120], [-1]):
        with pytest.raises(IndexError, match="are not among 120"):
            store.find_chunks(0, features)
    with pytest.raises(IndexError, match="block 4 "):
        store.chunk_sizes(4)
    with pytest.raises(IndexError, match="chunks 0 to 1000"):
        store.read_chunks(0, [0, 1000], np.empty(1, np.uint8))
    with pytest.raises(ValueError, match="ascending"):
        store.read_chunks(0, [1, 0], np.empty(1, np.uint8))
    with pytest.raises(ValueError, match="must be contiguous uint8"):
        store.read_chunks(0, [0], np.empty(store.chunk_sizes(0)[0] + 1, np.uint8))


DAMAGE = {
    "flipped": lambda file: file.write_bytes(file.read_bytes()[:-1] + bytes([file.read_bytes()[-1] ^ 1])),
    "cut": lambda file: file.write_bytes(file.read_bytes()[:-1]),
    "missing": Path.unlink,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_every_damaged_file_is_named(tmp_path, damage):
    MixedSample.random(600, 14, bin_counts=[200], densities=[0.2, 1]).write(tmp_path, chunk_features=4)
    for file in (file for file in files_in(tmp_path) if file != tmp_path / "zarr.json"):
        content = file.read_bytes()
        DAMAGE[damage](file)
        assert [str(file) in str(problem) for problem in Store.open(tmp_path).verify()] == [True]
        is_only_for_zarr = file.name == "zarr.json" and file.parent.parent != tmp_path
        if not is_only_for_zarr:
            is_tile = file.name == "c.0" or file.parent.parent.name == "c"
            with pytest.raises(StoreError, match=re.escape(str(file)) + r".*\(reading features? 'f\d+'" * is_tile):
                read_bins(Store.open(tmp_path))
        file.write_bytes(content)


def test_damage_spoils_only_its_own_feature(tmp_path):
    sample = MixedSample.random(1024, 5, bin_counts=[256], densities=[1])
    store = sample.write(tmp_path, block_rows=1024)
    [tile] = tmp_path.glob("bins-*/c/0/0")
    tile.write_bytes(tile.read_bytes()[:3072] + bytes(1024) + tile.read_bytes()[4096:])
    np.testing.assert_array_equal(read_bins(store, [0, 2, 4]), sample.bins[::2])
    with pytest.raises(StoreError, match=r"a checksum does not match \(reading feature 'f3'\)"):
        read_bins(store)
    assert store.describe_chunk(0, 3) == f"feature 'f3' in {tile}"


# Features 0 and 2 are sparse, with 3 bins. Feature 1 is dense. Each case replaces the bundle's (feature, row, bin)s.
@pytest.mark.parametrize(
    ("triples", "fault"),
    [
        ([(2, 5, 1), (2, 4, 1)], r"out of order \(reading feature 'f2'\)"),
        ([(0, 5, 1), (0, 5, 2)], r"out of order \(reading feature 'f0'\)"),
        ([(2, 1, 1), (0, 5, 1)], "out of order"),
        ([(0, 99, 1), (2, 100, 1)], r"beyond the 100 rows of its block \(reading feature 'f2'\)"),
        ([(1, 0, 1)], r"feature is not in its bundle \(reading features 'f0', 'f2'\)"),
        ([(3, 0, 1)], "feature is not in its bundle"),
        ([(0, 0, 1), (2, 0, 1), (2, 1, 3)], r"beyond its feature's bins \(reading feature 'f2'\)"),
        ([(0, 0, 1), (0, 1, 0)], r"omitted bin \(reading feature 'f0'\)"),
    ],
)
def test_impossible_entries_with_a_right_checksum_are_damage(tmp_path, triples, fault):
    def spoil(entries, bits):
        entries[:] = [(feature << 16 | row) << bits | bin_ for feature, row, bin_ in triples]

    layout = {"omitted_bin": np.array([0, -1, 0], np.int32), "density": np.array([0.01, 1, 0.01], np.float32)}
    sample = MixedSample(dataclasses.replace(make_features([3, 3, 3]), **layout), np.zeros((3, 100), np.uint16))
    store = sample.write(tmp_path, spoil=spoil)
    for _ in range(2):
        with pytest.raises(StoreError, match=rf"tile-0-0.c\.0 is damaged: .*{fault}"):
            store.read_chunks(0, [1], np.empty(4 * len(triples), np.uint8), check=False)
    assert [bool(re.search(fault, str(problem))) for problem in store.verify()] == [True]


def test_a_remote_store_joins_neighbours_and_bridges_only_small_gaps(tmp_path, bucket, remote, monkeypatch):
    sample = MixedSample.random(2048, 40, bin_counts=[256], densities=[1])
    sample.write(tmp_path / "dense", block_rows=2048)
    bucket.put_folder("dense", tmp_path / "dense")
    store = Store.open(remote("dense"))
    store.chunk_checksums(0)
    for chunks, requests, read in [(range(40), 1, 40), ([3, 4, 5, 30], 2, 4), ([*range(9), 10, 30], 2, 12)]:
        bucket.proxy.reset()
        out = np.empty((len(chunks), 2048), np.uint8)
        assert store.read_chunks(0, chunks, out.reshape(-1)) == 2048 * read
        assert len(bucket.proxy.requests) == requests
        np.testing.assert_array_equal(out, sample.bins[chunks])
    monkeypatch.setattr("oocgbm_storage.remote.reading.REQUEST_BYTES", 5000)
    np.testing.assert_array_equal(read_bins(store, [*range(9), 10]), sample.bins[[*range(9), 10]])


def test_sparse_features_at_a_url(tmp_path, bucket, remote):
    sample = MixedSample.random(300, 12, bin_counts=[200], densities=[0.2, 0.2, 1])
    sample.write(tmp_path, chunk_features=3)
    bucket.put_folder("mixed", tmp_path)
    store = Store.open(remote("mixed"))
    np.testing.assert_array_equal(read_bins(store), sample.bins)
    assert store.verify() == []
