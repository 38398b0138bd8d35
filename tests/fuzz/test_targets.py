"""The fuzzer's properties hold on its seeds, in several settings. This needs no atheris."""

import random
import subprocess
import sys

import pytest

from fuzz import oracles, samples, targets
from fuzz.__main__ import ROOT
from fuzz.case import Case
from fuzz.mutation import mutate


@pytest.mark.parametrize("name", targets.NAMES)
def test_the_properties_hold_on_the_seeds(name):
    target, rng = targets.load(name), random.Random(0)
    seeds = list(target.seeds())
    assert seeds
    for case in seeds:
        target.check(case)
        for _ in range(3):
            target.check(Case(case.data, rng.randrange(256), rng.randrange(256)))


def test_many_mutations_leave_a_request_readable():
    body, rng = samples.exchanges()[0].request, random.Random(0)
    changed = {mutate(body, rng) for _ in range(200)} - {body}
    assert sum(oracles.json_object(text) is not None for text in changed) > 50


def test_a_saved_input_is_replayed(tmp_path):
    case = Case(b"data: a\r\n\r\n", 1, 2)
    (saved := tmp_path / "crash").write_bytes(case.encode())
    command = [sys.executable, "-m", "fuzz", "sse", "--replay", saved]
    assert subprocess.check_output(command, cwd=ROOT, text=True) == f"{case}\n"
