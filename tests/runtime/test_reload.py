"""New settings while the gateway runs."""

import asyncio
import os
import signal
import sqlite3
import threading
from contextlib import closing

from tests.support.events import chat_stream, token
from tests.support.harness import write_settings
from tests.support.upstream import streams
from tests.support.waiting import eventually


async def test_a_removed_replica_finishes_its_stream_and_then_its_series_go(harness):
    go_on = asyncio.Event()
    old = await harness.upstream(streams(token(), go_on, *chat_stream()))
    new = await harness.upstream()
    gateway = await harness.gateway(old)
    stream = asyncio.create_task(gateway.send())
    await eventually(lambda: old.calls)
    write_settings(harness.folder, [new])
    gateway.wiring.reload()
    assert (await gateway.send()).headers["x-tailgate-replica"] == new.name
    await gateway.until_replicas("state", {old.name: "terminating", new.name: "healthy"})
    go_on.set()
    assert not (await stream).broken
    await gateway.until_replicas("state", {new.name: "healthy"})
    assert f'"{old.name}"' not in await gateway.metrics()
    await gateway.assert_nothing_left()


async def test_a_higher_limit_frees_waiters_and_a_removed_pool_refuses_them(harness):
    upstream = await harness.upstream(lambda call: call.hang())
    gateway = await harness.gateway(upstream, pool={"routing": {"max_concurrency": 1}})
    clients = [await gateway.open() for _ in range(3)]
    await eventually(lambda: len(gateway.services.fleet.pools[0].queue) == 2)
    write_settings(harness.folder, [upstream], {"routing": {"max_concurrency": 2}})
    gateway.wiring.reload()
    await eventually(lambda: len(upstream.calls) == 2)
    write_settings(harness.folder, [upstream], {"name": "renamed"})
    gateway.wiring.reload()
    assert (await gateway.record()).error_reason == "no_replica"
    for _, writer in clients:
        writer.close()


async def test_a_reload_cannot_put_a_key_on_an_open_port(harness):
    upstream = await harness.upstream()
    gateway = await harness.gateway(upstream, environ={"KEY": "sk-pool"})
    public = gateway.services.settings.model_copy(update={"listen": "192.0.2.1:80"})
    gateway.services.settings = type(public).model_validate(dict(public))  # as if it were bound
    write_settings(harness.folder, [upstream], {"api_key_env": "KEY"})
    gateway.wiring.reload()
    assert "would let anyone who reaches 192.0.2.1:80" in gateway.services.settings_error
    await gateway.send()
    assert "authorization" not in upstream.calls[0].headers


async def test_a_config_map_swap_a_bad_file_and_sighup(harness):
    first, second = await harness.upstream(), await harness.upstream()
    mount = harness.folder / "mount"
    mount.mkdir()

    def publish(edition, upstream, **settings):
        """As the kubelet does: a new folder, and one link that is replaced."""
        (folder := mount / edition).mkdir()
        records = {"url": str(harness.folder / "tailgate.db")}
        write_settings(folder, [upstream], records=records, **settings)
        (mount / "..new").symlink_to(edition)
        (mount / "..new").replace(mount / "..data")

    publish("one", first)
    (mount / "tailgate.yaml").symlink_to("..data/tailgate.yaml")
    gateway = await harness.process("--config", mount / "tailgate.yaml")
    publish("two", second)
    await gateway.until_replicas("state", {second.name: "healthy"})

    publish("three", first, timeouts={"stal": 1})
    await eventually(lambda: "timeouts.stal: unknown key" in gateway.err)
    assert "timeouts.stal" in (await gateway.admin("/status")).json()["settings_error"]
    assert (await gateway.send()).headers["x-tailgate-replica"] == second.name
    gateway.process.send_signal(signal.SIGHUP)
    await eventually(lambda: gateway.err.count("settings rejected") == 2)

    assert await gateway.terminate() == 0
    with closing(sqlite3.connect(harness.folder / "tailgate.db")) as db:
        events = db.execute("SELECT kind, replica FROM fleet_events ORDER BY at").fetchall()
    assert events == [
        ("joined", first.name),
        ("joined", second.name),
        ("settings_reloaded", None),
        ("left", first.name),
        *[("settings_rejected", None)] * 2,
    ]


async def test_a_replica_that_is_leaving_never_sees_the_new_key(harness):
    old, new = await harness.upstream(lambda call: call.hang()), await harness.upstream()
    environ = {"OLD": "sk-old", "NEW": "sk-new"}
    gateway = await harness.gateway(old, pool={"api_key_env": "OLD"}, environ=environ)
    _, writer = await gateway.open()
    await eventually(lambda: old.calls)
    write_settings(harness.folder, [new], {"api_key_env": "NEW"})
    gateway.wiring.reload()
    old.probes.clear()
    await eventually(lambda: old.probes and new.probes)
    keys = [{call.headers["authorization"] for call in upstream.probes} for upstream in (old, new)]
    assert keys == [{"Bearer sk-old"}, {"Bearer sk-new"}]
    writer.close()


async def test_settings_from_a_pipe_hold_and_an_emptied_file_changes_nothing(harness):
    upstream, guard = await harness.upstream(), "client_keys_env: KEYS"
    os.mkfifo(pipe := harness.folder / "pipe")
    (file := harness.folder / "file").write_text(guard)
    threading.Thread(target=pipe.write_text, args=(guard,), daemon=True).start()
    for path in (pipe, file):
        flags = ("--upstream", upstream.url, "--config", path)
        gateway = await harness.process(*flags, env={"KEYS": "k"})
        if path is file:
            file.write_text("")
        gateway.process.send_signal(signal.SIGHUP)
        await eventually(lambda g=gateway: "settings rejected" in g.err)
        assert (await gateway.send()).status == 401
