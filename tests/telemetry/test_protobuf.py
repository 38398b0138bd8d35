"""Our protobuf fields, byte for byte against the official encoder's."""

from hypothesis import given, settings
from hypothesis import strategies as st
from opentelemetry.exporter.otlp.proto.common._internal import _encode_attributes
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from tailgate.telemetry.protobuf import attributes

VALUES = st.one_of(
    st.booleans(),
    st.sampled_from([0, 1, 0.0, 1.0, -0.0, 127, 128, "x" * 127, "x" * 128, "é" * 9000]),
    st.integers(-(2**63), 2**63 - 1),
    st.floats(allow_nan=False),
    st.text(),
    st.tuples(st.text(), st.text()),
)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.dictionaries(st.sampled_from(["a", "gen_ai.usage", "ключ" * 40]), VALUES))
def test_attributes_are_what_the_sdk_would_send(pairs):
    official = Span(attributes=_encode_attributes(pairs)).SerializeToString()
    assert attributes(9, [*pairs.items(), ("unknown", None)]) == official


def test_half_a_surrogate_pair_does_not_spoil_the_batch():
    (pair,) = Span.FromString(attributes(9, [("app", "a\ud83d")])).attributes
    assert pair.value.string_value == "a?"
