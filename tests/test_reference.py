"""The reference pages name everything that the code has, and nothing else."""

import re

from pydantic import TypeAdapter
from typer.main import get_command

from tailgate.cli.main import app
from tailgate.config import PoolSettings, Settings
from tailgate.config.loading import keys_of
from tailgate.config.schema import Discovery, Price
from tailgate.gateway.headers import CREDENTIAL_HEADERS
from tailgate.record import COLUMNS, Reason
from tailgate.telemetry import spans
from tests.test_docs import ROOT, page, quoted


def section(name, heading):
    return re.search(rf"^#+ {heading}\n(.*?)(?=^#+ |\Z)", page(name), re.S | re.M)[1]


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
    top = top.partition("| request |")[0].replace("| `pools` |", "| |").replace(" `slos`,", "")
    assert first_column(top) == keys(Settings) | keys(Price)
    explained_elsewhere = r"(discovery|timeouts|replicas)\..*"
    assert first_column(section("settings", "A pool")) == {
        re.sub(explained_elsewhere, r"\1", key) for key in keys(PoolSettings)
    }
    for kind, heading in (("kubernetes", "Kubernetes"), ("dns", "DNS")):
        described = {f"{kind}.{key}" for key in first_column(section("discovery", heading))}
        assert described == {key for key in keys(Discovery) if key.startswith(kind)}


def test_the_defaults_of_settings():
    written = {}
    for key, default, _ in rows(section("settings", "The file")):
        written |= dict(zip(names(key), names(default), strict=False))
    for key, text in written.items():
        model, (*path, name) = Settings, key.split(".")
        for part in path:
            model = model.model_fields[part].annotation
        field = model.model_fields[name]
        assert TypeAdapter(field.rebuild_annotation()).validate_python(text) == field.default, key
    assert len(written) > 15


async def test_metrics(harness):
    _, gateway = await harness.pair()
    served = set(re.findall(r"# TYPE ((?:tailgate|gen_ai)_\w+)", await gateway.metrics()))
    assert served == {name for name in quoted("telemetry") if re.match("tailgate_|gen_ai_", name)}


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
    used |= {name.decode() for name in CREDENTIAL_HEADERS}
    assert first_column(section("relay", "Headers")) == used


def test_error_codes():
    sent = {(reason.status, reason.value) for reason in Reason if reason.status}
    described = rows(section("relay", "Errors"))
    assert {(int(row[0]), code) for row in described for code in names(row[1])} == sent


def commands(group, *path):
    for name in group.list_commands(None):
        command = group.get_command(None, name)
        if hasattr(command, "commands"):
            yield from commands(command, name)
        else:
            yield " ".join((*path, name)), command


def without_no(flags):
    return {flag.replace("--no-", "--") for flag in flags if flag.startswith("--")}


def test_commands_and_their_flags():
    groups = {row[0]: row[1] for row in rows(section("commands", "Shared flags"))}
    described = {}
    for command, _, flags, _ in rows(section("commands", "Commands")):
        flags = re.sub(r"\*\w+\*", lambda group: groups[group[0]], flags)
        described[re.match(r"`([a-z ]+)\b", command)[1].strip()] = without_no(names(flags))
    taken = {
        name: without_no(flag for parameter in command.params for flag in parameter.opts)
        for name, command in commands(get_command(app))
    }
    assert taken.pop("simulate") <= without_no(re.findall(r"--[a-z-]+", page("simulator")))
    assert described == taken | {"simulate": set()}


def test_make_targets():
    targets = re.findall(r"^([a-z-]+):.*## ", (ROOT / "Makefile").read_text(), re.M)
    described = first_column(section("development", "Development"))
    assert {command.split()[1] for command in described} == set(targets)
