"""A Dataset as one fit sees it. The caller's Dataset and its store stay as they are."""

from typing import Any

from oocgbm.dataset import Dataset
from oocgbm.datasets.subset import Subset


class View(Subset):
    """All of a Dataset's rows, which can be given other labels and weights.

    It keeps its tiles with `keeper`, by default the parent, where the next fit finds them.
    """

    def __init__(self, parent: Dataset, keeper: Dataset | None = None) -> None:
        super().__init__(parent, lambda: parent._rows_in_store())
        self._keeper = parent if keeper is None else keeper

    @property
    def _cache(self) -> Any:
        return self._keeper._cache

    @_cache.setter
    def _cache(self, cache: Any) -> None:
        if cache is not None:
            self._keeper._cache = cache
