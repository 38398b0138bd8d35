"""Merges a Service's EndpointSlices into one set of pods. No I/O."""

import ipaddress
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import msgspec

from tailgate.config import host_port
from tailgate.fleet.discovery.endpoint import DiscoveryError


class Metadata(msgspec.Struct, rename="camel"):
    name: str = ""
    resource_version: str = ""


class Conditions(msgspec.Struct):
    ready: bool | None = None
    serving: bool | None = None
    terminating: bool | None = None


class TargetRef(msgspec.Struct):
    kind: str = ""
    name: str = ""
    uid: str = ""


class SliceEndpoint(msgspec.Struct, rename="camel"):
    addresses: list[str] | None = None
    conditions: Conditions | None = None
    target_ref: TargetRef | None = None
    node_name: str | None = None
    zone: str | None = None


class Port(msgspec.Struct):
    name: str | None = None
    port: int | None = None
    protocol: str | None = None


class Slice(msgspec.Struct, rename="camel"):
    metadata: Metadata
    address_type: str = "IPv4"
    endpoints: list[SliceEndpoint] | None = None
    ports: list[Port] | None = None


class SliceList(msgspec.Struct):
    # No defaults: some other server's JSON must not pass for a Service without pods.
    metadata: Metadata
    items: list[Slice] | None


@dataclass(frozen=True, slots=True)
class Member:
    """A pod behind the Service, or a bare address in a slice that someone wrote by hand."""

    name: str
    uid: str
    address: str  # host:port
    is_pod: bool
    terminating: bool
    node: str | None
    zone: str | None


def merge_slices(
    slices: Iterable[Slice], port: str | int | None
) -> tuple[list[Member], str | None]:
    """The members, sorted by name, and the reason if a slice had to be left out."""
    by_uid: dict[str, Member] = {}
    problem = None
    # The first sighting of a pod gives its address. vLLM listens on IPv4 unless told otherwise.
    for one in sorted(slices, key=lambda s: (s.address_type != "IPv4", s.metadata.name)):
        if not one.endpoints:
            continue
        try:
            number = _choose_port(one.ports or [], port)
        except DiscoveryError as error:
            problem = str(error)
            continue
        for member in _members(one, number):
            first = by_uid.setdefault(member.uid, member)
            if member.terminating:  # there is no way back, so the other slice is the stale one
                by_uid[member.uid] = replace(first, terminating=True)

    # A StatefulSet's new pod can be listed beside the old one whose name it took.
    by_name: dict[str, Member] = {}
    for member in sorted(by_uid.values(), key=lambda m: (m.name, m.terminating)):
        by_name.setdefault(member.name, member)
    return list(by_name.values()), problem


def _choose_port(ports: list[Port], wanted: str | int | None) -> int:
    offered = {p.name or "": p.port for p in ports if p.port and p.protocol in (None, "TCP")}
    numbers = set(offered.values())
    if wanted is None and len(numbers) == 1:
        return numbers.pop()
    if isinstance(wanted, str) and wanted in offered:
        return offered[wanted]
    # A headless Service need not declare any port.
    if isinstance(wanted, int) and (wanted in numbers or not numbers):
        return wanted

    if not offered:
        raise DiscoveryError(
            "The Service names no TCP port that its pods have. "
            "Set discovery.kubernetes.port to the number that they listen on."
        )
    cause = "several ports" if wanted is None else f"no port {wanted}"
    choices = ", ".join(f"{n} ({name})" if name else str(n) for name, n in sorted(offered.items()))
    raise DiscoveryError(
        f"The Service's pods have {cause}. Set discovery.kubernetes.port to the name or number "
        f"of the one that serves the model: {choices}."
    )


def _members(one: Slice, port: int) -> Iterator[Member]:
    for endpoint in one.endpoints or ():
        state = endpoint.conditions or Conditions()
        # `ready` comes second because publishNotReadyAddresses makes it true for every pod.
        serving = state.ready is not False if state.serving is None else state.serving
        if not (serving or state.terminating):
            continue
        if not endpoint.addresses or not _is_host(endpoint.addresses[0], one.address_type):
            continue
        address = host_port(endpoint.addresses[0], port)
        target = endpoint.target_ref
        pod = target if target and target.kind == "Pod" and target.name else None
        yield Member(
            name=pod.name if pod else address,
            uid=(pod.uid or pod.name) if pod else address,
            address=address,
            is_pod=pod is not None,
            terminating=bool(state.terminating),
            node=endpoint.node_name,
            zone=endpoint.zone,
        )


def _is_host(address: str, address_type: str) -> bool:
    if address_type == "FQDN":
        return re.fullmatch(r"[A-Za-z0-9.-]+", address) is not None
    try:
        ipaddress.ip_address(address)
    except ValueError:
        return False
    return True
