"""Validated settings, from flags, `TAILGATE_*` variables and a YAML file.

`schema` declares every setting, `units` reads the values that people type, `loading` merges the
sources, and `files` reads what is on disk. Every mistake becomes one `ConfigError` that names its
source, its key and the fix. The package may use only `record` and `errors`.
"""

from tailgate.config.files import Watched
from tailgate.config.loading import Secrets, Sources, load_secrets, load_settings
from tailgate.config.schema import (
    PROXY_OF_ENVIRONMENT,
    Dcgm,
    Discovery,
    Limits,
    PoolSettings,
    Price,
    RecordSettings,
    ReplicaSettings,
    Routing,
    Settings,
    Slo,
    Slos,
    Timeouts,
    UpstreamTls,
    check_proxy,
    price_for,
)
from tailgate.config.units import Address, host_port
from tailgate.errors import ConfigError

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
