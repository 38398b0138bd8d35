import os
import subprocess
import sys
from pathlib import Path

import pytest

DEMO = Path(__file__).parents[1] / "scripts" / "demo.py"


def test_the_demo_shows_a_request_three_ways_and_leaves_nothing_behind(tmp_path):
    demo = subprocess.Popen(
        [sys.executable, DEMO],
        cwd=tmp_path,
        env=os.environ | {"TMPDIR": str(tmp_path), "TAILGATE_CONFIG": "the-users-own.yaml"},
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    out, _ = demo.communicate(timeout=100)
    assert demo.returncode == 0
    assert " the old fox ran far" in out
    assert "wait for first token" in out
    assert "gen_ai_server_time_to_first_token_seconds_count{" in out
    assert not list(tmp_path.iterdir())
    with pytest.raises(ProcessLookupError):
        os.killpg(demo.pid, 0)
