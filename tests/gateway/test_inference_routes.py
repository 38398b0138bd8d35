"""The routes that the OpenAI SDK and vLLM 0.35 have."""

import pytest

from tailgate.gateway.request import Route, classify


@pytest.mark.parametrize(
    "path",
    [
        "/v1/decisions",
        "/v1/images/variations",
        "/v2/embed",
        "/cohere/v2/chat",
        "/generative_scoring",
    ],
)
def test_inference_is_forwarded(path):
    assert classify("POST", path) is Route.INFERENCE


@pytest.mark.parametrize(
    "path", ["/v1/fault_tolerance/apply", "/abort_requests", "/weight_checker"]
)
def test_control_is_not(path):
    assert classify("POST", path) is Route.CONTROL
