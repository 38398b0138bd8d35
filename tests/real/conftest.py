import asyncio
import contextlib
import os

import pytest

from tests.real.engines import LlamaCpp, Vllm
from tests.support.collector import Collector

ENGINE = os.environ.get("TAILGATE_TEST_ENGINE", LlamaCpp.kind)


def pytest_configure(config):
    if ENGINE not in (LlamaCpp.kind, Vllm.kind):
        raise pytest.UsageError(f"TAILGATE_TEST_ENGINE must be {LlamaCpp.kind} or {Vllm.kind}")
    config.addinivalue_line("markers", "only_on(engine): deselected when another engine is tested")


def pytest_collection_modifyitems(config, items):
    def applies(item):
        return all(mark.args == (ENGINE,) for mark in item.iter_markers("only_on"))

    config.hook.pytest_deselected(items=[item for item in items if not applies(item)])
    items[:] = filter(applies, items)


@pytest.fixture(scope="module")
def collector():
    """Lives as long as the engine, which is told its address at start."""
    with contextlib.ExitStack() as stack:
        yield asyncio.run(Collector.start(stack, "grpc"))


@pytest.fixture(scope="module")
def shared_engine(tmp_path_factory, request):
    folder = tmp_path_factory.mktemp("engine")
    if Vllm.kind == ENGINE:
        url = request.getfixturevalue("collector").env["OTEL_EXPORTER_OTLP_ENDPOINT"]
        engine = Vllm(folder, otlp_grpc_url=url)
    else:
        engine = LlamaCpp(folder)
    with engine:
        yield engine


@pytest.fixture
def engine(shared_engine):
    """The engine under test, started again if the last test killed it."""
    return shared_engine if shared_engine.is_healthy() else shared_engine.start()
