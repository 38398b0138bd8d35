"""The filled-in forms against what prometheus_client writes for the same values."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from prometheus_client.core import CounterMetricFamily, Exemplar, HistogramMetricFamily
from prometheus_client.exposition import choose_encoder

from tailgate.telemetry.series import Family, Format, Histogram

TEXT = st.text('a\\"\n{}<>0 ,#%é🚀', max_size=8)
LABELS = ("pool", "model")


@pytest.mark.parametrize("accept", ["", "application/openmetrics-text;version=1.0.0"])
@settings(max_examples=60, derandomize=True, deadline=None)
@given(key=st.tuples(TEXT, TEXT), record_id=TEXT, ms=st.floats(1001, 1e13))
def test_a_series_reads_as_the_library_writes_it(accept, key, record_id, ms):
    text, ids = Format(choose_encoder(accept)[0], bool(accept)), {"record_id": record_id}
    counter = Family("counter", "a_total", "A <b> {c}.", LABELS)
    counter.add(key, ms)
    expected = CounterMetricFamily("a", "A <b> {c}.", labels=LABELS)
    expected.add_metric(key, ms)
    assert b"".join(text.of_family(counter)) == text.of_metric(expected)

    histogram = Histogram("b_seconds", "B.", LABELS, (0.5, 1))
    histogram.observe_counts(key, (12_345_678, 0, 0), 0)
    histogram.observe(key, ms, ids)
    expected = HistogramMetricFamily("b_seconds", "B.", labels=LABELS)
    buckets = [("0.5", 12_345_678), ("1.0", 12_345_678)]
    expected.add_metric(key, [*buckets, ("+Inf", 12_345_679, Exemplar(ids, ms / 1e3))], ms / 1e3)
    assert b"".join(text.of_family(histogram)) == text.of_metric(expected)


def test_a_series_may_be_dropped_during_a_scrape():
    text = Format(choose_encoder("")[0], is_openmetrics=False)
    counter, histogram = Family("counter", "a_total", "", LABELS), Histogram("b", "", LABELS, (1,))
    for family, note in ((counter, counter.add), (histogram, histogram.observe)):
        for model in ("gone", "kept", "last"):
            note(("p", model), 1)
        pieces = text.of_family(family)
        _, first = next(pieces), next(pieces)
        family.drop({"pool": "p", "model": "gone"})
        rest = b"".join(pieces)
        assert (b"last" in first, b"kept" in rest, b"gone" in rest) == (True, True, False)
