"""The labels that EndpointSlices don't carry, read once from each pod and node.

Both reads are optional: without the permission, a replica just has fewer labels.
"""

import logging
from collections.abc import Mapping, Sequence

import msgspec

from tailgate.fleet.discovery.endpoint import DiscoveryError
from tailgate.fleet.discovery.kube_api import (
    Call,
    Connection,
    KubeApi,
    RefusedError,
    UnreadableError,
)
from tailgate.fleet.discovery.slices import Member

log = logging.getLogger(__name__)

_GPU_KEYS = ("cloud.google.com/gke-accelerator", "nvidia.com/gpu.product")
_REVISION_KEYS = ("pod-template-hash", "controller-revision-hash")


class _Metadata(msgspec.Struct):
    labels: dict[str, str] | None = None


class _Spec(msgspec.Struct, rename="camel"):
    node_selector: dict[str, str] | None = None


class _PodOrNode(msgspec.Struct):
    metadata: _Metadata = msgspec.field(default_factory=_Metadata)
    spec: _Spec = msgspec.field(default_factory=_Spec)


class PodLabels:
    def __init__(self, api: KubeApi) -> None:
        self._api = api
        self._by_pod_uid: dict[str, dict[str, str]] = {}
        self._by_node: dict[str | None, dict[str, str]] = {}

    def of(self, member: Member) -> dict[str, str]:
        """What is known now. Never waits."""
        placement = {"node": member.node, "zone": member.zone}
        return {
            **{key: value for key, value in placement.items() if value},
            **self._by_node.get(member.node, {}),
            **self._by_pod_uid.get(member.uid, {}),
        }

    async def fetch_missing(self, namespace: str, members: Sequence[Member]) -> bool:
        """Reads what isn't cached and forgets who has left. False: worth another try later."""
        self._forget_all_but(members)
        complete = True
        for fetch in (self._fetch_pods, self._fetch_nodes):
            try:
                await fetch(namespace, members)
            except DiscoveryError as error:  # the rest of this kind would fail the same way
                log.debug("Some replica labels are missing: %s", error)
                complete = False
        return complete

    def _forget_all_but(self, members: Sequence[Member]) -> None:
        uids = {member.uid for member in members}
        nodes = {member.node for member in members}
        self._by_pod_uid = {uid: v for uid, v in self._by_pod_uid.items() if uid in uids}
        self._by_node = {node: v for node, v in self._by_node.items() if node in nodes}

    async def _fetch_pods(self, namespace: str, members: Sequence[Member]) -> None:
        missing = [m for m in members if m.is_pod and m.uid not in self._by_pod_uid]
        if not missing:
            return
        async with self._api.connect() as connection:
            for member in missing:
                pod = await _read(connection, Call("get", "pods", namespace, member.name))
                self._by_pod_uid[member.uid] = {
                    **_first_of("gpu", _GPU_KEYS, pod.spec.node_selector),
                    **_first_of("revision", _REVISION_KEYS, pod.metadata.labels),
                }

    async def _fetch_nodes(self, namespace: str, members: Sequence[Member]) -> None:
        without_gpu = {m.node for m in members if m.node and "gpu" not in self.of(m)}
        missing = without_gpu.difference(self._by_node)
        if not missing:
            return
        async with self._api.connect() as connection:
            for name in sorted(missing):
                node = await _read(connection, Call("get", "nodes", None, name))
                self._by_node[name] = _first_of("gpu", _GPU_KEYS, node.metadata.labels)


async def _read(connection: Connection, call: Call) -> _PodOrNode:
    """An object that is gone or makes no sense has no labels, and isn't asked for again."""
    try:
        return await connection.get(call, _PodOrNode)
    except UnreadableError:
        return _PodOrNode()
    except RefusedError as error:
        if error.status != 404:
            raise
        return _PodOrNode()


def _first_of(label: str, keys: Sequence[str], values: Mapping[str, str] | None) -> dict[str, str]:
    return next(({label: values[key]} for key in keys if values and values.get(key)), {})
