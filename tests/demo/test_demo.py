import os
import shlex
import signal
import subprocess
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import pytest

from tailgate.config import PoolSettings
from tailgate.demo.run import RUN, reveal
from tailgate.demo.scenarios import CAUSES, scenario_for
from tailgate.diagnosis.results import Where
from tailgate.sim import EngineConfig, Fault
from tests.support.complaints import stored, streamed, tailgate, tailgate_json
from tests.support.process import COMMAND


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tmp").mkdir()


@contextmanager
def demo_process(folder, *flags):
    """Afterwards, none of its processes or temporary files may be left."""
    users_own = {"TAILGATE_CONFIG": "absent.yaml", "TAILGATE_RECORDS": "own.db"}
    with subprocess.Popen(
        [*COMMAND, "demo", *flags],
        env=os.environ | users_own | {"TMPDIR": str(folder / "tmp")},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as demo:
        try:
            yield demo
            with pytest.raises(ProcessLookupError):
                os.killpg(demo.pid, 0)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(demo.pid, signal.SIGKILL)
    assert not list((folder / "tmp").iterdir())
    assert not (folder / "own.db").exists()


def test_the_demo_replaces_its_last_run_reports_truly_and_suggests_commands_that_work(tmp_path):
    stored("tailgate-demo.db", streamed(0, run=RUN, request_id="from the last run"))
    with demo_process(tmp_path, "--duration", "8s") as demo:
        out, err = demo.communicate(timeout=100)
    assert demo.returncode == 0, err
    report = tailgate_json("report", "--records", "tailgate-demo.db")
    scenario = scenario_for("slow_replica", 8, 0)
    assert report["requests"] == len(scenario.calls)
    first = [(f["cause"], f["where"].get("replica")) for f in report["findings"][:1]]
    assert ("\nFound: " in out) == (first == [("slow_replica", f"vllm-{scenario.victim}")])
    assert "Hidden fault: slow_replica" in out
    assert "<svg" in (tmp_path / "tailgate-demo.html").read_text()
    explain, find, _, _ = map(shlex.split, out.partition("Try next:\n")[2].splitlines())
    assert tailgate_json(*explain[1:])["records"][0]["source"] == "gateway"
    assert tailgate_json(*find[1:])["requests"] > 0


@pytest.mark.parametrize(
    ("send", "number"), [(os.killpg, signal.SIGINT), (os.kill, signal.SIGTERM)]
)
def test_stopping_it_leaves_nothing_behind(tmp_path, send, number):
    with demo_process(tmp_path, "--fault", "retry") as demo:
        assert "The gateway is at" in demo.stderr.readline()
        send(demo.pid, number)
        _, err = demo.communicate(timeout=60)
    assert (demo.returncode, "Traceback" in err) == (130, False)
    assert [path.name for path in tmp_path.iterdir()] == ["tmp"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--records", "own.db"), "is not an earlier demo's"),
        (("--records", "mixed.db"), "is not an earlier demo's"),
        (("--records", "empty.db"), "is not an earlier demo's"),
        (("--records", "postgresql://127.0.0.1:1/db"), "a store of its own"),
        (("--html", "own.db"), "is no HTML file"),
        (("--html", "absent/report.html"), "no writable folder"),
        (("--fault", "gremlins"), "is none of slow_replica, stall"),
        (("--duration", "2h"), "from 5s to 10m"),
    ],
)
def test_bad_flags_are_refused_and_no_store_is_touched(tmp_path, flags, message):
    stored("own.db", streamed(0))
    stored("mixed.db", streamed(0), streamed(1, run=RUN))
    stored("empty.db")
    before = {path: path.read_bytes() for path in tmp_path.glob("*.db")}
    done = tailgate("demo", *flags)
    assert (done.code, message in done.err) == (2, True)
    assert {path: path.read_bytes() for path in tmp_path.glob("*.db")} == before


@pytest.mark.parametrize(
    ("cause", "verdict", "named", "judgement"),
    [
        ("stall", "system", [("stall", "vllm-1")], "Found"),
        ("stall", "system", [("stall", "vllm-2")], "Missed"),
        ("stall", "system", [("retry", None), ("stall", "vllm-1")], "Partly"),
        ("stall", "workload", [], "Missed"),
        ("none", "workload", [("long_output", None)], "Right"),
        ("none", "system", [("stall", "vllm-1")], "Wrong"),
        ("none", "insufficient_data", [], "Missed"),
    ],
)
def test_it_claims_only_what_the_diagnosis_found(cause, verdict, named, judgement):
    findings = [SimpleNamespace(cause=what, where=Where(replica=where)) for what, where in named]
    scenario = SimpleNamespace(victim=1, story="")
    revealed = reveal(cause, scenario, SimpleNamespace(verdict=verdict, findings=findings))
    assert revealed.judgement.startswith(judgement)
    assert revealed.found == (judgement in ("Found", "Right"))


@pytest.mark.parametrize("cause", CAUSES)
def test_every_scenario_has_valid_settings_and_repeats_for_a_seed(cause):
    scenario = scenario_for(cause, 5, seed=1)
    assert scenario.calls == scenario_for(cause, 5, seed=1).calls != scenario_for(cause, 5, 2).calls
    EngineConfig(**scenario.engine)
    PoolSettings(replicas=["http://127.0.0.1:1"], routing=scenario.routing, **scenario.pool)
    assert all(map(Fault.parse, scenario.faults))


def test_an_overload_that_was_not_staged_is_put_down_to_the_machine():
    overload = SimpleNamespace(cause="gateway_overload", where=Where())
    report = SimpleNamespace(verdict="system", findings=[overload])
    scenario = SimpleNamespace(victim=None, story="")
    assert "too busy" in reveal("stall", scenario, report).judgement
    assert "too busy" not in reveal("gateway_overload", scenario, report).judgement
