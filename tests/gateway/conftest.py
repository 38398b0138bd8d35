import pytest


@pytest.fixture(params=["serve", "mounted"])
def both_ways(request, harness):
    """The test runs on the ports of `serve`, and behind a host's middleware on a stock server."""
    harness.way = request.param
