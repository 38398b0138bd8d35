"""Records made from a formula, with no engine behind them."""

from datetime import UTC, datetime, timedelta
from random import Random

from tailgate.diagnosis.tail import diagnose
from tailgate.frame import to_frame
from tailgate.record import Record

START = datetime(2026, 3, 2, 9, tzinfo=UTC)


def fleet(count=400, replicas=4, every_s=0.25, tpot=20.0, noise=0.08, seed=0, **fields):
    rng, records, at = Random(seed), [], 0.0
    for number in range(count):
        at += rng.expovariate(1 / every_s)
        tokens, output = rng.randint(100, 1500), 5 + round(60 * rng.lognormvariate(0, 0.6))
        ttft = (2 * tpot + tokens * tpot / 200) * rng.lognormvariate(0, noise)
        decode = (output - 1) * tpot * rng.lognormvariate(0, noise)
        served = {"model": "m", "replica": f"r{number % replicas}", "app": rng.choice("ab")}
        records.append(
            Record(
                record_id=f"{seed}-{number}",
                started_at=START + timedelta(seconds=at),
                stream=True,
                input_tokens=tokens,
                output_tokens=output,
                chunks=output,
                reads=output,
                ttft_ms=ttft,
                total_ms=ttft + decode,
                **served | fields,
            )
        )
    return records


def delay(record, ms, stage=None):
    """Before the first token."""
    record.ttft_ms += ms
    record.total_ms += ms
    if stage:
        setattr(record, stage, ms)


def slow_down(record, factor):
    record.total_ms += (record.total_ms - record.ttft_ms) * (factor - 1)


def pause(record, ms):
    record.total_ms += ms
    record.max_gap_ms, record.gaps = ms, [(record.ttft_ms + 20, ms)]


def diagnosed(records, events=()):
    return diagnose(to_frame(records), events)


def system_causes(diagnosis):
    return [found.cause for found in diagnosis.findings if found.kind == "system"]


def fail(record, outcome, reason=None, status=None):
    record.outcome, record.error_reason, record.status = outcome, reason, status
    record.error_status = None if reason else status
    record.ttft_ms = record.output_tokens = record.chunks = record.reads = None
    record.total_ms = 5


def freeze(records, replica, moment, ms):
    """Returns the streams that it stopped. Those that come meanwhile start when it is over."""
    stopped = []
    for record in records:
        since_ms = (moment - record.started_at).total_seconds() * 1000
        if record.replica != replica or not -ms < since_ms < record.total_ms:
            continue
        if since_ms < record.ttft_ms:
            delay(record, ms + min(0, since_ms))
        else:
            record.total_ms += ms
            record.max_gap_ms, record.gaps = ms, [(since_ms, ms)]
            stopped.append(record)
    return stopped
