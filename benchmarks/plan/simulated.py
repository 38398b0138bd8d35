"""Records of a simulated fleet, for a plan's speed and for its tests."""

from datetime import UTC, datetime, timedelta
from itertools import groupby

from tailgate import sim
from tailgate.load.workloads import made_up_text
from tailgate.plan.virtual_fleet import KEY, Call, VirtualFleet
from tailgate.prefix import PrefixTracker
from tailgate.record import Record

START = datetime(2026, 3, 2, 9, tzinfo=UTC)


def records_of(calls, engine, replicas, traffic=1):
    """What a gateway would record of these calls, on vLLM's stock flags."""
    fleet, tracker, sent = VirtualFleet("prefix", engine, replicas, seed=99), PrefixTracker(KEY), []
    for call in calls:
        messages = [
            made_up_text((name, tokens) for _, name, tokens in passages).encode()
            for _, passages in groupby(call.passages, key=lambda passage: passage[0])
        ]
        prompt = tracker.read("qwen", [("system", messages[:1]), ("messages", messages[1:])])
        tokenized = sim.Prompt.from_text(b"".join(messages), engine.block_size)
        fleet.clock.run(call.at_s / traffic)
        outcome = fleet.send(Call(prompt, tokenized, call.answer_tokens, stream=call.stream))
        sent.append((call, outcome, prompt.template, prompt.prints.stored()))
    fleet.run()
    for number, (call, outcome, template, prefix) in enumerate(sent):
        decode_ms = (outcome.total_s - outcome.ttft_s) * 1e3
        yield Record(
            record_id=f"{number:032x}",
            started_at=START + timedelta(seconds=call.at_s / traffic),
            gateway="gateway",
            pool="default",
            mode="throughput",
            model="qwen",
            replica=outcome.replica,
            replica_labels={"kv_capacity": str(engine.kv_tokens)},
            app=call.app,
            template=template,
            prefix=prefix,
            stream=call.stream,
            input_tokens=outcome.prompt_tokens,
            output_tokens=call.answer_tokens,
            engine_hit_rate=outcome.cached_tokens / outcome.prompt_tokens,
            engine_running=outcome.batch,
            ttft_ms=outcome.ttft_s * 1e3 if call.stream else None,
            tpot_ms=decode_ms / (call.answer_tokens - 1) if call.stream else None,
            total_ms=outcome.total_s * 1e3,
        )
