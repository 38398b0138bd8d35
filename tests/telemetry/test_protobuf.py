"""Our protobuf fields, byte for byte against the official encoder's."""

from hypothesis import given, settings
from hypothesis import strategies as st
from opentelemetry.exporter.otlp.proto.common._internal import _encode_attributes
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from tailgate.telemetry.spans import Attributes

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
    ours, values = Attributes(9, [*pairs, "unknown"]), [*pairs.values(), None]
    assert ours.of(values) == ours.of(values) == official


def test_more_values_than_are_remembered():
    ours = Attributes(9, ["tokens"])
    for count in (*range(300), 5):
        assert Span.FromString(ours.of([count])).attributes[0].value.int_value == count


def test_half_a_surrogate_pair_does_not_spoil_the_batch():
    (pair,) = Span.FromString(Attributes(9, ["app"]).of(["a\ud83d"])).attributes
    assert pair.value.string_value == "a?"
