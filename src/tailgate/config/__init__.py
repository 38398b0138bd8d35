"""Validated settings, from flags, `TAILGATE_*` variables and a YAML file."""

from tailgate.config.errors import ConfigError
from tailgate.config.loading import Sources, load_settings
from tailgate.config.prices import Price, price_for
from tailgate.config.schema import (
    PROXY_OF_ENVIRONMENT,
    Dcgm,
    Discovery,
    Limits,
    PoolSettings,
    RecordSettings,
    ReplicaSettings,
    Routing,
    Settings,
    Timeouts,
    UpstreamTls,
    check_proxy,
)
from tailgate.config.secrets import Secrets, load_secrets
from tailgate.config.slos import Slo, Slos
from tailgate.config.units import Address, host_port
from tailgate.config.watched import Watched

__all__ = [
    "PROXY_OF_ENVIRONMENT",
    "Address",
    "ConfigError",
    "Dcgm",
    "Discovery",
    "Limits",
    "PoolSettings",
    "Price",
    "RecordSettings",
    "ReplicaSettings",
    "Routing",
    "Secrets",
    "Settings",
    "Slo",
    "Slos",
    "Sources",
    "Timeouts",
    "UpstreamTls",
    "Watched",
    "check_proxy",
    "host_port",
    "load_secrets",
    "load_settings",
    "price_for",
]
