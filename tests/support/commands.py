"""The `tailgate` command, run in this process."""

import asyncio
import json
from dataclasses import dataclass

from typer.testing import CliRunner

from tailgate.cli.main import app
from tailgate.config import ConfigError
from tailgate.errors import StoreError


@dataclass
class Ran:
    code: int
    out: str
    err: str
    text: str  # both, as a terminal shows them

    @property
    def json(self):
        assert self.out, self.err
        return json.loads(self.out)

    @property
    def words(self):
        return " ".join(self.out.split())


def tailgate(*arguments, env=None, raising=False):
    """Bad input ends as it does in `main`, unless `raising`."""
    result = CliRunner().invoke(app, [str(argument) for argument in arguments], env=env)
    code, last_line = result.exit_code, ""
    if isinstance(result.exception, ConfigError | StoreError) and not raising:
        code, last_line = 2, f"tailgate: {result.exception}"
    elif not isinstance(result.exception, SystemExit | None):
        raise result.exception
    return Ran(code, result.stdout, result.stderr + last_line, result.output + last_line)


async def tailgate_in_thread(*arguments, **how):
    """So that the test's loop can serve it."""
    return await asyncio.to_thread(tailgate, *arguments, **how)
