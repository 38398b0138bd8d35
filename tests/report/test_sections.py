"""Stages, replicas, the mix and the scatter."""

import numpy as np
import polars as pl

from tailgate.report.build import model_sections
from tailgate.report.latency import MixRow, compare_stages, replicas, scatter
from tailgate.report.measures import spread, tally
from tailgate.views import wording
from tests.report.tables import LINE, table, traffic

PLACE = np.arange(1200)


def test_slow_requests_are_set_against_their_own_minutes():
    """In the second half everyone decodes longer. Only the queue sets the slow ones apart."""
    slow = (PLACE >= 600) & (PLACE % 10 == 0)
    queue, decode = np.where(slow, 500, 10), np.where(PLACE >= 600, 3000, 1000)
    stages = {"gateway_ms": 1, "queue_ms": queue, "upstream_ttft_ms": queue + 90}
    rows = table(1200, slow=slow, decode_ms=decode, total_ms=queue + decode + 91, **stages)
    [found] = compare_stages(rows, 1)
    assert found.grew_most == "queue"
    assert {pair.name: (pair.normal, pair.slow) for pair in found.stages_ms} == {
        "gateway": (1, 1),
        "queue": (10, 500),
        "first_token": (90, 90),
        "decode": (3000, 3000),
    }
    assert (found.slow_requests, found.normal_requests) == (60, 540)


def test_long_answers_do_not_drown_the_stage_of_a_fault():
    waited, long = PLACE % 20 == 0, PLACE % 20 == 1
    wait = np.where(waited, 900, 0)
    total = wait + np.where(long, 60_000, 1000)
    rows = table(1200, slow=waited | long, system_slow=waited, wait_ms=wait, total_ms=total)
    assert [(found.of, found.grew_most) for found in compare_stages(rows, 1)] == [
        ("system_slow", "admission"),
        ("other_slow", "unsplit"),
    ]


def test_replicas_stand_side_by_side_with_the_worst_first():
    on_b = PLACE % 2 == 1
    columns = {"replica": np.where(on_b, "b", "a"), "tpot_ms": np.where(on_b, 50, 20)}
    rows = table(1200, slow=PLACE % 4 == 1, output_tokens=100, total_ms=2000, **columns)
    assert [
        (row.replica, row.slow_share, row.stream_tokens_per_s, row.output_tokens_per_s)
        for row in replicas(rows, 1)
    ] == [("b", 0.5, 20, 50), ("a", 0, 50, 50)]


def test_two_models_are_not_two_groups():
    rng = np.random.default_rng(0)
    both = pl.concat([traffic(rng, 900, model="small", tpot_ms=2), traffic(rng, 400, tpot_ms=200)])
    counts = tally(both, {}).with_columns(slow=0, system_slow=0)
    sections = model_sections(both.sort("started_at"), counts, [LINE], None, 1)
    assert [(s.model, round(s.tpot_ms.p50, -1), s.details.histogram.shape) for s in sections] == [
        ("small", 0, "smooth"),
        ("m", 200, "smooth"),
    ]


def test_a_sampled_scatter_keeps_the_rare_slow_points():
    marked = np.arange(50_000) % 500 == 0
    rows = traffic(np.random.default_rng(0), 50_000, slow=marked, above_line=marked)
    found = scatter(rows, LINE, 1)
    assert len(found.points) < 1000
    assert sum(point.above_line for point in found.points) == found.above_line == 100
    assert max(point.total_ms for point in found.points) == rows["total_ms"].max()


def test_cells_hide_single_requests():
    found = scatter(traffic(np.random.default_rng(0), 400), LINE, 10)
    assert not found.points
    assert min(cell.requests for cell in found.cells) >= 10
    assert sum(cell.requests for cell in found.cells) >= 360


def test_a_percentile_near_the_maximum_is_withheld():
    times = pl.Series(np.arange(1.0, 202))
    assert vars(spread(times, 1)) == {"requests": 201, "p50": 101, "p95": 191, "p99": 199}
    assert vars(spread(times, 10)) == {"requests": 201, "p50": 101, "p95": 191, "p99": None}
    assert spread(times[:9], 10) is None


def test_time_held_up_by_the_client_is_not_decode():
    blocked = np.where(PLACE % 10 == 0, 4000, 0)
    times = {"ttft_ms": 100, "decode_ms": 900 + blocked, "total_ms": 1000 + blocked}
    [found] = compare_stages(table(1200, slow=blocked > 0, client_blocked_ms=blocked, **times), 1)
    assert found.grew_most == "client"
    assert sum(pair.slow for pair in found.stages_ms) == found.total_ms.slow == 5000


def test_of_an_app_and_its_template_the_app_is_named_whatever_the_rounding():
    def rows(value, slow_share):
        times = dict.fromkeys(("total_p50_ms", "total_p95_ms", "output_tokens_p50"))
        return [
            MixRow(value="rest", requests=900, share=0.9, slow_share=0.05, **times),
            MixRow(value=value, requests=100, share=0.1, slow_share=slow_share, **times),
        ]

    groups = {"app": rows("archive", 0.6), "template": rows("archive-v1", 0.6 + 1e-15)}
    assert wording.mix(groups).startswith("App archive has 10% of the requests and 57% of")
