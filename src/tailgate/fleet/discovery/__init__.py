"""Finds a pool's replicas and follows them as they come and go."""

from tailgate.fleet.discovery.dns import DnsDiscovery
from tailgate.fleet.discovery.endpoint import Discovery, DiscoveryError, Endpoint
from tailgate.fleet.discovery.kubernetes import KubernetesDiscovery

__all__ = ["Discovery", "DiscoveryError", "DnsDiscovery", "Endpoint", "KubernetesDiscovery"]
