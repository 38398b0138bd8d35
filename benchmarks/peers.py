"""Starting the proxies that tailgate is compared with. Each returns its program and its port."""

import json
import os
import shutil
from pathlib import Path

from benchmarks.captured import MODEL
from benchmarks.client import KEY
from benchmarks.processes import HOST, free_ports

NGINX, ROUTER, LITELLM = "nginx", "vllm-router", "litellm"
ROUTER_POLICY = "round_robin"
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
      proxy_pass http://replicas; proxy_http_version 1.1; proxy_set_header Connection "";
      proxy_buffering off;
    }}
  }}
}}
"""


def start_nginx(processes, urls):
    (port,) = free_ports(1)
    kinds = ("client_body", "proxy", "fastcgi", "scgi", "uwsgi")
    settings = _NGINX_SETTINGS.format(
        user="user root;" if os.getuid() == 0 else "",  # its default group may not exist
        host=HOST,
        port=port,
        servers=" ".join(f"server {url.removeprefix('http://')};" for url in urls),
        temporary=" ".join(f"{kind}_temp_path {kind};" for kind in kinds),
    )
    (processes.folder / "nginx.conf").write_text(settings)
    flags = ("-p", processes.folder, "-c", "nginx.conf", "-e", "stderr")
    return processes.start(NGINX, NGINX, *flags).wait_for_port(port), port


def start_router(processes, urls, policy=ROUTER_POLICY, command=ROUTER):
    """Also returns the port of its metrics."""
    port, metrics_port = free_ports(2)
    program = processes.start(
        *(
            ROUTER,
            Path(shutil.which(command)).absolute(),
            "--policy",
            policy,
            "--host",
            HOST,
            "--port",
            port,
        ),
        *("--prometheus-host", HOST, "--prometheus-port", metrics_port),
        *("--worker-startup-check-interval", 1, "--worker-urls", *urls),
    )
    return program.wait_for_port(port), port, metrics_port


def start_litellm(processes, urls):
    (port,) = free_ports(1)
    model = {"model": f"hosted_vllm/{MODEL}", "api_key": "none"}
    models = [
        {"model_name": MODEL, "litellm_params": model | {"api_base": f"{url}/v1"}} for url in urls
    ]
    (processes.folder / "litellm.yaml").write_text(json.dumps({"model_list": models}))
    env = {"LITELLM_MASTER_KEY": KEY, "LITELLM_TELEMETRY_DISABLED": "true"}
    env |= {f"LITELLM_LOCAL_{name}": "True" for name in _LITELLM_DOWNLOADS}
    flags = ("--config", "litellm.yaml", "--host", HOST, "--port", port)
    program = processes.start(LITELLM, LITELLM, *flags, env=env)
    return program.wait_for_port(port, "/health/liveliness"), port


PEERS = {NGINX: start_nginx, ROUTER: start_router, LITELLM: start_litellm}
