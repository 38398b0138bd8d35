"""The results in words, the same in a terminal and on a page."""

from typing import Any

from tailgate.views.text import counted, duration, number, percent, plain

Json = dict[str, Any]
UNKNOWN = "-"


def plan_in_words(plan: Json) -> str:
    volume = plan["planned"]
    return (
        f"{plain(plan['run'])}: {plain(plan['description'])}\n"
        f"To {plain(plan['model'])} at {plain(plan['url'])}: one trial request and up to "
        f"{counted(volume['requests'], 'more', 'more')}, about {volume['input_tokens']:,} input "
        f"and {volume['output_tokens']:,} output tokens. "
        f"Nothing is sent after {span(volume['duration_s'])}."
    )


def span(seconds: float) -> str:
    return f"{number(seconds / 60)} min" if seconds >= 120 else f"{number(seconds)} s"


def time_at(percentiles: Json | None, name: str) -> str:
    if percentiles is None:
        return UNKNOWN
    return (">" if name in percentiles["at_least"] else "") + duration(percentiles[name])


def headline(document: Json) -> str:
    if not document["ok"]:
        return "No request succeeded."
    if not (failed := sum(document["errors"].values())):
        return _result(document)
    share = percent(failed / document["requests"])
    return f"{failed:,} of {document['requests']:,} requests failed ({share}). {_result(document)}"


def _result(document: Json) -> str:
    if document["test"] == "ttl":
        return _ttl_headline(*document["ttl_between_s"])
    if document["test"] == "sweep":
        return _sweep_headline(document)
    cold, warm = document["misses"]["ttft_ms"], document["hits"]["ttft_ms"]
    if cold and warm:
        return (
            f"The median first token takes {time_at(cold, 'p50')} on a miss and "
            f"{time_at(warm, 'p50')} on a hit."
        )
    if either := cold or warm:
        return (
            f"{'Uncached' if cold else 'Cached'}, the median first token takes "
            f"{time_at(either, 'p50')} and P99 {time_at(either, 'p99')}."
        )
    return "No answer showed a token. If the model reasons out of sight, raise --output-tokens."


def _ttl_headline(low: float | None, high: float | None) -> str:
    if low is None:
        return "No cache hit was seen, so there is no TTL to find."
    if high is None:
        return f"A prefix stays cached for at least {span(low)}. Nothing longer was measured."
    if low == 0:
        return f"An idle prefix is lost within {span(high)}."
    return f"An idle prefix is lost after between {span(low)} and {span(high)}."


def _sweep_headline(document: Json) -> str:
    step = document["knee"] or max(document["steps"], key=lambda step: step["requests_per_s"])
    figures = (
        f"{number(step['requests_per_s'])} requests a second with {number(step['concurrency'])} "
        f"at once, and a P99 of {time_at(step['total_ms'], 'p99')}."
    )
    return f"The knee is at {figures}" if document["knee"] else f"No knee was found up to {figures}"


def facts(document: Json) -> list[tuple[str, str]]:
    found = {
        "Requests": _requests(document),
        "Throughput": _throughput(document),
        "Hit rate": _hit_rate(document),
        "Original": _original(document.get("original")),
        "Blend": _missing_blend(document),
        "Agent chain": document["ok"] and _chain(document["chain"]),
        "Timeouts": _timeouts(document),
        "Gateway gap": _spread(document["gateway_gap_ms"], "more at the client, to the first byte"),
        "Send error": _spread(document["send_error_ms"], "late, which the times include"),
    }
    return [(name, words) for name, words in found.items() if words]


def _requests(document: Json) -> str:
    errors = {name.replace("_", " "): count for name, count in document["errors"].items()}
    counts = {"ok": document["ok"], **errors, "cancelled": document["cancelled"]}
    listed = ", ".join(f"{name}: {count:,}" for name, count in counts.items() if count)
    outcome = "all ok" if 0 < document["ok"] == document["requests"] else listed or "none ended"
    return f"{document['requests']:,} in {span(document['duration_s'])}; {outcome}"


def _throughput(document: Json) -> str | None:
    if document["test"] != "replay":  # the others space their requests, or have a row for each step
        return None
    tokens = document["output_tokens_per_s"]
    also = f" and {number(tokens)} output tokens" if tokens else ""
    return f"{number(document['requests_per_s'])} requests{also} a second"


def _hit_rate(document: Json) -> str | None:
    if document["hit_share"] is None:
        return None
    requests = f"{percent(document['hit_share'])} of requests"
    if document["hit_rate"] is None:
        return f"{requests}, told by {document['hits_told_by'].replace('_', ' ')}"
    most = document.get("shared_prefix_rate")
    ceiling = f" ({percent(most)} were repeats)" if most else ""
    return f"{percent(document['hit_rate'])} of input tokens{ceiling}, {requests}"


def _original(original: Json | None) -> str | None:
    if not original:
        return None
    rate = "unknown" if original["hit_rate"] is None else percent(original["hit_rate"])
    return (
        f"hit rate {rate}; P99 of its {original['ok']:,} ok requests "
        f"{time_at(original['ttft_ms'], 'p99')} to the first token, "
        f"{time_at(original['total_ms'], 'p99')} in all"
    )


def _missing_blend(document: Json) -> str | None:
    if document["blend"] or not document["ok"]:
        return None
    hint = {"cold": "; --warm adds hits", "sweep": "; --prefix-tokens adds hits"}
    return "needs both hits and misses" + hint.get(document["test"], "")


def _chain(chain: Json) -> str | None:
    if chain["hit_rate"] is None:
        return None
    return (
        f"if {percent(chain['hit_rate'])} of calls hit, {percent(chain['cold_call_odds'])} of "
        f"{chain['steps']}-step chains have a cold one"
    )


def _timeouts(document: Json) -> str | None:
    parts = []
    for name, what in (("ttft_ms", "to the first token"), ("total_ms", "in all")):
        if document["ok"] and (ms := document["suggested_timeout"][name]):
            bound = "over " if "p99" in document["misses"][name]["at_least"] else ""
            parts.append(f"{bound}{duration(ms)} {what}")
    return f"{', '.join(parts)}: twice the uncached P99" if parts else None


def _spread(percentiles: Json | None, meaning: str) -> str | None:
    if percentiles is None:
        return None
    return f"P50 {time_at(percentiles, 'p50')}, P99 {time_at(percentiles, 'p99')} {meaning}"
