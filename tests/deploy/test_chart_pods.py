"""The installed chart's containers, run as processes against the cluster that holds them."""

import asyncio
import base64
import contextlib
import re
import shlex
import shutil
import subprocess
from asyncio import to_thread
from urllib.parse import quote

import httpx2
import psycopg
import pytest

from tailgate.store.records import RecordStore
from tests.deploy.chart import RELEASED_CHART, ROOT, secret
from tests.deploy.containers import Pod, image_env
from tests.monitoring.slow_replica import healthy_then_a_slow_replica
from tests.real.netns import add_address
from tests.real.postgres import PASSWORD, Postgres, sql
from tests.store.test_released import RELEASED, made, restore
from tests.support.collector import Collector
from tests.support.waiting import eventually

pytestmark = [pytest.mark.real, pytest.mark.timeout(300)]
UI = "http://127.0.0.1:8090"
LOOKED = r"tailgate_watch_last_success_timestamp_seconds [1-9]"


async def add_model(harness, cluster, service, number):
    """A Service in the namespace `default`, with one pod."""
    add_address(address := f"192.0.2.{number}")
    engine = await harness.upstream(at=(address, 8000))
    await to_thread(cluster.add_service, service)
    await to_thread(cluster.add_pod, f"{service}-0", service, address, "node-1")
    return engine


def pods_of(release, count, folder):
    """By name: the gateways, the database, the analysis pod."""
    return [Pod(release, manifest, folder) for _, manifest in sorted(release.pods(count).items())]


async def start_gateways(harness, pods, name="gateway"):
    started = [pod.start(harness, name) for pod in pods]
    return [await gateway.as_gateway() for gateway in started]


async def send_as_alice(gateway, request_id):
    sent = await gateway.send(headers={"x-request-id": request_id, "x-tailgate-user": "alice"})
    assert sent.status == 200
    return sent


def database_url(analysis):
    """Of the chart's database, with the analysis pod's password."""
    return f"postgresql://tailgate:{analysis.env('analysis')['PGPASSWORD']}@127.0.0.1/tailgate"


async def until_stored(analysis, count):
    """The requests' records in the chart's database, oldest first."""
    url = database_url(analysis)

    async def enough():
        await asyncio.sleep(0.2)
        with contextlib.suppress(psycopg.errors.UndefinedTable):
            rows = sql(url, "SELECT to_json(records) FROM records ORDER BY started_at")
            return len(rows) >= count and [record for (record,) in rows]

    return await eventually(enough, 60)


def target(pod):
    """What the notes call it."""
    return "deployment/tailgate-ui" if pod.name.startswith("tailgate-ui-") else pod.name


async def run_notes(notes, pods, release, folder, *wanted):
    """Pastes `tg` and the wanted commands into a shell whose `kubectl exec` enters our pods."""
    lines = [line.strip() for line in notes.splitlines() if line.startswith("  ")]
    chosen = [next(line for line in lines if part in line) for part in ("tg()", *wanted)]
    cases = [
        f"{target(pod)}/{name}) shift 7; "
        + shlex.join(["env", "-i", *map("=".join, pod.env(name).items()), *map(str, pod.inside())])
        + f' "${{@//\\/tmp\\//{pod.folder}/tmp/}}";;'
        for pod in pods
        for name in pod.containers
    ]
    kubectl = f"""kubectl() {{
        [ "$3" = exec ] || {{ command kubectl "$@"; return; }}
        case "$4/$6" in {" ".join(cases)} *) echo "no container $4/$6" >&2;; esac
    }}"""
    done = await to_thread(
        subprocess.run,
        ["bash", "-c", "\n".join([kubectl, *chosen]).replace("REQUEST_ID", "complaint")],
        env=image_env() | {"KUBECONFIG": release.cluster.kubeconfig, "HOME": folder},
        cwd=folder,
        capture_output=True,
        text=True,
        timeout=100,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


async def test_gateways_serve_before_the_database_is_up_and_the_notes_find_their_requests(
    harness, release, tmp_path
):
    await add_model(harness, release.cluster, "qwen", 61)
    notes = await to_thread(release.install, services=["default/qwen"], rbac={"readNodes": True})
    *pods, database, analysis = await to_thread(pods_of, release, 4, tmp_path)
    ui = analysis.start(harness, "analysis")
    first, second = await start_gateways(harness, pods)
    assert (await send_as_alice(first, "early")).headers["x-tailgate-replica"] == "qwen-0"
    await ui.logged("watching postgresql")
    assert (await first.http.get(analysis.probe_url("analysis"))).is_success

    server = await database.start_postgres(harness)
    await send_as_alice(second, "complaint")
    await until_stored(analysis, 2)
    server.kill()
    await send_as_alice(first, "meanwhile")
    await database.start_postgres(harness)
    records = await until_stored(analysis, 3)
    assert [record["request_id"] for record in records] == ["early", "complaint", "meanwhile"]
    assert len({record["user"] for record in records}) == 1 and records[0]["user"]
    assert (await second.admin("/status")).status_code == 401

    second.http.headers["authorization"] = f"Bearer {pods[1].env('gateway')['ADMIN_TOKEN']}"
    labels = {"node": "node-1", "zone": "zone-a", "gpu": "nvidia-l4", "revision": "r1"}

    async def is_labelled():
        return labels.items() <= (await second.replicas())["qwen-0"]["labels"].items()

    await eventually(is_labelled)
    (record,) = await second.stored("complaint")
    page = await second.http.get(f"{UI}/explain?id=early", timeout=60)
    assert page.is_success and "qwen-0" in page.text
    second.kill()  # what follows reads the records of a pod that has gone
    pods.append(analysis)

    found, explained = await asyncio.gather(
        run_notes(notes, pods, release, tmp_path, "tg find", "report.html"),
        run_notes(notes, pods, release, tmp_path, "tg explain", "tailgate check"),
    )
    assert "complaint" in found
    assert "qwen-0" in explained and record["record_id"] in explained
    assert (tmp_path / "report.html").read_text().lower().startswith("<!doctype html>")
    await analysis.until_scraped(first.http, LOOKED)

    account = f"--as=system:serviceaccount:{release.namespace}:tailgate"
    rights = release.cluster.kubectl("auth", "can-i", "--list", "--no-headers", account)
    granted = dict(re.findall(r"^(?!selfsubject)(\S+) .*\[(.*)\]$", rights, re.M))
    assert granted == {
        "endpointslices.discovery.k8s.io": "list watch",
        "pods": "get",
        "nodes": "get",
    }


async def test_keys_spans_postgres_and_the_ui_are_wired_up(harness, release, tmp_path):
    engine = await add_model(harness, release.cluster, "oss", 62)
    collector = await Collector.start(harness)
    postgres = await to_thread(harness.enter_context, Postgres())
    release.add_secret("mine", clients="loans=sk-client", vllm="sk-vllm", password=PASSWORD)
    notes = await to_thread(
        release.install,
        services=[{"name": "oss", "namespace": "default", "port": 8000, "apiKey": secret("vllm")}],
        replicas=1,
        keys={"clients": secret("clients")},
        postgres={"url": postgres.url("postgres", password=""), "password": secret("password")},
        tracing={"endpoint": collector.env["OTEL_EXPORTER_OTLP_ENDPOINT"]},
        ui={"mode": "container"},
    )
    pod, analysis = await to_thread(pods_of, release, 2, tmp_path)
    ui = analysis.start(harness, "analysis")  # before there is a store
    gateway = await pod.start(harness, "gateway").as_gateway()
    assert (await gateway.send()).status == 401
    headers = {"authorization": "Bearer sk-client", "x-request-id": "complaint"}
    assert (await gateway.send(headers=headers)).status == 200
    assert engine.calls[-1].headers["authorization"] == "Bearer sk-vllm"
    await eventually(lambda: "tailgate-0" in str(collector.exports))

    await ui.logged(f"the UI and /metrics are at {UI}")
    url = f"{UI}/explain?id=complaint"
    token = await run_notes(notes, [], release, tmp_path, "get secret")

    async def shows_the_request():
        page = await gateway.http.get(url, headers={"authorization": f"Bearer {token}"})
        return page.is_success and "oss-0" in page.text

    await eventually(shows_the_request, 60)
    assert (await gateway.http.get(url)).status_code != 200
    assert PASSWORD not in release.helm("get", "all", "tailgate").stdout
    ui.process.terminate()
    assert await to_thread(ui.process.wait, 30) == 0


async def test_an_upgrade_forwards_what_the_volumes_hold_and_finds_incidents(
    harness, release, tmp_path
):
    await add_model(harness, release.cluster, "llama", 63)
    values = {"services": ["default/llama"], "records": {"retention": "5000w"}}
    await to_thread(release.install, chart=RELEASED_CHART, **values)
    old_pods = await to_thread(pods_of, release, 2, tmp_path)
    stored = RELEASED / "sqlite_2_postgres_1"
    restore(stored, old_pods[0].env("gateway")["TAILGATE_RECORDS"])
    (old,) = await start_gateways(harness, old_pods[1:])
    await send_as_alice(old, "before")
    old.process.terminate()
    assert await to_thread(old.process.wait, 60) == 0

    await to_thread(release.install, "--reuse-values", **values)
    # No kubelet makes them ready here, so the StatefulSet wouldn't replace them by itself.
    release.kubectl("wait", "statefulset/tailgate", "--for=jsonpath={.status.observedGeneration}=2")
    release.kubectl("delete", "pods", "--ignore-not-found", *(pod.name for pod in old_pods))
    *pods, database, analysis = await to_thread(pods_of, release, 4, tmp_path)
    assert [pod.containers for pod in pods] == [["gateway"]] * 2
    watch = analysis.start(harness, "analysis")
    first, _ = await start_gateways(harness, pods)
    await database.start_postgres(harness)
    await watch.logged("watching")
    await send_as_alice(first, "after")

    earlier = {record["record_id"] for record in made(stored, "records")}
    records = await until_stored(analysis, len(earlier) + 2)
    before, after = (record for record in records if record["record_id"] not in earlier)
    assert (before["request_id"], after["request_id"]) == ("before", "after")
    assert before["user"] == after["user"] is not None

    healthy, faulty = healthy_then_a_slow_replica()
    await to_thread(RecordStore(database_url(analysis)).add, healthy + faulty)
    await analysis.until_scraped(first.http, r'tailgate_incident{.*"slow_replica".*"slow"} 1')
    with pytest.raises(httpx2.ConnectError):  # The released chart's values have the UI off.
        await first.http.get(UI)


async def test_watch_alone_takes_spans_with_the_notes_token_and_scrapes_the_engines(
    harness, release, tmp_path
):
    engine = await add_model(harness, release.cluster, "gemma", 64)
    release.add_secret("mine", slack="http://127.0.0.1:9/hook")
    watch = {"alone": True, "webhook": secret("slack")}
    notes = await to_thread(release.install, services=["default/gemma"], watch=watch)
    database, analysis = await to_thread(pods_of, release, 2, tmp_path)
    running = analysis.start(harness, "analysis")
    await database.start_postgres(harness)
    await run_notes(notes, [], release, tmp_path, "create secret")
    copied = release.cluster.get("default", "secret", "tailgate-otlp")["data"]["token"]
    await running.logged("watching postgresql")

    async def export(token):
        url, headers = "http://127.0.0.1:4318/v1/traces", {"authorization": f"Bearer {token}"}
        return (await http.post(url, json={"resourceSpans": []}, headers=headers)).status_code

    async with httpx2.AsyncClient(timeout=60) as http:
        await analysis.until_scraped(http, LOOKED)
        assert await export(base64.b64decode(copied).decode()) == 200
        assert await export(analysis.env("analysis")["ADMIN_TOKEN"]) == 401
    await eventually(lambda: "/metrics" in [probe.target for probe in engine.probes], 60)


async def test_the_database_takes_a_new_password_and_has_no_superuser_on_the_network(
    harness, release, tmp_path
):
    await to_thread(release.install, replicas=1, postgres={"password": secret("password")})
    _, database, _ = await to_thread(pods_of, release, 3, tmp_path)
    for password in ("first", "it's a $$ \\ %s"):
        release.kubectl("delete", "secret", "mine", "--ignore-not-found")
        release.add_secret("mine", password=password)
        server = await database.start_postgres(harness)
        url = f"postgresql://tailgate:{quote(password)}@127.0.0.1/tailgate"
        assert sql(url, "SELECT rolsuper FROM pg_roles WHERE rolname = user") == [(False,)]
        ((bound,),) = sql(url, "SELECT pg_size_bytes(current_setting('tailgate.max_size'))")
        volume = shutil.disk_usage(database.folder / "records").total
        assert bound == pytest.approx((volume - (128 << 20)) / 2, abs=1 << 20)
        for wrong in ("tailgate:wrong", f"postgres:{quote(password)}"):
            with pytest.raises(psycopg.OperationalError, match=r"authentication failed|pg_hba"):
                sql(f"postgresql://{wrong}@127.0.0.1/tailgate", "SELECT")
        server.kill()


async def test_sidecars_name_their_replicas_after_the_pods_and_share_a_store(
    harness, release, tmp_path
):
    await harness.upstream(at=("127.0.0.1", 8000))
    release.add_secret("tailgate", **{"fingerprint-key": "key", "admin-token": "token"})
    release.add_secret("tailgate-postgres", password="password")
    release.kubectl("apply", "--filename", ROOT / "deploy/sidecar.yaml")
    *pods, database, analysis = await to_thread(pods_of, release, 4, tmp_path)
    ui = analysis.start(harness, "analysis")
    await database.start_postgres(harness)
    for pod, gateway in zip(pods, await start_gateways(harness, pods, "tailgate"), strict=True):
        assert (await gateway.send()).headers["x-tailgate-replica"] == pod.name
    records = await until_stored(analysis, 2)
    assert [record["replica"] for record in records] == [pod.name for pod in pods]
    await ui.logged("watching postgresql")
    await analysis.until_scraped(gateway.http, LOOKED)
    url = f"{UI}/explain?id={records[0]['record_id']}"
    page = await gateway.http.get(url, headers={"authorization": "Bearer token"}, timeout=60)
    assert page.is_success and pods[0].name in page.text
