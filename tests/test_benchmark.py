"""The benchmarks' own checks: a lost token or a missed target must not pass."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import overhead, replay_engine
from benchmarks.__main__ import exit_status
from benchmarks.gaps import lengths_ms
from benchmarks.processes import BrokenRun, Processes, query
from benchmarks.results import target
from benchmarks.routes import DIRECT, LITELLM, ROUTER, TAILGATE, Stack
from benchmarks.routing import MOONCAKE
from benchmarks.streams import PATHS, Reply
from benchmarks.timing_error import Timing, judge_report, judge_timings
from tests.support.events import DONE, token

A, B, C = map(token, replay_engine.TEXTS[:3])


@pytest.mark.parametrize("pieces", [[A, C, DONE], [A, C, B, DONE], [A, B, C, C, DONE], [A, B, C]])
def test_only_a_whole_stream_counts(pieces):
    Reply(0, 3, status=200, pieces=[A, B, C, DONE]).verify()
    with pytest.raises(BrokenRun):
        Reply(0, 3, status=200, pieces=pieces).verify()


@pytest.mark.parametrize(
    ("key", "name", "meets", "misses"),
    [
        ("cpu_us_per_token", "cpu_us_per_token", 10, 10.1),
        ("cpu_us_per_tools_token", "cpu_us_per_tools_token", 13, 13.1),
        ("cpu_us_per_token_tls", "cpu_us_per_token_tls", 15, 15.1),
        ("cpu_us_per_token", "cpu_us_per_token_litellm", 50, 50.1),
        ("cpu_us_per_request", "cpu_us_per_request", 30, 30.1),
        ("cpu_us_per_request", "cpu_us_per_request_litellm", 50, 50.1),
        ("added_ttft_ms", "added_ttft_ms", 1.99, 2),
        ("resident_mb", "resident_mb", 199, 200),
    ],
)
def test_a_target_is_judged_on_the_median(key, name, meets, misses):
    for middle, met in ((meets, True), (misses, False)):
        runs = {TAILGATE: [0, middle, 1000], ROUTER: [1, 10, 100], LITELLM: [1, 500, 9000]}
        assert overhead.judge({key: runs})[name]["met"] is met


def test_only_gaps_that_overlap_a_disturbance_count():
    gaps = [(0, 1), (1, 3), (3, 6), (6, 10), (10, 15), (15, 21)]
    assert lengths_ms(gaps, [(2, 3), (7, 8), (9, 11)]) == [2000, 4000, 5000]
    assert lengths_ms(gaps, []) == []


@pytest.mark.parametrize(
    ("timing", "met"),
    [
        (Timing(52, 48, 10.09, true_ttft=50, true_tpot=10), [True, True, True]),
        (Timing(52.1, 50, 10, true_ttft=50, true_tpot=10), [False, True, True]),
        (Timing(50, 47.9, 10, true_ttft=50, true_tpot=10), [True, False, True]),
        (Timing(50, 50, 9.89, true_ttft=50, true_tpot=10), [True, True, False]),
        (Timing(510, 510.1, 10, true_ttft=500, true_tpot=10), [True, False, True]),
    ],
)
def test_two_wrong_timings_in_a_hundred_miss_the_target(timing, met):
    timings = [Timing(40, 40, 10, 40, 10)] * 98 + [timing] * 2
    assert [judged["met"] for judged in judge_timings(timings).values()] == met


@pytest.mark.parametrize(
    ("faults", "met"),
    [
        ({"gateway_overload": {}}, True),
        ({}, False),
        ({"unexplained": {}}, False),
        ({"gateway_overload": {"replica": "r1"}}, False),
        ({"gateway_overload": {}, "slow_replica": {"replica": "r1"}}, False),
        ({"gateway_overload": {}, "fleet_overload": {}}, False),
    ],
)
def test_past_saturation_only_the_gateway_may_be_blamed(faults, met):
    findings = [{"kind": "system", "cause": cause, "where": at} for cause, at in faults.items()]
    findings.append({"kind": "workload", "cause": "long_output", "where": {}})
    assert judge_report({"findings": findings})["met"] is met


@pytest.mark.parametrize(("met", "status"), [([True], 0), ([True, False], 1), (None, 2)])
def test_a_missed_target_exits_1_and_a_broken_run_2(met, status):
    async def benchmark(options):
        if met is None:
            raise BrokenRun("a token was lost")
        return [target("goal", 1, each) for each in met]

    assert exit_status(benchmark, None) == status


async def test_the_replayed_streams_leave_everything_in_the_gateway():
    with Stack() as stack:
        urls = await stack.replay(ttft_ms=1, tpot_ms=1, replicas=2, tls=True)
        gateway = await stack.route(TAILGATE, urls)
        for route in (await stack.route(DIRECT, urls), gateway):
            for kind in PATHS:
                (reply,), _ = await overhead.drive(route, 1, 1, tokens=50, kind=kind)
                assert {'"', "\n", "🚀"} <= set(replay_engine.answer(reply.seed, 50))
        counts = query(gateway.store, "SELECT output_tokens, chunks FROM records")
        assert counts == [(50, 50), (50, 51), (50, 50), (50, 50)]  # a tool's name is a chunk
        gateway.requests += 1
        with pytest.raises(BrokenRun, match="5 requests left"):
            await gateway.settle(within_s=0)


async def test_a_program_s_cost_includes_its_children():
    busy = "import time\nwhile time.process_time() < 0.2: pass\nprint('done', flush=True)\ninput()"
    parent = f"import subprocess as s; s.Popen({[sys.executable, '-c', busy]}, stdin=s.PIPE).wait()"
    with Processes() as processes:
        program = processes.start("parent", sys.executable, "-c", parent)
        await program.wait_for_log("done")
        assert program.cpu_s() > 0.2
        with pytest.raises(BrokenRun, match="did not start"):
            await processes.start("failing", sys.executable, "-c", "").wait_for_log("ready")


@pytest.mark.parametrize(
    ("arguments", "last_goal"),
    [
        ("overhead --only quiet --over plain --runs 1 --peers", "Added TTFT when quiet"),
        (
            "overload --share 1 --capacity 20 --loads 0.5 --seconds 0.5 --peers",
            "0.5x: recorded P99",
        ),
        ("timing --rate 10 --seconds 0.5", "Under the limit"),
        ("routing TRACES --only mooncake --loads 0.7 --seeds 1", "mooncake, load 70%, gateways 2"),
        ("diagnosis --trials 0 --healthy 1 --jobs 1", "98% healthy"),
    ],
)
def test_a_tiny_run_reaches_its_verdicts(arguments, last_goal, tmp_path):
    """Figures from so short a run mean nothing, so a target may be missed."""
    request = {"input_length": 1200, "output_length": 5}
    rows = (request | {"timestamp": 100 * n, "hash_ids": [0, n % 4 + 1, n + 5]} for n in range(40))
    (tmp_path / MOONCAKE).write_text("\n".join(map(json.dumps, rows)))
    words = [tmp_path if word == "TRACES" else word for word in arguments.split()]
    command = [sys.executable, "-m", "benchmarks", *words]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.stdout.splitlines()[-1].startswith(last_goal), done.stderr
    assert done.returncode == ("MISSED" in done.stdout)
