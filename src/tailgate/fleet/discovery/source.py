"""The source that a pool's settings name."""

from tailgate import config
from tailgate.fleet.discovery import Discovery, DnsDiscovery, KubernetesDiscovery


def discovery_source(settings: config.Discovery) -> Discovery:
    if settings.kubernetes is not None:
        return KubernetesDiscovery(**settings.kubernetes.model_dump())
    assert settings.dns is not None
    return DnsDiscovery(**settings.dns.model_dump())
