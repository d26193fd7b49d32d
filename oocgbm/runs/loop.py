"""The boosting loop, which runs a session's rounds until all its trials have ended."""

import time
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from oocgbm.errors import InputError
from oocgbm.files.locations import locate
from oocgbm.files.origins import Origins
from oocgbm.files.output import write_report
from oocgbm.params import Params
from oocgbm.runs.audience import Audience, Outcome
from oocgbm.runs.recovery import Recovery
from oocgbm.runs.session import Session
from oocgbm.runtime import progress
from oocgbm.runtime.stopping import TIME_LIMIT, Stop
from oocgbm.streaming.traffic import PURPOSES
from oocgbm_storage import StoreError


def run_rounds(session: Session, audiences: Sequence[Audience]) -> list[Outcome]:
    """Train until the session ends. `audiences` has an entry for each of its trials, and so has the result."""
    if session.checkpoints or session.scope.wants_signals:
        session.scope.hold_signals()
    recovery = Recovery(session)
    stopped = recovery.run(partial(_run, session, audiences))
    outcomes = [audience.outcome(stopped, recovery.healed) for audience in audiences]
    if session.spec.choice.has_working_set:
        _log_reads(outcomes[0].report["reads"])
    return outcomes


def write_run_report(report: Mapping[str, Any], params: Params, origins: Origins) -> None:
    """Write `report` to the file that the parameter of that name gives, if any."""
    if params.report:
        try:
            write_report(report, locate(params.report, params), origins)
        except (OSError, InputError, StoreError) as error:
            progress.log.warning("the model is finished, but its report cannot be written: %s", error)


def _log_reads(reads: Mapping[str, float]) -> None:
    parts = [f"{share:.2g} on {PURPOSES.get(purpose, 'the rest')}" for purpose, share in reads.items() if share]
    if parts:
        progress.log.info("Spent %.3g reads of the store: %s", sum(reads.values()), ", ".join(parts))


def _run(session: Session, audiences: Sequence[Audience]) -> str | None:
    """Run from the first round. Return what stopped the run, or None."""
    stopped = None
    try:
        with session.scope.shielded():
            for audience in audiences:
                audience.replay()
        _boost_rounds(session, audiences)
    except Stop as stop:
        if not any(trial.rounds for trial in session.trials):
            raise
        stopped = stop.args[0]
    session.verify_and_save()
    session.trainer.stop()
    if stopped:
        outlook = ", and the same command resumes" if session.checkpoints else ""
        if stopped == TIME_LIMIT and not any(audience.round_seconds for audience in audiences):
            outlook = ", before it had added one: it needs a longer limit to get any further"
        rounds = max(trial.rounds for trial in session.trials)
        progress.log.warning("%s stopped the run after %d rounds%s", stopped, rounds, outlook)
    return stopped


def _boost_rounds(session: Session, audiences: Sequence[Audience]) -> None:
    def going() -> list[Audience]:
        return [audience for audience in audiences if not audience.trial.has_ended]

    if not going():
        return
    indices = range(session.position.rounds, max(audience.trial.params.num_iterations for audience in going()))
    session.start()
    with progress.task("Training", len(indices), "rounds") as bar:
        for index in indices:
            for audience in going():
                audience.begin_round(index)
            if going() and session.has_stale_data:
                raise InputError(
                    "a Dataset's labels, weights, groups or initial scores were set during training, which cannot "
                    "follow them; Booster.update can"
                )
            started = time.perf_counter()
            results = session.boost()
            seconds = time.perf_counter() - started
            for audience in going():
                audience.end_round(index, results[audience.trial], seconds)
            if not going():
                break
            session.verify_and_save_if_due()
            bar.advance()
