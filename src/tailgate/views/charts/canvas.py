"""A matplotlib figure, and from it an SVG element that takes its colours from the page.

Draw with the colours below and no others. Legends and users' names belong in the page's HTML, where
they can wrap. The margins leave room for the larger type that narrow screens get.
"""

import hashlib
import io
import re
import threading
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from xml.etree import ElementTree

import matplotlib
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

from tailgate.views.text import plain

# Stand-ins, each replaced by a class that reads the CSS variable of the same name.
_NAMES = ("ink", "muted", "grid", "surface", "normal", "accent", "good", "warn", "bad", "other")
_COLOURS = {f"#0101{index:02x}": name for index, name in enumerate(_NAMES)}
INK, MUTED, GRID, SURFACE, NORMAL, ACCENT, GOOD, WARN, BAD, OTHER = _COLOURS

_WIDTH = 560
_LEFT, _RIGHT, _TOP, _BOTTOM = 74, 26, 12, 52
_NOT_XML = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]")
_DRAWING = threading.Lock()  # matplotlib is not thread-safe


@dataclass(frozen=True)
class Mark:
    """What a drawn point says when hovered, and where it leads."""

    title: str
    href: str | None = None


def new_chart(x_label: str = "", y_label: str = "", height: int = 300) -> tuple[Figure, Axes]:
    """Sizes are CSS pixels in a half-width card; the page scales the chart to fit."""
    _configure()
    figure = Figure(figsize=(_WIDTH / 72, height / 72), dpi=72)
    bottom = _BOTTOM if x_label else _BOTTOM - 22
    across, up = _WIDTH - _LEFT - _RIGHT, height - _TOP - bottom
    axes = figure.add_axes((_LEFT / _WIDTH, bottom / height, across / _WIDTH, up / height))
    axes.set_xlabel(x_label)
    axes.set_ylabel(y_label)
    axes.xaxis.set_label_coords(0.5, -36 / up)
    axes.yaxis.set_label_coords(-58 / across, 0.5)
    return figure, axes


def inline_svg(figure: Figure, description: str, marks: Mapping[str, Mark] | None = None) -> Markup:
    """`description` is for screen readers. `marks` is keyed by the URLs given to artists."""
    drawn = io.StringIO()
    with _DRAWING, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser's fonts draw the text, not ours
        figure.savefig(drawn, format="svg", transparent=True)
    root = ElementTree.fromstring(_NOT_XML.sub(lambda found: plain(found[0]), drawn.getvalue()))
    # IDs are shared by the whole page.
    prefix = "c" + hashlib.sha256(description.encode(errors="replace")).hexdigest()[:6]
    for element in list(root.iter()):
        _localise(element, prefix)
        _restyle(element)
        if element.tag == "a":
            _mark(element, marks or {})
    for parent in list(root.iter()):
        parent[:] = [child for child in parent if child.tag not in ("metadata", "style")]
    root.attrib = {"class": "chart", "viewBox": root.attrib["viewBox"], "role": "img"}
    root.set("aria-label", plain(description))
    return Markup(ElementTree.tostring(root, encoding="unicode"))


def _localise(element: ElementTree.Element, prefix: str) -> None:
    """HTML has no namespaces."""
    element.tag = element.tag.rpartition("}")[2]
    element.tail = None
    if element.tag not in ("text", "tspan"):
        element.text = None
    attributes = {name.rpartition("}")[2]: value for name, value in element.attrib.items()}
    if element.tag == "g":
        attributes.pop("id", None)
    elif "id" in attributes:
        attributes["id"] = prefix + attributes["id"]
    for name in ("clip-path", "href") if element.tag == "use" else ("clip-path",):
        if name in attributes:
            attributes[name] = attributes[name].replace("#", "#" + prefix)
    for name in {"d", "x", "y"} & attributes.keys():
        attributes[name] = " ".join(re.sub(r"(\.\d\d)\d+", r"\1", attributes[name]).split())
    element.attrib = attributes


def _restyle(element: ElementTree.Element) -> None:
    """The page's Content-Security-Policy allows no style attribute."""
    classes = []
    for declaration in element.attrib.pop("style", "").split(";"):
        name, _, value = (part.strip() for part in declaration.partition(":"))
        if value in _COLOURS:
            classes.append(f"{name}-{_COLOURS[value]}")
        elif name and not name.startswith("font"):
            element.set(name, value)
    if classes:
        element.set("class", " ".join(classes))


def _mark(link: ElementTree.Element, marks: Mapping[str, Mark]) -> None:
    mark = marks.get(link.attrib["href"])
    link.attrib = {"href": mark.href} if mark and mark.href else {}
    if not link.attrib:
        link.tag = "g"
    if mark:
        ElementTree.SubElement(link, "title").text = plain(mark.title)


@cache
def _configure() -> None:
    matplotlib.rcdefaults()  # whatever a matplotlibrc says
    matplotlib.rcParams.update(
        {
            "svg.fonttype": "none",
            "svg.hashsalt": "tailgate",
            "text.parse_math": False,
            "text.color": MUTED,
            "font.size": 12,
            "axes.prop_cycle": cycler(color=[ACCENT, WARN, GOOD, BAD, OTHER]),
            "axes.edgecolor": GRID,
            "axes.labelcolor": MUTED,
            "axes.axisbelow": True,
            "axes.grid": True,
            "axes.grid.axis": "y",
            "axes.spines.left": False,
            "axes.spines.right": False,
            "axes.spines.top": False,
            "grid.color": GRID,
            "grid.linewidth": 1,
            "lines.linewidth": 2,
            "xtick.color": GRID,
            "xtick.labelcolor": MUTED,
            "xtick.major.pad": 7,
            "ytick.labelcolor": MUTED,
            "ytick.left": False,
            "ytick.major.pad": 2,
        }
    )
