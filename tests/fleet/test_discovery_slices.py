import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tailgate.fleet.discovery import Slice, merge_slices
from tests.fleet.fake_kube import endpoint_slice, pod

THREE_PORTS = [
    {"name": "service-port", "port": 8000},
    {"name": "zmq", "port": 55555},
    {"name": "ucx", "port": 9999},
]


def merge(*slices, port=None):
    return merge_slices(msgspec.convert(slices, list[Slice]), port)


def addresses(*slices, port=None):
    members, problem = merge(*slices, port=port)
    assert problem is None
    return {member.name: member.address for member in members}


@pytest.mark.parametrize(
    ("conditions", "terminating"),
    [
        ({}, [False]),
        ({"ready": True, "serving": True, "terminating": False}, [False]),
        ({"ready": False, "serving": True, "terminating": True}, [True]),
        ({"ready": False, "serving": False, "terminating": True}, [True]),
        ({"ready": False, "serving": False}, []),
        ({"ready": False}, []),
        ({"ready": True, "serving": False}, []),  # publishNotReadyAddresses
        ({"ready": True, "serving": True, "terminating": True}, [True]),
    ],
)
def test_conditions(conditions, terminating):
    members, _ = merge(endpoint_slice(pod("a", "192.0.2.1", **conditions)))
    assert [member.terminating for member in members] == terminating


def test_the_placeholder_slice_of_a_service_without_pods():
    assert addresses(endpoint_slice(ports=None)) == {}


def test_a_dual_stack_pod_is_one_member():
    six = endpoint_slice(
        pod("a", "2001:db8::1"), pod("b", "2001:db8::2"), name="a-first", addressType="IPv6"
    )
    found = addresses(six, endpoint_slice(pod("a", "192.0.2.1")))
    assert found == {"a": "192.0.2.1:8000", "b": "[2001:db8::2]:8000"}


def test_a_new_pod_wins_its_name_from_the_old_one():
    old = pod("a", "192.0.2.1", uid="old", terminating=True)
    members, _ = merge(endpoint_slice(old, pod("a", "192.0.2.2", uid="new")))
    assert [member.uid for member in members] == ["new"]


def test_hand_written_endpoints_are_named_by_address_and_unusable_ones_skipped():
    odd = [{}, {"addresses": []}, {"addresses": ["a/b"]}]
    found = addresses(
        endpoint_slice({"addresses": ["192.0.2.1", "192.0.2.2"]}, *odd),
        endpoint_slice({"addresses": ["gpu.example"]}, *odd, name="named", addressType="FQDN"),
    )
    assert list(found) == list(found.values()) == ["192.0.2.1:8000", "gpu.example:8000"]


@pytest.mark.parametrize(
    ("ports", "wanted"),
    [
        (THREE_PORTS, "service-port"),
        (THREE_PORTS, 8000),
        (None, 8000),
        ([{"name": "http", "port": 8000}, {"name": "x", "port": 9, "protocol": "UDP"}], None),
        ([{"name": "http", "port": 8000}, {"name": "metrics", "port": 8000}], None),
    ],
)
def test_port_choice(ports, wanted):
    one = endpoint_slice(pod("a", "192.0.2.1"), ports=ports)
    assert addresses(one, port=wanted) == {"a": "192.0.2.1:8000"}


@pytest.mark.parametrize(
    ("ports", "wanted", "words"),
    [
        (THREE_PORTS, None, "several ports"),
        (THREE_PORTS, None, "8000 (service-port), 9999 (ucx), 55555 (zmq)"),
        (THREE_PORTS, 80, "no port 80"),
        (THREE_PORTS, "http", "no port http"),
        (None, None, "no TCP port"),
        ([{"name": "http"}], "http", "no TCP port"),
    ],
)
def test_a_port_that_cannot_be_told(ports, wanted, words):
    members, problem = merge(endpoint_slice(pod("a", "192.0.2.1"), ports=ports), port=wanted)
    assert members == []
    assert words in problem


def test_a_named_port_can_differ_between_pods():
    slices = [
        endpoint_slice(pod(name, "192.0.2.1"), name=name, ports=[{"name": "http", "port": port}])
        for name, port in {"a": 8000, "b": 8080}.items()
    ]
    assert addresses(*slices, port="http") == {"a": "192.0.2.1:8000", "b": "192.0.2.1:8080"}


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.dictionaries(st.sampled_from("abcd"), st.booleans()), max_size=4))
def test_a_pod_in_many_slices_appears_once_and_terminates_if_any_says_so(layout):
    slices = [
        endpoint_slice(*(pod(n, "192.0.2.1", terminating=t) for n, t in pods.items()), name=str(i))
        for i, pods in enumerate(layout)
    ]
    expected = [(n, any(pods.get(n) for pods in layout)) for n in sorted(set().union(*layout))]
    for order in (slices, slices[::-1]):
        assert [(member.name, member.terminating) for member in merge(*order)[0]] == expected
