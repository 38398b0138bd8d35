"""`find`, `explain` and `ui` on a shared store."""

import httpx2
import pytest

from tests.real.postgres import PASSWORD, Postgres
from tests.support.complaints import stored, tailgate, tailgate_json, twenty_minutes
from tests.support.ui import running_ui

pytestmark = pytest.mark.real


def test_they_agree_with_sqlite_survive_an_outage_and_never_show_the_password(tmp_path):
    records = twenty_minutes()
    file = stored(tmp_path / "t.db", *records)
    find = ("find", "--around", "2026-03-02T10:40Z", "--records")
    with Postgres() as server:
        shared = stored(server.new_database(), *records)
        for command in (find, ("explain", "r300", "--records")):
            assert tailgate_json(*command, shared) == tailgate_json(*command, file)
        shown = [tailgate(*find, shared).out, tailgate("explain", "no", "--records", shared).err]
        with running_ui(tmp_path, "--records", shared) as url:
            report = httpx2.get(f"{url}/report", timeout=60)
            server.stop()
            outage = httpx2.get(f"{url}/explain?id=r300", timeout=60)
    assert (report.status_code, "slow_replica" in report.text) == (200, True)
    assert outage.status_code == 503
    for text in (*shown, report.text, outage.text):
        assert ("postgresql://" in text, PASSWORD in text) == (True, False)
