import asyncio
import json
import os
import signal
import subprocess
from contextlib import closing

import pytest

from tailgate.record import COLUMNS, FailedAttempt
from tailgate.sim import EngineConfig
from tailgate.sim.http import running_fleet
from tailgate.store.sqlite import StoreWriter
from tests.support.complaints import tailgate_json
from tests.support.events import chat_body, token
from tests.support.harness import GatewayClient
from tests.support.process import ANY_PORTS, COMMAND, run
from tests.support.records import record
from tests.support.upstream import healthy, streams
from tests.support.waiting import eventually, free_port


async def test_serve_logs_a_line_per_request_and_explain_reads_the_live_store(harness):
    gateway = await harness.process("--upstream", (await harness.upstream()).url)
    await gateway.send(headers={"x-request-id": "r1"})
    (stored,) = await gateway.stored("r1")
    assert tuple(stored) == COLUMNS
    line = json.loads(await eventually(lambda: gateway.out))
    assert line.items() <= stored.items()
    explained = await run(harness.folder, "explain", stored["trace_id"], "--json")
    assert json.loads(explained.out)["records"] == [stored]
    missing = await run(harness.folder, "explain", "r2")
    assert (missing.code, "no record" in missing.err) == (1, True)


async def test_an_agents_calls_through_the_gateway_are_one_run_and_no_retries(harness):
    trace, both_came = "4bf92f3577b34da6a3ce929d0e0e4736", asyncio.Barrier(2)

    async def answer_together(call):
        await both_came.wait()
        await healthy(call)

    gateway = await harness.process("--upstream", (await harness.upstream(answer_together)).url)
    headers = {"x-request-id": "job", "traceparent": f"00-{trace}-00f067aa0ba902b7-01"}
    for _ in range(2):
        await asyncio.gather(gateway.send(headers=headers), gateway.send(headers=headers))
        await asyncio.sleep(0.1)
    assert {each["outcome"] for each in await gateway.stored("job", 4)} == {"ok"}
    asked = ("explain", headers["traceparent"].upper(), "--client-ms", "600s")
    explained = tailgate_json(*asked, "--records", harness.folder / "tailgate.db")
    assert (len(explained["tries"]), explained["client_timed"]) == (1, "run")
    assert [step["gap_ms"] > 50 for step in explained["run"]["steps"]] == [
        False,
        False,
        True,
        False,
    ]
    assert "buffering" not in [finding["cause"] for finding in explained["findings"]]


async def test_the_access_log_can_be_turned_off_and_sigterm_flushes_records(harness):
    gateway = await harness.process("--no-access-log", "--upstream", (await harness.upstream()).url)
    await gateway.send(headers={"x-request-id": "r1"})
    assert (await gateway.terminate(), gateway.out) == (0, "")
    assert "Request r1: ok" in (await run(harness.folder, "explain", "r1")).out


async def test_a_log_that_nobody_reads_blocks_neither_requests_nor_the_exit(harness):
    unread, pipe = os.pipe()
    gateway = await harness.process("--upstream", (await harness.upstream()).url, stdout=pipe)
    for _ in range(200):
        assert (await gateway.send(chat_body(model="m" * 200))).status == 200
    assert await gateway.terminate() == 0
    assert "access_log: gave up" in gateway.err
    os.close(unread), os.close(pipe)


async def test_a_second_ctrl_c_ends_open_streams(harness):
    upstream = await harness.upstream(streams(token(), then="hang"))
    gateway = await harness.process("--upstream", upstream.url)
    reader, writer = await gateway.open()
    await reader.readuntil(token())
    gateway.process.send_signal(signal.SIGINT)
    await eventually(lambda: "draining 1" in gateway.err)
    gateway.process.send_signal(signal.SIGINT)
    assert b"shutting down" in await reader.read()
    assert await gateway.exit_code() == 0
    writer.close()


@pytest.mark.parametrize("command", ["serve", "check"])
async def test_a_bad_config_file_exits_2_with_one_line(tmp_path, command):
    (tmp_path / "bad.yaml").write_text("timeouts: {stal: 2s}")
    done = await run(tmp_path, command, "--config", "bad.yaml")
    message = "tailgate: bad.yaml: timeouts.stal: unknown key; did you mean stall?\n"
    assert (done.code, done.err, done.out) == (2, message, "")


async def test_a_port_in_use_exits_2_and_says_so(harness):
    taken = await harness.upstream()
    flags = (*ANY_PORTS, "--upstream", taken.url, "--listen", taken.name)
    done = await run(harness.folder, "serve", *flags)
    assert (done.code, "Address already in use; pass another --listen" in done.err) == (2, True)


@pytest.mark.parametrize("flags_on", [True, False])
async def test_check_names_the_flags_that_would_add_measurements(tmp_path, flags_on):
    config = EngineConfig(per_request_metrics=flags_on, prompt_tokens_details=flags_on)
    env = {"OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:1"}
    async with running_fleet(1, config) as (engine,):
        done = await run(tmp_path, "check", "--upstream", engine.url, env=env)
    assert done.code == 0
    for flag in ("--enable-per-request-metrics", "--enable-prompt-tokens-details"):
        assert (flag in done.out) != flags_on
    destinations = done.out.partition("Outbound destinations")[2]
    assert engine.url in destinations
    assert "127.0.0.1:1 " in destinations
    assert list(tmp_path.iterdir()) == []


async def test_check_exits_1_for_a_replica_that_is_down(tmp_path):
    done = await run(tmp_path, "check", "--upstream", f"http://127.0.0.1:{free_port()}")
    assert (done.code, "FAILED: the connection was refused" in done.out) == (1, True)


async def test_explain_shows_stages_and_keeps_names_as_text(tmp_path):
    stages = {"upload_ms": 1, "gateway_ms": 1, "wait_ms": 0, "retry_ms": 97, "connect_ms": 1}
    stages |= {"upstream_ttft_ms": 2900, "queue_ms": 2500, "ttft_ms": 3000, "decode_ms": 1000}
    failed = [FailedAttempt("other", "status_503", 97)]
    app = "[bold]\x1b[2J:smile:"
    with closing(StoreWriter(tmp_path / "tailgate.db")) as store:
        store.write(
            [record(request_id="r", app=app, total_ms=4000, failed_attempts=failed, **stages)]
        )
    out = (await run(tmp_path, "explain", "r")).out
    lines = [" ".join(line.split()) for line in out.splitlines()]
    assert any(line.startswith("engine queue 2.50 s 62%") for line in lines)
    assert any(line.startswith("decode 1.00 s 25%") for line in lines)
    assert "failed other: status_503 after 97.0 ms" in lines
    assert "app [bold]\\x1b[2J:smile:" in out


async def test_a_full_standard_error_does_not_stop_the_gateway(harness):
    unread, pipe = os.pipe()
    os.set_blocking(pipe, False)
    os.write(pipe, b" " * (1 << 20))
    os.set_blocking(pipe, True)
    port, upstream = free_port(), await harness.upstream()
    flags = (*ANY_PORTS, "--listen", f"127.0.0.1:{port}", "--upstream", upstream.url)
    process = subprocess.Popen([*COMMAND, "serve", *flags], cwd=harness.folder, stderr=pipe)
    harness.callback(process.kill)
    client = GatewayClient()
    client.connect(f"http://127.0.0.1:{port}", None)
    harness.push_async_callback(client.http.aclose)
    await eventually(lambda: upstream.probes, 60)
    assert (await client.send()).status == 200
    process.terminate()
    assert await asyncio.to_thread(process.wait, 30) == 0
    os.close(unread), os.close(pipe)
