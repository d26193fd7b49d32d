"""The errors of the self-check, which a run recovers from by redoing its latest rounds."""

from oocgbm_kernels import DeviceError


class Mismatch(DeviceError):
    """A check has failed that sound hardware always passes, so the work is worth doing again.

    `finding` says what was wrong. If it names no tile, `feature` is a feature whose bins were in use.
    """

    def __init__(self, finding: str, feature: int | None = None) -> None:
        super().__init__(finding, feature)
        self.finding, self.feature = finding, feature

    def __str__(self) -> str:
        return self.finding


class DamagedCache(Mismatch):
    """Bins or row state have changed in memory, so no tree since they were last checked can be trusted."""


class UncheckedRounds(DamagedCache):
    """A worker was lost before the cached data on which the latest trees were grown could be checked."""
