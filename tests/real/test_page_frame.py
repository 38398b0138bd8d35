"""What every page gets from base.html and the chart canvas."""

import pytest

from tailgate.views import charts
from tailgate.views.charts import count_axis, duration_axis
from tailgate.views.html import environment
from tests.real.browser import browser  # noqa: F401

pytestmark = pytest.mark.real

NAME = "<b>$x^2$</b> 模型"
PAGE = """{% extends "base.html" %}{% block style %}h1 { order: 3; }{% endblock %}
{% block body %}<h1>{{ name }}</h1>{{ chart }}{{ extra | safe }}{% endblock %}"""


def write_page(folder, extra=""):
    figure, axes = charts.new_chart(NAME, "time\x1b")
    axes.scatter([1, 20], [5, 3000], color=charts.BAD).set_urls(["0", "1"])
    axes.set_yscale("log")
    count_axis(axes.xaxis)
    duration_axis(axes.yaxis)
    chart = charts.inline_svg(figure, NAME, {"0": charts.Mark(NAME, "#first")})
    page = environment().from_string(PAGE).render(name=NAME + "\x1b", chart=chart, extra=extra)
    (path := folder / "page.html").write_text(page, encoding="utf-8")
    return path


async def test_a_chart_follows_the_theme_and_names_stay_text(browser, tmp_path):  # noqa: F811
    fills = set()
    for scheme in ("light", "dark"):
        tab = await browser.open(write_page(tmp_path), scheme)
        fills.add(await tab.style(".chart .fill-bad", "fill"))
        assert await tab.page.text_content("h1") == NAME + r"\x1b"
        assert {NAME, "1 s"} < set(await tab.page.locator(".chart text").all_text_contents())
        assert await tab.page.get_attribute(".chart a", "href") == "#first"
        assert await tab.style("h1", "order") == "3"
        assert (tab.outside, tab.errors) == ([], [])
    assert len(fills) == 2


async def test_the_policy_stops_a_script_that_got_in(browser, tmp_path):  # noqa: F811
    tab = await browser.open(write_page(tmp_path, "<script>document.title = 'ran'</script>"))
    assert await tab.page.title() == "tailgate"
    assert "Content Security Policy" in tab.errors[0]
