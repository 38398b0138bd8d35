"""The ways to a set of replicas: directly, through tailgate, and through the proxies beside it."""

import asyncio
import contextlib
import json
import os
import secrets
import shutil
import ssl
import time
from pathlib import Path
from random import Random

import trustme

from benchmarks.collector import Collector
from benchmarks.processes import HOST, BrokenRun, Processes, comes_true, fetch, free_ports, query
from benchmarks.replay_engine import MODEL
from benchmarks.streams import CHAT, PATHS, Prompts, Reply
from tailgate.net.client import Client

DIRECT, TAILGATE, SERVING_TLS = "direct", "tailgate", "tailgate, serving TLS too"
NGINX, ROUTER, LITELLM = PEERS = ("nginx", "vllm-router", "litellm")
REPLICAS = 4
_KEY = f"sk-{secrets.token_hex(16)}"  # LiteLLM wants one, so every route is sent it
_GIVE_UP_S = 30
_IDLE_CORES = 0.2  # a proxy that uses less has finished its work
_EVERYTHING_ON = {
    # The captured tool call has no cached count, so a discount would leave its cost unknown.
    "prices": {"*": {"input": 0.2, "cached": 0.2, "output": 0.6}},
    "slos": {"interactive": {"ttft": "2s", "tpot": "50ms", "target": "99%"}},
}
_LITELLM_DOWNLOADS = (
    *("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "AUTOROUTER_PRESETS", "BLOG_POSTS"),
    "POLICY_TEMPLATES",
)
_NGINX_SETTINGS = """
daemon off; pid nginx.pid; error_log stderr; worker_processes 1; {user}
events {{ worker_connections 8192; }}
http {{
  access_log off; keepalive_requests 1000000; {temporary}
  upstream replicas {{ {servers} keepalive 2048; keepalive_requests 1000000; }}
  server {{
    listen {host}:{port} backlog=4096;
    location / {{
      proxy_pass {scheme}://replicas; proxy_http_version 1.1; proxy_set_header Connection "";
      proxy_buffering off;
    }}
  }}
}}
"""


class Route:
    """A port that takes requests, and the proxy behind it, if there is one."""

    def __init__(self, name, proxy, port, metrics_port=None, tls=None):
        self.name, self.proxy, self.metrics_port = name, proxy, metrics_port
        self.url = f"{'https' if tls else 'http'}://{HOST}:{port}"
        self.requests = 0  # that have ended
        self._prompts = Prompts()
        headers = {"authorization": f"Bearer {_KEY}", "content-type": "application/json"}
        self._client = Client(self.url, headers=headers, tls=tls)

    async def stream(self, tokens, headers=None, keep_alive=True, within_s=None, kind=CHAT):
        """The reply once it has ended, broken off, or taken `within_s`."""
        seed, body = self._prompts.next(tokens, kind)
        request = self._client.request("POST", PATHS[kind], body, headers)
        request.fresh_connection = not keep_alive
        reply = Reply(seed, tokens)
        transfer = self._client.transport.send(request, reply)
        with contextlib.closing(transfer), contextlib.suppress(TimeoutError):
            async with asyncio.timeout(within_s):
                await reply.is_over.wait()
        self.requests += 1
        return reply

    async def open_loop(self, per_s, seconds, run, tokens, keep_alive=True):
        """The replies to requests that come at random, whether or not the proxy keeps up.

        `run` labels their records, and `tokens` is the range of their answers' lengths.
        """
        random, requests, due = Random(0), [], time.perf_counter()
        end, label = due + seconds, {"x-tailgate-run": run}
        while (due := due + random.expovariate(per_s)) < end:
            if (left_s := due - time.perf_counter()) > 0:
                await asyncio.sleep(left_s)
            asking = self.stream(random.randint(*tokens), label, keep_alive, _GIVE_UP_S)
            requests.append(asyncio.create_task(asking))
        return await asyncio.gather(*requests)

    async def cores_used(self, seconds):
        before, began = self.proxy.cpu_s(), time.perf_counter()
        await asyncio.sleep(seconds)
        return (self.proxy.cpu_s() - before) / (time.perf_counter() - began)

    async def settle(self):
        """Waits for the work that a proxy does after its last answer."""
        while self.proxy and await self.cores_used(0.05) >= _IDLE_CORES:
            pass


class Gateway(Route):
    """tailgate with everything on, which has to prove that it did all of it."""

    def __init__(self, started, store, collector, output, name=TAILGATE, tls=None):
        super().__init__(name, *started, tls)
        self.store, self._collector, self._output = store, collector, output
        self._lines_logged = 0
        ((self._last_old_row,),) = query(store, "SELECT coalesce(max(rowid), 0) FROM records")

    async def settle(self, within_s=30):
        if not await comes_true(lambda: set(self._left().values()) == {self.requests}, within_s):
            raise BrokenRun(f"{self.requests} requests left {self._left()}")

    def _left(self):
        """The client doesn't ask for usage, so a token count shows that injection was on."""
        ((records,),) = query(
            self.store,
            "SELECT count(*) FROM records WHERE rowid > ? AND outcome = 'ok' "
            "AND output_tokens > 0 AND engine_running IS NOT NULL AND cost > 0",
            self._last_old_row,
        )
        self._lines_logged += self._output.read().count(b"\n")
        spans = self._collector.traces.total()
        return {"full records": records, "spans": spans, "log lines": self._lines_logged}


class Stack(Processes):
    """Fresh replicas, and routes to them."""

    ca = pem = None  # files for TLS: an authority, and a key with its certificate for this host

    async def replay(self, ttft_ms, tpot_ms, replicas=REPLICAS, tls=False):
        """Starts replicas whose pace no load changes, and returns their URLs."""
        arguments = [replicas, ttft_ms, tpot_ms]
        if tls:
            authority = trustme.CA()
            self.ca, self.pem = str(self.folder / "ca.pem"), str(self.folder / "host.pem")
            authority.cert_pem.write_to_path(self.ca)
            authority.issue_cert(HOST).private_key_and_cert_chain_pem.write_to_path(self.pem)
            arguments.append(self.pem)
        engine = self.start_module("engine", "benchmarks.replay_engine", *arguments)
        ports = await engine.wait_for_log(r"port (\d+)\n", replicas)
        return [f"{'https' if tls else 'http'}://{HOST}:{port}" for port in ports]

    async def route(self, name, urls, **options):
        if name == DIRECT:
            return Route(name, None, urls[0].rpartition(":")[2], tls=self._client_tls())
        if name in (TAILGATE, SERVING_TLS):
            return await self._tailgate(name, urls, **options)
        if not (command := shutil.which(name)):
            raise BrokenRun(f"{name} is not on PATH; `make bench` installs it")
        start = {NGINX: self._nginx, ROUTER: self._router, LITELLM: self._litellm}[name]
        return Route(name, *await start(Path(command).absolute(), urls, **options))

    def _client_tls(self):
        return self.ca and ssl.create_default_context(cafile=self.ca)

    def _trusting(self):
        """The environment in which a peer verifies the replicas' certificate."""
        return {"SSL_CERT_FILE": self.ca} if self.ca else {}

    async def _tailgate(self, name, urls, store=None):
        stem = "tailgate" if name == TAILGATE else "serving-tls"
        store = store.resolve() if store else self.folder / f"{stem}.db"
        replicas = [{"url": url, "name": f"r{number}"} for number, url in enumerate(urls)]
        pool = {"name": "default", "replicas": replicas, "routing": {"policy": "prefix"}}
        settings = {"pools": [pool], "records": {"url": str(store), "retention": "3650d"}}
        if self.ca:
            pool["tls"] = {"ca": self.ca}
        if name == SERVING_TLS:
            settings["tls"] = {"cert": self.pem, "key": self.pem}
        (self.folder / f"{stem}.yaml").write_text(json.dumps(_EVERYTHING_ON | settings))
        collector = Collector(*free_ports(1))
        await collector.start()
        self.callback(collector.stop)
        program, _, admin_port = started = await self.serve(
            "--config", f"{stem}.yaml", env=collector.env
        )

        async def has_read_every_engine():
            page = await fetch(admin_port, "/metrics")
            return page.count(b"\ntailgate_engine_running_requests{") == len(urls)

        await program.wait_until(has_read_every_engine)
        output = self.enter_context(program.output.open("rb"))
        tls = self._client_tls() if name == SERVING_TLS else None
        return Gateway(started, store, collector, output, name, tls)

    async def _nginx(self, command, urls):
        (port,) = free_ports(1)
        kinds = ("client_body", "proxy", "fastcgi", "scgi", "uwsgi")
        settings = _NGINX_SETTINGS.format(
            user="user root;" if os.getuid() == 0 else "",  # its default group may not exist
            host=HOST,
            port=port,
            servers=" ".join(f"server {url.partition('://')[2]};" for url in urls),
            scheme=urls[0].partition("://")[0],
            temporary=" ".join(f"{kind}_temp_path {kind};" for kind in kinds),
        )
        (self.folder / "nginx.conf").write_text(settings)
        program = self.start(NGINX, command, "-p", self.folder, "-c", "nginx.conf", "-e", "stderr")
        return await program.wait_for_port(port), port

    async def _router(self, command, urls, policy="round_robin"):
        port, metrics_port = free_ports(2)
        program = self.start(
            *(ROUTER, command, "--policy", policy, "--host", HOST, "--port", port),
            *("--prometheus-host", HOST, "--prometheus-port", metrics_port),
            *("--worker-startup-check-interval", 1, "--worker-urls", *urls),
            env=self._trusting(),
        )
        return await program.wait_for_port(port), port, metrics_port

    async def _litellm(self, command, urls):
        (port,) = free_ports(1)
        model = {"model": f"hosted_vllm/{MODEL}", "api_key": "none"}
        models = [
            {"model_name": MODEL, "litellm_params": model | {"api_base": f"{url}/v1"}}
            for url in urls
        ]
        (self.folder / "litellm.yaml").write_text(json.dumps({"model_list": models}))
        env = {"LITELLM_MASTER_KEY": _KEY, "LITELLM_TELEMETRY_DISABLED": "true"}
        env |= {f"LITELLM_LOCAL_{name}": "True" for name in _LITELLM_DOWNLOADS}
        flags = ("--config", "litellm.yaml", "--host", HOST, "--port", port)
        program = self.start(LITELLM, command, *flags, env=env | self._trusting())
        return await program.wait_for_port(port, "/health/liveliness"), port
