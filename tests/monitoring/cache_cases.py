"""When the cache alerts fire, and when they must not."""

from tests.monitoring.scenarios import DAY, HOUR, Case, changes, engine, series, value_at

TEMPLATE, POOL = "TailgateTemplateCacheDrop", "TailgatePoolCacheDrop"
DROP_AT = 2 * HOUR
END = DROP_AT + 30
DROPS = changes(0.9, DROP_AT, 0.1)


def times(*factors):
    def product(minute):
        result = 1
        for factor in factors:
            result *= value_at(factor, minute)
        return result

    return product


def template(hit_rate, requests=20, name="bot", misses=None):
    labels = {"pool": "qwen", "model": "m", "template": name}
    made = series("tailgate_template_requests_total", requests, **labels)
    if hit_rate is None:
        return made
    made += series("tailgate_template_input_tokens_total", times(requests, 1000), **labels)
    cached = times(requests, 1000, hit_rate)
    made += series("tailgate_template_cached_tokens_total", cached, **labels)
    misses = {"prefix_changed": lambda m: 1 - value_at(hit_rate, m)} if misses is None else misses
    for reason, share in misses.items():
        missed = times(requests, share)
        made += series("tailgate_template_cache_misses_total", missed, reason=reason, **labels)
    return made


def stock_vllm(hit_rate, requests=20):
    made = template(None, requests)
    made += engine("prefix_cache_queries_total", times(requests, 1000))
    return made + engine("prefix_cache_hits_total", times(requests, 1000, hit_rate))


def fingerprints(warm_share, name="bot"):
    """What a gateway adds to a template's series with no cached count."""
    labels = {"pool": "qwen", "model": "m", "template": name}
    changed = times(20, lambda minute: value_at(warm_share, minute) < 0.5)
    return [
        *series("tailgate_template_prompt_bytes_total", 20 * 4000, **labels),
        *series("tailgate_template_warm_bytes_total", times(20 * 4000, warm_share), **labels),
        *series("tailgate_template_cache_misses_total", changed, reason="prefix_changed", **labels),
    ]


def by_night(day, night, dusk=14 * HOUR):
    return lambda minute: night if minute % DAY >= dusk else day


def fires(
    alert, story, inputs, name="bot", now="10%", usual="90%", reason="prefix_changed", **more
):
    subject = {
        TEMPLATE: f"The cache hit rate of template {name} in pool qwen",
        POOL: "The cache hit rate of pool qwen",
    }[alert]
    labels = {"pool": "qwen"} | ({"template": name} if alert == TEMPLATE else {})
    annotations = {"usual": usual, "reason": reason}
    if alert == TEMPLATE:
        annotations["command"] = "tailgate report --since 3h --template " + more.pop(
            "word", "'bot'"
        )
    summary = f"{subject} fell to {now}. Top miss reason: {reason}."
    more = {"minutes": END, "not_before": DROP_AT + 10, "step": 5} | more
    return Case(alert, story, inputs, summary, labels, annotations, **more)


def quiet(alert, story, inputs, minutes=END + HOUR):
    return Case(alert, story, inputs, minutes=minutes, step=5)


NIGHTS = template(by_night(0.9, 0.4), by_night(20, 4))
SECOND_NIGHT = DAY + 18 * HOUR

CASES = [
    fires(TEMPLATE, "one of two drops", template(DROPS) + template(0.9, name="search"), step=1),
    fires(
        TEMPLATE,
        "the drop doesn't become the baseline in 16 hours",
        template(changes(0.9, 20 * HOUR, 0.5)),
        now="50%",
        minutes=36 * HOUR,
        not_before=20 * HOUR,
    ),
    fires(
        TEMPLATE,
        "the reason is the one that grew, not the commonest",
        template(
            changes(0.5, DROP_AT, 0.3),
            misses={"first_seen": 0.5, "evicted": changes(0, DROP_AT, 0.2)},
        ),
        now="30%",
        usual="50%",
        reason="evicted",
    ),
    fires(
        TEMPLATE,
        "reasons that take turns don't restart the hold",
        template(
            DROPS,
            misses={
                "evicted": lambda m: 0.8 * (m >= DROP_AT and m % 2 == 0),
                "expired": lambda m: 0.8 * (m >= DROP_AT and m % 2 == 1),
            },
        ),
        reason="expired",
        step=1,
    ),
    fires(
        TEMPLATE,
        "a client's name for it stays one word in a shell",
        template(DROPS, name="a'; b"),
        name="a'; b",
        word="'a'\\''; b'",
    ),
    fires(
        TEMPLATE,
        "a drop by night is held against last night",
        template(lambda m: 0.1 if m >= SECOND_NIGHT else by_night(0.9, 0.4)(m), by_night(20, 4)),
        usual="40%",
        minutes=SECOND_NIGHT + 30,
        not_before=SECOND_NIGHT,
    ),
    fires(TEMPLATE, "on stock vLLM, from fingerprints", stock_vllm(0.9) + fingerprints(DROPS)),
    fires(
        TEMPLATE,
        "cached counts outweigh fingerprints",
        template(DROPS, misses={"evicted": changes(0, DROP_AT, 0.8)}) + fingerprints(0.95),
        reason="evicted",
    ),
    quiet(TEMPLATE, "stock vLLM, with a steady prefix", stock_vllm(DROPS) + fingerprints(0.9)),
    quiet(TEMPLATE, "a small dip", template(changes(0.9, DROP_AT, 0.7))),
    quiet(TEMPLATE, "five cold minutes", template(changes(0.9, DROP_AT, 0, DROP_AT + 5))),
    quiet(TEMPLATE, "low traffic", template(DROPS, requests=1)),
    quiet(TEMPLATE, "traffic that has ended", template(DROPS, changes(20, DROP_AT, 0))),
    quiet(TEMPLATE, "one that hardly ever caches", template(changes(0.15, DROP_AT, 0))),
    quiet(TEMPLATE, "the mixture named other", template(DROPS, name="other")),
    quiet(
        TEMPLATE,
        "a new template beside an old one",
        template(0.9) + template(0.1, changes(0, DROP_AT, 20), name="new"),
    ),
    quiet(
        TEMPLATE,
        "a new template that cached well in a trial of few calls",
        template(DROPS, changes(0.5, DROP_AT, 20)),
    ),
    quiet(TEMPLATE, "a new template in its first hour", template(changes(0.9, 20, 0.1)), HOUR),
    quiet(TEMPLATE, "the daily cycle, from its first night", NIGHTS, 2 * DAY),
    quiet(
        TEMPLATE,
        "a nightly job that was small yesterday, and starts 20 minutes early",
        template(
            lambda m: by_night(0.9, 0.4, 14 * HOUR - 20 * (m > DAY))(m),
            changes(20, 14 * HOUR, 4, DAY),
        ),
        2 * DAY,
    ),
    quiet(
        TEMPLATE,
        "Saturdays are like that",
        template(changes(0.4, DAY, 0.9, 7 * DAY), changes(20, 4 * HOUR, 0, 7 * DAY - 4 * HOUR)),
        7 * DAY + 2 * HOUR,
    ),
    fires(POOL, "from cached counts", template(DROPS)),
    fires(POOL, "on stock vLLM, from two gateways", stock_vllm(DROPS), reason="not reported"),
    fires(POOL, "on stock vLLM, with a reason", stock_vllm(DROPS) + fingerprints(DROPS)),
    quiet(POOL, "stock vLLM, steady", stock_vllm(0.9)),
    quiet(POOL, "stock vLLM at low traffic", stock_vllm(DROPS, requests=1)),
    quiet(
        POOL, "stock vLLM's daily cycle", stock_vllm(by_night(0.9, 0.4), by_night(20, 4)), 2 * DAY
    ),
    quiet(
        POOL,
        "one small template drops",
        template(DROPS, requests=5) + template(0.9, requests=50, name="search"),
    ),
]
