"""No prompt, answer, key, query string or upstream error text in anything that tailgate keeps."""

from tests.support import events
from tests.support.collector import Collector
from tests.support.events import CHAT, DONE, chunk, sse, token, typed
from tests.support.harness import write_settings
from tests.support.process import run
from tests.support.upstream import replies, streams

MARK = "zq7MARKER9"
ERROR = {"error": {"message": MARK, "type": MARK, "code": MARK, "param": MARK}}
ANSWERS = (
    streams(chunk(reasoning=MARK), token(MARK), chunk("stop"), DONE),
    streams(chunk(tool_calls=[{"function": {"name": MARK, "arguments": MARK}}]), chunk(MARK)),
    streams(token(MARK), sse(ERROR), typed("error", **ERROR), DONE),
    streams(f"data: {{{MARK}\n\n: {MARK}\n\ndata: {MARK}".encode(), then="close"),
    streams(events.anthropic_delta(text=MARK), sse(events.gemini({"text": MARK}))),
    replies(events.completion(MARK)),
    *(replies(ERROR, status, [("x-error", MARK)]) for status in (400, 401, 429, 500, 503)),
    lambda call: call.raw(f"{MARK}\r\n\r\n".encode()),
)
PATHS = (CHAT, "/v1/responses", "/v1/messages", "/v1/models/g:streamGenerateContent")


async def test_a_planted_marker_is_kept_nowhere(harness):
    upstream = await harness.upstream(engine="vllm")
    collector = await Collector.start(harness)
    secrets = {"client_keys_env": "KEYS", "fingerprint_key_env": "PRINT"}
    config = write_settings(harness.folder, [upstream], {"api_key_env": "KEY"}, **secrets)
    env = collector.env | {"KEYS": f"app=c{MARK}", "KEY": f"p{MARK}", "PRINT": f"f{MARK}"}
    gateway = await harness.process("--config", config, "--access-log", env=env)
    body = events.chat_body(
        messages=[{"role": "system", "content": MARK}, {"role": "user", "content": MARK}],
        tools=[{"function": {"name": MARK}}],
        **dict.fromkeys(("user", "input", "system", "reasoning_effort", "cache_salt"), MARK),
    )
    headers = {"authorization": f"Bearer c{MARK}", "x-request-id": "r", "x-session-id": MARK}
    sent = 0
    for upstream.handler in ANSWERS:
        for path in PATHS:
            await gateway.send(body, f"{path}?key={MARK}", headers)
            sent += 1
    await gateway.send(f'{{"{MARK}'.encode(), headers=headers)
    await gateway.send(body, f"/{MARK}", headers)
    await gateway.send(body, headers=headers | {"authorization": MARK})
    sent += 3
    assert MARK.encode() in upstream.calls[0].body

    records = await gateway.stored("r", sent - 1)  # the one without a key keeps no ID
    kept = {"records": str(records), "metrics": await gateway.metrics()}
    kept["explain"] = (await run(harness.folder, "explain", "r")).out
    kept["check"] = str(await run(harness.folder, "check", "--config", config, env=env))
    assert await gateway.terminate() == 0
    kept["spans"], kept["log"], kept["stderr"] = str(collector.exports), gateway.out, gateway.err
    kept["files"] = str([path.read_bytes() for path in harness.folder.glob("tailgate.db*")])
    assert len(gateway.out.splitlines()) == sent
    assert len(collector.spans) > sent
    assert all(len(text) > 50 for text in kept.values())
    assert [place for place, text in kept.items() if MARK.lower() in text.lower()] == []
