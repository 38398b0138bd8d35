import asyncio
import html
import re
import threading
import time

import httpx2
import pytest

from tailgate.config import Address, Settings
from tailgate.views.web import COOKIE, SESSION_S, Builder, access_to
from tests.support.complaints import MARKUP, stored, streamed, tailgate, twenty_minutes
from tests.support.ui import running_ui, visiting
from tests.support.waiting import eventually

PAGES = ("/", "/find?q=2026-03-02+10:40", "/explain?id=r300", "/report", "/plan")


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    odd = streamed(600, request_id=MARKUP, app=MARKUP, replica=MARKUP, queue_ms=9000)
    return stored(tmp_path_factory.mktemp("ui") / "t.db", odd, *twenty_minutes())


async def test_on_loopback_only_local_names_are_served_on_any_port(store):
    async with visiting(store) as http:

        async def status(host):
            return (await http.get("/find", headers={"host": host})).status_code

        for host in ("localhost:9999", "127.0.0.1", "[::1]:8090", "LOCALHOST"):
            assert await status(host) == 200
        for host in ("site.example", "127.0.0.1.example:8090", "localhost@site.example", ""):
            assert await status(host) == 403
    async with visiting(store, on_loopback=False) as http:
        assert await status("tailgate.example") == 200


async def test_a_token_guards_all_but_healthz_and_is_taken_from_no_url(store):
    async with visiting(store, b"s3cret", on_loopback=False) as http:
        assert (await http.get("/healthz")).status_code == 200
        for path in (*PAGES, "/incidents/i1", "/metrics", "/nowhere", "/?token=s3cret"):
            answer = await http.get(path, headers={"authorization": "Bearer wrong"})
            assert (answer.status_code, "s3cret" in answer.text) == (401, False)
        answer = await http.get(PAGES[2], headers={"authorization": "bearer s3cret"})
        assert answer.status_code == 200


async def test_signing_in_leads_on_to_the_page_asked_for_without_a_pasted_token(store):
    async with visiting(store, b"s3cret") as http:
        form = await http.get("/incidents/i1?token=s3cret&tz=UTC&click_token=1")
    assert 'name="next" value="/incidents/i1?tz=UTC"' in form.text


async def test_metrics_need_no_token_on_loopback(store):
    async with visiting(store, b"s3cret") as http:
        assert (await http.get("/metrics")).status_code == 200
        assert (await http.get("/metrics", headers={"host": "site.example"})).status_code == 403


async def test_signing_in_gives_a_cookie_that_expires_and_is_not_the_token(store, monkeypatch):
    async with visiting(store, b"s3cret") as http:
        assert (await http.post("/login", data={"token": "é"})).status_code == 401
        assert (await http.post("/login", data={"token": "x" * 20_000})).status_code == 413
        answer = await http.post("/login", data={"token": "s3cret", "next": "//site.example"})
        assert answer.headers["location"] == "/"
        assert "HttpOnly" in answer.headers["set-cookie"]
        assert "s3cret" not in answer.headers["set-cookie"]
        assert (await http.get("/find")).status_code == 200
        prolonged = {"cookie": f"{COOKIE}=9{http.cookies[COOKIE]}"}
        assert (await http.get("/find", headers=prolonged)).status_code == 401
        kept, later = {"cookie": f"{COOKIE}={http.cookies[COOKIE]}"}, time.time() + SESSION_S + 1
        monkeypatch.setattr(time, "time", lambda: later)
        assert (await http.get("/find", headers=kept)).status_code == 401


@pytest.mark.parametrize(
    ("path", "status", "words"),
    [
        ("/?since=whenever", 400, "since: &#39;whenever&#39; is no time"),
        ("/?tz=Mars", 400, "is no time zone"),
        ("/report?modle=m", 200, "no such filter: modle"),
        ("/?app=%00", 400, "must be text"),
        ("/find?q=01/02/2026", 404, "is ambiguous"),
        ("/find?q=now&window=wide", 400, "is not a duration"),
        ("/find?q=2026-03-01+10:40", 200, "covers 2026-03-02 10:30:00 to 10:49:58 UTC"),
        ("/find?q=r300", 200, "slow_replica"),
        ("/explain?id=<b>", 404, "has the ID &#39;&lt;b&gt;&#39;"),
        ("/explain?id=r1&client_ms=soon", 400, "write milliseconds"),
        ("/find?q=485", 404, "is only a number"),
        ("/find?q=now&sort=colour", 400, "sort: must be"),
        ("/find?q=now&page=0", 400, "page: must be"),
        ("/incidents/none", 404, "has no incident"),
        ("/nowhere", 404, "No such page"),
    ],
)
async def test_every_answer_is_a_plain_page(store, path, status, words):
    async with visiting(store) as http:
        answer = await http.get(path)
    assert (answer.status_code, words in answer.text) == (status, True)
    assert "default-src 'none'" in answer.text
    assert "frame-ancestors 'none'" in answer.headers["content-security-policy"]


async def test_the_commands_filters_apply_until_a_page_clears_them(store):
    async with visiting(store, replica="slow") as http:
        assert ">good-1</a>" not in (await http.get(PAGES[1])).text
        assert ">good-1</a>" in (await http.get(PAGES[1] + "&replica=")).text


def test_a_store_that_is_not_there_yet_is_shown_once_it_is(tmp_path):
    with running_ui(tmp_path) as url, httpx2.Client(base_url=url, timeout=60) as http:
        for path in PAGES:
            answer = http.get(path)
            assert (answer.status_code, "no such store" in answer.text) == (503, True)
        assert list(tmp_path.iterdir()) == []
        stored(tmp_path / "tailgate.db", streamed(0, request_id="r300"))
        assert [http.get(path).status_code for path in PAGES] == [200] * len(PAGES)


async def test_reloads_share_a_build_and_one_that_nobody_awaits_is_skipped():
    builder, built, release = Builder(), [], threading.Event()

    def ask(key, stays=True):
        def make():
            built.append(key)
            assert release.wait(30)
            return key

        async def still_there():
            return stays

        return asyncio.create_task(builder.page(key, make, still_there))

    asked = [ask("a"), ask("left", stays=False), ask("b", stays=False), ask("b")]
    await eventually(lambda: built)
    asked += [ask("a"), ask("a")]
    await asyncio.sleep(0.05)
    assert built == ["a"]
    release.set()
    assert await asyncio.gather(*asked) == ["a", None, "b", "b", "a", "a"]
    assert await ask("a") == "a"
    assert built == ["a", "b", "a"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--listen", "0.0.0.0:0"), "pass --token-env NAME, or --allow-unauthenticated"),
        (("--token-env", "UNSET"), "--token-env: the variable UNSET is unset or empty"),
        (("--listen", "here"), "--listen: 'here' is not HOST:PORT"),
        (("--since", "whenever"), "--since: 'whenever' is no time"),
    ],
)
def test_it_refuses_to_start(flags, message):
    done = tailgate("ui", *flags)
    assert (done.code, message in done.err) == (2, True)


def test_which_token_guards_it(monkeypatch):
    def token(*asked):
        return access_to(asked[0], Settings(admin_token_env="ADMIN"), *asked[1:]).token

    here, anywhere = Address("127.0.0.1", 1), Address("0.0.0.0", 1)
    assert token(here, None, False) is None
    monkeypatch.setenv("ADMIN", "a")
    monkeypatch.setenv("OWN", "b")
    assert token(here, None, False) == token(anywhere, None, False) == b"a"
    assert token(anywhere, "OWN", True) == b"b"
    assert token(anywhere, None, True) is None


async def test_a_requests_page_leads_to_a_report_that_still_names_its_slow_replica(store):
    async with visiting(store, replica="slow") as http:
        page = (await http.get("/explain?id=r300")).text
        (link,) = re.findall(r'href="([^"]+)">This model\'s report', page)
        assert "slow_replica" in (await http.get(html.unescape(link))).text
