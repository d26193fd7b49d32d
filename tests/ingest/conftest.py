import itertools

import pytest

from oocgbm.ingest import build_store
from oocgbm_storage import Store


@pytest.fixture
def binned(tmp_path):
    """Bins a source into a new store, with parameters as keywords."""
    numbers = itertools.count()

    def build(source, **params):
        path = tmp_path / f"store-{next(numbers)}.zarr"
        build_store(source, path, params)
        return Store.open(path)

    return build


@pytest.fixture
def written(tmp_path):
    """Writes a text file, and gives its path."""

    def write(name, text):
        (tmp_path / name).write_bytes(text.encode())
        return tmp_path / name

    return write
