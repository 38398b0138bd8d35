"""Real Helm on a real API server, in namespaces that enforce restricted Pod Security."""

import json

import pytest
import yaml

from tests.deploy.chart import CHART, RELEASED_CHART, named, secret

pytestmark = pytest.mark.real
ALERTS = yaml.safe_load((CHART / "files/alerts.yaml").read_text())
POSTGRES = {"url": "postgresql://tailgate@db/tailgate", "password": secret("password")}
PEER = {"podSelector": {"matchLabels": {"app": "chat"}}}


def rules_of(spec):
    return [(group["name"], group["rules"]) for group in spec["groups"]]


def scraped(release, monitor):
    """The containers that it scrapes, as the API server reads its selector."""
    selector = monitor["selector"]
    terms = [f"{key}={value}" for key, value in selector["matchLabels"].items()]
    terms += [
        f"{term['key']} {term['operator'].lower()} ({','.join(term['values'])})"
        for term in selector["matchExpressions"]
    ]
    (endpoint,) = monitor.get("endpoints") or monitor["podMetricsEndpoints"]
    pods = release.get("pods", "--selector", ",".join(terms))["items"]
    containers = [one for pod in pods for one in pod["spec"]["containers"]]
    return [one["name"] for one in containers if named(one["ports"], endpoint["port"])]


def test_the_least_values_give_two_gateways_a_database_an_analysis_pod_and_dashboards(release):
    notes = release.install()
    *stateful, analysis = (pod["spec"] for _, pod in sorted(release.pods(4).items()))
    containers = [one["name"] for pod in (*stateful, analysis) for one in pod["containers"]]
    assert containers == ["gateway", "gateway", "postgres", "analysis"]
    volumes = [named(pod["volumes"], "records") for pod in stateful]
    claims = {claim["metadata"]["name"] for claim in release.get("pvc")["items"]}
    assert {volume["persistentVolumeClaim"]["claimName"] for volume in volumes} == claims
    assert len(claims) == 3

    maps = release.get("configmaps", "--selector", "grafana_dashboard=1")["items"]
    loaded = [json.loads(text) for one in maps for text in one["data"].values()]
    shipped = [json.loads(path.read_text()) for path in CHART.glob("files/dashboards/*")]
    assert len(loaded) == 3 and all(dashboard in loaded for dashboard in shipped)
    assert f"no Service llm in the namespace {release.namespace}" in notes
    assert "no image is published" in notes


def test_the_keys_outlive_an_upgrade_a_rollback_and_a_new_install(release):
    def generated():
        return release.secret_data("tailgate") | release.secret_data("tailgate-postgres")

    release.install(dashboards={"enabled": False})
    keys = generated()
    assert len(set(keys.values())) == 3

    release.install(dashboards={"enabled": False}, replicas=3)
    release.pods(5)
    assert generated() == keys
    assert release.helm("rollback", "tailgate").returncode == 0
    assert generated() == keys
    assert release.helm("uninstall", "tailgate").returncode == 0
    release.install(dashboards={"enabled": False})
    assert generated() == keys


def test_the_released_chart_upgrades_rolls_back_and_upgrades_again(release):
    values = {"ui": {"mode": "deployment"}, "postgres": POSTGRES, "dashboards": {"enabled": False}}
    release.install(chart=RELEASED_CHART, **values)
    keys = release.secret_data("tailgate")
    release.install(**values)
    release.install(dashboards={"enabled": False})
    password = release.secret_data("tailgate-postgres")
    assert release.helm("rollback", "tailgate", "1").returncode == 0
    release.install(dashboards={"enabled": False})
    assert release.secret_data("tailgate") == keys
    assert release.secret_data("tailgate-postgres") == password


def test_values_that_dont_fit_the_cluster_are_named(release):
    ports = ({"name": "api", "port": 80, "targetPort": 8000}, {"name": "kv", "port": 55555})
    release.cluster.add_service("stack", ports)
    stack = {"name": "stack", "namespace": "default"}
    for given in (stack, stack | {"port": 80}):
        assert "services[0].port: must be" in release.attempt(services=[given]).stderr
    release.install(services=[stack | {"port": 8000}, stack | {"port": "api", "pool": "again"}])
    assert "records.size: " in release.attempt(records={"size": "50Gi"}).stderr
    assert "postgres.size: " in release.attempt(postgres={"size": "80Gi"}).stderr


def test_gateway_api_with_managed_prometheus_and_postgres(crds, release):
    release.install(
        monitoring={"kind": "managed"},
        loadBalancer={
            "kind": "gateway",
            "hostnames": ["llm.example.com"],
            "gateway": {"parentRefs": [{"name": "internal", "namespace": "infra"}]},
        },
        networkPolicy={"dataFrom": [PEER], "uiFrom": [PEER]},
        postgres=POSTGRES,
        tracing={"cloudTrace": True, "sampleRatio": 0.1},
        rbac={"readNodes": True},
    )
    labels = [pod["metadata"]["labels"].items() for pod in release.pods(3).values()]
    kinds = "service/tailgate", "podmonitoring/tailgate", "rules/tailgate", "httproute/tailgate"
    kinds += "gcpbackendpolicy/tailgate", "healthcheckpolicy/tailgate"
    service, scrape, rules, route, backend, health = (
        one["spec"] for one in release.get(*kinds)["items"]
    )
    assert sum(service["selector"].items() <= pod for pod in labels) == 2
    assert scraped(release, scrape) == ["gateway", "gateway", "analysis"]
    assert rules_of(rules) == rules_of(ALERTS)
    assert "timeouts" not in route["rules"][0]
    assert backend["default"]["timeoutSec"] == 3630
    assert health["default"]["config"]["httpHealthCheck"]["requestPath"] == "/health"


def test_ingress_with_the_operator_autoscaling_and_own_keys(crds, release):
    release.install(
        monitoring={"labels": {"release": "prometheus"}},
        loadBalancer={"kind": "ingress", "ingress": {"className": "gce", "tlsSecret": "tls"}},
        autoscaling={"enabled": True},
        keys={name: secret(name) for name in ("fingerprint", "adminToken", "clients")},
        ui={"mode": "container"},
        records={"persistent": False},
        tracing={"endpoint": "https://langfuse.invalid/api/public/otel", "headers": secret("h")},
        image={"repository": "registry.invalid:5000/tailgate", "pullSecrets": ["pull"]},
        tolerations=[{"key": "spot", "operator": "Exists"}],
        nodeSelector={"pool": "cpu"},
        extraVolumes=[{"name": "ca", "secret": {"secretName": "ca"}}],
        extraVolumeMounts=[{"name": "ca", "mountPath": "/etc/ca"}],
    )
    release.pods(3)  # no autoscaler runs here
    kinds = "service", "backendconfig", "prometheusrule", "podmonitor", "ingress", "hpa"
    service, backend, rules, scrape, ingress, _ = release.get(",".join(kinds), "tailgate")["items"]
    config = json.loads(service["metadata"]["annotations"]["cloud.google.com/backend-config"])
    assert (config["default"], backend["spec"]["timeoutSec"]) == ("tailgate", 3630)
    assert rules_of(rules["spec"]) == rules_of(ALERTS)
    assert scrape["metadata"]["labels"]["release"] == "prometheus"
    assert scraped(release, scrape["spec"]) == ["gateway", "analysis"]
    assert ingress["metadata"]["annotations"]["kubernetes.io/ingress.class"] == "gce"
    assert "secret/tailgate\n" not in release.kubectl("get", "secrets", "--output", "name")
