"""The errors of the self-check, which a run recovers from by redoing its latest rounds."""

from oocgbm_kernels import DeviceError


class Mismatch(DeviceError):
    """A check has failed that sound hardware always passes. The work is worth doing again."""

    def __init__(self, finding: str, feature: int | None = None) -> None:
        """`feature` is one whose bins were in use, where `finding` names no tile itself."""
        super().__init__(finding, feature)
        self.finding, self.feature = finding, feature

    def __str__(self) -> str:
        return self.finding


class DamagedCache(Mismatch):
    """Bins or row state have changed in memory, so no tree since they were last checked can be trusted."""


class UncheckedRounds(DamagedCache):
    """What the latest trees were grown on is gone with a worker, and can no longer be checked."""
