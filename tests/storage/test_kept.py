import pyarrow as pa
import pytest

from oocgbm_storage import StoreError
from store_samples import Sample

ROWS = 300
TEXTS = pa.array([None if row % 7 == 0 else "é" * (row % 40) for row in range(ROWS)])


@pytest.fixture
def keep(tmp_path, monkeypatch):
    """A store that keeps `TEXTS`, handed in so many at a time, in several files."""
    monkeypatch.setattr("oocgbm_storage.kept._MOST_FILE_BYTES", 2000)
    monkeypatch.setattr("oocgbm_storage.kept._MOST_FILE_ROWS", 50)

    def write(step):
        sample = Sample.random(ROWS, [4])
        with sample.writer(tmp_path / str(step)) as writer:
            sample.fill(writer)
            for start in range(0, ROWS, step):
                writer.write_kept("note", TEXTS[start : start + step])
            return writer.commit()

    return write


def test_any_range_is_read_back(keep):
    store = keep(ROWS)
    assert len(list(store.path.glob("kept-*"))) > 6
    for start, stop in [(0, ROWS), (0, 0), (45, 46), (49, 201), (ROWS, ROWS)]:
        assert store.read_kept("note", start, stop).combine_chunks().equals(TEXTS[start:stop])
    with pytest.raises(IndexError):
        store.read_kept("note", 0, ROWS + 1)
    with pytest.raises(StoreError, match="no kept column 'id'; it has note"):
        store.read_kept("id")


def test_the_files_do_not_depend_on_how_the_values_came(keep):
    assert len({keep(step).fingerprint for step in (1, 33, ROWS)}) == 1


def test_damage_is_found(keep):
    store = keep(ROWS)
    file = next(store.path.glob("kept-*"))
    file.write_bytes(file.read_bytes().replace("é".encode(), b"ab", 1))
    with pytest.raises(StoreError, match=f"{file.name} is damaged"):
        store.read_kept("note")
    assert len(store.verify()) == 1
