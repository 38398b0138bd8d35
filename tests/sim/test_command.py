import signal
import socket
import subprocess
import sys
from dataclasses import fields

import httpx2
import pytest
import typer
from typer.testing import CliRunner

from tailgate.cli.serving import simulate
from tailgate.sim import EngineConfig
from tests.sim.helpers import chat

app = typer.Typer()
app.command()(simulate)


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_it_prints_its_urls_serves_and_exits_0_on_a_signal(stop):
    code = "import typer; from tailgate.cli.serving import simulate; typer.run(simulate)"
    flags = "--replicas 2 --port 0 --model m --flat --stock --prompt-tokens-details"
    command = [sys.executable, "-c", code, *flags.split(), "--fault", "reject:replica=1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            urls = [process.stdout.readline().split()[-1] for _ in range(2)]
            served, rejected = (
                httpx2.post(f"{url}/v1/chat/completions", json=chat(model="m"), trust_env=False)
                for url in urls
            )
        finally:
            process.send_signal(stop)
    assert all(url.startswith("http://127.0.0.1:") for url in urls)
    assert "metrics" not in served.json() and "prompt_tokens_details" in served.json()["usage"]
    assert (rejected.status_code, process.returncode) == (429, 0)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--replicas 0", "--replicas must be 1 or more"),
        ("--port 65535 --replicas 2", "--port must be from 0 to 65534"),
        ("--tpot-ms -1", "--tpot-ms must be 0 or more"),
        ("--ttft-ms nan", "--ttft-ms must be 0 or more"),
        ("--spill-rpm 15", "--spill-rpm needs --provider"),
        ("--provider --machines 0", "--machines must be above 0"),
        ("--slots 0", "--slots must be above 0"),
        ("--kv-tokens 8", "--kv-tokens must hold at least one block"),
        ("--chunk-tokens 100", "--chunk-tokens must be at least the 256 slots"),
        ("--fault slow:at=x", "--fault slow:at=x: at must be a duration"),
        ("--fault crash:replica=1", "replica 1 of 0 to 0"),
        ("--fault slow:rank=2 --ranks 2", "rank 2 of 0 to 1"),
    ],
)
def test_a_bad_flag_exits_2_with_one_line(flags, message):
    result = CliRunner().invoke(app, ["--port", "0", *flags.split()])
    assert result.exit_code == 2
    (line,) = result.output.splitlines()
    assert message in line


def test_a_taken_port_exits_2():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = CliRunner().invoke(app, ["--port", str(port)])
    assert result.exit_code == 2
    assert f"cannot listen on 127.0.0.1:{port}" in result.output


def test_help_shows_the_engines_real_defaults():
    options = {option.name: option for option in typer.main.get_command(app).params}
    words = {"on": True, "off": False, "no limit": None}
    for field in fields(EngineConfig):
        shown = options[field.name].show_default
        if field.name != "model":
            assert field.default == (words[shown] if shown in words else float(shown)), field.name
