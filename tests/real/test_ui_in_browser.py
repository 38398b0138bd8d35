"""`tailgate ui` in Chromium."""

from datetime import UTC, datetime
from itertools import pairwise

import pytest
from msgspec.structs import replace

from tailgate.store.records import RecordStore
from tests.real.browser import browser  # noqa: F401
from tests.real.postgres import Postgres
from tests.support.complaints import MARKUP, incident, stored, streamed, twenty_minutes
from tests.support.ui import running_ui

pytestmark = pytest.mark.real

LONG = "r" * 256
TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"
JOINED = "\N{WOMAN}\N{ZERO WIDTH JOINER}\N{PERSONAL COMPUTER} \u0645\u06cc\u200c\u0631\u0648\u0645"


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ui")
    odd = streamed(600, request_id=MARKUP, app=MARKUP, replica="good-1", queue_ms=9000)
    stored(folder / "tailgate.db", odd, *twenty_minutes())
    with running_ui(folder, "--token-env", "TOKEN", env={"TOKEN": "s3cret"}) as address:
        yield address


async def signed_in(chromium, url, scheme="light", width=1400):
    tab = await chromium.open(url, scheme, width)
    tab.page.set_default_timeout(90_000)  # the first report loads matplotlib
    await tab.page.get_by_label("Token").fill("s3cret")
    await press(tab.page, "Sign in")
    tab.errors.clear()  # the 401 of the sign-in page
    return tab


async def press(page, button):
    await follow(page, page.get_by_role("button", name=button, exact=True))


async def follow(page, link):
    async with page.expect_navigation():
        await link.click()


async def check_both_schemes(tab):
    for scheme, background in (("dark", "rgb(14, 17, 22)"), ("light", "rgb(245, 246, 248)")):
        await tab.page.emulate_media(color_scheme=scheme)
        assert await tab.style("body", "background-color") == background
        assert await tab.style("input:visible", "color") != await tab.style(
            "input:visible", "background-color"
        )


async def test_click_a_point_filter_and_search(browser, url):  # noqa: F811
    tab = await signed_in(browser, f"{url}/report")
    page = tab.page
    await check_both_schemes(tab)
    assert await page.evaluate("document.cookie") == ""

    # The healthy line takes no click from the points under it, and no point is a Tab stop.
    assert await tab.style(".chart .stroke-ink", "pointer-events") == "none"
    assert await page.locator(".chart a:not([tabindex='-1'])").count() == 0
    await follow(page, page.locator(".chart a[href]", has_text="slow").last)
    assert await page.locator("#verdict").inner_text() == "system"
    assert "slow_replica" in await page.locator(".finding").first.inner_text()
    own, peers = await page.locator("tr", has_text="decode").locator("rect").all()
    assert (await own.bounding_box())["width"] > 3 * (await peers.bounding_box())["width"]

    await check_both_schemes(tab)

    await page.go_back()
    await page.get_by_label("Replica", exact=True).fill("good-1")
    await page.get_by_label("Time zone").fill("europe/paris")
    await press(page, "Apply")
    assert "181" in await page.locator(".verdict").inner_text()

    await page.get_by_role("searchbox").fill("2 March 2026 11:40")
    await press(page, "Find")
    assert set(await page.locator("#found td.replica").all_inner_texts()) == {"good-1"}
    await check_both_schemes(tab)
    slowest = page.locator("#found .id a").first
    assert (await slowest.inner_text()).startswith("<script>alert(1)</script>")
    await follow(page, slowest)
    await page.get_by_label("Time that the client measured").fill("20000")
    await press(page, "Compare")
    claims, stages = await page.locator(".waterfall").all_inner_texts()
    assert "healthy" in claims
    assert "outside the gateway" in stages

    await page.get_by_role("searchbox").fill("r301")
    await press(page, "Find")
    assert await page.locator("#verdict").inner_text() == "normal"
    assert "s3cret" not in page.url
    assert (tab.outside, tab.errors) == ([], [])


async def test_someone_paged_goes_from_the_link_to_the_cause_on_a_phone(browser, tmp_path):  # noqa: F811
    records = twenty_minutes()
    records[301:304] = [replace(r, trace_id=TRACE) for r in records[301:304]]
    renamed = [replace(r, replica=LONG, app=JOINED) if r.replica == "slow" else r for r in records]
    fault = incident(replica=LONG, summary=f"replica {LONG} is slow", fix=f"Exclude {LONG}.")
    fault.worst_records = [records[310].record_id]
    with Postgres() as server:
        store = stored(server.new_database(), *renamed)
        RecordStore(store).save_incidents([fault], datetime.now(UTC))
        flags = ("--records", store, "--token-env", "TOKEN")
        with running_ui(tmp_path, *flags, env={"TOKEN": "s3cret"}) as address:
            tab = await signed_in(browser, f"{address}/incidents/i1?utm_source=x", "dark", 360)
            page = tab.page

            async def check_it_fits():
                box = await page.get_by_role("searchbox").bounding_box()
                assert 0 < box["x"] < box["x"] + 200 < box["x"] + box["width"] < 360
                assert not await tab.scrolls_sideways()

            await check_it_fits()
            assert (await page.locator("h1").bounding_box())["height"] < 200
            cause = await page.locator("#found .badge").bounding_box()
            assert cause["x"] + cause["width"] < 360
            ticks = await page.locator("svg.axis .fill-muted:visible").all()
            boxes = [await tick.bounding_box() for tick in ticks]
            assert boxes[1:]
            assert all(a["x"] + a["width"] < b["x"] for a, b in pairwise(boxes))
            assert await page.locator("svg a:not([tabindex='-1'])").count() == 0
            await follow(page, page.locator("svg.lane a:has(.fill-bad)").first)
            assert await page.locator("#verdict").inner_text() == "system"
            await check_it_fits()

            await follow(page, page.get_by_role("link", name="Incidents"))
            await check_it_fits()
            await follow(page, page.get_by_role("link", name="See the evidence"))
            await follow(page, page.get_by_role("link", name=JOINED, exact=True))
            await press(page, "Search")  # the filter must survive its own form
            assert await page.locator("#found td.app").all_inner_texts() == [JOINED] * 30
            await check_it_fits()

            await follow(page, page.get_by_role("link", name="Started"))
            assert await page.locator("#found .id").first.inner_text() == "r300"

            await page.get_by_role("searchbox").fill(f"00-{TRACE.upper()}-00F067AA0BA902B7-01")
            await press(page, "Find")
            bars = [await bar.bounding_box() for bar in await page.locator("#run rect").all()]
            assert len(bars) == 5  # three calls and the two gaps, each beginning where one ends
            assert all(abs(a["x"] + a["width"] - b["x"]) < 1 for a, b in pairwise(bars))
            await check_it_fits()

            await page.set_viewport_size({"width": 1280, "height": 800})
            await page.goto(f"{address}/find?q=2026-03-02+10:40")
            table, card = (page.locator(each) for each in ("#found", ".scroll:has(#found)"))
            assert (await table.bounding_box())["width"] <= (await card.bounding_box())["width"]

            await press(page, "Sign out")
            await page.goto(f"{address}/incidents/i1")
            assert await page.locator("h1").inner_text() == "Sign in"
