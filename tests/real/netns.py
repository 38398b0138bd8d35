"""What the harnesses may do only inside the test run's own network and mount namespaces."""

import os
import shutil
import subprocess
import time

import pytest


def require(*programs):
    """Skips the test unless it is inside those namespaces and has these programs."""
    if os.environ.get("TAILGATE_TEST_NETNS") != "1":
        pytest.skip("needs its own network namespace (TAILGATE_TEST_NETNS=1, as .ci/run sets)")
    if missing := [program for program in programs if not shutil.which(program)]:
        pytest.skip(f"needs {', '.join(missing)}")


def add_address(address):
    """Lets servers listen on a 192.0.2.x address."""
    require("ip")
    subprocess.run(["ip", "address", "replace", f"{address}/32", "dev", "lo"], check=True)


class Daemon:
    def __init__(self, command, log):
        self._name = command[0]
        self._log = log
        with log.open("ab") as output:
            self.process = subprocess.Popen(command, stdout=output, stderr=output)

    def wait_until(self, condition, timeout_s=60):
        deadline = time.monotonic() + timeout_s
        while not condition():
            if self.process.poll() is not None or time.monotonic() > deadline:
                tail = self._log.read_text(errors="replace")[-2000:]
                raise AssertionError(f"{self._name} did not get there. Its log ends:\n{tail}")
            time.sleep(0.05)

    def kill(self):
        self.process.kill()
        self.process.wait()
