"""A plan in words, as tables and as plots, for the terminal and for a page."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Iterator
from datetime import tzinfo
from typing import TYPE_CHECKING, NamedTuple

from tailgate.report.find import period
from tailgate.report.measures import Spread
from tailgate.report.plan import PERCENTILES, Copies, Fact, ModelPlan, Plan, Point, Question, Times
from tailgate.text import counted, duration, duration_or_dash, number, percent, plain
from tailgate.views.terminal import aligned, plain_console
from tailgate.views.wording import model_name

if TYPE_CHECKING:
    from markupsafe import Markup

Legend = list[tuple[str, str]]  # colours, and what they stand for

NAMES = {"ttft_ms": "TTFT", "tpot_ms": "TPOT", "total_ms": "total time"}
_WIDEST = 100
_MUCH_WORSE = 2  # times the plan's
_BAR_HEAD = "total P95"
_LOG_SCALE_FROM = 12  # times the least value


class Table(NamedTuple):
    head: list[str]
    rows: list[list[str]]


def change(question: Question, model: ModelPlan) -> str:
    """Such as "With 2 replicas instead of 3 and 1.5 times the traffic"."""
    had, changes = model.as_it_was.replicas, []
    if model.replicas != had:
        changes.append(f"{counted(model.replicas, 'replica')} instead of {had}")
    if question.traffic != 1:
        changes.append(f"{question.traffic:g} times the traffic")
    changes += [f"{name}={_value(value)}" for name, value in question.settings.items()]
    changes += [f"no requests from {app}" for app in question.without]
    if not changes:
        return f"As it is, on {counted(had, 'replica')}"
    return "With " + " and ".join(filter(None, (", ".join(changes[:-1]), changes[-1])))


def headline(question: Question, model: ModelPlan) -> str:
    lead = change(question, model)
    if not model.total_ms:
        return f"{lead}, no request would succeed."
    told = [
        f"{NAMES[name]} would {_from_to(_about(old.p95), _about(new.p95))}"
        for name in ("ttft_ms", "total_ms")
        if (new := getattr(model, name)) and (old := getattr(model.as_it_was.recorded, name))
    ]
    trouble = "requests would pile up in queues. The" if model.overloaded else "the"
    fails = f" {model.failed:,} of {model.requests:,} requests would fail." * bool(model.failed)
    return f"{lead}, {trouble} P95 of {', and that of '.join(told)}.{fails}{_warning(model)}"


def _from_to(old: str, new: str) -> str:
    return f"stay at about {old}" if new == old else f"be {new} (was {old})"


def _warning(model: ModelPlan) -> str:
    """The doubts that are too large to leave to the table."""
    rough = " This is only a rough guide, and the notes say why." * model.rough
    for name in _plotted(model):
        likely, worst = (_time(each, name, "p95") for each in (model, model.high))
        if likely and worst and worst > _MUCH_WORSE * likely:
            return f" But the P95 of {NAMES[name]} could reach {_about(worst)}.{rough}"
    return rough


def tone(model: ModelPlan) -> str:
    if model.overloaded or model.failed or model.holds_slo is False:
        return "bad"
    if model.high.holds_slo is False or model.beyond_seen or _warning(model):
        return "warn"
    return "good" if model.holds_slo else "accent"


def scope(plan: Plan, zone: tzinfo) -> str:
    return f"From the records of {period(plan.since, plan.until, zone)} in {plan.store}."


def answers(question: Question, model: ModelPlan) -> Iterator[tuple[str, str]]:
    """On the SLO, the replicas that it needs, and the knee."""
    if not model.slos:
        yield "SLO", "None applies. Give one, such as ttft=2s,target=99%, to see what it needs."
    elif model.slo_attainment is None or not (copies := model.replicas_for_slo):
        yield "SLO", f"No recorded request can be judged by it. It is {_slos(model)}."
    else:
        verdict = "Holds" if model.holds_slo else "Is missed"
        if model.rough or model.low.holds_slo != model.high.holds_slo:
            verdict = "May hold" if model.holds_slo else "Is probably missed"
        least, most = (percent(end.slo_attainment or 0) for end in (model.high, model.low))
        met = f"{percent(model.slo_attainment)} of requests meet it"
        met += f" (range: {least} to {most})" * (least != most)
        yield "SLO", f"{verdict}: {met}. It is {_slos(model)}."
        yield "replicas", _needed(copies, model.rough)
    if not (knee := model.knee):
        yield "knee", "None lies within the traffic that was tried."
        return
    side = "before" if question.traffic <= knee.traffic else "past"
    unseen = " No record shows that much load, so it may well come earlier." * knee.beyond_seen
    yield (
        "knee",
        f"At about {_rounded(knee.traffic):g} times the recorded traffic, or "
        f"{_rounded(knee.requests_per_s):g} requests a second, on "
        f"{counted(model.replicas, 'replica')}. The plan lies {side} it.{unseen}",
    )


def _needed(copies: Copies, is_rough: bool) -> str:
    if copies.replicas is None:
        return f"Even {copies.most_tried} would miss the SLO. No more were tried."
    if copies.at_worst == copies.replicas:
        return f"The SLO {'probably ' * is_rough}needs {copies.replicas}."
    worst = (
        f"it needs {copies.at_worst}" if copies.at_worst else f"even {copies.most_tried} miss it"
    )
    return f"The SLO probably needs {copies.replicas}. At the slow end of the range, {worst}."


def _slos(model: ModelPlan) -> str:
    told = []
    for name, slo in model.slos.items():
        limits = [f"{NAMES[key]} within {duration(slo[key])}" for key in NAMES if key in slo]
        whose = f"{name} " * (len(model.slos) > 1 or name == "batch")
        share = f"{slo['target'] * 100:g}% of {whose}requests"
        told.append(f"{' and '.join(limits) or 'an answer'} for {share}")
    return "; ".join(told)


def percentiles(model: ModelPlan) -> Table:
    was, rows = model.as_it_was, []
    for name, words in NAMES.items():
        for at in PERCENTILES if getattr(was.recorded, name) else ():
            error = was.error.get(name, {}).get(at)
            low, high = (_about(_time(end, name, at)) for end in (model.low, model.high))
            rows.append(
                [
                    f"{words} {at.upper()}",
                    *(
                        duration_or_dash(_time(each, name, at))
                        for each in (was.recorded, was.replayed)
                    ),
                    "-" if error is None else f"{round(error * 100):+d}%",
                    duration_or_dash(_time(model, name, at)),
                    f"{low} to {high}",
                ]
            )
    return Table(["", "recorded", "replayed", "error", "plan", "its range"], rows)


def curve(question: Question, model: ModelPlan) -> Table:
    shown = [(name, at) for name in _plotted(model) for at in ("p50", "p95")]
    with_slo = model.slo_attainment is not None
    head = ["traffic", "requests/s", *(f"{NAMES[n].split()[0]} {at.upper()}" for n, at in shown)]
    rows = [
        [
            f"{point.traffic:.3g}x",
            number(point.requests_per_s),
            *(duration_or_dash(_time(point, name, at)) for name, at in shown),
            *[percent(point.slo_attainment or 0)] * with_slo,
            ", ".join(_remarks(question, model, point)),
        ]
        for point in model.curve
    ]
    return Table([*head, *["SLO"] * with_slo, ""], rows)


def _remarks(question: Question, model: ModelPlan, point: Point) -> Iterator[str]:
    if point.traffic == question.traffic:
        yield "plan"
    if (knee := model.knee) and point is min(
        model.curve, key=lambda each: abs(math.log(each.traffic / knee.traffic))
    ):
        yield "knee"
    if point.failed:
        yield f"{percent(point.failed / point.requests)} fail"
    elif point.beyond_seen:
        yield "unseen"


def facts(model: ModelPlan) -> list[tuple[str, str]]:
    """What the replay took the fleet to be, by where that came from."""
    sources = {"fitted": "fitted", "records": "recorded", "settings": "settings"}
    grouped: dict[str, list[Fact]] = {}
    for fact in model.as_it_was.facts:
        grouped.setdefault(sources.get(fact.source, "assumed"), []).append(fact)
    return [
        (source, ", ".join(f"{fact.name}={_value(fact.value)}" for fact in own))
        for source, own in grouped.items()
    ]


def _value(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.3g}" if value < 100 else f"{value:.0f}"
    return "unlimited" if value is None else str(value).lower()


def _time(times: Times, name: str, at: str) -> float | None:
    spread: Spread | None = getattr(times, name)
    return getattr(spread, at) if spread else None


def _rounded(value: float) -> float:
    """To two digits, as no plan is good for more."""
    return float(f"{value:.2g}")


def _about(ms: float | None) -> str:
    if ms is None:
        return "-"
    if ms >= 120_000:
        return f"{_rounded(ms / 60_000):g} min"
    rounded = _rounded(ms)
    return f"{rounded / 1000:g} s" if rounded >= 1000 else f"{rounded:g} ms"


def _plotted(model: ModelPlan) -> list[str]:
    return [name for name in ("ttft_ms", "total_ms") if getattr(model.as_it_was.recorded, name)]


def print_plan(plan: Plan, zone: tzinfo) -> None:
    console = plain_console(soft_wrap=True)
    width = min(console.width, _WIDEST)

    def say(name: str, text: str, style: str | None = None) -> None:
        lead = f"{name:10}" if name else ""
        wrapper = textwrap.TextWrapper(width, lead, " " * len(lead), break_on_hyphens=False)
        lines = wrapper.fill(plain(text)).encode(console.encoding, "backslashreplace")
        console.print(lines.decode(console.encoding), style=style)

    def show(table: Table, numbers: range) -> None:
        head, *rows = aligned([table.head, *table.rows], numbers)
        console.print("\n" + head, style="dim")
        console.print("\n".join(rows) + "\n")

    for model in plan.models:
        name = f"{model_name(model.model)}: " * (len(plan.models) > 1)
        say(
            "",
            name + headline(plan.question, model),
            "bold red" if tone(model) == "bad" else "bold",
        )
        show(percentiles(model), range(1, 5))
        for answer in answers(plan.question, model):
            say(*answer)
        table = curve(plan.question, model)
        show(_with_bars(table, model, width), range(len(table.head) - 1))
        for line in (*(("note", note) for note in model.notes), *facts(model)):
            say(*line)
        console.print()
    for note in (*plan.notes, scope(plan, zone)):
        say("", note, "dim")


def _with_bars(table: Table, model: ModelPlan, width: int) -> Table:
    """In the room that the table leaves, if any."""
    room = width - max(map(len, aligned([table.head, *table.rows]))) - 2
    if room < len(_BAR_HEAD):
        return table
    times = [_time(point, "total_ms", "p95") or 0 for point in model.curve]
    bars = [_BAR_HEAD, *("#" * math.ceil(room * ms / (max(times) or 1)) for ms in times)]
    head, *rows = (
        [*row[:-1], bar, row[-1]] for row, bar in zip([table.head, *table.rows], bars, strict=True)
    )
    return Table(head, rows)


def plots(question: Question, model: ModelPlan) -> Iterator[tuple[str, Markup, Legend]]:
    """Each with its title."""
    from tailgate.views import charts  # matplotlib takes a while to load

    for name in _plotted(model):
        points = [point for point in model.curve if getattr(point, name)]
        if len(points) < 2:
            continue
        figure, axes = charts.new_chart("times the recorded traffic", NAMES[name])
        factors = [point.traffic for point in points]
        lines = {"p50": charts.MUTED, "p95": charts.ACCENT, "p99": charts.OTHER}
        times = {at: [_time(point, name, at) or 0 for point in points] for at in lines}
        for at, colour in lines.items():
            axes.plot(factors, times[at], "o-", color=colour, markersize=4)
        if unseen := [point.traffic for point in points if point.beyond_seen]:
            axes.axvspan(min(unseen), max(factors), color=charts.WARN, alpha=0.1, linewidth=0)
        if model.knee:
            axes.axvline(model.knee.traffic, color=charts.BAD, linewidth=1.4)
        axes.axvline(question.traffic, color=charts.INK, linewidth=1, linestyle="--")
        if limit := model.slos.get("interactive", {}).get(name):
            axes.axhline(limit, color=charts.GOOD, linewidth=1.4)
        if max(times["p99"]) > _LOG_SCALE_FROM * min(times["p50"]) > 0:
            axes.set_yscale("log")
        else:
            axes.set_ylim(bottom=0)
        axes.set_xlim(left=0)
        charts.factor_axis(axes.xaxis)
        charts.duration_axis(axes.yaxis)
        title = f"{NAMES[name][0].upper()}{NAMES[name][1:]} against traffic"
        svg = charts.inline_svg(figure, f"{title}, {model_name(model.model)}")
        yield title, svg, _legend(model, has_limit=bool(limit))


def _legend(model: ModelPlan, has_limit: bool) -> Legend:
    entries = [("muted", "P50"), ("accent", "P95"), ("other", "P99"), ("ink line", "this plan")]
    entries += [("bad line", "the knee")] * bool(model.knee)
    entries += [("good line", "the SLO's limit")] * has_limit
    unseen = any(point.beyond_seen for point in model.curve)
    return entries + [("warn", "more load than the records show")] * unseen
