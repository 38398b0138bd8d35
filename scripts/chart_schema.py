"""Writes the chart's values.schema.json, with the gateway's own settings taken from their classes.

Run it after a change to either: python scripts/chart_schema.py
"""

import json
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Literal, Union, get_args, get_origin

from tailgate.config import schema, units
from tailgate.config.schema import Section

PATH = Path(__file__).parents[1] / "deploy/helm/tailgate/values.schema.json"
MOST_PODS = 1000
LAST_PORT = 65535
HOUR_S = 3600


def text(pattern, *other_types, **more):
    return {"type": ["string", *other_types], "pattern": f"^({pattern})$", **more}


def whole(least, most=1_000_000):
    return {"type": "integer", "minimum": least, "maximum": most}


def one_of(*choices):
    return {"enum": list(choices)}


def listed(item):
    return {"type": "array", "items": item}


def mapped(value):
    return {"type": "object", "additionalProperties": value}


def section(*required, **keys):
    needed = {"required": list(required)} if required else {}
    return {"type": "object", "additionalProperties": False, "properties": keys, **needed}


def complete(**keys):
    """A section of values.yaml, from which Helm drops a key that is set to null."""
    return section(*keys, **keys)


def shared(name):
    return {"$ref": f"#/definitions/{name}"}


SWITCH, TEXT, OBJECT = {"type": "boolean"}, {"type": "string"}, {"type": "object"}
OBJECTS, LABELS = listed(OBJECT), mapped(TEXT)
LABEL = r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?"
DNS_NAME = rf"{LABEL}(\.{LABEL})*"
POSITIVE = r"(0*[1-9][0-9]*(\.[0-9]+)?|0*\.0*[1-9][0-9]*)"
URL = r"https?://[^\s/@?#]+(/[^\s?#]*)?"
REPLICA_URL = rf"{URL}(\?api-version=[^\s&#]+)?"
PORT = text(LABEL, "integer", minimum=1, maximum=LAST_PORT)
NAME = text(r"[!-~]([ -~]{0,251}[!-~])?")
SECRET = section(secret=text(DNS_NAME), key=text(r"[-._a-zA-Z0-9]+"))
SECRET["dependencies"] = {"secret": ["key"], "key": ["secret"]}
PODS = whole(1, MOST_PODS)
VOLUME_SIZE = text("[1-9][0-9]*[MGT]i?")
SHARE = text(r"0?\.[0-9]+|1\.0", "number", minimum=0, maximum=1)  # `--set` gives it as text.
AMOUNTS = mapped(text(r"[0-9]+(\.[0-9]+)?([mkMGT]|[KMGT]i)?", "number", minimum=0))

DEFINITIONS = {
    "duration": text(rf"{POSITIVE} ?(ms|s|m|min|h|d|w)?", "number", exclusiveMinimum=0),
    "secret": SECRET,
    "resources": section(requests=AMOUNTS, limits=AMOUNTS),
}
BY_VALIDATOR = {
    units.parse_duration: shared("duration"),
    units.parse_size: text(rf"{POSITIVE} ?([kKmMgG]i?)?[bB]?", "integer", minimum=1),
    units.parse_amount: text(r"[$€£]?[0-9]*\.?[0-9]+", "number", minimum=0),
    units.parse_target: text(
        r"([1-9][0-9]?(\.[0-9]+)?|0?\.0*[1-9][0-9]*)%?",
        "number",
        **{"exclusiveMinimum": 0, "exclusiveMaximum": 100, "not": {"enum": [1, "1"]}},
    ),
    units.check_url: text(URL),
    units._check_replica_url: text(REPLICA_URL),
    schema.check_proxy: text(f"{schema.PROXY_OF_ENVIRONMENT}|{URL}"),
    units._check_name: NAME,
    schema._route: text("/.*"),
    schema._template_name: text(r"[^\x00-\x1f]{1,128}"),
    schema._warmup: TEXT,
}
BEYOND_TYPES = {
    schema.ReplicaSettings: text(REPLICA_URL, "object"),
    schema.Discovery: {"minProperties": 1, "maxProperties": 1},
    schema.Dcgm: {"anyOf": [{"required": ["urls"]}, {"required": ["discovery"]}]},
    schema.UpstreamTls: {"dependencies": {"key": ["cert"]}},
}


def schema_of(kind, notes=()):
    """The schema of a setting with this type and these annotations."""
    origin, arguments = get_origin(kind), get_args(kind)
    for note in notes:
        if known := BY_VALIDATOR.get(getattr(note, "func", None)):
            return known
    if origin is Annotated:
        return schema_of(arguments[0], (*notes, *arguments[1:]))
    if origin in (Union, UnionType):
        kinds = [one for one in arguments if one is not NoneType]
        return PORT if kinds == [int, str] else schema_of(*kinds, notes)
    if origin is Literal:  # Helm reads a bare `on` as true.
        return one_of(*arguments, *([True, False] if "on" in arguments else []))
    if origin is tuple:
        return listed(schema_of(arguments[0]))
    if origin is dict:
        return mapped(schema_of(arguments[1]))
    if issubclass(kind, Section):
        if kind.__name__ not in DEFINITIONS:
            required = [name for name, field in kind.model_fields.items() if field.is_required()]
            keys = section(*required, **keys_of(kind))
            DEFINITIONS[kind.__name__] = keys | BEYOND_TYPES.get(kind, {})
        return shared(kind.__name__)
    if kind is int:
        bounds = {key: getattr(n, key) for n in notes for key in ("ge", "le") if hasattr(n, key)}
        return whole(*(bounds[key] for key in ("ge", "le") if key in bounds))
    return {bool: SWITCH, str: TEXT, Path: TEXT}[kind]


def keys_of(kind, *but):
    fields = kind.model_fields.items()
    return {name: schema_of(f.annotation, f.metadata) for name, f in fields if name not in but}


def values_schema():
    secret = shared("secret")
    pool = keys_of(schema.PoolSettings, "api_key_env") | {"apiKey": secret}
    service = {key: value for key, value in pool.items() if key not in ("replicas", "discovery")}
    service |= {"name": text(LABEL), "namespace": text(LABEL), "pool": NAME, "port": PORT}
    service["scheme"] = one_of("http", "https")
    set_by_chart = ("listen", "admin_listen", "tls", "records", "shutdown", "pools")
    secrets = ("client_keys_env", "admin_token_env", "fingerprint_key_env")
    values = complete(
        services=listed(section("name", **service) | text(f"({LABEL}/)?{LABEL}", "object")),
        extraPools=listed(section("name", **pool)),
        observe=SWITCH,
        settings=section(**keys_of(schema.Settings, *set_by_chart, *secrets)),
        image=complete(
            repository=text(r"[^\s/@]+(/[^\s/@:]+)+"),
            tag=text(r"(\w[\w.-]*)?"),
            digest=text("(sha256:[0-9a-f]{64})?"),
            pullPolicy=one_of("Always", "IfNotPresent", "Never"),
            pullSecrets=listed(text(DNS_NAME)),
        ),
        replicas=PODS,
        autoscaling=complete(
            enabled=SWITCH,
            minReplicas=PODS,
            maxReplicas=PODS,
            cpuPercent=whole(1, 1000),
        ),
        resources=shared("resources"),
        analysis=complete(resources=shared("resources")),
        ui=complete(mode=one_of("none", "container", "deployment"), since=text("[1-9][0-9]*[mhd]")),
        shutdown=complete(
            preStopSeconds=whole(1, HOUR_S),
            delaySeconds=whole(1, HOUR_S),
            drainSeconds=whole(1, 24 * HOUR_S),
        ),
        records=section(
            *("persistent", "size", "storageClass"),
            retention=shared("duration"),
            persistent=SWITCH,
            size=VOLUME_SIZE,
            storageClass=text(f"({DNS_NAME})?"),
        ),
        # No pattern for the URL, since Helm's message would quote a password in it.
        postgres=section(
            *("url", "urlFrom", "password"),
            url=TEXT,
            urlFrom=secret,
            password=secret,
            image=text(r"\S+"),
            size=VOLUME_SIZE,
            resources=shared("resources"),
        ),
        keys=complete(fingerprint=secret, adminToken=secret, clients=secret),
        rbac=complete(create=SWITCH, readPods=SWITCH, readNodes=SWITCH),
        serviceAccount=complete(annotations=LABELS),
        service=complete(port=whole(1, LAST_PORT), annotations=LABELS),
        networkPolicy=section(
            *("enabled", "dataFrom", "adminFrom", "uiFrom"),
            enabled=SWITCH,
            **dict.fromkeys(("dataFrom", "adminFrom", "uiFrom", "otlpFrom"), OBJECTS),
        ),
        monitoring=complete(
            kind=one_of("auto", "managed", "operator", "none"),
            interval=text("[1-9][0-9]*[sm]"),
            rules=SWITCH,
            labels=LABELS,
        ),
        dashboards=complete(
            enabled=SWITCH, namespace=text(f"({LABEL})?"), labels=LABELS, annotations=LABELS
        ),
        tracing=complete(
            endpoint=text(f"({URL})?"),
            cloudTrace=SWITCH,
            protocol=one_of("http/protobuf", "grpc"),
            headers=secret,
            sampleRatio=SHARE,
        ),
        loadBalancer=complete(
            kind=one_of("none", "gateway", "ingress"),
            google=SWITCH,
            lagSeconds=whole(0, HOUR_S),
            hostnames=listed(text(rf"(\*\.)?{DNS_NAME}")),
            gateway=complete(parentRefs=listed(OBJECT | {"required": ["name"]})),
            ingress=complete(
                className=text(DNS_NAME), tlsSecret=text(f"({DNS_NAME})?"), annotations=LABELS
            ),
        ),
        podAnnotations=LABELS,
        podLabels=LABELS,
        nodeSelector=LABELS,
        tolerations=OBJECTS,
        affinity=OBJECT,
        priorityClassName=TEXT,
        extraEnv=OBJECTS,
        extraVolumes=OBJECTS,
        extraVolumeMounts=OBJECTS,
    )
    values["properties"] |= {
        "global": OBJECT,  # A parent chart adds it.
        # It is optional, because `helm upgrade --reuse-values` adds no new defaults.
        "watch": section(
            publicUrl=text(f"({URL})?"), webhook=secret, alone=SWITCH, otlpToken=secret
        ),
    }
    draft = {"$schema": "http://json-schema.org/draft-07/schema#"}
    made = {"$comment": "Written by scripts/chart_schema.py"}
    return json.dumps(draft | made | values | {"definitions": DEFINITIONS}, indent=1) + "\n"


if __name__ == "__main__":
    PATH.write_text(values_schema())
