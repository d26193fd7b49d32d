"""The errors of the self-check, which a run recovers from by redoing its latest rounds."""

from oocgbm_kernels import DeviceError


class Mismatch(DeviceError):
    """The self-check has failed. Sound hardware always passes it, so the work is worth doing again.

    `finding` says what was wrong. `feature`, if given, is a feature whose bins were in use, to help find the bad tile.
    """

    def __init__(self, finding: str, feature: int | None = None) -> None:
        super().__init__(finding, feature)
        self.finding, self.feature = finding, feature

    def __str__(self) -> str:
        return self.finding


class DamagedCache(Mismatch):
    """Bins or row state have changed in memory, so no tree since they were last checked can be trusted."""


class UncheckedRounds(DamagedCache):
    """A worker was lost before the self-check had verified the bins and row state behind the latest trees."""
