"""The fingerprints in `RELEASED` are those of the stores that commit df9c947 made of these tables."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import oocgbm
from oocgbm_storage import Store, format_1_fingerprint

RELEASED = {
    "narrow": "f5f84781114baaee",
    "tiles": "a695206221555d74",
    "sparse": "acfa8398b9eafdfa",
    "tall": "9c061f45d5ec973d",
    "frame": "c2e4de3fe8567399",
    "reference": "759fd5cebcbd08b8",
}


def mixed(rows, copies):
    """Features of 1, 2, 4, 8 and 16 bits in turn. `RandomState` draws the same numbers in every version of NumPy."""
    generator = np.random.RandomState(0)
    table = generator.randint(np.tile([2, 4, 9, 100, 300], copies), size=(rows, 5 * copies)).astype(np.float32)
    table[::7, 2] = np.nan
    return table, generator.randint(2, size=rows)


def build(case, path):
    params = {"verbosity": -1, "max_bin": 400}
    if case == "narrow":
        data = mixed(300, 1)
    elif case == "tiles":
        data, params = mixed(1500, 37), params | {"chunk_rows": 200, "chunk_features": 50}
    elif case == "sparse":
        table, labels = mixed(140_000, 7)
        table[:, 3:] *= np.random.RandomState(1).rand(len(table), 32) < 0.02
        data, params = (sparse.csr_matrix(table), labels), params | {"chunk_rows": 100_000}
    elif case == "tall":
        data = mixed(600_000, 4)
    else:
        table, labels = mixed(900, 2)
        data = pd.DataFrame(table).add_prefix("größe ").assign(y=labels, w=table[:, 3] + 1, q=np.arange(900) // 30)
        data = data.assign(id=np.arange(900), colour=np.array(["red", "green", "blue"])[labels + (table[:, 0] > 0)])
        params |= {"label": "name:y", "weight": "name:w", "group": "name:q", "id_column": "name:id"}
        params |= {"categorical_feature": "name:größe 1"}
        if case == "reference":
            oocgbm.build_store(data, path.with_name("training"), params)
            data, params = data[300:], params | {"reference": path.with_name("training")}
    oocgbm.build_store(data, path, params)
    return Store.open(path), params


@pytest.mark.parametrize("case", RELEASED)
def test_a_store_gives_the_fingerprint_that_its_table_had_in_format_1(case, tmp_path, monkeypatch):
    (store, params), done = build(case, tmp_path / "store"), []
    assert store.format_version == 2
    assert store.features.is_sparse.any() == (case == "sparse")
    if case == "tiles":
        monkeypatch.setattr(format_1_fingerprint, "_STEP_SIZE", 20_000)
    shape = params.get("chunk_rows"), params.get("chunk_features")
    assert format_1_fingerprint.format_1_fingerprint(store, *shape, done.append) == RELEASED[case]
    assert sum(done) == 2 * store.rows * len(store.features)
