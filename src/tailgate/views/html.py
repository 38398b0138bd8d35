"""Pages from templates/. Every value is escaped, and a page may load and run nothing.

The report as one page, for a file and for the web UI.
"""

import base64
import hashlib
import re
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from tailgate import __version__
from tailgate.report.contents import Report
from tailgate.text import counted, duration, number, percent, plain
from tailgate.views import wording

UNKNOWN = "\N{EN DASH}"
_CODE = re.compile(r"(`[^`]+`|(?<![\w-])--[a-z][\w-]*)")


def render(template: str, /, **context: Any) -> str:
    return environment().get_template(template).render(context)


@cache
def environment() -> Environment:
    pages = Environment(
        loader=PackageLoader("tailgate.views"),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_shown,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    for formatter in (duration, number, percent, plain):
        pages.filters[formatter.__name__] = _unless_unknown(formatter)
    pages.filters |= {"counted": counted, "coded": coded, "csp_hash": csp_hash}
    pages.globals["version"] = __version__
    return pages


def coded(text: str) -> Markup:
    """With flags and `commands` set as code, so that no line breaks after a flag's dashes."""
    parts = _CODE.split(plain(text))
    return Markup().join(
        Markup("<code>{}</code>").format(part.strip("`")) if place % 2 else part
        for place, part in enumerate(parts)
    )


def csp_hash(text: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()


def _shown(value: Any) -> Any:
    """Control characters in any text are spelled out, but for line breaks."""
    if value is None:
        return UNKNOWN
    if not isinstance(value, str) or isinstance(value, Markup) or value.isprintable():
        return value
    return "\n".join(map(plain, value.split("\n")))


def _unless_unknown(formatter: Callable[[Any], str]) -> Callable[[Any], str]:
    return lambda value: UNKNOWN if value is None else formatter(value)


def load_drawing() -> None:
    """The slow start of a first page, for a thread to do while the records are read."""
    import_module("tailgate.views.charts")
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
    from tailgate.views import charts  # matplotlib takes a while to load

    return render(
        template,
        report=report,
        link=link,
        charts=charts,
        words=wording,
        readings=wording,
        cache_readings=wording,
        objective_readings=wording,
        **context,
    )
