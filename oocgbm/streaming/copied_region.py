"""One of several equal runs of groups in `CopiedBins`, each with features of its own. A feature may be in several."""

import contextlib
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from oocgbm.streaming.bins import BinPage, PageRequest, Pages
from oocgbm.streaming.copied_bins import CopiedBins
from oocgbm.streaming.places import GROUP_BITS, Places


class CopiedRegion:
    """The `Bins` of region `number` of `whole`. Its `places` count groups from the region's first."""

    def __init__(self, whole: CopiedBins, places: Places, number: int) -> None:
        self._whole, self.places, self.page_groups = whole, places, whole.page_groups
        self._first_group = number * len(places.group_widths)
        self.first_bit = GROUP_BITS * self._first_group

    @contextlib.contextmanager
    def pages(self, requests: Sequence[PageRequest]) -> Iterator[Iterator[BinPage]]:
        with self._whole.pages(list(map(self._in_whole, requests))) as pages:
            yield (page.renumbered(request.groups) for request, page in zip(requests, pages, strict=True))

    def resident_page(self, request: PageRequest) -> BinPage | None:
        page = self._whole.resident_page(self._in_whole(request))
        return page and page.renumbered(request.groups)

    def narrowed(self, features: np.ndarray) -> Pages:
        return self if (self.places.first_bits_of(features) >= 0).all() else self._whole.narrowed(features)

    def first_bits_of(self, features: np.ndarray) -> np.ndarray:
        """Return the bit of the whole copy at which each of these features of the region starts."""
        return self.places.first_bits_of(features) + self.first_bit

    def _in_whole(self, request: PageRequest) -> PageRequest:
        is_own = request.places is None or request.places is self.places
        return request._replace(groups=request.groups + np.int32(self._first_group), places=None) if is_own else request


def joined_places(regions: Sequence[CopiedRegion], used: Collection[int]) -> Places:
    """Return the places of the whole copy, with each feature of the `used` regions where it first occurs."""
    own = [regions[number] for number in used]
    features, firsts = np.unique(np.concatenate([region.places.features for region in own]), return_index=True)
    first_bits = np.concatenate([region.places.first_bits + region.first_bit for region in own])[firsts]
    sparse = np.unique(np.concatenate([region.places.sparse for region in own]))
    return Places(features, first_bits, np.tile(own[0].places.group_widths, len(regions)), sparse)
