"""The reference pages name everything that the code has, and nothing else."""

import re
import tomllib
from typing import get_args

import pytest
from pydantic import TypeAdapter
from typer.main import get_command

from tailgate.cli.main import app
from tailgate.config import PoolSettings, Settings
from tailgate.config.loading import keys_of
from tailgate.config.schema import Discovery, Price
from tailgate.diagnosis.attribution import CAUSES
from tailgate.gateway import upstreams
from tailgate.gateway.headers import CREDENTIAL_HEADERS
from tailgate.record import COLUMNS, MissReason, Reason
from tailgate.telemetry import spans
from tests.test_docs import ROOT, page, quoted, section

VLLM_FLAGS = {
    *("--disable-log-stats", "--enable-force-include-usage", "--enable-prompt-tokens-details"),
    *("--max-num-seqs", "--otlp-traces-endpoint", "--shutdown-timeout"),
    "--data-parallel-hybrid-lb",
}
OTHER_ENGINES_FLAGS = {"--enable-metrics", "--max-running-requests", "--metrics"}


def rows(text):
    """Of all its tables, without their heads."""
    bodies = re.findall(r"^\|[-:|]+\n((?:\|.*\n)+)", text, re.M)
    return [[cell.strip() for cell in row.split("|")[1:-1]] for row in "".join(bodies).splitlines()]


def names(cell):
    return re.findall(r"`([^`]+)`", cell)


def first_column(text):
    return {name for row in rows(text) for name in names(row[0])}


def source(pattern):
    return "".join(path.read_text() for path in (ROOT / "src/tailgate").glob(pattern))


def test_record_fields():
    assert first_column(section("record", "Fields")) == set(COLUMNS)


def test_settings():
    def keys(model):
        return {".".join(key) for key in keys_of(model)}

    top = section("settings", "The file") + section("settings", "Prices, SLOs and template names")
    top = top.replace("| `pools` |", "| |").replace(" `slos`,", "")
    assert first_column(top) == keys(Settings) | keys(Price)
    explained_elsewhere = r"(discovery|timeouts|replicas)\..*"
    assert first_column(section("settings", "A pool")) == {
        re.sub(explained_elsewhere, r"\1", key) for key in keys(PoolSettings)
    }
    assert first_column(section("gateway", "Discovery")) == keys(Discovery)


@pytest.mark.parametrize(
    ("heading", "settings", "fewest"), [("The file", Settings, 16), ("A pool", PoolSettings, 10)]
)
def test_the_defaults_of_settings(heading, settings, fewest):
    written = {}
    for key, default, _ in rows(section("settings", heading)):
        written |= dict(zip(names(key), names(default), strict=False))
    for key, text in written.items():
        model, (*path, name) = settings, key.split(".")
        for part in path:
            annotation = model.model_fields[part].annotation
            model, *_ = get_args(annotation) or [annotation]  # a section may be optional
        field = model.model_fields[name]
        assert TypeAdapter(field.rebuild_annotation()).validate_python(text) == field.default, key
    assert len(written) >= fewest


async def test_metrics(harness):
    _, gateway = await harness.pair()
    served = set(re.findall(r"# TYPE ((?:tailgate|gen_ai)_\w+)", await gateway.metrics()))
    assert served == {name for name in quoted("telemetry") if re.match("tailgate_|gen_ai_", name)}


def test_metrics_of_watch():
    families = re.findall(r'(\w+)MetricFamily\(\s*"(\w+)"', source("watch/*.py"))
    served = {name + "_total" * (kind == "Counter") for kind, name in families}
    assert served == {name for name in quoted("watch") if name.startswith("tailgate_")}


def test_causes_and_miss_reasons():
    assert first_column(section("report", "Causes")) == set(CAUSES)
    assert first_column(section("report", "Miss reasons")) == set(get_args(MissReason))


def test_span_attributes():
    in_code = r'"((?:gen_ai|http|server|error|user|langfuse|tailgate)\.[a-z_.]+)"'
    sent = {*re.findall(in_code, source("telemetry/spans.py")), *spans._EVERY_REQUEST.values()}
    _, attributes, copied = re.split(r"\| attribute |\| about ", section("telemetry", "Spans"))
    fields = {f"tailgate.{name}" for row in rows(copied) for name in names(row[1])}
    assert first_column(attributes) | fields == sent


def test_headers():
    """Those beyond HTTP's own, which any proxy handles."""
    in_code = r'b"(x-[a-z-]*[a-z]|trace(?:parent|state)|baggage|server-timing|retry-after[a-z-]*)"'
    used = set(re.findall(in_code, source("gateway/**/*.py") + source("fleet/*.py"))) - {"x-gzip"}
    used |= {name.decode() for name in (*CREDENTIAL_HEADERS, *upstreams._INTERNAL)}
    assert first_column(section("gateway", "Headers")) == used


def test_error_codes():
    sent = {(reason.status, reason.value) for reason in Reason if reason.status}
    described = rows(section("gateway", "Errors"))
    assert {(int(row[0]), code) for row in described for code in names(row[1])} == sent


def commands(group, *path):
    for name in group.list_commands(None):
        command = group.get_command(None, name)
        if hasattr(command, "commands"):
            yield from commands(command, name)
        else:
            yield " ".join((*path, name)), command


def test_every_command_is_listed_and_explains_its_flags():
    taken = dict(commands(get_command(app)))
    assert first_column(section("getting-started", "Commands")) == {n.split()[0] for n in taken}
    assert first_column(section("load", "Load tests")) == {name for name in taken if " " in name}
    flags = [(name, flag) for name, command in taken.items() for flag in command.params]
    assert [(name, flag.name) for name, flag in flags if flag.hidden or not flag.help] == []


def test_every_flag_that_is_named_exists():
    """On the pages that show few flags of other programs."""
    pages = ("getting-started", "slow-request", "report", "watch", "gateway", "load", "record")
    text = "".join(map(page, (*pages, "plan", "settings", "security", "telemetry")))
    named = set(re.findall(r"`(?:[a-z]+ )?(--[a-z-]+)", text))
    flags = (flag for _, command in commands(get_command(app)) for flag in command.params)
    taken = {name for flag in flags for name in (*flag.opts, *flag.secondary_opts)}
    of_others = {*VLLM_FLAGS, *OTHER_ENGINES_FLAGS, "--factory"}  # the last is uvicorn's
    assert named - taken == {"--help", "--version", *of_others}


def test_make_targets():
    targets = re.findall(r"^([a-z-]+):.*## ", (ROOT / "Makefile").read_text(), re.M)
    described = first_column(section("architecture", "Development"))
    assert {command.split()[1] for command in described} == set(targets)


def test_the_layers():
    linter = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]
    layers = [set(layer.split(" | ")) for layer in linter["contracts"][0]["layers"]]
    assert [set(names(row[0])) for row in rows(section("architecture", "Packages"))] == layers
