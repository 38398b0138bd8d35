"""`tailgate ui` in Chromium."""

import pytest

from tests.real.browser import browser  # noqa: F401
from tests.support.complaints import MARKUP, stored, streamed, twenty_minutes
from tests.support.ui import running_ui

pytestmark = pytest.mark.real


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
    async with page.expect_navigation():
        await page.get_by_role("button", name=button, exact=True).click()


async def check_both_schemes(tab):
    for scheme, background in (("dark", "rgb(14, 17, 22)"), ("light", "rgb(245, 246, 248)")):
        await tab.page.emulate_media(color_scheme=scheme)
        assert await tab.style("body", "background-color") == background
        assert await tab.style("input:visible", "color") != await tab.style(
            "input:visible", "background-color"
        )


async def test_click_a_point_filter_and_search(browser, url):  # noqa: F811
    tab = await signed_in(browser, url)
    page = tab.page
    await check_both_schemes(tab)
    assert await page.evaluate("document.cookie") == ""

    async with page.expect_navigation():
        await page.locator(".chart a[href]", has_text="slow").last.click()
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
    assert set(await page.locator("#found td:nth-child(7)").all_inner_texts()) == {"good-1"}
    await check_both_schemes(tab)
    slowest = page.locator("#found a").first
    assert (await slowest.inner_text()).startswith("<script>alert(1)</script>")
    async with page.expect_navigation():
        await slowest.click()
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


async def test_a_shared_link_survives_signing_in_and_fits_a_phone(browser, url):  # noqa: F811
    tab = await signed_in(browser, f"{url}/explain?id=r300", "dark", width=390)
    assert await tab.page.locator("#verdict").inner_text() == "system"
    assert not await tab.scrolls_sideways()
    await tab.page.goto(f"{url}/find?q=2026-03-02+10:40")
    assert not await tab.scrolls_sideways()
