"""Panels: the marks of one picture, as SVG that a strict Content-Security-Policy lets through.

Matplotlib is never given text. Titles and tick labels are set by the template, so no name can be read as
mathematics, and they keep their size on a narrow screen.
"""

import io
import re
from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import sha256
from xml.etree import ElementTree

import numpy as np
from markupsafe import Markup
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.collections import Collection, LineCollection, PolyCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.markers import MarkerStyle
from numpy.typing import ArrayLike

from trialfleet.report.scales import Numbers, Scale
from trialfleet.results.text import printable
from trialfleet_core.digests import Json

_INCHES = {"box": (5, 3.2), "square": (3.6, 3.2), "banner": (8, 3), "strip": (10, 1.2)}
_DOT = MarkerStyle("_", capstyle="round")
_LONG_DECIMALS = re.compile(r"(\.\d\d)\d+")


@dataclass(frozen=True)
class Link:
    """The evaluation that a mark stands for."""

    id: str
    href: str | None
    label: str
    number: int


@dataclass(frozen=True)
class Picture:
    """What the `picture` macro shows."""

    title: str
    note: str
    across: str
    up: str
    shape: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    marks: Markup
    links: Sequence[tuple[float, float, Link]] = ()
    """The places, from 0 to 1, at which a dot can be pointed at."""
    brush: Json | None = None
    """What the dashboard's script needs to turn a drag across the picture into filters."""


class Panel:
    """Marks are given in the units of the scales. The SVG grows with their number, so callers limit it."""

    def __init__(self, x: Scale, y: Scale, shape: str = "box") -> None:
        self._x, self._y, self._shape = x, y, shape
        self._figure = Figure(_INCHES[shape], frameon=False)
        self._figure.set_layout_engine("none")
        self._dot_links: list[tuple[float, float, Link]] = []
        self._path_links: list[Link] = []

    def line(
        self,
        x: ArrayLike,
        y: ArrayLike,
        colour: str,
        width: float = 2,
        *,
        stroke: str = "-",
        faint: bool = False,
    ) -> None:
        """It breaks wherever a value is not finite."""
        line = Line2D(self._x.place(x), self._y.place(y), color=colour, linewidth=width, marker="")
        line.set(linestyle=stroke, alpha=0.25 if faint else None)
        self._add(line)

    def segments(
        self, x: tuple[ArrayLike, ArrayLike], y: tuple[ArrayLike, ArrayLike], colour: str, width: float = 1
    ) -> None:
        """Faint strokes, each from a first pair of coordinates to a second."""
        xs, ys = (np.column_stack(np.broadcast_arrays(*ends, np.nan)).ravel() for ends in (x, y))
        self.line(xs, ys, colour, width, faint=True)

    def dots(self, x: ArrayLike, y: ArrayLike, colour: str, size: float = 5, alpha: float = 1) -> None:
        """A dot is a very short stroke with round ends, so it stays round however the picture stretches."""
        dots = Line2D(self._x.place(x), self._y.place(y), linestyle="", marker=_DOT, markersize=0.02)
        dots.set(markeredgecolor=colour, markeredgewidth=1.5 * size, alpha=alpha)
        self._add(dots)

    def outlines(self, x: ArrayLike, y: ArrayLike, colour: str, size: float, marker: str) -> None:
        """Unfilled marks, such as "o" for rings and "x" for crosses."""
        marks = Line2D(self._x.place(x), self._y.place(y), linestyle="", marker=marker, markersize=size - 1)
        marks.set(markerfacecolor="none", markeredgecolor=colour, markeredgewidth=1.25)
        self._add(marks)

    def band(self, x: ArrayLike, low: ArrayLike, high: ArrayLike, colour: str, alpha: float = 0.15) -> None:
        points = np.column_stack([self._x.place(x), self._y.place(low), self._y.place(high)])
        points = points[np.isfinite(points).all(axis=1)]
        if len(points):
            outline = np.concatenate([points[:, [0, 1]], points[::-1, [0, 2]]])
            self._add(PolyCollection([outline], facecolors=colour, linewidths=0, alpha=alpha))

    def link(self, x: ArrayLike, y: ArrayLike, links: Sequence[Link]) -> None:
        """Make the dots at these places lead to their evaluations."""
        places = zip(self._x.place(x).tolist(), self._y.place(y).tolist(), links, strict=True)
        self._dot_links += (place for place in places if np.isfinite(place[:2]).all())

    def lines(
        self,
        paths: Sequence[tuple[Numbers, Numbers]],
        colour: str,
        width: float,
        alpha: float,
        links: Sequence[Link] = (),
    ) -> None:
        placed = [np.column_stack([self._x.place(x), self._y.place(y)]) for x, y in paths]
        self._add_linked(LineCollection(placed, colors=colour, linewidths=width, alpha=alpha), links)

    def bars(self, spans: Numbers, y: Numbers, height: float, colour: str, links: Sequence[Link]) -> None:
        """Horizontal bars. Each row of `spans` has the two ends of one."""
        xs = self._x.place(spans[:, [0, 1, 1, 0]])
        ys = self._y.place(y[:, None] + np.array([-1, -1, 1, 1]) * height / 2)
        self._add_linked(PolyCollection(list(np.dstack([xs, ys])), facecolors=colour, linewidths=0), links)

    def _add_linked(self, marks: Collection, links: Sequence[Link]) -> None:
        """Matplotlib is given only each link's position in a list. `_inline` fills in the rest."""
        if links:
            first = len(self._path_links)
            marks.set_urls([f"link:{first + place}" for place in range(len(links))])
            self._path_links += links
        self._add(marks)

    def _add(self, marks: Line2D | Collection) -> None:
        """Marks are drawn in the order given, except that lines are always drawn over bands."""
        marks.set(transform=self._figure.transFigure, zorder=int(not isinstance(marks, PolyCollection)))
        self._figure.add_artist(marks)

    def picture(self, title: str, across: str, up: str, note: str = "") -> Picture:
        drawn = io.StringIO()
        FigureCanvasSVG(self._figure).print_svg(drawn)  # type: ignore[no-untyped-call]
        across, up = (name + ", log scale" * scale.log for name, scale in ((across, self._x), (up, self._y)))
        x_ticks = self._x.ticks(6)
        if sum(len(label) + 2 for _, label in x_ticks) > 36:
            x_ticks = self._x.ticks(3)
        y_ticks = self._y.ticks(3 if self._shape == "strip" else 6)
        prefix = sha256(ascii((title, across, up)).encode()).hexdigest()[:8]
        marks = _inline(drawn.getvalue(), prefix, self._path_links)
        return Picture(title, note, across, up, self._shape, x_ticks, y_ticks, marks, self._dot_links)


def shape_for(pictures: int) -> str:
    """The shape with which this many pictures leave no gap in a row of the page."""
    return "box" if pictures in (1, 2, 4) else "square"


def _inline(svg: str, prefix: str, links: Sequence[Link]) -> Markup:
    """Turn styles into attributes, and replace Matplotlib's random ids with repeatable ones."""
    root, ids = ElementTree.fromstring(svg), dict[str, str]()
    for element in list(root.iter()):
        element.tag = element.tag.rpartition("}")[2]
        element[:] = [child for child in element if not child.tag.endswith(("}metadata", "}style"))]
        element.text = element.tail = None
        given = {name.rpartition("}")[2]: value for name, value in element.attrib.items()}
        given |= dict(rule.split(": ") for rule in given.pop("style", "").split("; ") if rule)
        if (name := given.pop("id", None)) and element.tag == "path":
            given["id"] = ids.setdefault(name, f"m{prefix}-{len(ids)}")
            given["vector-effect"] = "non-scaling-stroke"  # the page's style does not reach a marker's copies
        if element.tag == "a":
            _fill_link(element, links[int(given["href"].removeprefix("link:"))])
            continue
        if "href" in given:
            given["href"] = "#" + ids[given["href"][1:]]
        element.attrib = {
            name: _LONG_DECIMALS.sub(r"\1", " ".join(value.split())) for name, value in given.items()
        }
    root.attrib = {"viewBox": root.attrib["viewBox"], "preserveAspectRatio": "none"}
    return Markup(ElementTree.tostring(root, encoding="unicode"))


def _fill_link(element: ElementTree.Element, link: Link) -> None:
    """A mark is not a stop for the Tab key, since the table has the same link."""
    element.attrib = {"data-id": link.id, "tabindex": "-1"} | ({"href": link.href} if link.href else {})
    ElementTree.SubElement(element, "title").text = printable(link.label)
