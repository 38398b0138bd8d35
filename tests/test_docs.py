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
MANUAL = sorted((ROOT / "docs").rglob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *MANUAL]


def page(name):
    return (ROOT / "docs" / f"{name}.md").read_text()


def section(name, heading):
    return re.search(rf"^#+ {heading}\n(.*?)(?=^#+ |\Z)", page(name), re.S | re.M)[1]


def quoted(name):
    return set(re.findall(r"`([\w.]+)`", page(name)))


def example(name, heading, language):
    return re.search(rf"```{language}\n(.*?)```", section(name, heading), re.S)[1]


def test_the_example_settings_load(tmp_path):
    (path := tmp_path / "t.yaml").write_text(example("settings", "The file", "yaml"))
    assert len(load_settings(Sources(path)).pools) == 2


def test_the_example_query_runs(tmp_path):
    with closing(StoreWriter(tmp_path / "t.db")) as store:
        store.write([record(upstream_ttft_ms=5, tpot_ms=2, stalls=1)])
    with closing(sqlite3.connect(tmp_path / "t.db")) as db:
        assert db.execute(example("record", "Queries", "sql")).fetchall() == [("r", 1, 5, 2, 1)]


def test_the_simulators_example_runs(capsys):
    exec(example("load", "The simulator", "python"), {})
    assert float(capsys.readouterr().out) > 0


def test_the_embedding_example_is_the_one_that_is_tested():
    tested = (ROOT / "tests/runtime/embedding_example.py").read_text()
    assert example("gateway", "Embedding", "python") in tested


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(path):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", path.read_text()):
        text = (path.parent / target if target else path).read_text(errors="replace")
        headings = [re.sub(r"[^\w -]", "", h).lower() for h in re.findall(r"^#+ (.*)", text, re.M)]
        assert not anchor or anchor in [heading.replace(" ", "-") for heading in headings]


def test_the_readme_lists_every_page():
    contents = (ROOT / "README.md").read_text().partition("## Manual")[2]
    assert {ROOT / path for path in re.findall(r"docs/[\w/-]+\.md", contents)} == set(MANUAL)


def test_the_code_points_only_at_pages_that_exist():
    folders = ("src", "deploy", "monitoring", "grafana", "scripts", "fuzz", "benchmarks")
    kinds = (".py", ".html", ".yaml", ".tpl", ".txt", ".json", ".sh", ".sql")
    files = (path for name in folders for path in (ROOT / name).rglob("*") if path.suffix in kinds)
    text = "".join(path.read_text() for path in files)
    pages = {ROOT / path for path in re.findall(r"(?<![\w/])docs/[\w/-]+\.md", text)}
    assert pages and pages <= set(MANUAL)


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
