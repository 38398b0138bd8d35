"""One request's stages, beside those of its peers."""

from dataclasses import dataclass

from tailgate.record import Record

_OUTSIDE = "outside the gateway"
_GREW = 1.3  # times the peers' time
_FELT_SHARE = 0.1  # of the request's time


@dataclass(frozen=True)
class Stage:
    name: str
    start_ms: float
    ms: float
    is_part: bool = False  # lies within the stage before


def stages_of(record: Record) -> list[Stage]:
    lengths = {
        "upload": record.upload_ms,
        "gateway": record.gateway_ms,
        "wait for a slot": record.wait_ms,
        "failed attempts": record.retry_ms or None,
        "connect": record.connect_ms,
        "wait for first token": record.upstream_ttft_ms,
        "decode": record.decode_ms,
        "finish": record.finish_ms,
    }
    if record.ttft_ms is None and record.total_ms is not None:
        rest = record.total_ms - sum(length or 0 for length in lengths.values())
        was_sent = record.attempts or record.source == "import"
        lengths["upstream" if was_sent else "until the end"] = max(0.0, rest)
    elif record.ttft_ms is not None:  # another's log lacks some stages
        if record.upstream_ttft_ms is None:
            first = record.ttft_ms - sum(length or 0 for length in list(lengths.values())[:5])
            lengths["wait for first token"] = max(0.0, first)
        if record.decode_ms is None and record.total_ms is not None:
            lengths["decode"] = max(0.0, record.total_ms - record.ttft_ms - (record.finish_ms or 0))
    stages, at = [], 0.0
    for name, length in lengths.items():
        if length is None:
            continue
        stages.append(Stage(name, at, length))
        if name in ("wait for first token", "upstream"):
            if record.queue_ms is not None:
                stages.append(Stage("engine queue", at, record.queue_ms, is_part=True))
            if record.prefill_ms is not None:
                start = max(at, at + length - record.prefill_ms)
                start = start if record.ttft_ms is not None else at + (record.queue_ms or 0)
                stages.append(Stage("prefill", start, record.prefill_ms, is_part=True))
        at += length
    return stages


@dataclass(frozen=True)
class Step:
    stage: Stage
    peer: Stage | None
    grew: bool  # much of what the request took longer than its peers


@dataclass(frozen=True)
class Waterfall:
    steps: list[Step]
    total_ms: float
    scale_ms: float  # what a full bar stands for


def waterfall_of(
    record: Record, peer: Record | None = None, outside_ms: float | None = None
) -> Waterfall:
    own, total_ms = stages_of(record), record.total_ms or 0
    if outside_ms and outside_ms > 0:
        own.append(Stage(_OUTSIDE, total_ms, outside_ms))
        total_ms += outside_ms
    peers = {stage.name: stage for stage in stages_of(peer)} if peer else {}
    if record.ttft_ms is None and peer and peer.ttft_ms is not None:  # it never gave a token
        peers["upstream"] = peers.get("wait for first token") or Stage("", 0, peer.ttft_ms)
    steps = []
    for stage in own:
        usual = peers.get(stage.name)
        usual_ms = usual.ms if usual else 0
        comparable = stage.name == _OUTSIDE or usual or (peer and stage.name == "failed attempts")
        grew = stage.ms > max(_GREW * usual_ms, usual_ms + _FELT_SHARE * total_ms)
        steps.append(Step(stage, usual, bool(comparable and grew)))
    ends = [
        stage.start_ms + stage.ms for step in steps for stage in (step.stage, step.peer) if stage
    ]
    return Waterfall(steps, total_ms or 1, max(total_ms, *ends, 1e-3) if ends else 1)
