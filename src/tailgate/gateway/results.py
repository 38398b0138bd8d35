"""What an attempt's end means for the replica's standing."""

from time import monotonic

from tailgate.fleet.lease import Lease, Result
from tailgate.fleet.pool import Pool
from tailgate.gateway.attempt import RETRIED_STATUSES, Attempt
from tailgate.gateway.headers import retry_after_s
from tailgate.reason import Reason, Retry
from tailgate.wire.cache_request import read_cache_request
from tailgate.wire.call import Call
from tailgate.wire.reader import Reader

_CUTS = (Reason.RESET, Reason.ENDED_EARLY, Reason.BAD_RESPONSE)
_LONGEST_RETRY_AFTER_S = 600.0


def result_of(attempt: Attempt, dialect: str | None) -> Result:
    answer, failure = attempt.answer, attempt.failure
    reader = answer.reader if answer else None
    if failure and failure.retry is Retry.UNSENT:
        return Result("unreachable")
    if attempt.is_not_here:
        return Result("not_here")
    if failure is Reason.FIRST_TOKEN_TIMEOUT:
        return Result("timed_out")
    if answer is not None and answer.status >= 400:
        return _refused(attempt, answer.status, retry_after_s(answer.headers))
    if reader and dialect and (attempt.timer.chunks or (failure is None and not reader.failed)):
        cached = reader.cached_tokens
        if (
            reader.terminal or failure is None
        ) and not reader.failed:  # until then, the count may be yet to come
            cached = attempt.replica.server.cached_count(dialect, reader.input_tokens, cached)
        return served(reader, cached)
    if reader and reader.failed:
        return _refused(attempt, reader.error_status or 500, None)
    if failure in _CUTS:
        return Result("error")
    return Result("declined" if failure is None else "abandoned")


def served(reader: Reader, cached_tokens: int | None) -> Result:
    counts = (reader.input_tokens, cached_tokens, reader.output_tokens)
    return Result("served", *counts, cache_write_tokens=reader.cache_write_tokens)


def note_cache_request(pool: Pool, lease: Lease, call: Call) -> None:
    """Once the answer has begun, so that it adds nothing to the time to first token."""
    if lease.visit is None or call.dialect is None or call.fields is None:
        return
    if lease.replica.server.caches_like_a_provider(call.dialect.name):
        asked = read_cache_request(call.dialect.name, call.fields)
        pool.tracker.provider_answers(lease.visit, asked, monotonic())


def _refused(attempt: Attempt, status: int, wait_s: float | None) -> Result:
    # llama.cpp answers a body that isn't JSON with a 500, and that is the caller's mistake.
    understood = attempt.lease.demand.prompt is not None
    result = Result("error" if understood and status >= 500 and status != 529 else "declined")
    if status in RETRIED_STATUSES:
        result.busy = True
        result.retry_after_s = min(wait_s, _LONGEST_RETRY_AFTER_S) if wait_s else None
    return result
