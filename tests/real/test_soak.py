"""The soak in short: every fault once, and a kill on each kind of store."""

import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.soak.command import lacking

# A starved gateway rightly refuses requests, which the soak would count as harm.
pytestmark = [pytest.mark.real, pytest.mark.quiet]


@pytest.mark.timeout(300)
def test_the_gateway_comes_through_every_fault():
    if needed := lacking():
        pytest.skip(f"needs {needed}")
    short = ("--requests", "1000", "--rate", "200", "--kills", "1")
    command = [sys.executable, "-m", "benchmarks", "soak", *short]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], **output) as soak:
        try:
            said = soak.communicate()[0]
        finally:
            soak.terminate()  # and not kill, so that it ends what it started
    assert (soak.returncode, said.endswith("no check fails: 0, met\n")) == (0, True), said
