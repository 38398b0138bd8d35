import os
import subprocess
import sys

import pytest

from tests.support.commands import tailgate
from tests.support.process import ANY_PORTS

NICENESS = """
import os
from tailgate.cli.main import give_way
for command in ("serve", "explain", None, "report", "export"):
    give_way(command)
    print(os.nice(0))
"""


def test_only_heavy_commands_lower_their_priority_and_only_once():
    printed = subprocess.check_output([sys.executable, "-c", NICENESS], text=True)
    assert [*map(int, printed.split())] == [os.nice(0)] * 3 + [max(10, os.nice(0))] * 2


def test_a_mistyped_command_gets_a_suggestion():
    ran = tailgate("explian")
    assert (ran.code, "Did you mean 'explain', 'plan'?" in ran.err) == (2, True)


def test_every_command_in_the_help_has_help_of_its_own():
    listed = tailgate("--help").out.partition("Commands:\n")[2].splitlines()
    assert len(listed) > 10
    for name, *_ in map(str.split, listed):
        assert f" {name} [OPTIONS]" in tailgate(name, "--help").out


@pytest.mark.parametrize(
    ("arguments", "needed", "needless"),
    [
        (["--help"], "typer", {"tailgate.cli.flags", "fastapi"}),
        # An unusable store ends it once everything is imported.
        (
            ["serve", *ANY_PORTS, "--upstream", "http://127.0.0.1:1", "--records", "."],
            "fastapi",
            {"tailgate.sim", "tailgate.load"},
        ),
        (["simulate", "--replicas", "0"], "tailgate.sim", {"fastapi"}),
    ],
)
def test_a_command_imports_only_what_it_needs(tmp_path, arguments, needed, needless):
    command = [sys.executable, "-X", "importtime", "-m", "tailgate", *arguments]
    imports = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stderr
    loaded = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert needed in loaded
    assert not loaded & {"polars", "numpy", "scipy", "matplotlib", *needless}
