"""Appends that renumber bins, from files and into a store at a URL."""

import numpy as np

import oocgbm
from oocgbm.binning.rows.input_rows import InputRows
from oocgbm.files.locations import open_store
from oocgbm.params import Params
from piece_samples import PARAMS, sample_frame


def test_new_bins_known_files_and_skipped_rows_are_as_on_disk(bucket, tmp_path):
    table, reaching = tmp_path / "table", {"storage_options": bucket.options}
    table.mkdir()
    places = {table: tmp_path / "store", bucket.url("table"): bucket.url("store")}
    for name, frame, params in [
        ("first", sample_frame(300), PARAMS | {"missing_label": "skip"}),
        ("second", sample_frame(100).assign(x1=-2, town="new town"), {"append": True}),
    ]:
        frame.loc[[0, 9], PARAMS["label"]] = np.nan
        frame.to_csv(table / f"{name}.csv", index=False)
        bucket.put_folder("table", table)
        for source, store in places.items():
            oocgbm.build_store(source, store, params | reaching)
    local, remote = (open_store(store, Params.parse(reaching)) for store in places.values())
    assert (remote.rows, remote.features.num_bins[1], remote.verify()) == (396, 3, [])
    assert np.flatnonzero(~InputRows.of(remote).staying.mask(0, 400)).tolist() == [0, 9, 300, 309]
    assert remote.fingerprint == local.fingerprint
