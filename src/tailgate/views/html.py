"""HTML from templates/. Every value is escaped, and a page may load and run nothing."""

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
# A name may have 256 characters, which would fill a phone's screen wherever a sentence holds it.
_LONG_WORD = re.compile(r"(\S{40})\S{21,}(\S{20})")


class Verbatim(str):
    """An address or a form's value. It is escaped like any text, but never reworded."""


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
    pages.filters |= {
        "counted": counted,
        "coded": _coded,
        "csp_hash": _csp_hash,
        "verbatim": Verbatim,
    }
    pages.globals |= {"version": __version__, "words": wording}
    return pages


def _coded(text: str) -> Markup:
    """With flags and `commands` set as code, so that no line breaks after a flag's dashes."""
    parts = _CODE.split(plain(text))
    return Markup().join(
        Markup("<code>{}</code>").format(part.strip("`")) if place % 2 else _shown(part)
        for place, part in enumerate(parts)
    )


def _csp_hash(text: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()


def _shown(value: Any) -> Any:
    """Spells out control characters, but for line breaks, and cuts the middle from long words."""
    if value is None:
        return UNKNOWN
    if not isinstance(value, str) or isinstance(value, Markup | Verbatim):
        return value
    text = value if value.isprintable() else "\n".join(map(plain, value.split("\n")))
    return _LONG_WORD.sub("\\1\N{HORIZONTAL ELLIPSIS}\\2", text)


def _unless_unknown(formatter: Callable[[Any], str]) -> Callable[[Any], str]:
    return lambda value: UNKNOWN if value is None else formatter(value)


def load_drawing() -> None:
    """The slow start of a first page, for a thread to do while the records are read."""
    import_module("tailgate.views.charts")
    pages = environment()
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

    return render(template, report=report, link=link, charts=charts, **context)
