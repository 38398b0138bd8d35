"""Charts: drawn by matplotlib, and turned into SVG elements that take their colours from the page.

Draw with the colours named here and no others. Legends and users' names belong in the page's HTML,
where they can wrap. The report's charts come first, then the canvas, then the axes.
"""

import hashlib
import io
import math
import re
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import tzinfo
from functools import cache
from xml.etree import ElementTree

import matplotlib
import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from matplotlib.ticker import MaxNLocator, NullLocator

from tailgate.report.cache import Template
from tailgate.report.latency import Cell, Histogram, Point, Scatter
from tailgate.report.trends import Timeline
from tailgate.text import duration, plain
from tailgate.views.timeline import clock_ticks

# Stand-ins, each replaced by a class that reads the CSS variable of the same name.
_NAMES = ("ink", "muted", "grid", "surface", "normal", "accent", "good", "warn", "bad", "other")
_COLOURS = {f"#0101{index:02x}": name for index, name in enumerate(_NAMES)}
INK, MUTED, GRID, SURFACE, NORMAL, ACCENT, GOOD, WARN, BAD, OTHER = _COLOURS

# In CSS pixels. The margins leave room for the larger type that narrow screens get.
_WIDTH = 560
_LEFT, _RIGHT, _TOP, _BOTTOM = 74, 26, 12, 52
_LABEL_HEIGHT, _X_LABEL_BELOW, _Y_LABEL_LEFT = 22, 36, 58
_MOST_TICKS = 6
_NOT_XML = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]")
_DRAWING = threading.Lock()  # matplotlib is not thread-safe

Box = tuple[float, float, float, float]  # left, right, bottom, top


@dataclass(frozen=True)
class Mark:
    """What a drawn point says when hovered, and where it leads."""

    title: str
    href: str | None = None


def scatter(section: Scatter, name: str, link: Callable[[str], str] | None) -> Markup:
    figure, axes = new_chart("output tokens", "total time")
    axes.set(xscale="log", yscale="log")
    _points(axes, section.points)
    _cells(axes, section.cells)
    axes.autoscale_view()
    if section.fixed_ms is not None and section.output_token_ms is not None:
        tokens = np.geomspace(*axes.get_xlim(), 40)
        times = np.maximum(section.fixed_ms + section.output_token_ms * tokens, 1e-3)
        axes.plot(tokens, times, color=INK, linewidth=1.4, scalex=False, scaley=False)
    count_axis(axes.xaxis)
    duration_axis(axes.yaxis)
    marks = {
        str(place): Mark(_told(point), link(point.record_id) if link else None)
        for place, point in enumerate(section.points)
    }
    return inline_svg(figure, f"Output tokens against total time, {name}", marks)


def _points(axes: Axes, points: list[Point]) -> None:
    colours = [BAD if p.above_line else ACCENT if p.slow else NORMAL for p in points]
    for colour in (NORMAL, ACCENT, BAD):
        if places := [place for place, own in enumerate(colours) if own == colour]:
            x, y = np.array([(points[n].output_tokens, points[n].total_ms) for n in places]).T
            dots = axes.scatter(x, y, s=22, color=colour, alpha=0.7, linewidths=0)
            dots.set_urls([str(place) for place in places])


def _told(point: Point) -> str:
    took = f"{point.request_id or point.record_id}: {duration(point.total_ms)}"
    facts = (took, f"{point.output_tokens:,} tokens", point.replica, point.app, point.cause)
    return ", ".join(fact for fact in facts if fact)


def _cells(axes: Axes, cells: list[Cell]) -> None:
    most = max((cell.requests for cell in cells), default=1)
    for cell in cells:
        colour = BAD if 2 * cell.above_line >= cell.requests else ACCENT
        depth = 0.15 + 0.8 * (cell.requests / most) ** 0.5
        _boxes(axes, [(*cell.output_tokens, *cell.total_ms)], colour, depth)


def histogram(section: Histogram, measure: str, name: str) -> Markup:
    figure, axes = new_chart(f"{measure}, on a log scale", "requests")
    axes.set_xscale("log")
    boxes: dict[str, list[Box]] = {NORMAL: [], WARN: []}
    for bar in section.bins:
        inset = (bar.to_ms / bar.from_ms) ** 0.06
        slower = section.split_ms and (bar.from_ms * bar.to_ms) ** 0.5 >= section.split_ms
        box = (bar.from_ms * inset, bar.to_ms / inset, 0, bar.requests)
        boxes[WARN if slower else NORMAL].append(box)
    for colour, chosen in boxes.items():
        _boxes(axes, chosen, colour)
    axes.autoscale_view()
    axes.set_ylim(bottom=0)
    duration_axis(axes.xaxis)
    count_axis(axes.yaxis)
    return inline_svg(figure, f"Histogram of {measure}, {name}")


def timeline(section: Timeline, zone: tzinfo) -> Markup:
    """Stacked from the bottom, where a small share is easiest to follow."""
    figure, axes = new_chart(y_label="requests", height=270)
    step = section.bucket_s
    layers: dict[str, list[Box]] = {BAD: [], ACCENT: [], GRID: []}
    for bucket in section.buckets:
        start, tops = bucket.at.timestamp(), (0, bucket.system_slow, bucket.slow, bucket.requests)
        for place, boxes in enumerate(layers.values()):
            boxes.append((start + 0.07 * step, start + 0.93 * step, tops[place], tops[place + 1]))
    for colour, boxes in layers.items():
        _boxes(axes, [box for box in boxes if box[3] > box[2]], colour)
    first, last = section.buckets[0].at.timestamp(), section.buckets[-1].at.timestamp() + step
    top = 1.12 * max(bucket.requests for bucket in section.buckets)
    axes.set(xlim=(first, last), ylim=(0, top))
    events = [event for event in section.events if first <= event.at.timestamp() <= last]
    if events:
        times = [event.at.timestamp() for event in events]
        pins = axes.scatter(times, [top * 0.97] * len(times), 50, OTHER, marker="v")
        pins.set(urls=[str(place) for place in range(len(events))], clip_on=False)
    marks = {
        str(place): Mark(f"{e.at.astimezone(zone):%H:%M:%S} {e.replica or ''} {e.kind}")
        for place, e in enumerate(events)
    }
    clock_axis(axes.xaxis, zone)
    count_axis(axes.yaxis)
    return inline_svg(figure, "Slow requests over time", marks)


def hit_rate(section: Template, zone: tzinfo) -> Markup:
    figure, axes = new_chart(y_label="hit rate", height=200)
    times = [rate.at.timestamp() + section.bucket_s / 2 for rate in section.series]
    first, last = times[0] - section.bucket_s / 2, times[-1] + section.bucket_s / 2
    if drop := section.drop:
        until = drop.until.timestamp() if drop.until else last
        _boxes(axes, [(drop.since.timestamp(), until, 0, 1)], BAD, 0.12)
    baseline = drop.baseline if drop else section.hit_rate
    axes.axhline(baseline, color=MUTED, linewidth=1, linestyle="--")
    rates = [min(rate.hit_rate, 1) for rate in section.series]
    axes.plot(times, rates, color=ACCENT, marker="o", markersize=3, clip_on=False)
    axes.set(xlim=(first, last), ylim=(0, 1))
    clock_axis(axes.xaxis, zone)
    share_axis(axes.yaxis)
    return inline_svg(figure, f"Hit rate of {section.template} on {section.model}")


def _boxes(axes: Axes, boxes: list[Box], colour: str, alpha: float = 1) -> None:
    if boxes:
        corners = [[(x0, y0), (x1, y0), (x1, y1), (x0, y1)] for x0, x1, y0, y1 in boxes]
        axes.add_collection(PolyCollection(corners, facecolors=colour, linewidths=0, alpha=alpha))


def new_chart(x_label: str = "", y_label: str = "", height: int = 300) -> tuple[Figure, Axes]:
    """Sizes are CSS pixels in a half-width card; the page scales the chart to fit."""
    _configure()
    figure = Figure(figsize=(_WIDTH / 72, height / 72), dpi=72)
    bottom = _BOTTOM if x_label else _BOTTOM - _LABEL_HEIGHT
    across, up = _WIDTH - _LEFT - _RIGHT, height - _TOP - bottom
    axes = figure.add_axes((_LEFT / _WIDTH, bottom / height, across / _WIDTH, up / height))
    axes.set_xlabel(x_label)
    axes.set_ylabel(y_label)
    axes.xaxis.set_label_coords(0.5, -_X_LABEL_BELOW / up)
    axes.yaxis.set_label_coords(-_Y_LABEL_LEFT / across, 0.5)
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
    if mark and mark.href:  # no Tab stop, as there are hundreds, and a table lists the slowest
        link.attrib = {"href": mark.href, "class": "mark", "tabindex": "-1"}
    else:
        link.tag, link.attrib = "g", {"class": "mark"}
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


def duration_axis(axis: Axis) -> None:
    """Of milliseconds. Like the other axes it reads the limits, so call it after drawing."""
    ticks = _ticks(axis)
    _label(axis, ticks, [_short_duration(ms) for ms in ticks])


def count_axis(axis: Axis) -> None:
    """Linear or logarithmic."""
    ticks = _ticks(axis, integer=max(axis.get_view_interval()) >= 2)
    _label(axis, ticks, [_short_count(count) for count in ticks])


def share_axis(axis: Axis) -> None:
    """Of fractions, shown as percentages."""
    ticks = _ticks(axis)
    _label(axis, ticks, [f"{share * 100:g}%" for share in ticks])


def factor_axis(axis: Axis) -> None:
    ticks = _ticks(axis)
    _label(axis, ticks, [f"{factor:g}" for factor in ticks])


def clock_axis(axis: Axis, zone: tzinfo) -> None:
    """Of Unix seconds."""
    ticks = clock_ticks(*axis.get_view_interval(), zone)
    _label(axis, list(ticks), list(ticks.values()))


def _ticks(axis: Axis, integer: bool = False) -> list[float]:
    low, high = sorted(axis.get_view_interval())
    if axis.get_scale() == "log" and high > 4 * low:
        powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
        for leads in ((1, 2, 5), (1, 3), (1,)):
            ticks = [lead * 10.0**power for power in powers for lead in leads]
            ticks = [tick for tick in ticks if low <= tick <= high]
            if len(ticks) <= _MOST_TICKS:
                break
        return ticks[:: math.ceil(len(ticks) / _MOST_TICKS)]
    locator = MaxNLocator(_MOST_TICKS - 1, steps=[1, 2, 5, 10], integer=integer)
    return [float(tick) for tick in locator.tick_values(low, high) if low <= tick <= high]


def _label(axis: Axis, ticks: Sequence[float], labels: Sequence[str]) -> None:
    axis.set_ticks(ticks, labels)
    axis.set_minor_locator(NullLocator())


def _short_duration(ms: float) -> str:
    if ms == 0:
        return "0"
    return f"{ms / 1000:g} s" if abs(ms) >= 1000 else f"{ms:g} ms"


def _short_count(count: float) -> str:
    for size, letter in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if abs(count) >= size:
            return f"{count / size:g}{letter}"
    return f"{count:g}"
