"""A public trace's lengths, times and shared blocks."""

from collections.abc import Iterable
from operator import attrgetter
from pathlib import Path

from tailgate.config import ConfigError
from tailgate.load.bounds import Bounds
from tailgate.load.traces import BLOCK_TOKENS, TraceError, TraceRequest, from_zero, requests_in
from tailgate.load.workloads.planned import Scale, Workload
from tailgate.load.workloads.shape import Shape

_SORT_EVERY = 4096  # requests


def trace_workload(path: Path, scale: Scale, bounds: Bounds) -> Workload:
    """Holds little more of the file than the run will send."""
    earliest: list[TraceRequest] = []
    count, says_what_is_shared, sort_at = 0, False, _SORT_EVERY
    try:
        for request in requests_in(path):
            count += 1
            says_what_is_shared |= bool(request.block_ids)
            earliest.append(request)
            if len(earliest) >= sort_at:
                earliest = _within(earliest, scale, bounds)
                sort_at = 2 * len(earliest) + _SORT_EVERY
    except TraceError as error:
        raise ConfigError(str(error)) from None
    sent = from_zero(_within(earliest, scale, bounds))
    workload = Workload(path.name, shapes_from_trace(sent, scale))
    if not says_what_is_shared:
        workload.warnings.append(
            "The trace doesn't say what prompts share, so none share anything."
        )
    return bounds.cut(workload, count)


def _within(requests: list[TraceRequest], scale: Scale, bounds: Bounds) -> list[TraceRequest]:
    """In order of arrival, with the first that is out of bounds, which no later one may pass."""
    requests.sort(key=attrgetter("at_s"))
    tokens = 0
    for count, request in enumerate(requests, 1):
        tokens += round(request.input_tokens * scale.input)
        tokens += round(request.output_tokens * scale.output)
        is_late = round(request.at_s - requests[0].at_s, 6) / scale.speed > bounds.duration_s
        if is_late or tokens > bounds.tokens or count >= bounds.requests:
            return requests[:count]
    return requests


def shapes_from_trace(trace: Iterable[TraceRequest], scale: Scale) -> list[Shape]:
    first_with: dict[int, Shape] = {}  # by a hash of the block ids so far
    shapes = []
    for request in trace:
        shape = Shape(
            at_s=request.at_s / scale.speed,
            input_tokens=round(request.input_tokens * scale.input),
            output_tokens=round(request.output_tokens * scale.output),
        )
        chain, earlier, blocks = 0, None, 0
        for block_id in request.block_ids:
            chain = hash((chain, str(block_id)))
            if (first := first_with.setdefault(chain, shape)) is not shape:
                earlier, blocks = first, blocks + 1
        if earlier:
            shape.begin_like(earlier, round(blocks * BLOCK_TOKENS * scale.input))
        shapes.append(shape)
    return shapes
