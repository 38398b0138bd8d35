"""A pod's containers as processes, with the commands, variables and volumes that its spec gives.

Mount paths in variables lead to folders of the test, and the gateway listens on free ports. The
name of each Service in the namespace leads to loopback.
"""

import asyncio
import base64
import contextlib
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx2

from tests.deploy.chart import named
from tests.real.netns import require
from tests.real.postgres import in_memory, programs
from tests.support.harness import GatewayClient
from tests.support.waiting import eventually

_MOUNT_AS_KUBELET = """
mount --bind "$0/hosts" /etc/hosts &&
mount -t tmpfs none /var/run && mkdir -p /var/run/secrets/kubernetes.io &&
ln -s "$0/account" /var/run/secrets/kubernetes.io/serviceaccount && exec "$@"
"""
ANY_PORTS = {"TAILGATE_LISTEN": "127.0.0.1:0", "TAILGATE_ADMIN_LISTEN": "127.0.0.1:0"}


def image_env():
    """Enough to find the `tailgate` under test."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return {"PATH": path, "PYTHONPATH": os.environ.get("PYTHONPATH", "")}


class Container(GatewayClient):
    def __init__(self, stack, command, env, log):
        self._stack, self._log = stack, log
        with log.open("w") as output:
            self.process = subprocess.Popen(
                command, env=env, cwd=log.parent, stdout=output, stderr=output, process_group=0
            )
        stack.callback(self.kill)

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    async def logged(self, pattern, seconds=120):
        def found():
            assert self.process.poll() is None, self._log.read_text()
            self._share_the_cpu()
            return re.search(pattern, self._log.read_text())

        return await eventually(found, seconds)

    def _share_the_cpu(self):
        """`watch` lowers its priority. A container has its own share, but here it would starve."""
        with contextlib.suppress(PermissionError, ProcessLookupError):
            os.setpriority(os.PRIO_PGRP, self.process.pid, os.nice(0))

    async def as_gateway(self):
        """Once its readiness probe would pass."""
        urls = (await self.logged(r"listening on (\S+), admin on (\S+)")).groups()
        self.connect(*(url.replace("0.0.0.0", "127.0.0.1") for url in urls))
        self._stack.push_async_callback(self.http.aclose)

        async def is_ready():
            return (await self.admin("/readyz")).is_success

        await eventually(is_ready, 60)
        return self


class Pod:
    def __init__(self, release, manifest, folder):
        require("unshare", "mount")
        self._release, self._spec = release, manifest["spec"]
        self.name = manifest["metadata"]["name"]
        self.containers = [one["name"] for one in self._all_containers()]
        self.folder = folder / self.name
        for volume in self._spec["volumes"]:
            source = volume.get("configMap")
            files = release.get("configmap", source["name"])["data"] if source else {}
            self._write(volume["name"], files)
        account = {"ca.crt": release.cluster.ca_file.read_text(), "namespace": release.namespace}
        if name := self._spec.get("serviceAccountName"):
            account["token"] = release.kubectl("create", "token", name)
        self._write("account", account)
        services = [one["metadata"]["name"] for one in release.listed("services")]
        (self.folder / "hosts").write_text(f"127.0.0.1 localhost {' '.join(services)}\n")

    def start(self, stack, name):
        command = self.inside(*self._container(name)["command"])
        return Container(stack, command, self.env(name), self.folder / f"{name}.log")

    async def start_postgres(self, stack):
        """As in its image: as process 1, as the user postgres, and with its volumes in place."""
        container, steps = self._container("postgres"), ["mount -t tmpfs none /var/lib/postgresql"]
        for mount in container["volumeMounts"]:
            volume = self.folder / mount["name"]
            if not volume.is_symlink():
                volume.rmdir()
                volume.symlink_to(stack.enter_context(tempfile.TemporaryDirectory(dir=in_memory())))
                shutil.chown(volume, "postgres")
            steps.append(
                shlex.join(["mount", "--mkdir", "--bind", str(volume), mount["mountPath"]])
            )
        steps.append('cd / && exec setpriv --reuid postgres --regid postgres --clear-groups "$@"')
        script = ("sh", "-c", " && ".join(steps), "-", *container["command"])
        command = ["unshare", "--pid", "--fork", *self.inside(*script)]
        env = {one["name"]: self._value_of(one) for one in container["env"]}
        env["PATH"] = f"{programs()}{os.pathsep}{os.environ['PATH']}"
        server = Container(stack, command, env, self.folder / "postgres.log")
        await server.logged("ready to accept connections")
        return server

    def probe_url(self, name):
        container = self._container(name)
        probe = container["readinessProbe"]["httpGet"]
        return self._url(container, probe["port"]) + probe["path"]

    async def until_scraped(self, http, pattern):
        """Waits for it among the metrics of the port that Prometheus scrapes, with no token."""
        url = self._url(self._spec["containers"][0], "admin") + "/metrics"

        async def found():
            await asyncio.sleep(0.2)
            with contextlib.suppress(httpx2.TransportError):
                return re.search(pattern, (await http.get(url)).text)

        await eventually(found, 120)

    def _url(self, container, port):
        return f"http://127.0.0.1:{named(container['ports'], port)['containerPort']}"

    def inside(self, *command):
        """The command, with the Services' names and the service account's files."""
        return ["unshare", "--mount", "sh", "-c", _MOUNT_AS_KUBELET, self.folder, *command]

    def env(self, name):
        container, env = self._container(name), {}
        mounts = {m["mountPath"]: self.folder / m["name"] for m in container["volumeMounts"]}
        for variable in container["env"]:
            value = re.sub(r"\$\((\w+)\)", lambda used: env[used[1]], self._value_of(variable))
            for path, folder in mounts.items():
                if value.startswith(f"{path}/"):
                    value = f"{folder}{value.removeprefix(path)}"
                    break
            env[variable["name"]] = value
        api = {"KUBERNETES_SERVICE_HOST": "127.0.0.1"}
        api["KUBERNETES_SERVICE_PORT"] = str(self._release.cluster.port)
        return image_env() | ANY_PORTS | api | env

    def _value_of(self, variable):
        return variable.get("value") or self._look_up(**variable["valueFrom"])

    def _look_up(self, secretKeyRef=None, fieldRef=None, resourceFieldRef=None):
        if secretKeyRef:
            entries = self._release.secret_data(secretKeyRef["name"])
            return base64.b64decode(entries[secretKeyRef["key"]]).decode()
        if fieldRef:
            return {"metadata.name": self.name, "spec.nodeName": "node-1"}[fieldRef["fieldPath"]]
        assert resourceFieldRef["resource"] == "limits.cpu"
        return "1"

    def _container(self, name):
        return named(self._all_containers(), name)

    def _all_containers(self):
        return self._spec["containers"] + self._spec.get("initContainers", [])

    def _write(self, volume, files):
        (self.folder / volume).mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (self.folder / volume / name).write_text(text)
