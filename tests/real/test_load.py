"""`tailgate load` against a real engine, and its page in a real browser."""

import json

import pytest

from tests.real.browser import browser  # noqa: F401
from tests.real.engines import MODEL, Vllm
from tests.support.process import run

pytestmark = [pytest.mark.real, pytest.mark.timeout(Vllm.ready_within_s + 120)]


@pytest.mark.quiet
@pytest.mark.parametrize("route", ["", "/v1/messages"])
async def test_the_gap_between_cold_and_warm(engine, tmp_path, route):
    ran = await run(
        *(tmp_path, "load", "cold", "--url", engine.url + route, "--model", MODEL, "--json"),
        *("--warm", "--requests", 1, "--prefix-tokens", 260, "--question-tokens", 4),
        *("--output-tokens", 2),
    )
    assert ran.code == 0, ran.err
    cold, warm = json.loads(ran.out)["records"]
    assert 264 <= cold["input_tokens"] <= 300  # a word is a token, and the chat template adds some
    assert cold["cached_tokens"] < 16 and warm["cached_tokens"] >= 256
    assert cold["ttft_ms"] > 1.5 * warm["ttft_ms"]


async def test_the_page(harness, browser, tmp_path):  # noqa: F811
    (replica,) = await harness.simulated(1, prefill_ms=2)
    label = "<script>alert(1)</script>"
    ran = await run(
        *(tmp_path, "load", "ttl", "--url", replica.url, "--model", "m", "--intervals", "50ms"),
        *("--label", label, "--html", "ttl.html"),
    )
    assert ran.code == 0, ran.err
    tab = await browser.open(tmp_path / "ttl.html", width=390)
    assert "stays cached for at least" in await tab.page.inner_text("h1")
    assert label in await tab.page.inner_text("main")
    assert await tab.page.locator("svg.chart").count() == 2
    assert not (tab.errors or tab.outside or await tab.scrolls_sideways())
