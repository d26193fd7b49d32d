"""Recovers a run from faults. Whatever went wrong, the trainer is rebuilt from the rounds known to be sound."""

import contextlib
import gc
from collections.abc import Callable
from typing import TypeVar

from oocgbm.errors import ParameterError
from oocgbm.runs.session import Session
from oocgbm.runtime.faults import DamagedCache, Mismatch, UncheckedRounds
from oocgbm.runtime.progress import log
from oocgbm_kernels import DeviceError, DeviceMemoryError

Result = TypeVar("Result")

_MOST_PLANS_FOR_A_ROUND = 6
# These faults may recur on sound hardware. A worker that is lost again and again is most likely killed for memory.
_SHORTAGES = (DeviceMemoryError, UncheckedRounds)


class Recovery:
    """Repeats a session's work after a failed self-check, a shortage of device memory or a lost worker."""

    def __init__(self, session: Session, keeps_rounds: bool = False) -> None:
        """`keeps_rounds` says that the caller keeps the rounds after a fatal error, so they are self-checked first."""
        self._session, self._trainer, self._keeps_rounds = session, session.trainer, keeps_rounds
        self.healed: list[str] = []
        """A description of each fault that the run has recovered from."""
        self._mismatch_round = self._damage_round = -1
        self._shortage = (-1, 0)
        """The latest round that failed for lack of memory or for a lost worker, and how many times it has failed."""

    def run(self, attempt: Callable[[], Result]) -> Result:
        """Return `attempt()`, retried after faults until one persists. `attempt` must restart a stopped trainer."""
        is_short_of_memory = False
        while True:
            try:
                with self._trainer.activate():
                    if is_short_of_memory:
                        self._plan_smaller()
                    return self._verifying_on_error(attempt)
            except (Mismatch, DeviceMemoryError) as error:
                # Copy the error, since its traceback keeps the engine's buffers alive.
                fault = type(error)(*error.args)
            except BaseException as error:
                self._salvage(error)
                raise
            is_short_of_memory = isinstance(fault, DeviceMemoryError)
            self._heal(fault)

    def _verifying_on_error(self, attempt: Callable[[], Result]) -> Result:
        """Call `attempt`. If it raises `ValueError`, first run the self-check, as damaged memory can be the cause."""
        try:
            return attempt()
        except ValueError:
            if self._trainer.is_started:
                with self._session.scope.shielded():
                    self._trainer.verify()
            raise

    def _heal(self, fault: DeviceError) -> None:
        """Drop the rounds not confirmed by a self-check, stop the trainer and checkpoint. Raise if `fault` persists."""
        session, failed_round = self._session, self._session.position.rounds + 1
        if not isinstance(fault, DamagedCache):
            try:
                self._verify()
            except DamagedCache as damage:
                fault = type(damage)(*damage.args)
            except DeviceError:
                pass  # The unverified rounds are dropped, and the next attempt meets whatever is wrong.
        session.drop_unverified()
        # Verify the next round at once, so that a run advances even if its workers die within each interval.
        session.is_check_due = isinstance(fault, UncheckedRounds)
        self._stop_trainer()
        gc.collect()
        session.save_verified()
        finding = self._describe(fault, failed_round)
        if self._is_persistent(fault, failed_round):
            advice = (
                "free some of its memory, or set a lower gpu_memory or host_memory"
                if isinstance(fault, _SHORTAGES)
                else "the work was done again and failed again, so suspect the hardware; `oocgbm doctor` tests it"
            )
            saved = "" if self._keeps_rounds else f". {self._describe_saved()}"
            raise DeviceError(f"{finding}; {advice}{saved}")
        smaller = " with a smaller plan" if isinstance(fault, DeviceMemoryError) else ""
        log.warning("%s; going on from round %d%s", finding, session.position.rounds + 1, smaller)
        self.healed.append(finding)

    def _verify(self) -> None:
        session = self._session
        with session.scope.shielded(), self._trainer.activate():
            self._trainer.verify()
        session.verified = session.position

    def _is_persistent(self, fault: DeviceError, failed_round: int) -> bool:
        """Count this fault, and return whether its kind has recurred too often without the run getting further."""
        if isinstance(fault, _SHORTAGES):
            self._shortage = (failed_round, self._shortage[1] + 1 if failed_round <= self._shortage[0] else 1)
            return self._shortage[1] > _MOST_PLANS_FOR_A_ROUND
        if isinstance(fault, DamagedCache):
            previous, self._damage_round = self._damage_round, self._session.verified.rounds
            return previous == self._damage_round
        previous, self._mismatch_round = self._mismatch_round, failed_round
        return failed_round <= previous

    def _plan_smaller(self) -> None:
        try:
            self._trainer.plan(self._session.sizes, is_short_of_memory=True)
        except ParameterError as refusal:
            raise DeviceError(f"too little of the memory of {self._trainer.name} is left: {refusal}") from None

    def _describe(self, fault: DeviceError, failed_round: int) -> str:
        if not isinstance(fault, Mismatch) or isinstance(fault, UncheckedRounds):
            return str(fault)
        finding = f"the self-check failed on {self._trainer.name} by round {failed_round}: {fault}"
        if fault.feature is None:
            return finding
        store = self._session.spec.data.store
        return f"{finding}, at feature {store.features.names[fault.feature]!r} of {store.path}"

    def _describe_saved(self) -> str:
        checkpoints = self._session.checkpoints
        if checkpoints is None:
            return "With checkpoint_dir, such a run could be resumed"
        return (
            f"The checkpoint in {checkpoints.folder} has {checkpoints.rounds} rounds, and the same command resumes it"
        )

    def _salvage(self, error: BaseException) -> None:
        """After a fatal `error`, try to checkpoint the rounds that pass the self-check, and stop the trainer."""
        if self._session.checkpoints or (self._keeps_rounds and self._session.has_unverified_rounds):
            with contextlib.suppress(Exception):
                self._verify()
        if self._session.checkpoints:
            with contextlib.suppress(Exception):
                self._session.save_verified()
            if self._session.checkpoints.rounds:
                error.add_note(self._describe_saved())
        self._stop_trainer()

    def _stop_trainer(self) -> None:
        with contextlib.suppress(DeviceError), self._trainer.activate():  # a lost GPU has nothing left to free
            self._trainer.stop()
