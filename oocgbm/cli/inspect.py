"""`oocgbm inspect`: summarises a model and its run in the terminal, and writes the same as an HTML page."""

from oocgbm.cli.arguments import Arguments
from oocgbm.cli.tables import format_table, one_line
from oocgbm.files.locations import locate
from oocgbm.files.origins import origins_of_files
from oocgbm.files.output import atomic_output
from oocgbm.inspection import facts
from oocgbm.inspection.facts import format_duration, format_share, format_value
from oocgbm.inspection.page import render_page
from oocgbm.inspection.report_file import Report, find_report, model_digest, read_report
from oocgbm.model import Model
from oocgbm.model.text_reader import read_model
from oocgbm.runtime.progress import log
from oocgbm.runtime.user_text import NAME_LENGTH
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
    print("\n\n".join([*paragraphs, *filter(None, [one_line(notice)])]))
    if output:
        log.info("Wrote %s", output)


def _report_of(model: Model, path: Location | None) -> tuple[Report | None, str]:
    """Return the report at `path`, or None if it is missing or another model's, and a notice for the user."""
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
    summary = [[heading, one_line(text, _FACT_WIDTH)] for heading, text in entries.items()]
    features = [["Top features", *facts.FEATURE_FIGURES]] + [
        [one_line(feature.name, NAME_LENGTH), *feature.figures()]
        for feature in facts.top_features(model, _FEATURES_SHOWN)
    ]
    if report is None:
        return [summary, features]
    metrics = [["Metric", "Data", "Value", "Round"]]
    by_metric, left_out = facts.learning_curves(report)
    for metric, curves in by_metric.items():
        for curve in curves:
            number, value = curve.at(report.best_iteration)
            names = [one_line(text, NAME_LENGTH) for text in (metric, curve.name)]
            metrics.append([*names, format_value(value), f"{number:,}"])
    metrics += [[f"and {left_out:,} more", "", "", ""]] * bool(left_out)
    phases = [["Phase", "Share", "Time"]] + [
        [one_line(phase.name, NAME_LENGTH), format_share(phase.share), format_duration(phase.seconds)]
        for phase in facts.longest_phases(report)
    ]
    return [summary, metrics, phases, features]
