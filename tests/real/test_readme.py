"""The README's walk-through, pasted into a shell, with a real engine on its port."""

import json
import re

import httpx2
import pytest

from tests.deploy.chart import ROOT
from tests.deploy.containers import Container, image_env
from tests.real.engines import LlamaCpp
from tests.real.netns import require
from tests.support.harness import samples
from tests.support.process import run

pytestmark = [pytest.mark.real, pytest.mark.only_on(LlamaCpp.kind), pytest.mark.timeout(300)]
REQUESTS = 40


async def test_two_gateways_with_one_store_give_one_answer(harness, tmp_path):
    require("curl")  # the ports are fixed
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "README.md").read_text(), re.S)
    (script,) = (block for block in blocks if "tailgate serve" in block)
    harness.enter_context(LlamaCpp(tmp_path, port=8000))
    log = tmp_path / "terminal.log"
    shell = Container(harness, ["bash", "-e", "-c", script], image_env(), log)
    await shell.logged("tailgate ui shows", seconds=200)

    printed = log.read_text()
    assert "Request hello-7: ok" in printed
    assert f"{REQUESTS} requests" in printed
    report = json.loads((await run(tmp_path, "report", "--json")).out)
    assert report["verdict"] in ("workload", "system")
    assert "bypass" not in printed and "NetworkPolicy" not in printed

    async with httpx2.AsyncClient(timeout=60, trust_env=False) as http:
        for port in (9464, 9465):
            metrics = (await http.get(f"http://127.0.0.1:{port}/metrics")).text
            served = samples(metrics, "tailgate_requests_total")
            assert sum(sample.value for sample in served) == REQUESTS / 2
            # Each gateway answers for the other's requests too.
            for request in ("hello-1", "hello-2"):
                assert (await http.get(f"http://127.0.0.1:{port}/requests/{request}")).is_success
        assert f"{REQUESTS} requests" in (await http.get("http://127.0.0.1:8090/report")).text
