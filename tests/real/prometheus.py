"""Real Prometheus and Alertmanager, on loopback."""

import contextlib
import subprocess

import httpx2
import yaml

from tests.real.parts import program
from tests.support.waiting import eventually, free_port

# What Google's managed Prometheus puts on every target, besides `pod`.
GKE_LABELS = {
    "project_id": "bank",
    "location": "europe-west4",
    "cluster": "serving",
    "namespace": "llm",
    "container": "tailgate",
    "node": "node-0",
    "top_level_controller_name": "tailgate",
    "top_level_controller_type": "Deployment",
}


@contextlib.asynccontextmanager
async def _running(name, folder, settings, *flags):
    """Yields a client of its HTTP API, once it is ready."""
    (folder / f"{name}.yml").write_text(yaml.safe_dump(settings))
    address, log = f"127.0.0.1:{free_port()}", folder / f"{name}.log"
    command = [program(name, f"apt-get install {name}"), f"--config.file={name}.yml", *flags]

    async def ready():
        assert process.poll() is None, log.read_text()
        with contextlib.suppress(httpx2.HTTPError):
            return (await http.get("/-/ready")).is_success

    with log.open("w") as out:
        command.append(f"--web.listen-address={address}")
        process = subprocess.Popen(command, cwd=folder, stdout=out, stderr=out)
    try:
        async with httpx2.AsyncClient(base_url=f"http://{address}", timeout=60) as http:
            await eventually(ready, 60)
            yield http
    finally:
        process.kill()
        process.wait()


def alertmanager(folder, webhook):
    """It posts each alert to the webhook at once."""
    settings = {
        "route": {"receiver": "test", "group_by": ["..."], "group_wait": "0s"},
        "receivers": [{"name": "test", "webhook_configs": [{"url": webhook}]}],
    }
    flags = ("--storage.path=alerts", "--cluster.listen-address=")
    return _running("prometheus-alertmanager", folder, settings, *flags)


@contextlib.asynccontextmanager
async def prometheus_scraping(pods, folder, *flags, every="2s", **settings):
    """Yields a function that calls its HTTP API, once it holds a scrape of each `admin_url`."""
    targets = [
        {
            "targets": [pod.admin_url.removeprefix("http://")],
            "labels": GKE_LABELS | {"pod": f"tailgate-{number}"},
        }
        for number, pod in enumerate(pods)
    ]
    job = {"job_name": "tailgate", "scrape_interval": every, "static_configs": targets}
    settings["scrape_configs"] = [job]
    flags = ("--storage.tsdb.path=tsdb", "--enable-feature=exemplar-storage", *flags)

    async def api(path, query=None, **more):
        reply = await http.get(f"/api/v1/{path}", params={"query": query, **more})
        assert reply.is_success, f"{query}: {reply.text}"
        data = reply.json()["data"]
        return data["result"] if path in ("query", "query_range") else data

    async def scraped():
        return len(await api("query", "max_over_time(up[1m]) == 1")) == len(pods)

    async with _running("prometheus", folder, settings, *flags) as http:
        await eventually(scraped, 60)
        yield api
