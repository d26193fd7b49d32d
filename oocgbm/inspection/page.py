"""Writes the page of `oocgbm inspect`: one HTML file, with no script and nothing to fetch."""

import html
from collections.abc import Iterable, Mapping, Sequence
from importlib import resources

from oocgbm.inspection import facts
from oocgbm.inspection.facts import Bar, Curve, format_duration, format_share, format_value
from oocgbm.inspection.genome_chart import MOST_POINTS, genome_chart
from oocgbm.inspection.line_chart import line_chart
from oocgbm.inspection.report_file import Report
from oocgbm.model import Model
from oocgbm.runtime.user_text import as_label
from oocgbm.version import __version__

_FEATURES_SHOWN, _FEATURES_FOLDED, _MOST_PARAMETERS = 20, 180, 200
_NAME_LENGTH, _NOTE_LENGTH = 80, 600
_MOST_SLOW_ROUNDS, _SLOW_FACTOR = 3, 3
_HEAD = """<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""


def render_page(name: str, model: Model, report: Report | None, notice: str) -> str:
    """Return the HTML page for the model file `name`. `notice`, unless empty, warns of a missing or doubtful report."""
    style = resources.files(__package__).joinpath("page.css").read_text(encoding="utf-8")
    parts = [
        f"{_HEAD}\n<title>{_escaped(name)}</title>\n<style>\n{style}</style>\n</head>\n<body>\n<main>",
        f"<header><p>oocgbm inspect</p><h1>{_text(name)}</h1></header>",
        _facts(facts.model_facts(model)),
        f'<p class="notice">{_text(notice, _NOTE_LENGTH)}</p>' if notice else "",
        _section("Learning curves", _learning(model, report)),
        _section("Feature importance", _importance(model)),
        _section("Along the genome", _genome(model)),
        _section("Where the time went", _time(report) if report else ""),
        _section("Parameters", _parameters(model.parameters)),
        f"<footer>Written by oocgbm {__version__}</footer>\n</main>\n</body>\n</html>\n",
    ]
    return "\n".join(filter(None, parts))


def _escaped(text: str, most_characters: int = _NAME_LENGTH) -> str:
    return html.escape(as_label(text, most_characters))


def _text(text: str, most_characters: int = _NAME_LENGTH) -> str:
    """Return a user's text shortened, HTML-escaped and in <bdi>, so that right-to-left text reorders nothing else."""
    return f"<bdi>{_escaped(text, most_characters)}</bdi>"


def _section(heading: str, body: str) -> str:
    return f"<section>\n<h2>{heading}</h2>\n{body}\n</section>" if body else ""


def _note(markup: str) -> str:
    return f'<p class="note">{markup}</p>'


def _facts(entries: Mapping[str, str]) -> str:
    items = "".join(f"<div><dt>{name}</dt><dd>{_text(value)}</dd></div>" for name, value in entries.items())
    return f'<dl class="facts">{items}</dl>' if entries else ""


def _cards(cards: Iterable[tuple[str, str]]) -> str:
    figures = "\n".join(f"<figure><figcaption>{_text(title)}</figcaption>{body}</figure>" for title, body in cards)
    return f'<div class="cards">{figures}</div>' if figures else ""


def _learning(model: Model, report: Report | None) -> str:
    if report:
        by_metric, left_out = facts.learning_curves(report)
        if by_metric:
            names = list(dict.fromkeys(curve.name for curves in by_metric.values() for curve in curves))
            charts = ((metric, _metric(curves, names, report.best_iteration)) for metric, curves in by_metric.items())
            return _cards(charts) + _note(f"The report has {left_out:,} more curves.") * bool(left_out)
    if not model.trees:
        return ""
    chart = line_chart([facts.gain_curve(model)], [0], None, from_zero=True)
    advice = " For curves of metrics, train with <code>valid=FILE</code> or <code>is_training_metric=true</code>."
    note = _note("Gain estimates how far a round's splits could lower the training loss." + advice * bool(report))
    return _cards([("Gain of each round", chart + note)])


def _metric(curves: Sequence[Curve], all_names: list[str], best_round: int | None) -> str:
    styles = [all_names.index(curve.name) % facts.MOST_SETS for curve in curves]
    entries = []
    for curve, style in zip(curves, styles, strict=True):
        number, value = curve.at(best_round)
        entries.append(
            f'<li><i class="c{style}"></i>{_text(curve.name)} <b>{format_value(value)}</b>'
            f"<small>round {number:,}</small></li>"
        )
    return line_chart(curves, styles, best_round, from_zero=False) + f'<ul class="legend">{"".join(entries)}</ul>'


def _bars(headings: Sequence[str], bars: Sequence[Bar], full_share: float) -> str:
    """Return an HTML table with a row for each bar. A bar whose share is `full_share` fills its column's width."""
    name_heading, *others = headings
    head = f'<th>{name_heading}</th><td class="bar"></td>' + "".join(f"<th>{heading}</th>" for heading in others)
    body = "\n".join(
        f'<tr><th scope="row">{_text(bar.name)}</th><td class="bar"><svg aria-hidden="true">'
        f'<rect width="{bar.share / full_share:.1%}" height="100%" rx="2"/></svg></td>'
        + "".join(f"<td>{figure}</td>" for figure in bar.figures())
        + "</tr>"
        for bar in bars
    )
    return f'<table class="bars"><thead><tr>{head}</tr></thead><tbody>\n{body}</tbody></table>'


def _importance(model: Model) -> str:
    features = facts.top_features(model, _FEATURES_SHOWN + _FEATURES_FOLDED)
    if not features:
        return _note("The model has no splits.")
    headings, top = ("Feature", *facts.FEATURE_FIGURES), features[0].share or 1
    body = _bars(headings, features[:_FEATURES_SHOWN], top)
    if folded := features[_FEATURES_SHOWN:]:
        summary = f"The next {len(folded):,}, with {format_share(sum(bar.share for bar in folded))} of the gain"
        body += f"<details><summary>{summary}</summary>{_bars(headings, folded, top)}</details>"
    return f'<div class="card importance">{body}</div>'


def _genome(model: Model) -> str:
    chart = genome_chart(model, _escaped)
    note = _note(
        f"Each point is a variant that the trees use, up to the top {MOST_POINTS:,}. Point at it for its name."
    )
    return chart and _cards([("Gain of each variant", chart + note)])


def _time(report: Report) -> str:
    cards = []
    if phases := facts.longest_phases(report):
        cards.append(("By phase", _bars(("Phase", *facts.PHASE_FIGURES), phases, phases[0].share)))
    if report.round_seconds:
        cards.append(("Seconds per round", _round_times(facts.run_curve("seconds", report.round_seconds, report))))
    entries = facts.run_facts(report)
    scans = _note("A scan fetches as many bytes as the store has. Bins that stay in the device's memory count as none.")
    return _cards(cards) + _facts(entries) + scans * ("Scans" in entries)


def _round_times(curve: Curve) -> str:
    """Return the HTML chart of seconds per round. Up to 3 very slow first rounds (compiling) are listed, not drawn."""
    first, times = curve.first_round, curve.values
    counts = range(1, min(_MOST_SLOW_ROUNDS, len(times) - 2) + 1)
    slow = max((count for count in counts if times[:count].min() > _SLOW_FACTOR * times[count:].max()), default=0)
    took = ", ".join(f"round {first + index:,} took {format_duration(times[index])}" for index in range(slow))
    chart = line_chart([Curve(curve.name, first + slow, times[slow:])], [0], None, from_zero=True)
    return chart + _note(f"Not drawn: {took}.") * bool(slow)


def _parameters(parameters: Mapping[str, str]) -> str:
    given = [(name, value) for name, value in parameters.items() if value][:_MOST_PARAMETERS]
    items = [f"<div><dt>{_text(name)}</dt><dd>{_text(value)}</dd></div>" for name, value in given]
    summary = f"<summary>{len(items):,} from the model file</summary>"
    return f'<details class="card">{summary}<dl class="parameters">{"".join(items)}</dl></details>' if items else ""
