"""Is the prompt cache working, for whom not, and what does that cost?"""

from grafana_foundation_sdk.builders.dashboard import CustomVariable
from grafana_foundation_sdk.models.dashboard import VariableOption

from monitoring.cache_alerts import DROP, HIT_RATE, USUAL
from monitoring.dashboards.board import board, label_variable
from monitoring.dashboards.panels import SHARE, Panel, lines, number, ranking
from monitoring.dashboards.queries import (
    RANGE,
    STEP,
    TTFT,
    engine_ratio,
    increase,
    percentile,
    rate,
    ratio,
    select,
)
from monitoring.promql import total

TEMPLATE = "pool, template"
NAME = "{{template}} ({{pool}})"
BEFORE = "$baseline"
_MISSES = "tailgate_template_cache_misses_total"
_ENGINE = ("prefix_cache_hits", "prefix_cache_queries")
_BYTES_PER_TOKEN = 4
_NO_COUNTS = "Needs vLLM's --enable-prompt-tokens-details"
_NO_PRICES = "Needs prices, and cached counts"


def _tokens(kind: str, by: str, over: str = STEP, ago: str = "") -> str:
    return total(by, rate(f"tailgate_template_{kind}_tokens_total", over=over, ago=ago))


def _hit_rate(by: str, over: str = STEP, ago: str = "") -> str:
    return ratio(_tokens("cached", by, over, ago), _tokens("input", by, over, ago))


def _bytes(kind: str, over: str = STEP, ago: str = "") -> str:
    return total(TEMPLATE, rate(f"tailgate_template_{kind}_bytes_total", over=over, ago=ago))


def _of_templates(ago: str = "") -> str:
    """Without cached counts, it is the hit rate that the fingerprints expect."""
    expected = ratio(_bytes("warm", ago=ago), _bytes("prompt", ago=ago))
    return f"{_hit_rate(TEMPLATE, ago=ago)} or {expected}"


def _of_pools(over: str = STEP, ago: str = "") -> str:
    engines = engine_ratio(*_ENGINE, by="pool", over=over, ago=ago)
    return f"{_hit_rate('pool', over, ago)} or {engines}"


def _summary() -> list[Panel]:
    saved, premium = (
        total("", increase(f"tailgate_cache_{name}_total")) for name in ("saving", "write_premium")
    )
    by_result = {
        result: percentile(0.5, TTFT, f'cache="{result}"', over=RANGE) for result in ("hit", "miss")
    }
    return [
        number(
            "Hit rate",
            "Cached over input tokens, in the range. Where requests carry no cached count, it "
            "comes from the engines' counters, for all models and templates.",
            SHARE,
            {"{{pool}}": _of_pools(RANGE)},
        ),
        number(
            "Hit rate before",
            "The same range, earlier by the baseline chosen above.",
            SHARE,
            {"{{pool}}": _of_pools(RANGE, BEFORE)},
        ),
        number(
            "TTFT, median",
            "A hit had at least half of its prompt cached. Template doesn't apply.",
            "s",
            by_result,
            if_empty=_NO_COUNTS,
        ),
        number(
            "Money",
            "In the range, in the currency of `prices`. The saving is net of what cache writes "
            "cost extra. Template and replica don't apply.",
            "short",
            {"spent": total("", increase("tailgate_cost_total")), "saved": f"{saved} - {premium}"},
            if_empty=_NO_PRICES,
        ),
    ]


def _pools() -> list[Panel]:
    return [
        lines(
            "Hit rate by pool",
            "A step down is a change of prompt, routing or replicas. A dip that the dashed line "
            "shares is the daily cycle.",
            SHARE,
            {"{{pool}}": _of_pools(), "before: {{pool}}": _of_pools(ago=BEFORE)},
        ),
        lines(
            "Hit rate by replica",
            "From the engines' counters, so it works on stock vLLM. One low replica has restarted "
            "or evicts. Model and template don't apply.",
            SHARE,
            {
                "{{replica}}": engine_ratio(*_ENGINE, by="pool, replica"),
                "fleet: {{pool}}": engine_ratio(*_ENGINE, by="pool", fleet=True),
            },
            if_empty="Needs vLLM's or SGLang's metrics",
        ),
    ]


def _templates() -> list[list[Panel]]:
    counted = f"({_tokens('input', TEMPLATE, RANGE)} > 0) - {_tokens('cached', TEMPLATE, RANGE)}"
    cold_bytes = f"{_bytes('prompt', RANGE)} - {_bytes('warm', RANGE)}"
    uncached = f"{counted} or ({cold_bytes}) / {_BYTES_PER_TOKEN}"
    now, usual = (select(name, 'template!=""') for name in (HIT_RATE, USUAL))
    return [
        [
            lines(
                "Hit rate by template",
                "Each beside its own past. On stock vLLM it is the share of the prompts that their "
                "replica was sent before. Replica doesn't apply to templates.",
                SHARE,
                {NAME: _of_templates(), f"before: {NAME}": _of_templates(BEFORE)},
            ),
            lines(
                "Share of the usual hit rate",
                f"What the alert sees: it fires under {DROP:.0%}. A template appears after an hour "
                "of traffic. Model doesn't apply.",
                SHARE,
                {NAME: ratio(now, usual)},
                if_empty="Needs the alert rules",
            ),
        ],
        [
            ranking(
                "Most uncached tokens",
                "Where a better hit rate would save most prefill, over the range. On stock vLLM "
                f"it is estimated from the fingerprints, at {_BYTES_PER_TOKEN} bytes a token.",
                "suffix:/s",
                NAME,
                uncached,
            ),
            lines(
                "Requests by template",
                "A template that appears as the pool's hit rate falls is the suspect.",
                "reqps",
                {NAME: total(TEMPLATE, rate("tailgate_template_requests_total"))},
                stacked=True,
            ),
        ],
    ]


def _reasons() -> list[Panel]:
    return [
        lines(
            "Misses by reason",
            "`prefix_changed`: the app's prompt. `evicted`: KV memory. `other_replica`: routing. "
            "`expired`: idle past the TTL. `first_seen`: new content, which is normal.",
            "reqps",
            {"{{reason}}": total("reason", rate(_MISSES)) + " > 0"},
            stacked=True,
            if_empty="No misses",
        ),
        ranking(
            "Most misses",
            "In the range. `tailgate report --template NAME` names the part that changed.",
            "short",
            "{{template}}: {{reason}}",
            f"round({total('template, reason', increase(_MISSES))}) > 0",
            if_empty="No misses",
        ),
    ]


def _costs() -> list[Panel]:
    return [
        lines(
            "TTFT of hits and misses",
            "The gap is what a miss costs a user. Stock vLLM's requests are all `unknown`. "
            "Template doesn't apply.",
            "s",
            {f"{{{{cache}}}} P{q * 100:.0f}": percentile(q, TTFT, by="cache") for q in (0.5, 0.95)},
            exemplars=True,
        ),
        lines(
            "Cost by template",
            "Per hour, in the currency of `prices`.",
            "suffix:/h",
            {NAME: total(TEMPLATE, rate("tailgate_template_cost_total")) + " * 3600"},
            stacked=True,
            if_empty=_NO_PRICES,
        ),
        lines(
            "Tokens read and written",
            "At a provider that charges for writes, far more written than read means that the "
            "cache costs money.",
            "suffix:/s",
            {"read": _tokens("cached", ""), "written": _tokens("cache_write", "")},
            if_empty=_NO_COUNTS,
        ),
    ]


def build() -> str:
    baseline = CustomVariable("baseline").label("Baseline").values("1h,1d,7d")
    templates = 'tailgate_template_requests_total{pool=~"$pool", model=~"$model"}'
    return board(
        "cache",
        "is the cache working?",
        "The prompt cache's hit rate against its own past, the reasons for misses, and their cost.",
        {
            "Is it working?": [_summary()],
            "Did it drop, and on which replicas?": [_pools()],
            "For which template?": _templates(),
            "Why do requests miss?": [_reasons()],
            "What does a miss cost?": [_costs()],
        },
        (
            label_variable("template", templates),
            baseline.current(VariableOption(selected=True, text="1d", value="1d")),
        ),
    )
