"""The format as docs/formats.md gives it, read and edited without the product's code."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import xxhash
import zarr

from oocgbm_storage import Store, StoreError
from store_samples import Sample

FIRST_FORMAT = Path(__file__).with_name("format_1.zarr")


def edit_manifest(path, edit, *, seal=True):
    group = json.loads((path / "zarr.json").read_text())
    edit(group["attributes"]["oocgbm"])
    group["attributes"]["oocgbm"]["manifest_checksum"] = "0" * 16
    text = json.dumps(group, indent=1)
    if seal:
        text = text.replace("0" * 16, xxhash.xxh3_64_hexdigest(text.encode()), 1)
    (path / "zarr.json").write_bytes(text.encode())


def test_plain_zarr_and_arrow_read_everything(tmp_path):
    sample = Sample.random(300, [256, 300, 4] * 36)
    scores = np.arange(600.0).reshape(300, 2)
    with sample.writer(tmp_path, chunk_rows=128, chunk_features=50) as writer:
        sample.fill(writer)
        writer.write_column("init_score", 0, scores)
        writer.write_column("query_sizes", 0, [100, 200])
        writer.commit()

    root = zarr.open(tmp_path, mode="r")
    manifest = root.attrs["oocgbm"]
    [segment] = manifest["row_segments"]
    whole = root[segment["bins"][0][1]["path"]]
    assert (whole.chunks, whole.attrs["bits"], whole.attrs["feature_runs"][:4]) == ((36, 128), 8, [0, 1, 2, 1])
    np.testing.assert_array_equal(whole[:], sample.bins[::3, :256])
    for name, values in {"label": sample.labels, "init_score": scores, "query_sizes": np.array([100, 200])}.items():
        np.testing.assert_array_equal(root[segment["columns"][name]["path"]][:], values, strict=True)

    by_block, checksums = np.split(np.fromfile(tmp_path / whole.path / "checksums", "<u8"), [2])
    assert checksums[5 + 1] == xxhash.xxh3_64_intdigest(whole[8:16, 128:].tobytes())
    assert by_block[1] == xxhash.xxh3_64_intdigest(checksums[5:])
    assert segment["bins"][0][1]["index_checksum"] == xxhash.xxh3_64_hexdigest(by_block)
    features = pa.ipc.open_file(tmp_path / manifest["feature_segments"][0]["path"]).read_all().to_pylist()
    assert (features[2]["name"], features[2]["bits"], features[2]["omitted_bin"]) == ("f2", 2, -1)
    assert features[2]["edges"] == [0.5, 1.5, 2.5, np.inf]


def test_a_store_of_the_first_format_still_opens():
    """The files were written once and must never be written again."""
    store = Store.open(FIRST_FORMAT)
    rows = np.arange(130)
    assert store.verify() == []
    assert (store.format_version, store.rows, store.binning) == (1, 130, {"max_bin": 300})
    assert store.features.names == [*(f"a{index}" for index in range(33)), "wide", "colour", "code"]
    assert store.features.categories == {34: ["red", "blue"], 35: [7]}
    assert store.features.edges_of(33)[-2:].tolist() == [297.5, np.inf]
    assert store.features.num_bins.tolist() == [17] * 33 + [300, 3, 2]
    bins = np.hstack([store.read_feature_bins(block, range(36)) for block in range(2)])
    np.testing.assert_array_equal(bins, (7 * rows + np.arange(36)[:, None]) % store.features.num_bins[:, None])
    np.testing.assert_array_equal(store.read_column("label"), rows / 4)


def test_every_byte_of_the_manifest_is_checked(tmp_path):
    Sample.random(1, [2]).write(tmp_path)
    path = tmp_path / "zarr.json"
    original = path.read_bytes()
    with path.open("r+b", buffering=0) as file:
        for position, byte in enumerate(original):
            file.seek(0)
            file.write(original[:position] + bytes([byte ^ 1 << position % 8]))
            with pytest.raises(StoreError, match=r"zarr\.json is damaged"):
                Store.open(tmp_path)


@pytest.mark.parametrize("seal", [True, False])
def test_a_newer_format_is_a_clear_error(tmp_path, seal):
    Sample.random().write(tmp_path)
    edit_manifest(tmp_path, lambda manifest: manifest.update(format_version=3, row_segments=None), seal=seal)
    with pytest.raises(StoreError, match=r"zarr\.json .*has format version 3.* up to 2.*newer oocgbm") as error:
        Store.open(tmp_path)
    assert ("is damaged" in str(error.value)) == (not seal)


def test_unknown_keys_are_ignored(tmp_path):
    sample = Sample.random()
    sample.write(tmp_path)
    edit_manifest(tmp_path, lambda manifest: (manifest.update(note=1), manifest["row_segments"][0].update(note=2)))
    sample.assert_stored_in(Store.open(tmp_path))


@pytest.mark.parametrize(
    "edit",
    [
        lambda manifest: manifest.pop("binning"),
        lambda manifest: manifest.update(row_segments=[]),
        lambda manifest: manifest["row_segments"][0].update(rows=301),
        lambda manifest: manifest["row_segments"][0]["bins"][0][0].update(kind="other"),
        lambda manifest: manifest["row_segments"][0]["bins"][0][0]["layout"].update(bits=3),
        lambda manifest: manifest["feature_segments"][0].update(path="my-features.arrow"),
    ],
)
def test_a_manifest_that_makes_no_sense_is_refused(tmp_path, edit):
    Sample.random().write(tmp_path)
    edit_manifest(tmp_path, edit)
    with pytest.raises(StoreError, match=r"zarr\.json is damaged: it does not describe a store"):
        Store.open(tmp_path)
