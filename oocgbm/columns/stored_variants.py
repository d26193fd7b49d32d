"""Refuses a store whose variants have the names of the training data's, but other alleles or the other strand."""

from collections.abc import Sequence

import numpy as np
import pyarrow.compute as pc

from oocgbm.errors import InputError
from oocgbm.model.column_record import ColumnRecord
from oocgbm.model.variant_record import UNKNOWN_ALLELES, VariantRecord
from oocgbm.params import Params
from oocgbm.readers.genotypes.strands import AmbiguousVariants
from oocgbm.readers.genotypes.variants import as_strings
from oocgbm.runtime.user_text import quote
from oocgbm_storage import Store


def check_stored_variants(
    trained: VariantRecord | None,
    names: Sequence[str],
    features: np.ndarray,
    store: Store,
    columns: np.ndarray,
    params: Params,
) -> None:
    """Compares the training data's `features` with the store's features `columns`. `names` are all of the former's."""
    if trained is None or (stored := ColumnRecord.of_store(store).variants) is None:
        return
    old, new = trained.places_of(features), stored.places_of(columns)
    in_both = (old >= 0) & (new >= 0)
    features, old, new, origin = features[in_both], old[in_both], new[in_both], f"store {store.path}"
    had, has = as_strings(trained.other_alleles.take(old)), as_strings(stored.other_alleles.take(new))
    unknown = as_strings(list(UNKNOWN_ALLELES))
    may_agree = pc.or_(pc.equal(had, has), pc.or_(pc.is_in(had, unknown), pc.is_in(has, unknown)))
    for index in np.flatnonzero(~np.asarray(may_agree))[:1]:
        raise InputError(
            f"{origin}: {quote(names[features[index]])} is another variant than in the training data, since its other "
            f"allele is {quote(has[index].as_py())}, and not {quote(had[index].as_py())}"
        )
    if params.check_strands:
        variants = AmbiguousVariants(trained, names, features)
        variants.check(origin, stored.frequencies(new[variants.chosen]), stored.samples)
