"""A validation store in the bins of training data that has gained bins since, where that changes no row's meaning."""

import weakref

from oocgbm.binning.edges.bin_numbers import exact_numbers
from oocgbm.errors import InputError
from oocgbm.files.origins import origins_of_store, stand_in
from oocgbm.params import Params
from oocgbm.params.recorded import recorded_binning, recorded_lists
from oocgbm.runtime.progress import task
from oocgbm.runtime.resources import scratch_folder
from oocgbm.runtime.user_text import quote
from oocgbm_storage import Store
from oocgbm_storage.renumbering import NoSuchBin, write_renumbered
from oocgbm_storage.scratch_stores import lease_scratch_store


def with_bins_of(reference: Store, store: Store, params: Params) -> Store | None:
    """A temporary copy of `store`, or None if it needs none, or if appended rows are not what set the two apart."""
    own, wanted = store.features, reference.features
    if max(store.row_segments, reference.row_segments) == 1 or own.same_bins(wanted) or own.names != wanted.names:
        return None
    if recorded_binning(store) != recorded_binning(reference) or recorded_lists(store) != recorded_lists(reference):
        return None
    if own.segment_starts.tolist() != wanted.segment_starts.tolist() or (numbers := exact_numbers(own, wanted)) is None:
        return None
    lease = lease_scratch_store(scratch_folder(params))
    stand_in(lease, origins_of_store(store))
    try:
        with task("Renumbering bins", store.rows * int(wanted.group_widths.sum()), "bytes") as bar:
            copy = write_renumbered(store, wanted, numbers, lease.path, bar.advance)
    except NoSuchBin as error:
        lease.end()
        raise InputError(
            f"{reference.path} has gained bins for {quote(own.names[error.args[0]])} since the store {store.path} was "
            f"binned, and some of its rows may belong in them: bin it again with reference={reference.path}"
        ) from None
    weakref.finalize(copy, lambda: lease.end())  # The lease lasts as long as the copy is in use.
    return copy
