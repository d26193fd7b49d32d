"""Makes matplotlib's axes, and draws users' text, such as feature names, without reading `$...$` in it as math."""

import contextlib
import importlib
from collections.abc import Iterable, Iterator
from typing import Any

Pair = tuple[float, float]


def optional_module(name: str, if_absent: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise ImportError(if_absent) from error


def pyplot() -> Any:
    return optional_module("matplotlib.pyplot", "plots need matplotlib, oocgbm's extra `plot`: pip install matplotlib")


def check_canvas(**pairs: Pair | None) -> None:
    """Raise if matplotlib is missing, or if a keyword, such as `xlim` or `figsize`, is neither None nor two values."""
    pyplot()
    for name, pair in pairs.items():
        if pair is not None and not (isinstance(pair, tuple | list) and len(pair) == 2):
            raise TypeError(f"{name} must be a tuple of 2 elements, not {pair!r}")


@contextlib.contextmanager
def chart_axes(ax: Any, figsize: Pair | None, dpi: int | None, grid: bool) -> Iterator[Any]:
    """Yield `ax`, or new axes if it is None. Afterwards set the grid, and fit new axes' margins to their labels."""
    new_figure = None
    if ax is None:
        new_figure, ax = pyplot().subplots(figsize=figsize, dpi=dpi)
        ax.tick_params(grid_alpha=0.4)
    yield ax
    ax.set_axisbelow(True)
    ax.grid(grid)
    if new_figure is not None and new_figure.get_layout_engine() is None:
        new_figure.tight_layout()


def set_titles(ax: Any, title: str | None, xlabel: str | None, ylabel: str | None, fields: dict[str, str]) -> None:
    """Set the title and axis labels of `ax`. `fields` maps placeholders in them, such as "@metric@", to their values.

    A text that had a placeholder is drawn verbatim. In the others, matplotlib renders `$...$` as math.
    """
    for setter, template in ((ax.set_title, title), (ax.set_xlabel, xlabel), (ax.set_ylabel, ylabel)):
        if template is not None:
            text = template
            for placeholder, value in fields.items():
                text = text.replace(placeholder, value)
            setter(text, **({} if text == template else literal([text])))


def literal(texts: Iterable[str]) -> dict[str, Any]:
    """Return matplotlib text properties that draw `texts` verbatim: no `$...$` math, and fonts for every character."""
    return {"parse_math": False, "usetex": False, "fontfamily": _families_for(set().union(*texts))}


def _families_for(characters: set[str]) -> list[str]:
    """Return matplotlib's default font families, and then installed ones with the `characters` that those lack."""
    from matplotlib import font_manager, rcParams

    def lacking(path: str, wanted: set[str]) -> set[str]:
        font = font_manager.get_font(path)
        return {character for character in wanted if not font.get_char_index(ord(character))}

    families = list(rcParams["font.family"])
    missing = lacking(font_manager.findfont(font_manager.FontProperties()), characters - {"\n"})
    for entry in sorted(font_manager.fontManager.ttflist, key=lambda entry: ("Sans" not in entry.name, entry.name)):
        if not missing:
            break
        # The font Last Resort is skipped, because it has only a placeholder glyph for every character.
        if entry.style == "normal" and entry.weight == 400 and not entry.name.startswith("Last Resort"):
            with contextlib.suppress(OSError, RuntimeError):  # The list of fonts is a cache, and may be out of date.
                if (left := lacking(entry.fname, missing)) != missing:
                    families.append(entry.name)
                    missing = left
    return families
