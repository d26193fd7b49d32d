"""The bins that a worker keeps from one run to the next, so that tuning on one store starts warm."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

from oocgbm.dask_cluster.kept_memory import keep, take_kept
from oocgbm.streaming.plan import Tier
from oocgbm.streaming.tile_cache import TileCache
from oocgbm_kernels import Device
from oocgbm_storage import Store


@dataclasses.dataclass
class WarmBins:
    """A worker's caches of bins, and the speeds by which it was given its share of them."""

    caches: list[TileCache] = dataclasses.field(default_factory=list)
    rates: tuple[float, float] | None = None
    """The kernel's and PCIe's rates. Measuring them again would move the shares, and so the bins."""

    @classmethod
    def claim(cls, dask_worker: Any, fingerprints: Sequence[str]) -> Self:
        """Take over what earlier runs left of the stores with these `fingerprints`, and free the rest."""
        found, rates = dict[str, TileCache](), None
        for earlier in take_kept(dask_worker):
            useful = {own.store.fingerprint: own for own in earlier.caches if own.store.fingerprint in fingerprints}
            found, rates = found | useful, earlier.rates if useful else rates
        for cache in found.values():
            cache.in_use = True
        return cls(list(found.values()), rates)

    def held_bytes(self) -> tuple[int, int]:
        """Return the bytes of RAM, and of a GPU's own memory, that the bins take."""
        apart = [own for own in self.caches if not (own.device.is_host or own.device.is_integrated)]
        on_gpu = sum(own.held_bytes(Tier.DEVICE) for own in apart)
        return sum(own.held_bytes(Tier.DEVICE) + own.held_bytes(Tier.HOST) for own in self.caches) - on_gpu, on_gpu

    def serve(self, stores: Sequence[Store], device: Device) -> None:
        """Make `caches` one cache for each of `stores` on `device`, with any bins that are there already."""
        earlier = {cache.store.fingerprint: cache for cache in self.caches if cache.device is device}
        self.rates = self.rates if earlier else None
        self.caches = []
        for store in stores:
            cache = earlier.pop(store.fingerprint) if store.fingerprint in earlier else TileCache(store, device)
            cache.read_from(store)
            cache.in_use = True
            self.caches.append(cache)

    def leave(self, dask_worker: Any, seconds: float) -> None:
        """Leave the bins to a run that starts within `seconds`."""
        for cache in self.caches:
            cache.in_use = False
        keep(dask_worker, self, seconds)
