"""`oocgbm inspect`: summarises a model and its run in the terminal, and writes the same as an HTML page."""

from oocgbm.cli.arguments import Arguments
from oocgbm.cli.tables import format_table
from oocgbm.files.locations import locate
from oocgbm.files.origins import origins_of_files
from oocgbm.files.output import atomic_output
from oocgbm.inspection import facts
from oocgbm.inspection.page import render_page
from oocgbm.inspection.report_file import Report, find_report, model_digest, read_report
from oocgbm.model import Model
from oocgbm.model.text_reader import read_model
from oocgbm.runtime.progress import log
from oocgbm.runtime.user_text import as_label
from oocgbm_storage.locations import Location

_FEATURES_SHOWN, _FACT_WIDTH = 15, 100
_HOW_TO_GET_ONE = (
    "`oocgbm train` writes a report beside the model. In Python, train with the parameter report=FILE, "
    "and give the same parameter to `oocgbm inspect`."
)


def run(arguments: Arguments) -> None:
    params, output = arguments.params, arguments.output
    model_path = locate(arguments.inputs[0], params)
    model = read_model(model_path)
    report_path = find_report(model_path, params)
    report, notice = _report_of(model, report_path)
    if output:
        page = render_page(model_path.name, model, report, notice)
        with atomic_output(locate(output, params), origins_of_files(model_path, report_path)) as temporary:
            temporary.write_text(page, encoding="utf-8")
    tables = _tables(str(model_path), model, report)
    paragraphs = [format_table(rows) for rows in tables if len(rows) > 1]
    print("\n\n".join([*paragraphs, *filter(None, [as_label(notice, len(notice))])]))
    if output:
        log.info("Wrote %s", output)


def _report_of(model: Model, path: Location | None) -> tuple[Report | None, str]:
    """Read the training report at `path`. Return it with a caveat for the user, or with "" if there is no caveat.

    The report is None if `path` is None, or if the file belongs to another model than `model`.
    """
    if path is None:
        return None, f"Metrics and times come from the run's report, and this model has none. {_HOW_TO_GET_ONE}"
    report = read_report(path)
    if report.model_digest is None:
        return report, f"The report {path.name} does not say which model it belongs to, so that was not checked."
    if report.model_digest != model_digest(model):
        return None, f"The report {path.name} belongs to another model, so it is not shown. {_HOW_TO_GET_ONE}"
    return report, ""


def _tables(name: str, model: Model, report: Report | None) -> list[list[list[str]]]:
    entries = {"Model": name} | facts.model_facts(model) | (facts.run_facts(report) if report else {})
    summary = [[heading, as_label(text, _FACT_WIDTH)] for heading, text in entries.items()]
    features = _ranking(["Top features", *facts.FEATURE_FIGURES], facts.top_features(model, _FEATURES_SHOWN))
    if report is None:
        return [summary, features]
    metrics = [["Metric", "Data", "Value", "Round"]]
    by_metric, left_out = facts.learning_curves(report)
    for metric, curves in by_metric.items():
        for curve in curves:
            number, value = curve.at(report.best_iteration)
            metrics.append([as_label(metric), as_label(curve.name), facts.format_value(value), f"{number:,}"])
    metrics += [[f"and {left_out:,} more", "", "", ""]] * bool(left_out)
    return [summary, metrics, _ranking(["Phase", *facts.PHASE_FIGURES], facts.longest_phases(report)), features]


def _ranking(headings: list[str], bars: list[facts.Bar]) -> list[list[str]]:
    return [headings, *([as_label(bar.name), *bar.figures()] for bar in bars)]
