"""What a checkpoint needs to know of a run's stores, including whether they hold what a store of format 1 held."""

from collections.abc import Sequence

from oocgbm.params import Params
from oocgbm.runtime.progress import task
from oocgbm_storage import Store
from oocgbm_storage.format_1_fingerprint import format_1_fingerprint


class RunStores:
    """A run's stores. Number 0 is the training data's, and the validation sets' follow."""

    def __init__(self, stores: Sequence[Store], params: Params) -> None:
        self._stores = stores
        self.generation, self.formats = stores[0].generation, [store.format_version for store in stores]
        # A store does not record the parameters that shaped its tiles, and a validation set may not have had them.
        self._tile_shapes = dict.fromkeys([(params.chunk_rows, params.chunk_features), (None, None)])
        self._old_fingerprints: dict[tuple[str, tuple[int | None, int | None]], str] = {}

    def converted_since(self, formats: Sequence[int] | None) -> list[int]:
        """Return the numbers of the stores that have format 2, but had format 1 by a checkpoint's `store_formats`."""
        pairs = zip(formats or [1] * len(self.formats), self.formats, strict=False)
        return [number for number, (then, now) in enumerate(pairs) if then == 1 < now]

    def had_fingerprint(self, number: int, fingerprint: str) -> bool:
        """Return whether the content of store `number` has this `fingerprint` when it is laid out in format 1."""
        store = self._stores[number]
        for shape in self._tile_shapes if store.row_segments == 1 else ():
            if (key := (store.fingerprint, shape)) not in self._old_fingerprints:
                size = 2 * store.rows * len(store.features)
                with task("Comparing the data with the checkpoint's", size, "bytes") as bar:
                    self._old_fingerprints[key] = format_1_fingerprint(store, *shape, bar.advance)
            if self._old_fingerprints[key] == fingerprint:
                return True
        return False
