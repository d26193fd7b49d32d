"""Tables of which binning skips some rows."""

import json

import numpy as np

import oocgbm
from oocgbm_storage.manifest import _parse

ROWS = 300
BAD, UNLABELLED = [0, 130, 131], [7, 299]
STAYING = np.setdiff1d(np.arange(ROWS), BAD + UNLABELLED)
SKIPPING = {"label": "y", "id_column": "id", "bad_rows": "skip", "missing_label": "skip", "chunk_rows": 128}
QUIET = {"verbosity": -1, "min_data_in_leaf": 1}


def table(rows=range(ROWS), bad=BAD, unlabelled=UNLABELLED):
    """A row's label is its number."""
    lines = [f"r{row},{'' if row in unlabelled else row},{row % 17},{row % 5}{',9' * (row in bad)}" for row in rows]
    return "\n".join(["id,y,a,b", *lines, ""])


def binned(folder, name, text, settings=SKIPPING):
    (folder / f"{name}.csv").write_text(text)
    oocgbm.build_store(folder / f"{name}.csv", folder / name, settings | QUIET)
    return folder / name


def forget_skips(path):
    """Leaves the manifest as one that was written without the record."""
    fields = json.loads((path / "zarr.json").read_text())["attributes"]["oocgbm"]
    for segment in fields["row_segments"]:
        del segment["input_rows"], segment["skipped"]
    (path / "zarr.json").write_bytes(_parse(fields).encode())
    return path


def more_columns(rows=range(ROWS), bad=()):
    return "\n".join(["c,d", *(f"{row % 3},{row}{',9' * (row in bad)}" for row in rows), ""])


def bins_of(store, feature):
    return np.concatenate(
        [store.read_feature_bins(block, [feature])[0] for block in range(len(store.block_starts) - 1)]
    )
