"""Under `observe`, everything passes but an engine's control routes."""

import pytest

from tailgate.config import PoolSettings
from tailgate.gateway.request import classify, forwards
from tests.support.upstream import replies

# From the source of vLLM 0.32.0 and of SGLang, and from llama.cpp b9222's server.
CONTROL = """
/sleep /wake_up /pause /resume /abort_requests /inference/v1/abort_requests /collective_rpc
/reset_prefix_cache /reset_mm_cache /reset_encoder_cache /release_kv_cache_memory /server_info
/start_profile /stop_profile /scale_elastic_ep /fault_tolerance/apply /v1/load_lora_adapter
/v1/unload_lora_adapter /adapters /adapters/a /update_weights /start_weight_update /weight_checker
/init_weight_transfer_engine /shutdown_weight_transfer_engine /update_weight_version

/flush_cache /set_internal_state /set_trace_level /dumper/configure /freeze_gc /slow_down
/add_external_corpus /list_external_corpora /hicache/storage-backend /get_server_info
/start_expert_distribution_record /update_weights_from_disk /get_weights_by_name /pd_role_switch
/remote_instance_transfer_engine_info /release_memory_occupation /resume_memory_occupation
/configure_logging /abort_request /pause_generation /continue_generation /load_lora_adapter

/slots /slots/0 /lora-adapters /cors-proxy /tools

//sleep /sleep/ /SLEEP /a/../sleep /prefix/sleep
"""
ORDINARY = """
/invocations /ping /load /ready /metrics /docs /tokenizer_info /is_sleeping /inference/v1/generate
/v1/completions/render /generate /encode /health_generate /get_model_info /open_session /api/chat
/completion /infill /embedding /apply-template /v1/health / /settings /anything/new
"""
OBSERVED = PoolSettings(replicas=["http://engine"], observe=True)


def passes(method, path, pool=OBSERVED):
    return forwards(pool, classify(method, path), path)


@pytest.mark.parametrize("method", ["GET", "POST", "PUT", "DELETE"])
def test_only_control_routes_are_shut(method):
    assert [path for path in CONTROL.split() if passes(method, path)] == []
    assert [path for path in ORDINARY.split() if not passes(method, path)] == []
    for path in ("/props", "/models", "/models/load"):
        assert passes(method, path) == (method == "GET")


@pytest.mark.parametrize("change", [{"observe": False}, {"api_key_env": "KEY"}])
def test_other_pools_forward_only_what_is_listed(change):
    assert not passes("POST", "/invocations", OBSERVED.model_copy(update=change))


async def test_sagemakers_routes_reach_the_engine(harness):
    upstream, gateway = await harness.pair(replies({}), pool={"observe": True})
    for method, path in (("POST", "/invocations"), ("GET", "/ping"), ("POST", "/sleep")):
        await gateway.send(path=path, method=method)
    assert [call.target for call in upstream.calls] == ["/invocations", "/ping"]


async def test_a_scrape_of_the_engine_leaves_a_record_only_if_it_fails(harness):
    upstream, gateway = await harness.pair(engine="vllm", pool={"observe": True})
    assert (await gateway.send(path="/metrics", method="GET")).status == 200
    await upstream.stop()
    failed = await gateway.send(path="/metrics", method="GET")
    assert (await gateway.record()).status == failed.status >= 500
