"""`oocgbm train` and `oocgbm cv` with `labels` or `grid`: a folder of models, and the table that compares them."""

import contextlib
import csv
import io
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from oocgbm.callback import Callback, EvalResult, log_evaluation
from oocgbm.cli.arguments import check_distinct, check_inputs
from oocgbm.cli.long_runs import check_finished, save_model, stoppable
from oocgbm.cli.tables import format_table
from oocgbm.cross_validation import FoldChoice
from oocgbm.datasets.dataset import Dataset
from oocgbm.errors import InputError
from oocgbm.files.folder_lock import folder_lock
from oocgbm.files.locations import locate
from oocgbm.files.origins import origins_of_data, origins_of_files, origins_of_settings
from oocgbm.files.output import check_writable, write_whole
from oocgbm.inspection.report_file import REPORT_SUFFIX, keep_report
from oocgbm.many_models import ManyResults, cross_validate_members, train_members
from oocgbm.params import Params
from oocgbm.params.spellings import without
from oocgbm.prediction.model_folder import MODEL_SUFFIX, SUMMARY_NAME
from oocgbm.prediction.output_files import spell_ids
from oocgbm.runs.members import Member, Members
from oocgbm.runtime.progress import log, printable

_REPORT_NAME = "report.json"


def train_into_folder(data: str, output: str, params: Params) -> None:
    """Train the models, and save each in the folder `output`, with their summary and the run's report."""
    params.refuse(["save_binary"], "a run with labels or grid")
    if params.snapshot_freq > 0:
        params.refuse(["snapshot_freq"], "a run with labels or grid")
    check_inputs(data, *params.valid, params.reference, params.input_model, params.grid)
    folder, train_set = locate(output, params), Dataset(data)
    origins = origins_of_data([data, *params.valid]) | origins_of_settings(params)
    origins |= origins_of_files(params.input_model)
    origins.check(folder / SUMMARY_NAME, in_folder=folder)
    check_distinct(folder, params.report, params.checkpoint_dir)
    if folder.is_file():
        raise InputError(f"{output} is a file, but labels and grid write a folder of models")

    def check(members: Sequence[Member]) -> None:
        models = [member.name + MODEL_SUFFIX for member in members]
        check_distinct(params.report, folder / SUMMARY_NAME, *(folder / name for name in models))
        for name in (SUMMARY_NAME, *models, *(name + REPORT_SUFFIX for name in models)):
            check_writable(folder / name, origins)

    with contextlib.ExitStack() as stack:
        scope = stack.enter_context(stoppable(params))
        stack.enter_context(folder_lock(folder, "another run", origins.access.readers_at(folder)))
        params = params.updated({"report": params.report or folder / _REPORT_NAME})
        members = Members(params, train_set, params.num_iterations)
        done = train_members(members, validation_sets(train_set, params), callbacks=_logging(params), check=check)
        with scope.shielded():
            files, each = [], Params.parse(without(params.settings, "report"))
            for booster in done.results:
                is_saved = booster.current_iteration() > 0 and not booster.report["failure"]
                files.append(booster.report["name"] + MODEL_SUFFIX if is_saved else "")
                if is_saved:
                    save_model(booster, folder / files[-1], 0, each)
                    keep_report(booster, folder / files[-1], each)
            write_whole(folder / SUMMARY_NAME, _as_csv(["file", *files], _summary(done, "{!r}")), origins)
        log.info("Wrote %d models and %s to %s", sum(map(bool, files)), SUMMARY_NAME, output)
    _check_all_finished(done.report)


def cross_validate(data: str, params: Params) -> None:
    """Cross-validate each model, and print a line for each."""
    check_inputs(params.grid)
    with stoppable(params):
        choice = FoldChoice(None, Params.nfold, True, True, params.seed or 0, None)
        members = Members(params, Dataset(data), params.num_iterations)
        done = cross_validate_members(members, choice, callbacks=_logging(params))
        print(format_table([list(map(printable, row)) for row in _summary(done, "{:g}")]))
    _check_all_finished(done.report)


def validation_sets(train_set: Dataset, params: Params) -> dict[str, Dataset]:
    return {f"valid_{number}": train_set.create_valid(path) for number, path in enumerate(params.valid, 1)}


def _logging(params: Params) -> list[Callback]:
    return [log_evaluation(params.metric_freq)] if params.verbosity > 0 else []


def _summary(done: ManyResults, number: str) -> list[list[str]]:
    """Return a header, and a row for each model. `number` formats the metrics, which are those of its best round."""
    rows, metrics = [], list[dict[str, str]]()
    for _, results, _, own in done.outcomes:
        stopped = own["stopped_by"] and f"stopped by {own['stopped_by']}"
        status = f"failed: {own['failure']}" if own["failure"] else stopped or "finished"
        best_round = str(own["best_iteration"] or own["rounds"])
        rows.append({"label": own["label"], **own["settings"], "best_round": best_round, "status": status})
        metrics.append({})
        for result in (EvalResult(*result) for result in results):
            for name, value in result.statistics().items():
                metrics[-1][f"{result.dataset_name} {name}"] = number.format(float(value))
    header = [*list(rows[0])[:-1], *dict.fromkeys(name for own in metrics for name in own), "status"]
    return [header, *([(row | own).get(name, "") for name in header] for row, own in zip(rows, metrics, strict=True))]


def _as_csv(files: Sequence[str], rows: Sequence[Sequence[str]]) -> bytes:
    """Return `rows` with `files` in front. A spreadsheet takes none of their cells for a formula."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    for file, row in zip(files, rows, strict=True):
        writer.writerow([file, *(cell.decode() for cell in spell_ids(pa.chunked_array([row])))])
    return text.getvalue().encode()


def _check_all_finished(report: Mapping[str, Any]) -> None:
    check_finished(report)
    failures = [f"the model {own['name']} failed: {own['failure']}" for own in report["models"] if own["failure"]]
    if failures:
        raise ExceptionGroup("some models failed", list(map(InputError, failures)))
