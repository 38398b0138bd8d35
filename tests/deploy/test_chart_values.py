"""What the chart makes of its values, right and wrong. No cluster is needed."""

import json
import re

import pytest
import yaml

from scripts import chart_schema
from tailgate import __version__
from tailgate.config import Sources, load_settings
from tests.deploy.chart import CHART, LEAST, ROOT, helm, named, pod_of, render, secret, settings_of

pytestmark = pytest.mark.real
PROVIDER = {"name": "p", "replicas": ["https://provider.invalid/v1"]}


def service(**keys):
    return {"services": [{"name": "llm", **keys}]}


def loaded(objects, folder):
    (path := folder / "tailgate.yaml").write_text(settings_of(objects))
    return load_settings(Sources(path))


WRONG = [
    ({"services": []}, "services: is empty"),
    ({"services": "llm"}, "/services"),
    ({"services": ["http://llm:8000"]}, "/services/0"),
    ({"services": ["a/llm", "b/llm"]}, "services[1]: services[0] is also a pool called llm"),
    ({"replicaCount": 3}, "replicaCount"),
    ({"replicas": 0}, "/replicas"),
    ({"shutdown": {"drainSeconds": None}}, "drainSeconds"),
    ({"image": {"repository": "tailgate"}}, "/image/repository"),
    ({"image": {"repository": "registry.invalid/tailgate:1"}}, "/image/repository"),
    (service(port=70000), "/services/0/port"),
    (service(routing={"polcy": "prefix"}), "polcy"),
    (service(routing={"policy": "fastest"}), "/services/0/routing/policy"),
    (service(timeouts={"stall": "0s"}), "/services/0/timeouts/stall"),
    (service(fallback={"pool": "llm"}), "services[0].fallback.pool"),
    (service(apiKey=secret("key")), "services[0].apiKey"),
    (service(api_key_file="/keys/llm"), "services[0].api_key_file: anyone"),
    (service(api_key_file="/keys/llm", apiKey=secret("key")), "so is apiKey"),
    (service(proxy="squid:3128"), "/services/0/proxy"),
    (service(warmup="/warm/requests.jsonl"), "services[0].warmup"),
    ({"extraPools": [{"name": "p"}]}, "extraPools[0].replicas"),
    ({"settings": {"slos": {"batch": {"target": "100%"}}}}, "/settings/slos/batch/target"),
    ({"settings": {"listen": ":1"}}, "listen"),
    ({"keys": {"clients": {"secret": "mine"}}}, "/keys/clients"),
    ({"ui": {"mode": "sidecar"}}, "/ui/mode"),
    ({"postgres": {"size": "50GB"}}, "/postgres/size"),
    ({"postgres": {"url": "postgresql://u:hunter2@db/x"}}, "postgres.url: holds a password"),
    ({"postgres": {"url": "postgresql://db/x?password=hunter2"}}, "postgres.url: holds a password"),
    ({"postgres": {"url": "u:hunter2@db"}}, "postgres.url: must start"),
    ({"autoscaling": {"enabled": True, "minReplicas": 9}}, "autoscaling.minReplicas"),
    ({"tracing": {"cloudTrace": True, "endpoint": "http://c:4318"}}, "tracing.cloudTrace"),
    ({"loadBalancer": {"kind": "ingress", "ingress": {"className": "gce"}}}, "ingress.className"),
    (
        {"loadBalancer": {"kind": "ingress", "ingress": {"className": "gce-regional-external"}}},
        "gce-regional-external opens your models",
    ),
    ({"loadBalancer": {"gateway": {"parentRefs": [{"name": "g"}]}}}, "gateway.parentRefs"),
    ({"watch": {"publicUrl": "tailgate.example.com"}}, "/watch/publicUrl"),
    ({"watch": {"otlpToken": secret("token")}}, "watch.otlpToken: needs watch.alone"),
    ({"watch": {"alone": True}, "keys": {"clients": secret("key")}}, "keys.clients: is for the"),
]


@pytest.mark.parametrize(("values", "message"), WRONG, ids=[message for _, message in WRONG])
def test_a_wrong_value_is_named(values, message):
    done = helm("template", CHART, values=LEAST | values)
    assert done.returncode != 0
    assert message in done.stderr
    assert "hunter2" not in done.stderr


def test_the_schema_and_the_version_are_current():
    assert chart_schema.PATH.read_text() == chart_schema.values_schema()
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == __version__


def test_the_chart_passes_helms_lint():
    done = helm("lint", "--strict", CHART, values=LEAST)
    assert done.returncode == 0, done.stdout


def test_values_reach_the_gateway_as_they_were_written(tmp_path):
    qwen = {"name": "llm", "namespace": "123", "port": "api", "pool": "qwen", "observe": False}
    qwen |= {"models": ["Qwen/*"], "inject_usage": True, "fallback": {"pool": "p"}}
    objects = render(
        services=["llm", "models/oss", qwen],
        extraPools=[PROVIDER | {"apiKey": secret("provider")}],
        observe=True,
        keys={"clients": secret("clients")},
        records={"retention": "30d"},
        settings={
            "limits": {"body": 100_000_000},
            "prices": {"*": {"input": 0.0000002}},
            "slos": {"interactive": {"ttft": "500ms", "target": "99.5%"}},
            "templates": {"t-1": "no: {{ .Chart }} # 'x'"},
        },
    )
    settings = loaded(objects, tmp_path)
    *found, provider = settings.pools
    places = [(p.name, p.observe, *dict(p.discovery.kubernetes).values())[:5] for p in found]
    assert places == [
        ("llm", True, "llm", "default", None),
        ("oss", True, "oss", "models", None),
        ("qwen", False, "llm", "123", "api"),
    ]
    assert (found[2].models, found[2].inject_usage) == (("Qwen/*",), "on")
    assert (settings.limits.body, settings.records.retention) == (100_000_000, 30 * 86400)
    assert (settings.prices["*"].input, settings.slos.interactive.target) == (0.0000002, 0.995)
    assert settings.templates == {"t-1": "no: {{ .Chart }} # 'x'"}

    (gateway,), analysis = pod_of(objects)["containers"], objects["Deployment", "tailgate-ui"]
    source = named(gateway["env"], provider.api_key_env)["valueFrom"]["secretKeyRef"]
    assert source == {"name": "mine", "key": "provider"}
    assert "mine" not in json.dumps(analysis)


def test_an_upgrade_that_forgets_its_values_cant_shorten_the_stores_retention():
    assert "retention" not in settings_of(render())


def test_leaving_observe_restarts_no_pod():
    assert pod_of(render(observe=True)) == pod_of(render(observe=False))


def test_the_load_balancer_outlasts_every_response_and_the_pod_outlasts_its_lag(tmp_path):
    objects = render(loadBalancer={"kind": "gateway"}, **service(timeouts={"response": "1.5h"}))
    backend = objects["GCPBackendPolicy", "tailgate"]["spec"]["default"]
    pod, shutdown = pod_of(objects), loaded(objects, tmp_path).shutdown
    (pre_stop,) = {c["lifecycle"]["preStop"]["sleep"]["seconds"] for c in pod["containers"]}
    last_stream_ends = pre_stop + shutdown.delay + shutdown.drain
    assert backend["timeoutSec"] == 5430
    assert pre_stop >= 60
    assert backend["connectionDraining"]["drainingTimeoutSec"] >= last_stream_ends
    assert last_stream_ends + 10 <= pod["terminationGracePeriodSeconds"] < 600


def test_an_internal_ingress_with_tls_gives_up_plain_http():
    def allows_http(**ingress):
        objects = render(loadBalancer={"kind": "ingress", "ingress": ingress})
        annotations = objects["Ingress", "tailgate"]["metadata"]["annotations"]
        return annotations.get("kubernetes.io/ingress.allow-http") != "false"

    reserved = {"kubernetes.io/ingress.regional-static-ip-name": "mine"}
    assert not allows_http(tlsSecret="tls")
    assert allows_http() and allows_http(tlsSecret="tls", annotations=reserved)


def test_monitoring_follows_what_the_cluster_has():
    kinds = "apps/v1/StatefulSet,monitoring.googleapis.com/v1/PodMonitoring"
    assert ("Rules", "tailgate") in render("--api-versions", kinds)
    values = LEAST | {"monitoring": {"kind": "operator"}}
    refused = helm("template", CHART, "--api-versions", kinds, values=values)
    assert "monitoring.kind: needs monitoring.coreos.com/v1/PodMonitor" in refused.stderr


def test_an_empty_list_of_peers_closes_the_admin_port():
    policy = render(networkPolicy={"adminFrom": []})["NetworkPolicy", "tailgate"]
    assert [rule["ports"] for rule in policy["spec"]["ingress"]] == [
        [{"port": 8080}],
        [{"port": 5432}],
    ]


def test_watch_alone_takes_spans_only_from_the_engines_namespaces():
    objects = render(services=["models/llm", "research/oss"], watch={"alone": True})
    assert [name for kind, name in objects if kind == "StatefulSet"] == ["tailgate-postgres"]
    rule = objects["NetworkPolicy", "tailgate"]["spec"]["ingress"][0]
    offered = objects["Service", "tailgate-otlp"]["spec"]["ports"]
    assert [port["port"] for port in rule["ports"]] == [port["port"] for port in offered]
    ((namespaces,),) = (peer["namespaceSelector"]["matchExpressions"] for peer in rule["from"])
    assert namespaces["values"] == ["models", "research"]


def test_only_the_releases_own_pods_may_reach_its_database():
    objects = render()
    policy = objects["NetworkPolicy", "tailgate"]["spec"]
    own = {"app.kubernetes.io/name": "tailgate", "app.kubernetes.io/instance": "tailgate"}
    (rule,) = (rule for rule in policy["ingress"] if rule["ports"] == [{"port": 5432}])
    assert rule["from"] == [{"podSelector": {"matchLabels": own}}]
    assert policy["podSelector"] == {"matchLabels": own}
    pods = [
        one["spec"]["template"] for one in objects.values() if "template" in one.get("spec", ())
    ]
    assert [own.items() <= pod["metadata"]["labels"].items() for pod in pods] == [True] * 3


@pytest.mark.parametrize("own", [{"url": "postgresql://db/x"}, {"urlFrom": secret("url")}])
def test_a_teams_own_database_replaces_the_charts(own):
    assert "postgres" not in json.dumps(list(render(postgres=own)))


def test_with_its_own_secrets_every_rendering_is_the_same():
    keys = {name: secret(name) for name in ("fingerprint", "adminToken")}
    values = {"keys": keys, "postgres": {"password": secret("password")}}
    assert render(**values) == render(**values)


def test_the_databases_defaults_are_those_that_the_values_file_shows():
    shown = re.search(r"with their defaults:\n((?:  #.*\n)+)", (CHART / "values.yaml").read_text())
    key = "StatefulSet", "tailgate-postgres"
    assert render(postgres=yaml.safe_load(shown[1].replace("# ", "")))[key] == render()[key]


def test_the_sidecar_example_runs_the_charts_database():
    def container(statefulset):
        return statefulset["spec"]["template"]["spec"]["containers"]

    objects = yaml.safe_load_all((ROOT / "deploy/sidecar.yaml").read_text())
    (example,) = (one for one in objects if one["kind"] == "StatefulSet")
    assert container(example) == container(render()["StatefulSet", "tailgate-postgres"])


@pytest.mark.parametrize("release", ["7", "a.b", "x" * 53])
def test_any_release_gets_names_that_kubernetes_takes(release):
    longest = {"Service": 63, "StatefulSet": 52}
    for kind, name in render(release=release):
        if kind in longest:
            assert re.fullmatch(r"[a-z][-a-z0-9]*[a-z0-9]", name) and len(name) <= longest[kind]


def test_the_manual_names_every_value_and_its_examples_render():
    manual = (ROOT / "docs/gke.md").read_text()
    values = yaml.safe_load((CHART / "values.yaml").read_text())
    assert {key for key in values if not re.search(rf"`{key}[`.]", manual)} == set()
    examples = re.findall(r"```yaml\n(services:.*?)```", manual, re.S)
    assert examples
    for example in examples:
        render(**yaml.safe_load(example))
