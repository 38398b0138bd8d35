"""A public trace's lengths, times and shared blocks."""

from collections.abc import Iterable
from pathlib import Path

from tailgate.config import ConfigError
from tailgate.load.bounds import Bounds
from tailgate.load.traces import BLOCK_TOKENS, TraceError, TraceRequest, read_trace
from tailgate.load.workloads.planned import Scale, Workload
from tailgate.load.workloads.shape import Shape


def trace_workload(path: Path, scale: Scale, bounds: Bounds) -> Workload:
    try:
        trace = read_trace(path)
    except TraceError as error:
        raise ConfigError(str(error)) from None
    in_time = [request for request in trace if request.at_s <= bounds.duration_s * scale.speed]
    workload = Workload(path.name, shapes_from_trace(in_time[: bounds.requests], scale))
    if not any(request.block_ids for request in trace):
        workload.warnings.append(
            "The trace doesn't say what prompts share, so none share anything."
        )
    return bounds.cut(workload, len(trace))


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
