"""The report as one page, for a file and for the web UI."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

from tailgate.views.report import cache_readings, objective_readings, readings, words
from tailgate.views.report.contents import Report


def load_drawing() -> None:
    """The slow start of a first page, for a thread to do while the records are read."""
    import_module("tailgate.views.charts.report")
    pages = import_module("tailgate.views.html").environment()
    for name in pages.list_templates(filter_func=lambda name: name.startswith("report")):
        pages.get_template(name)


def report_html(
    report: Report,
    link: Callable[[str], str] | None = None,
    template: str = "report.html",
    **context: Any,
) -> str:
    """`link` gives a record ID's URL. `template` may extend report.html, and gets `context`."""
    from tailgate.views.charts import report as charts  # matplotlib takes a while to load
    from tailgate.views.html import render

    return render(
        template,
        report=report,
        link=link,
        charts=charts,
        words=words,
        readings=readings,
        cache_readings=cache_readings,
        objective_readings=objective_readings,
        **context,
    )
