"""The manual's examples work, and its links lead somewhere."""

import re
import shlex
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from typer.main import get_command

from tailgate.cli.main import app
from tailgate.config import Sources, load_settings
from tailgate.store.sqlite import StoreWriter
from tests.support.records import record

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def page(name):
    return (ROOT / "docs" / f"{name}.md").read_text()


def quoted(name):
    return set(re.findall(r"`([\w.]+)`", page(name)))


def example(name, language):
    return re.search(rf"```{language}\n(.*?)```", page(name), re.S)[1]


def test_the_example_settings_load(tmp_path):
    (path := tmp_path / "t.yaml").write_text(example("settings", "yaml"))
    assert len(load_settings(Sources(path)).pools) == 2


def test_the_example_query_runs(tmp_path):
    with closing(StoreWriter(tmp_path / "t.db")) as store:
        store.write([record(upstream_ttft_ms=5, tpot_ms=2, stalls=1)])
    with closing(sqlite3.connect(tmp_path / "t.db")) as db:
        assert db.execute(example("record", "sql")).fetchall() == [("r", 1, 5, 2, 1)]


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(path):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", path.read_text()):
        text = (path.parent / target if target else path).read_text(errors="replace")
        headings = [re.sub(r"[^\w -]", "", h).lower() for h in re.findall(r"^#+ (.*)", text, re.M)]
        assert not anchor or anchor in [heading.replace(" ", "-") for heading in headings]


def test_the_readme_lists_every_page():
    manual = PAGES[0].read_text().partition("## Manual")[2]
    assert set(re.findall(r"docs/([\w-]+\.md)", manual)) == {path.name for path in PAGES[1:]}


def shown_commands(path):
    for block in re.findall(r"```sh\n(.*?)```", path.read_text(), re.S):
        for line in re.findall(r"^(?:\w+=\S+ )*tailgate (.*)", block.replace("\\\n", ""), re.M):
            yield shlex.split(re.split(r" [&>|]", line)[0], comments=True)


def test_every_command_shown_can_be_parsed():
    shown, root = [words for path in PAGES for words in shown_commands(path)], get_command(app)
    assert len(shown) > 30
    for words in shown:
        command = root
        while hasattr(command, "commands"):
            command = command.get_command(None, words.pop(0))
        command.make_context(command.name, words)
