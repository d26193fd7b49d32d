"""The files behind Datasets, whether or not those have been binned yet."""

from collections.abc import Iterable

from oocgbm.datasets.base import DatasetBase
from oocgbm.files.origins import NO_ORIGINS, Origins, origins_of_data, origins_of_store


def origins_of_datasets(datasets: Iterable[DatasetBase]) -> Origins:
    origins = NO_ORIGINS
    for data in datasets:
        if isinstance(data.data, DatasetBase):
            origins |= origins_of_datasets([data.data])
        elif data._store is not None:
            origins |= origins_of_store(data._store)
        else:
            origins |= origins_of_data(data.data) | origins_of_datasets(filter(None, [data.reference]))
    return origins
