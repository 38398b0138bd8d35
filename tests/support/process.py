"""The `tailgate` command as a user runs it."""

import asyncio
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import psutil

from tests.support.harness import GatewayClient
from tests.support.waiting import eventually

COMMAND = (sys.executable, "-m", "tailgate")
ANY_PORTS = ("--listen", "127.0.0.1:0", "--admin-listen", "127.0.0.1:0")


@dataclass
class Finished:
    code: int
    out: str
    err: str


async def run(folder, *arguments, env=None):
    done = await asyncio.to_thread(
        subprocess.run,
        [*COMMAND, *map(str, arguments)],
        cwd=folder,
        env=os.environ | (env or {}),
        capture_output=True,
        text=True,
        timeout=90,
    )
    return Finished(done.returncode, done.stdout, done.stderr)


class Served(GatewayClient):
    @classmethod
    async def start(cls, folder, *arguments, env=None, stdout=None):
        self = cls()
        number = len(list(folder.glob("*.err")))
        self._out, self._err = folder / f"{number}.out", folder / f"{number}.err"
        with self._out.open("w") as out, self._err.open("w") as err:
            self.process = subprocess.Popen(
                [*COMMAND, "serve", *ANY_PORTS, *map(str, arguments)],
                cwd=folder,
                env=os.environ | (env or {}),
                stdout=stdout or out,
                stderr=err,
            )

        def listening():
            assert self.process.poll() is None, self.err
            return re.search(r"listening on (\S+), admin on (\S+)", self.err)

        self.connect(*(await eventually(listening, 60)).groups())
        return self

    @property
    def out(self):
        return self._out.read_text()

    @property
    def err(self):
        return self._err.read_text()

    @property
    def resident_mb(self):
        return psutil.Process(self.process.pid).memory_info().rss / 1e6

    @property
    def peak_resident_mb(self):
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024 / 1e6

    def cap_memory(self, more_mb):
        """From now on, asking for this much more than it has fails."""
        process = psutil.Process(self.process.pid)
        most = process.memory_info().data + int(more_mb * 1e6)
        process.rlimit(psutil.RLIMIT_DATA, (most, most))

    async def exit_code(self):
        return await asyncio.to_thread(self.process.wait, 30)

    async def terminate(self):
        self.process.terminate()
        return await self.exit_code()

    async def stop(self):
        await self.http.aclose()
        self.process.kill()
        await self.exit_code()
