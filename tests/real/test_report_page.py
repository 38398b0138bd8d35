"""The HTML report in Chromium."""

from datetime import UTC

import pytest

from tailgate.report.build import load_report
from tailgate.store.query import Selection
from tailgate.store.records import RecordStore
from tailgate.views.html import report_html
from tests.real.browser import browser  # noqa: F401
from tests.report.stores import story, write_store

pytestmark = pytest.mark.real

NAME = "=1+1</title><img src=x.png onerror=document.title=1>$\\x$ {{7*7}} \"'\x1b" + "W" * 40
SHOWN = NAME.replace("\x1b", r"\x1b")
TOO_SMALL_PX = 8.5


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    store = write_store(folder, story(lambda kind, plain: NAME + plain))
    text = report_html(load_report(RecordStore(str(store)), Selection(), UTC))
    (path := folder / "report.html").write_text(text, encoding="utf-8")
    return path


def brightness(colour):
    return sum(map(int, colour.removeprefix("rgb(").removesuffix(")").split(","))) / 3


async def test_it_reads_in_both_themes_and_widths_and_loads_nothing(browser, page):  # noqa: F811
    for scheme, width in (("light", 1400), ("dark", 400)):
        tab = await browser.open(page, scheme, width, java_script_enabled=scheme == "dark")
        assert (await tab.page.text_content("h1")).startswith("The system is at fault")
        assert f"replica {SHOWN}pod-3" in await tab.page.locator(".finding").first.text_content()
        assert await tab.page.locator("img, script").count() == 0
        assert await tab.page.locator(".chart").count() == 5
        assert (tab.outside, tab.errors) == ([], [])
        assert not await tab.scrolls_sideways()

        ground = brightness(await tab.style(".card", "background-color"))
        assert (ground < 128) == (scheme == "dark")
        assert abs(brightness(await tab.style(".chart text", "fill")) - ground) > 100
        scale = (await tab.page.locator(".chart").first.bounding_box())["width"] / 560
        assert scale * float((await tab.style(".chart text", "font-size"))[:-2]) > TOO_SMALL_PX


async def test_it_prints_dark_on_white_from_a_dark_screen(browser, page):  # noqa: F811
    tab = await browser.open(page, "dark", 720)
    await tab.page.emulate_media(media="print")
    assert brightness(await tab.style("body", "background-color")) == 255
    assert brightness(await tab.style("h1", "color")) < 60
    assert not await tab.page.locator("nav").is_visible()
    assert not await tab.scrolls_sideways()
