"""Redraws the manual's pictures. It needs Chromium: `python -m scripts.draw_pictures`.

report.png is the demo's report. incident.png is a trial that was recorded on real vLLM, as the UI
shows it at the moment when `watch` opens the incident.
"""

import io
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import polars as pl
from PIL import Image
from playwright.sync_api import sync_playwright

from benchmarks.watch import replay
from tailgate.config import Settings
from tailgate.plan.planner import make_plan
from tailgate.store.records import RecordStore
from tailgate.store.schema import from_row
from tailgate.views.pages import Pages, Query

ROOT = Path(__file__).parents[1]
WIDTH = 1280
MARGIN = 10  # pixels below the last card


def demo_report(folder):
    subprocess.run([sys.executable, "-m", "tailgate", "demo"], cwd=folder, check=True)
    return (folder / "tailgate-demo.html").read_text(encoding="utf-8")


def incident_page(folder):
    rows = pl.read_parquet(ROOT / "tests/recorded/prefill_interference.parquet").to_dicts()
    store = RecordStore(str(folder / "incident.db"))
    looks = replay([from_row(row) for row in rows], store)
    watcher, now = next(look for look in looks if look[0].incidents)
    query = Query("/incidents", {}, {"tz": "UTC"}, now=now)
    pages = Pages(store, lambda _: (), Settings(), make_plan)
    return pages.incident(watcher.incidents[0].incident_id, query)


# What makes each page, and the element at which its picture ends.
PICTURES = {
    "report": (demo_report, "#tail + .cards > .card"),
    "incident": (incident_page, "#timeline"),
}


def draw(html, last_element, path):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": WIDTH, "height": 900})
        page.set_content(html)
        box = page.locator(last_element).first.bounding_box()
        clip = {"x": 0, "y": 0, "width": WIDTH, "height": box["y"] + box["height"] + MARGIN}
        shot = page.screenshot(full_page=True, clip=clip)
    picture = Image.open(io.BytesIO(shot)).convert("RGB")
    picture.quantize(method=Image.Quantize.MAXCOVERAGE).save(path, optimize=True)


if __name__ == "__main__":
    for name in sys.argv[1:] or PICTURES:
        make, last_element = PICTURES[name]
        with tempfile.TemporaryDirectory() as folder:
            draw(make(Path(folder)), last_element, ROOT / "docs" / f"{name}.png")
