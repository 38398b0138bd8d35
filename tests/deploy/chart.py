"""Real Helm on the chart, with a cluster or without."""

import json
import os
import subprocess
from pathlib import Path

import yaml

from tests.real.parts import program

ROOT = Path(__file__).parents[2]
CHART = ROOT / "deploy/helm/tailgate"
# Made by `helm package`, without the dashboards.
RELEASED_CHART = Path(__file__).parent / "released/tailgate-0.1.0.tgz"
LEAST = {"services": ["llm"]}


def helm(*arguments, values=None, kubeconfig=os.devnull):
    command = [program("helm", "scripts/install-part.sh helm"), *arguments]
    if values is not None:
        command += ["--values", "-"]
    return subprocess.run(
        command,
        input=json.dumps(values),
        env=os.environ | {"KUBECONFIG": str(kubeconfig)},
        capture_output=True,
        text=True,
        timeout=100,
    )


def render(*flags, release="tailgate", **values):
    """The objects, by kind and name."""
    done = helm("template", release, CHART, *flags, values=LEAST | values)
    assert done.returncode == 0, done.stderr
    objects = filter(None, yaml.load_all(done.stdout, yaml.CSafeLoader))
    return {(one["kind"], one["metadata"]["name"]): one for one in objects}


def pod_of(objects):
    return objects["StatefulSet", "tailgate"]["spec"]["template"]["spec"]


def settings_of(objects):
    return objects["ConfigMap", "tailgate"]["data"]["tailgate.yaml"]


def named(items, name):
    return next(item for item in items if item["name"] == name)


def secret(key):
    return {"secret": "mine", "key": key}


class Release:
    """Called tailgate, in a new namespace that enforces restricted Pod Security."""

    def __init__(self, cluster, namespace):
        self.cluster, self.namespace = cluster, namespace
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        metadata = {"name": namespace, "labels": labels}
        cluster.apply([{"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}])

    def helm(self, *arguments, values=None):
        where = ("--namespace", self.namespace)
        return helm(*arguments, *where, values=values, kubeconfig=self.cluster.kubeconfig)

    def attempt(self, *flags, chart=CHART, **values):
        return self.helm("upgrade", "--install", "tailgate", chart, *flags, values=LEAST | values)

    def install(self, *flags, **values):
        """Or upgrade. Returns the notes."""
        done = self.attempt(*flags, **values)
        assert done.returncode == 0, done.stderr
        return done.stdout.partition("NOTES:\n")[2]

    def kubectl(self, *arguments, **options):
        return self.cluster.kubectl("--namespace", self.namespace, *arguments, **options)

    def get(self, *arguments):
        return self.cluster.get(self.namespace, *arguments)

    def add_secret(self, name, **entries):
        literals = [f"--from-literal={key}={value}" for key, value in entries.items()]
        self.kubectl("create", "secret", "generic", name, *literals)

    def secret_data(self, name):
        return self.cluster.call("GET", f"/api/v1/namespaces/{self.namespace}/secrets/{name}")[
            "data"
        ]

    def listed(self, kind):
        return self.cluster.call("GET", f"/api/v1/namespaces/{self.namespace}/{kind}")["items"]

    def pods(self, count):
        """By name, once Pod Security has let so many in."""

        def found():
            return {pod["metadata"]["name"]: pod for pod in self.listed("pods")}

        self.cluster.wait_for_controller(lambda: len(found()) == count)
        return found()
