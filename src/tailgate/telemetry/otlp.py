"""Whether and where spans are sent, as the standard `OTEL_*` variables say."""

import os
from dataclasses import dataclass
from urllib.parse import urlsplit

from tailgate.config import ConfigError

_PROTOCOLS = ("http/protobuf", "grpc")
_RATIOS = {"always_on": 1.0, "always_off": 0.0, "traceidratio": None}


def _variable(*names: str) -> str:
    return next(filter(None, (os.environ.get(name, "").strip() for name in names)), "")


@dataclass(frozen=True)
class Tracing:
    protocol: str
    endpoint: str  # without credentials, for showing
    ratio: float
    follows_parent: bool
    is_https: bool  # any other endpoint is reached directly, as a proxy could read what is sent

    def samples(self, trace_id: str, parent_sampled: bool | None) -> bool:
        """Decided when a request starts, as the engine's span follows the decision."""
        if self.follows_parent and parent_sampled is not None:
            return parent_sampled
        return self.ratio == 1 or int(trace_id[16:], 16) < self.ratio * 2**64


def tracing_from_environment() -> Tracing | None:
    endpoint = _variable("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT")
    exporters = _variable("OTEL_TRACES_EXPORTER").lower() or "otlp"
    if not endpoint or "otlp" not in exporters or _variable("OTEL_SDK_DISABLED").lower() == "true":
        return None
    protocol = _variable("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")
    protocol = protocol.lower() or _PROTOCOLS[0]
    if protocol not in _PROTOCOLS:
        raise ConfigError(f"OTEL_EXPORTER_OTLP_PROTOCOL: use {' or '.join(_PROTOCOLS)}")
    if protocol != "grpc" and not endpoint.startswith(("http://", "https://")):
        raise ConfigError("OTEL_EXPORTER_OTLP_ENDPOINT: must start with http:// or https://")
    sampler = _variable("OTEL_TRACES_SAMPLER").lower() or "parentbased_always_on"
    try:
        address = urlsplit(endpoint if "://" in endpoint else f"//{endpoint}").netloc
    except ValueError:
        raise ConfigError("OTEL_EXPORTER_OTLP_ENDPOINT: is not a URL") from None
    shown = address.rpartition("@")[2]
    follows_parent, is_https = sampler.startswith("parentbased_"), endpoint.startswith("https://")
    return Tracing(protocol, shown, _ratio(sampler), follows_parent, is_https)


def _ratio(sampler: str) -> float:
    root = sampler.removeprefix("parentbased_")
    if root not in _RATIOS:
        known = ", ".join(_RATIOS)
        raise ConfigError(f"OTEL_TRACES_SAMPLER: use one of {known}, with or without parentbased_")
    if (fixed := _RATIOS[root]) is not None:
        return fixed
    try:
        ratio = float(_variable("OTEL_TRACES_SAMPLER_ARG") or 1)
    except ValueError:
        ratio = -1
    if not 0 <= ratio <= 1:
        raise ConfigError("OTEL_TRACES_SAMPLER_ARG: must be a number from 0 to 1")
    return ratio
