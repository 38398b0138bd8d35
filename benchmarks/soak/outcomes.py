"""Whether a record tells the story that its client saw."""

_BREAKS = ("truncated", "first_token_timeout", "idle_timeout", "response_timeout")
_NOTICED_WITHIN_S = 1.0
_TURNS_TO_NOTICE = 4  # of the gateway's event loop, which are long on a starved machine


def _is_cancelled(row, why="client_left"):
    return (row.outcome, row.error_reason) == ("cancelled", why)


# How the record of each misbehaving client shows that it got to the phase that it aimed at.
PHASES = {
    "leaves_in_upload": lambda row: _is_cancelled(row) and row.upload_ms is None,
    "leaves_queued": lambda row: _is_cancelled(row) and not row.attempts and row.wait_ms,
    "leaves_connecting": lambda row: _is_cancelled(row) and row.attempts and not row.connect_ms,
    "leaves_before_head": lambda row: _is_cancelled(row) and row.connect_ms and not row.status,
    "leaves_unstreamed": lambda row: _is_cancelled(row) and row.connect_ms and not row.stream,
    "leaves_before_token": lambda row: _is_cancelled(row) and row.status and not row.chunks,
    "leaves_mid_stream": lambda row: _is_cancelled(row) and row.chunks,
    "leaves_after_finish": lambda row: row.outcome == "ok",
    "stops_uploading": lambda row: row.error_reason == "upload_timeout",
    "stops_reading": lambda row: _is_cancelled(row, "client_not_reading"),
    "reads_slowly": lambda row: row.outcome == "ok" and row.client_blocked_ms,
    "queues": lambda row: row.outcome == "ok" and row.wait_ms,
}


def agrees(seen, row):
    if seen.status is not None and (seen.status, seen.replica) != (row.status, row.replica):
        return False
    if seen.code is not None and seen.code != row.error_reason:
        return False
    match seen.saw:
        case "whole":
            return row.outcome == "ok"
        case "replica_error":
            return row.outcome == ("client_error" if seen.status == 400 else "upstream_error")
        case "gateway_error":
            own_doing = seen.replica is None
            return row.outcome in (("rejected",) if own_doing else ("upstream_error", *_BREAKS))
        case "broken":
            return row.outcome in _BREAKS or _is_cancelled(row, "client_not_reading")
        case "left":
            return _agrees_with_leaving(seen, row)
    return True  # what it saw is a failure of its own


def _agrees_with_leaving(seen, row):
    """Something else may have ended it first, but nothing may end it long after."""
    ended = row.started_at + (row.total_ms - _TURNS_TO_NOTICE * row.loop_lag_ms) / 1000
    if ended > max(seen.ended, row.started_at) + _NOTICED_WITHIN_S:
        return False
    return (row.outcome == "ok") == seen.finished
