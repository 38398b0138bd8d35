import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tailgate.diagnosis.statistics import Coverage, best_run, episodes

intervals = st.lists(st.tuples(st.integers(0, 2), st.integers(0, 50), st.integers(1, 20)))
seeded = settings(derandomize=True, deadline=None)


def arrays(found):
    group, start, length = np.array(found, np.intp).reshape(-1, 3).T
    return group, start.astype(float), (start + length).astype(float)


@seeded
@given(intervals, st.integers(0, 2), st.integers(-5, 80), st.integers(0, 30))
def test_coverage_is_the_sum_of_overlaps(found, group, start, length):
    overlaps = (min(s + n, start + length) - max(s, start) for g, s, n in found if g == group)
    coverage, asked = Coverage(*arrays(found)), arrays([(group, start, length)])
    assert coverage.during(*asked)[0] == pytest.approx(sum(max(0, part) for part in overlaps))
    assert coverage.at(*asked[:2])[0] == sum(g == group and s < start <= s + n for g, s, n in found)


def test_an_episode_is_a_chain_of_overlaps_within_a_group():
    found = [(0, 0, 10), (0, 18, 5), (0, 9, 10), (0, 30, 1), (1, 0, 40)]
    assert episodes(*arrays(found)).tolist() == [0, 0, 0, 1, 2]


@seeded
@given(st.lists(st.integers(-5, 5), max_size=12))
def test_the_best_run_has_the_highest_sum(scores):
    ends = range(len(scores) + 1)
    best = max(sum(scores[start:end]) for start in ends for end in ends)
    assert sum(scores[best_run(np.array(scores, float))]) == best
