"""The Compose file and the Dockerfile, as far as that goes without a container engine."""

import json
import subprocess
from asyncio import to_thread
from pathlib import Path

import pytest
import yaml

from tests.deploy.chart import ROOT
from tests.deploy.containers import Container, image_env
from tests.real.netns import require
from tests.real.parts import program
from tests.support.waiting import eventually

pytestmark = pytest.mark.real


def output_of(*command):
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def services():
    compose = program("docker-compose", "scripts/install-part.sh compose")
    file = ROOT / "deploy/compose/compose.yaml"
    return json.loads(output_of(compose, "--file", file, "config", "--format", "json"))["services"]


def mounted(service):
    return {v["target"]: v["source"] for v in service.get("volumes", ()) if v["type"] == "bind"}


def test_the_dockerfile_passes_hadolint():
    hadolint = program("hadolint", "scripts/install-part.sh hadolint")
    assert output_of(hadolint, ROOT / "Dockerfile") == ""


def test_what_is_mounted_exists_and_ports_stay_on_loopback(services):
    sources = [Path(source) for one in services.values() for source in mounted(one).values()]
    assert [source for source in sources if not source.exists()] == []
    ports = [port for one in services.values() for port in one.get("ports", ())]
    assert {port.get("host_ip") for port in ports} == {"127.0.0.1"}


def test_prometheus_accepts_its_settings_and_the_rules(services, tmp_path):
    for target, source in mounted(services["prometheus"]).items():
        (tmp_path / Path(target).name).symlink_to(source)
    promtool = program("promtool", "apt-get install prometheus")
    assert "rules found" in output_of(promtool, "check", "config", tmp_path / "prometheus.yaml")


async def test_the_traffic_passes_the_gateway_and_watch_reads_it(services, harness, tmp_path):
    require()  # the ports are fixed

    def start(name, *more):
        service = services[name]
        files = mounted(service)
        words = [*(service.get("entrypoint") or ["tailgate"]), *service["command"], *more]
        env = {key: files[value] for key, value in service.get("environment", {}).items()}
        command = [files.get(word, word) for word in words]
        return Container(harness, command, image_env() | env, tmp_path / f"{name}.log")

    fleet, gateway = start("fleet"), start("gateway")
    watch = start("watch")
    await fleet.logged("127.0.0.1:8002")
    await gateway.as_gateway()

    async def all_healthy():
        return await gateway.metric("tailgate_replica_healthy") == 3

    await eventually(all_healthy)
    assert (await gateway.admin("/status")).status_code == 401  # it is off loopback, with no token
    assert await to_thread(start("traffic", "--seconds", "1.5").process.wait, 60) == 0
    assert await gateway.metric("tailgate_template_requests_total") > 0
    assert await gateway.metric("tailgate_cost_total") > 0

    await watch.logged("watching")
    settings = Path(mounted(services["prometheus"])["/etc/prometheus/prometheus.yaml"])
    (job,) = yaml.safe_load(settings.read_text())["scrape_configs"]
    ports = dict(target.split(":") for target in job["static_configs"][0]["targets"])

    async def sees_the_model():
        metrics = await gateway.http.get(f"http://127.0.0.1:{ports['watch']}/metrics")
        return 'model="sim"' in metrics.text

    await eventually(sees_the_model, 60)
    (published,) = services["watch"]["ports"]
    assert (await gateway.http.get(f"http://127.0.0.1:{published['target']}/")).is_success
