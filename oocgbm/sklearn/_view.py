"""A Dataset as one fit sees it. The caller's Dataset and its store stay as they are."""

from oocgbm.datasets.dataset import Dataset
from oocgbm.datasets.subset import PassingSubset


class View(PassingSubset):
    """All of a Dataset's rows, which can be given other labels and weights."""

    def __init__(self, parent: Dataset, keeper: Dataset | None = None) -> None:
        super().__init__(parent, parent._rows_in_store, keeper)
