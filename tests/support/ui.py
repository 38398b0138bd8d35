"""`tailgate ui`, as a process or in this one."""

import os
import re
import subprocess
from contextlib import asynccontextmanager, contextmanager

import httpx2

from tailgate.config import Settings
from tailgate.plan.planner import make_plan
from tailgate.store.records import RecordStore
from tailgate.views.pages import Pages
from tailgate.views.web import Access, healthy, ui_app
from tests.support.process import COMMAND


@contextmanager
def running_ui(folder, *flags, env=None):
    """Yields its URL. It must then exit cleanly, having logged nothing."""
    with subprocess.Popen(
        [*COMMAND, "ui", "--listen", "127.0.0.1:0", "--tz", "UTC", *map(str, flags)],
        cwd=folder,
        env=os.environ | (env or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            announced = process.stdout.readline()
            assert " at http" in announced, announced
            yield re.search(r"http://[\d.:]+", announced)[0]
            process.terminate()
            assert (process.communicate(timeout=60)[0], process.returncode) == ("", 0)
        finally:
            process.kill()


@asynccontextmanager
async def visiting(store, token=None, on_loopback=True, **defaults):
    pages = Pages(RecordStore(str(store)), lambda name: [name.upper()], Settings(), make_plan)
    app = ui_app(pages, Access(token, on_loopback), {"tz": "UTC"} | defaults)
    app.add_route("/healthz", healthy)
    app.add_route("/metrics", healthy)
    transport = httpx2.ASGITransport(app)
    async with httpx2.AsyncClient(transport=transport, base_url="http://127.0.0.1:1") as http:
        yield http
