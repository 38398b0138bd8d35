"""`tailgate report` on a store, in UTC and 80 columns."""

import json

import pytest

from tests.support.commands import tailgate


def run(store, *flags):
    arguments = ["report", "--records", store, "--tz", "UTC", *flags]
    ran = tailgate(*arguments, env={"COLUMNS": "80"}, raising=True)
    assert ran.code == 0
    return ran.out


def as_json(store, *flags):
    return json.loads(run(store, "--json", *flags), parse_constant=pytest.fail)


def flowed(text):
    return " ".join(text.split())
