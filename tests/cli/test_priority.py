import os
import subprocess
import sys

SCRIPT = """
import os
from tailgate.cli.main import give_way
for command in ("serve", "explain", None, "report", "export"):
    give_way(command)
    print(os.nice(0))
"""


def test_only_heavy_commands_lower_their_priority_and_only_once():
    printed = subprocess.check_output([sys.executable, "-c", SCRIPT], text=True)
    assert [*map(int, printed.split())] == [os.nice(0)] * 3 + [max(10, os.nice(0))] * 2
