"""Remembers where each append's rows begin, even in merged segments, and finds new rows among the earlier ones."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from oocgbm_storage.renumbering import BinNumbers
from oocgbm_storage.store import Store, overlaps

_COMPARED_ROWS, _COMPARED_FEATURES = 1 << 12, 1 << 12
_STEP_ROWS, _STEP_FEATURES = 1 << 16, 32


def input_starts(store: Store) -> list[int]:
    """Return the first row of each input: 0 for the rows that were binned first, and one for each append of rows."""
    starts = itertools.accumulate((segment.rows for segment in store.manifest.row_segments[:-1]), initial=0)
    return sorted({*starts, *store.origin.get("merged_starts", ())})


def origin_after_merging(store: Store) -> dict[str, Any]:
    """Return the `origin` for a store with the same rows as `store`, but in fewer row segments."""
    additions = {"merged_starts": input_starts(store)[1:], "unrecorded_rows": _unrecorded_rows(store)}
    return store.origin | {key: value for key, value in additions.items() if value}


def files_after_appending(store: Store, staged: Store) -> dict[str, Any]:
    """Return the entry `files` of the `origin` of `store`, once the rows of the temporary store `staged` follow."""
    files = [file | {"first_row": store.rows} for file in staged.origin.get("files", ())]
    return {"files": store.origin.get("files", []) + files}


def repeats_unrecorded_input(store: Store, staged: Store) -> bool:
    """Return whether the new rows, binned in `staged`, exactly repeat an input of `store`. Only inputs from old
    releases are compared, since those did not record their files."""
    spans = itertools.pairwise([*input_starts(store), store.rows])
    starts = [start for start, stop in spans if stop - start == staged.rows and stop <= _unrecorded_rows(store)]
    if not starts or not staged.features.same_bins(store.features):
        return False

    def comparisons(start: int) -> Iterator[bool]:
        for low in range(0, staged.rows, _STEP_ROWS):
            new = range(low, min(low + _STEP_ROWS, staged.rows))
            for name in set(store.columns) & set(staged.columns) - {"query_sizes"}:
                old_values = store.read_column(name, start + new.start, start + new.stop)
                yield np.array_equal(old_values, staged.read_column(name, new.start, new.stop), equal_nan=True)
            for name in set(store.kept_names) & set(staged.kept_names):
                old_values = store.read_kept(name, start + new.start, start + new.stop)
                yield old_values.equals(staged.read_kept(name, new.start, new.stop))
            pairs = _bins_side_by_side(store, start, staged, new, np.arange(len(store.features)))
            yield from (np.array_equal(old_bins, new_bins) for _, old_bins, new_bins in pairs)

    return any(all(comparisons(start)) for start in starts)


def begins_like_earlier_version(store: Store, staged: Store, numbers: BinNumbers) -> bool:
    """Return whether the first file of the new rows, binned in `staged`, has the path of an earlier input of `store`,
    and begins with the same labels and bins. Up to 4,096 rows of the 4,096 most varied features are compared.

    `numbers[feature]` maps the store's bin numbers to those of `staged`.
    """
    table, starts, files = staged.features, input_starts(store), store.origin.get("files", ())
    paths = [file["path"] for file in staged.origin["files"][:1]]
    if (latest := next((file for file in reversed(files) if file["path"] in paths), None)) is None:
        return False
    stops = dict(itertools.pairwise([*starts, store.rows]))
    features = np.sort(np.argsort(-table.split_support, kind="stable")[:_COMPARED_FEATURES])

    def comparisons(start: int) -> Iterator[bool]:
        rows = min(_COMPARED_ROWS, stops[start] - start, staged.rows)
        if "label" in store.columns:
            yield (store.read_column("label", start, start + rows) == staged.read_column("label", 0, rows)).all()
        for some, old, new in _bins_side_by_side(store, start, staged, range(rows), features):
            for feature, old_bins, new_bins in zip(some.tolist(), old, new, strict=True):
                is_same = (numbers[feature][old_bins] if feature in numbers else old_bins) == new_bins
                # When a rare value gains a bin, its old rows keep their bin, so a majority of rows suffices.
                has_gained = table.num_bins[feature] > store.features.num_bins[feature]
                yield is_same.mean() > 0.5 if has_gained else is_same.all()

    # A file without `first_row` belongs to one of the inputs that no other file claims.
    unclaimed = stops.keys() - {file.get("first_row") for file in files}
    return any(all(comparisons(start)) for start in ([latest["first_row"]] if "first_row" in latest else unclaimed))


def _unrecorded_rows(store: Store) -> int:
    """Return how many of the store's first rows came from releases that did not record their input."""
    segments = itertools.takewhile(lambda segment: segment.input_rows is None, store.manifest.row_segments)
    return int(store.origin.get("unrecorded_rows") or sum(segment.rows for segment in segments))


def _bins_side_by_side(
    store: Store, start: int, staged: Store, rows: range, features: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yield a few of `features` at a time, their bins in `store` `start` rows after `rows`, and those in `staged`."""

    def read(source: Store, first_row: int, some: np.ndarray) -> np.ndarray:
        shares = overlaps(source.block_starts.tolist(), first_row, first_row + len(rows))
        parts = ((source.read_feature_bins(block, some), row, span.stop - span.start) for block, row, span in shares)
        return np.hstack([bins[:, row : row + count] for bins, row, count in parts])

    for some in np.array_split(features, -(-len(features) // _STEP_FEATURES)):
        yield some, read(store, start + rows.start, some), read(staged, rows.start, some)
