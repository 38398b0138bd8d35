"""The `tailgate` command, which on SIGUSR1 also writes down what can't be seen from outside."""

import asyncio
import gc
import json
import runpy
import signal
import sys
from pathlib import Path

COUNTS_FILE = "counts.json"


def write_counts(*_):
    gc.collect()
    counts = {"tasks": len(asyncio.all_tasks()), "blocks": sys.getallocatedblocks()}
    (draft := Path("counts.draft")).write_text(json.dumps(counts))
    draft.replace(COUNTS_FILE)


if __name__ == "__main__":
    signal.signal(signal.SIGUSR1, write_counts)
    runpy.run_module("tailgate", run_name="__main__")
