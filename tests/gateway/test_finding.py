"""What only some replicas have, an adapter or a stored Response, is found by every gateway."""

from collections import Counter
from itertools import count

import pytest

from tests.support.events import chat_body
from tests.support.upstream import healthy, replies
from tests.support.waiting import eventually

RESPONSES = "/v1/responses"
ROUND_ROBIN = {"routing": {"policy": "round_robin"}}
_numbers = count()


class Engine:
    """vLLM's ways with models and Responses."""

    def __init__(self, models, resolves, any_name):
        self.models, self.resolves, self.any_name = list(models), resolves, any_name
        self.store = set()
        self.served = Counter()

    async def list_models(self, call):
        await call.reply({"data": [{"id": name, "owned_by": "vllm"} for name in self.models]})

    async def answer(self, call):
        asked = call.json() if call.body else {}
        model = asked.get("model")
        if model in self.resolves and model not in self.models:
            self.models.append(model)
        if model and model not in self.models and not self.any_name:
            return await call.reply(error(f"The model `{model}` does not exist."), 404)
        stored = asked.get("previous_response_id") or "".join(call.target.split("/")[3:4])
        if call.target.startswith((RESPONSES, "/v1/files")) and stored not in {"", *self.store}:
            return await call.reply(error(f"Response with id '{stored}' not found."), 404)
        self.served[model] += 1
        if not call.target.startswith(RESPONSES):
            return await healthy(call)
        self.store.add(made := f"resp_{next(_numbers)}")
        return await call.reply({"id": made, "object": "response", "status": "completed"})


def error(message, **more):
    return {"error": {"message": message, **more}}


async def engines(harness, number, models=("m",), resolves=(), any_name=False):
    upstreams = []
    for _ in range(number):
        engine = Engine(models, resolves, any_name)
        upstream = await harness.upstream(engine.answer)
        upstream.pages["/v1/models"] = engine.list_models
        upstream.engine = engine
        upstreams.append(upstream)
    return upstreams


def calls(upstreams):
    return sum(len(upstream.calls) for upstream in upstreams)


def listed(gateway, model):
    return eventually(lambda: model in gateway.services.fleet.models())


def follow_up(response_id, model="m"):
    return {"model": model, "input": "b", "previous_response_id": response_id}, RESPONSES


async def made_by(gateway, model="m"):
    return (await gateway.send({"model": model, "input": "a"}, RESPONSES)).json()["id"]


@pytest.mark.parametrize("pool", [{}, {"observe": True}, {"retries": 0}], ids=str)
async def test_a_response_made_through_one_gateway_is_continued_through_another(harness, pool):
    upstreams = await engines(harness, 3)
    first = await harness.gateway(*upstreams, pool=ROUND_ROBIN)
    second = await harness.gateway(*upstreams, pool=pool)
    made = [await made_by(first) for _ in range(30)]
    assert [(await second.send(*follow_up(each))).status for each in made] == [200] * 30
    assert {f.reason for r in second.records for f in r.failed_attempts} == {"not_here"}
    assert not second.happened("ejected", "failing")
    await second.assert_nothing_left()


async def test_the_gateway_that_saw_it_made_asks_only_its_maker(harness):
    upstreams = await engines(harness, 3)
    gateway = await harness.gateway(*upstreams, pool=ROUND_ROBIN)
    assert (await gateway.send(*follow_up(await made_by(gateway)))).status == 200
    assert calls(upstreams) == 2


@pytest.mark.parametrize(
    ("method", "path"),
    [("GET", "responses/x"), ("POST", "responses/x/cancel"), ("DELETE", "files/x")],
)
async def test_a_path_finds_its_object_in_a_large_pool_even_if_excluded(harness, method, path):
    upstreams = await engines(harness, 18)
    upstreams[7].engine.store.add("x")
    gateway = await harness.gateway(*upstreams, pool={"routing": {"exclude": [upstreams[7].name]}})
    found = await gateway.send({}, f"/v1/{path}", method=method)
    assert (found.status, found.headers["x-tailgate-replica"]) == (200, upstreams[7].name)


async def test_a_response_that_nobody_has_is_the_engines_404_and_never_falls_back(harness):
    upstreams, spare = await engines(harness, 3), await harness.upstream(engine="vllm")
    pools = [
        {"name": "own", "replicas": [u.url for u in upstreams], "fallback": {"pool": "spare"}},
        {"name": "spare", "replicas": [spare.url]},
    ]
    gateway = await harness.gateway(pools=pools)
    answer = await gateway.send(*follow_up("x"))
    assert (answer.status, answer.json()) == (404, error("Response with id 'x' not found."))
    assert [len(upstream.calls) for upstream in (*upstreams, spare)] == [1, 1, 1, 0]
    assert (await gateway.record()).outcome == "client_error"


async def test_a_busy_maker_is_not_reported_as_a_missing_response(harness):
    upstreams = await engines(harness, 3)
    upstreams[0].handler = replies(error("busy"), 429)
    gateway = await harness.gateway(*upstreams, pool=ROUND_ROBIN)
    assert (await gateway.send(*follow_up("x"))).status == 429


async def test_a_provider_that_says_400_for_a_missing_response_is_understood(harness):
    missing = replies(error("not found", code="previous_response_not_found"), 400)
    regions = [await harness.upstream(missing), await harness.upstream(replies({"id": "y"}))]
    gateway = await harness.gateway(*regions, pool={"engine": "provider"} | ROUND_ROBIN)
    assert [(await gateway.send(*follow_up("x"))).status for _ in range(2)] == [200, 200]


async def test_a_responses_pool_is_found_too_but_a_provider_is_never_guessed(harness):
    first, second = await engines(harness, 2), await engines(harness, 2, models=("n",))
    outside = await harness.upstream()
    second[1].engine.store.add("x")
    pools = [
        {"name": "first", "replicas": [upstream.url for upstream in first]},
        {"name": "outside", "replicas": [outside.url], "engine": "provider", "models": ["gpt"]},
        {"name": "second", "replicas": [upstream.url for upstream in second]},
    ]
    gateway = await harness.gateway(pools=pools)
    assert (await gateway.send(path=f"{RESPONSES}/x", method="GET")).status == 200
    assert (await gateway.record()).pool == "second"
    unknown = await gateway.send(path=f"{RESPONSES}/y", method="GET")
    assert (unknown.status, unknown.json()["error"]["code"]) == (400, "ambiguous_pool")
    assert not outside.calls


async def test_an_adapter_is_followed_as_it_is_loaded_moved_and_unloaded(harness):
    upstreams, [other] = await engines(harness, 3), await engines(harness, 1, models=("n",))
    pools = [
        {"name": "other", "replicas": [other.url]},
        {"name": "own", "replicas": [upstream.url for upstream in upstreams], **ROUND_ROBIN},
    ]
    gateway = await harness.gateway(pools=pools)
    upstreams[1].engine.models.append("sql")
    await listed(gateway, "sql")
    assert [(await gateway.send(chat_body(model="sql"))).status for _ in range(12)] == [200] * 12
    assert calls(upstreams) == 12 + 2  # Each of the others is asked once whether it can load it.
    upstreams[1].engine.models.remove("sql")
    upstreams[2].engine.models.append("sql")
    await eventually(lambda: "sql" in gateway.services.fleet.pools[1].replicas[2].server.models)
    assert (await gateway.send(chat_body(model="sql"))).status == 200
    upstreams[2].engine.models.remove("sql")
    assert (await gateway.send(chat_body(model="sql"))).status == 404


async def test_an_adapter_is_found_on_engines_that_list_only_to_a_clients_key(harness):
    upstreams = await engines(harness, 3)
    for upstream in upstreams:
        upstream.pages["/v1/models"] = replies({}, 401)
    gateway = await harness.gateway(*upstreams, pool={"engine": "vllm"} | ROUND_ROBIN)
    upstreams[2].engine.models.append("sql")
    assert [(await gateway.send(chat_body(model="sql"))).status for _ in range(12)] == [200] * 12
    assert calls(upstreams) == 12 + 2


async def test_a_misspelt_model_costs_one_call(harness):
    upstreams = await engines(harness, 3)
    gateway = await harness.gateway(*upstreams)
    assert ((await gateway.send(chat_body(model="typo"))).status, calls(upstreams)) == (404, 1)


@pytest.mark.parametrize("pool", [{}, {"observe": True}], ids=str)
async def test_an_adapter_that_any_replica_can_load_spreads(harness, pool):
    upstreams = await engines(harness, 4, resolves=("sql",))
    upstreams[0].engine.models.append("sql")
    gateway = await harness.gateway(*upstreams, pool=pool)
    for number in range(100):
        messages = [{"role": "user", "content": f"question {number}"}]
        assert (await gateway.send(chat_body(model="sql", messages=messages))).status == 200
    assert min(upstream.engine.served["sql"] for upstream in upstreams) >= 5


async def test_a_replica_of_another_model_or_engine_is_never_tried_for_an_adapter(harness):
    [holder] = await engines(harness, 1, models=("m", "sql"))
    others = [*await engines(harness, 1, models=("n",)), await harness.upstream(engine="sglang")]
    gateway = await harness.gateway(holder, *others, pool=ROUND_ROBIN)
    for _ in range(6):
        await gateway.send(chat_body(model="sql"))
    assert calls(others) == 0


async def test_a_vllm_that_answers_to_any_name_is_found_out(harness):
    [holder] = await engines(harness, 1, models=("m", "sql"))
    [lax] = await engines(harness, 1, any_name=True)
    gateway = await harness.gateway(lax, holder, pool=ROUND_ROBIN)
    await gateway.send(chat_body(model="sql"))
    await eventually(lambda: gateway.services.fleet.pools[0].replicas[0].server.ignores_model_names)
    for _ in range(6):
        await gateway.send(chat_body(model="sql"))
    assert len(lax.calls) == 1
