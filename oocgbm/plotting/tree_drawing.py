"""Lays a tree out, and draws it with matplotlib. Lengths are in points, before the drawing is scaled to its axes."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import pyplot
from matplotlib.artist import Artist
from matplotlib.font_manager import FontProperties
from matplotlib.patches import FancyBboxPatch, PathPatch
from matplotlib.path import Path
from matplotlib.textpath import text_to_path

from oocgbm.plotting.canvas import Pair, literal
from oocgbm.plotting.tree_nodes import INK, LINE, PATH, Node

_FONT_SIZE, _ANSWER_SIZE, _LINE_HEIGHT = 9, 7.5, 11.5
_PADDING, _MARGIN = np.array([7, 3.5]), 10
_GAP_ACROSS, _GAP_OF_LEVELS, _FORK_TO_CHILD = 7, 30, 21
_POINTS_PER_INCH = 72
_MOST_INCHES = 100


def draw_tree(nodes: Sequence[Node], is_horizontal: bool, ax: Any, figsize: Pair | None, dpi: int | None) -> Any:
    """Draw a tree's `nodes` on `ax` or a new figure, and return the axes. `is_horizontal` puts the root at the left."""
    style = literal(line for node in nodes for line in (node.heading, *node.lines))
    sizes = _box_sizes(nodes, style["fontfamily"])
    # Indexing by `turn` converts (along the levels, across them) into (x, y), and back.
    turn = slice(None, None, 1 if is_horizontal else -1)
    lengths, breadths = sizes[:, turn].T
    depths, level_lengths = [node.depth for node in nodes], np.zeros(nodes[-1].depth + 1)
    np.maximum.at(level_lengths, depths, lengths + _GAP_OF_LEVELS)
    starts, across = np.cumsum([0, *level_lengths])[depths], _place_across(nodes, breadths)
    centres = np.stack([starts + lengths / 2, across], axis=1)[:, turn]
    extent = (centres + sizes / 2).max(axis=0) + 2 * _MARGIN
    if ax is None:
        inches = extent / max(_POINTS_PER_INCH, extent.max() / _MOST_INCHES)
        ax = pyplot.figure(figsize=figsize or tuple(inches), dpi=dpi).add_subplot()
        ax.figure.subplots_adjust(0, 0, 1, 1)
    ax.set(xlim=(-_MARGIN, extent[0] - _MARGIN), ylim=(extent[1] - _MARGIN, -_MARGIN), aspect="equal")
    ax.set_axis_off()

    pen = _Pen(ax, style)
    for index, node in enumerate(nodes):
        pen.box(node, centres[index], sizes[index])
        if node.parent is not None:
            start, fork = starts[index], starts[index] - _FORK_TO_CHILD
            leaving = (starts[node.parent] + lengths[node.parent], across[node.parent])
            corners = [leaving, (fork, across[node.parent]), (fork, across[index]), (start, across[index])]
            pen.edge(node, np.array(corners)[:, turn])
            side = -1 if node.answer == "yes" else 1
            beside = (start - _FORK_TO_CHILD / 2, across[index] + side * (6 if is_horizontal else 10))
            pen.write(node.answer, beside[turn], _ANSWER_SIZE, color=PATH if node.is_on_path else "#5a6575")
    return ax


def _box_sizes(nodes: Sequence[Node], families: list[str]) -> np.ndarray:
    """Return the (width, height) in points of each node's box, when its text is set in the font `families`."""

    @functools.cache
    def width(text: str, weight: str) -> float:
        font = FontProperties(family=families, weight=weight, size=_FONT_SIZE)
        return text_to_path.get_text_width_height_descent(text, font, ismath=False)[0]

    widths = [max(width(node.heading, "bold"), *(width(line, "normal") for line in node.lines)) for node in nodes]
    heights = [_LINE_HEIGHT * (1 + len(node.lines)) for node in nodes]
    # Text that is fitted to pixels can be a little wider.
    return np.column_stack([1.04 * np.array(widths), heights]) + 2 * _PADDING


class _Pen(Artist):
    """Adds a tree's boxes, edges and text to the axes, and keeps them in proportion when the figure is resized.

    matplotlib calls this artist's `draw` before the others', and it scales the fonts and line widths to the axes.
    """

    zorder = -1

    def __init__(self, ax: Any, style: dict[str, Any]) -> None:
        super().__init__()
        self._ax, self._style = ax, style
        self._texts: list[tuple[Any, float]] = []
        self._strokes: list[tuple[Any, float]] = []
        self.set_in_layout(False)
        ax.add_artist(self)

    def box(self, node: Node, centre: np.ndarray, size: np.ndarray) -> None:
        rounding = f"round,pad=0,rounding_size={2 if node.children else 9}"
        left, top = centre - size / 2
        self._stroke(FancyBboxPatch((left, top), size[0], size[1], rounding, facecolor=node.fill, zorder=2), node)
        for number, line in enumerate([node.heading, *node.lines]):
            place = (centre[0], centre[1] + (number - len(node.lines) / 2) * _LINE_HEIGHT)
            self.write(line, place, _FONT_SIZE, color=INK, weight="normal" if number else "bold")

    def edge(self, child: Node, corners: np.ndarray) -> None:
        self._stroke(PathPatch(Path(corners), fill=False, zorder=1 + child.is_on_path / 2), child)

    def write(self, text: str, centre: Sequence[float], size: float, **properties: Any) -> None:
        x, baseline = centre[0], centre[1] + 0.35 * size
        written = self._ax.text(x, baseline, text, size=size, ha="center", **self._style, **properties)
        written.set_in_layout(False)
        self._texts.append((written, size))

    def _stroke(self, patch: Any, node: Node) -> None:
        patch.set_edgecolor(PATH if node.is_on_path else LINE)
        self._strokes.append((self._ax.add_artist(patch), 2.0 if node.is_on_path else 0.8))

    def draw(self, renderer: Any) -> None:
        (left, _), (right, _) = self._ax.transData.transform([(0, 0), (1, 0)])
        scale = abs(right - left) / renderer.points_to_pixels(1)
        for text, size in self._texts:
            # FreeType refuses a font of less than a pixel.
            text.set_visible(size * abs(right - left) >= 1 and size * scale >= 1)
            text.set_fontsize(max(size * scale, 1))
        for patch, width in self._strokes:
            patch.set_linewidth(width * scale)


def _place_across(nodes: Sequence[Node], breadths: np.ndarray) -> np.ndarray:
    """Return the position of each node's centre along its level of the tree. `breadths` are the boxes' sizes that way.

    Sibling subtrees are pushed together until they are `_GAP_ACROSS` apart.
    """
    centres = np.zeros(len(nodes))  # relative to the parent's centre, until the last loop
    # A subtree's outline is [levels, (first edge, last edge)], relative to the centre of its root.
    outlines: dict[int, np.ndarray] = {}
    for index in reversed(range(len(nodes))):
        outline = np.array([[-0.5, 0.5]]) * breadths[index]
        if children := nodes[index].children:
            first, second = map(outlines.pop, children)
            shared = min(len(first), len(second))
            half = ((first[:shared, 1] - second[:shared, 0]).max() + _GAP_ACROSS) / 2
            centres[children] = -half, half
            first, second = first - half, second + half
            both = np.stack([first[:shared, 0], second[:shared, 1]], axis=1)
            outline = np.concatenate([outline, both, first[shared:], second[shared:]])
        outlines[index] = outline
    centres[0] = -outlines[0][:, 0].min()
    for index, node in enumerate(nodes):
        centres[node.children] += centres[index]
    return centres
