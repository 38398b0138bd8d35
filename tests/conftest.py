import os

import pytest
import uvloop
from hypothesis import settings

from tests.support.harness import Harness

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

_OUTSIDE_DATA = ("needs shared/traces", "needs shared/crds", "needs shared/gpu-runs")


def pytest_configure(config):
    config.addinivalue_line("markers", "quiet: judges a real speed, so .ci/run runs it alone")


def pytest_asyncio_loop_factories(config, item):
    return {"uvloop": uvloop.new_event_loop}


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """Where the real parts are promised, a test that skips has failed."""
    report = yield
    if report.skipped and os.environ.get("REQUIRE_REAL_PARTS"):
        reason = str(report.longrepr)
        if not any(excuse in reason for excuse in _OUTSIDE_DATA):
            report.outcome, report.longrepr = "failed", f"must not skip here: {reason}"
    return report


@pytest.fixture(autouse=True, scope="session")
def no_outside_settings():
    """Nothing in the developer's shell may send a test's traffic or spans anywhere."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            ours = name.startswith("TAILGATE_") and not name.startswith("TAILGATE_TEST_")
            if ours or name.startswith("OTEL_") or name.lower().endswith("_proxy"):
                patch.delenv(name)
        yield


@pytest.fixture(autouse=True, scope="session")
def own_priority_and_umask():
    """A command that runs inside this process would change them for every later test."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tailgate.cli.main.give_way", lambda command: None)
        patch.setattr("tailgate.cli.main._OWNER_ALONE", 0o022)
        yield


@pytest.fixture
async def harness(tmp_path, caplog):
    async with Harness(tmp_path) as started:
        yield started
    errors = [r.getMessage() for r in caplog.get_records("call") if r.levelname == "ERROR"]
    assert not errors
