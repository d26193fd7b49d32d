"""Axes, and text on them that matplotlib does not interpret."""

import contextlib
import importlib
from collections.abc import Iterable, Iterator
from typing import Any

from oocgbm.plotting.arguments import Pair


def optional_module(name: str, if_absent: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise ImportError(if_absent) from error


def pyplot() -> Any:
    return optional_module("matplotlib.pyplot", "plots need matplotlib, oocgbm's extra `plot`: pip install matplotlib")


@contextlib.contextmanager
def chart_axes(ax: Any, figsize: Pair | None, dpi: int | None, grid: bool) -> Iterator[Any]:
    """`ax`, or new axes whose margins end up fitting their labels."""
    own_figure = None
    if ax is None:
        own_figure, ax = pyplot().subplots(figsize=figsize, dpi=dpi)
        ax.tick_params(grid_alpha=0.4)
    yield ax
    ax.set_axisbelow(True)
    ax.grid(grid)
    if own_figure is not None and own_figure.get_layout_engine() is None:
        own_figure.tight_layout()


def set_titles(ax: Any, title: str | None, xlabel: str | None, ylabel: str | None, fields: dict[str, str]) -> None:
    """A title may hold the caller's own mathematics, unless one of `fields` is filled into it."""
    for setter, template in ((ax.set_title, title), (ax.set_xlabel, xlabel), (ax.set_ylabel, ylabel)):
        if template is not None:
            text = template
            for placeholder, value in fields.items():
                text = text.replace(placeholder, value)
            setter(text, **({} if text == template else literal([text])))


def literal(texts: Iterable[str]) -> dict[str, Any]:
    """The properties with which `texts` are drawn as they are spelt."""
    return {"parse_math": False, "usetex": False, "fontfamily": _families_for(set().union(*texts))}


def _families_for(characters: set[str]) -> list[str]:
    """The usual fonts, and then installed ones for what those lack, such as Chinese."""
    from matplotlib import font_manager, rcParams

    def lacking(path: str, wanted: set[str]) -> set[str]:
        font = font_manager.get_font(path)
        return {character for character in wanted if not font.get_char_index(ord(character))}

    families = list(rcParams["font.family"])
    missing = lacking(font_manager.findfont(font_manager.FontProperties()), characters - {"\n"})
    for entry in sorted(font_manager.fontManager.ttflist, key=lambda entry: ("Sans" not in entry.name, entry.name)):
        if not missing:
            break
        # Last Resort has a placeholder for every character.
        if entry.style == "normal" and entry.weight == 400 and not entry.name.startswith("Last Resort"):
            with contextlib.suppress(OSError, RuntimeError):  # The list of fonts is a cache, and may be out of date.
                if (left := lacking(entry.fname, missing)) != missing:
                    families.append(entry.name)
                    missing = left
    return families
