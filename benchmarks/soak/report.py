"""What a run prints."""

from collections import Counter

from benchmarks.soak.checks import growth

_EXAMPLES = 5


def _listed(counts):
    return ", ".join(f"{name} {count:,}" for name, count in counts.items())


def soak_figures(observed):
    yield f"clients saw: {_listed(Counter(seen.saw for seen in observed.seen))}"
    yield f"records: {_listed(Counter(row.outcome for row in observed.spool))}"
    lag_ms = max((row.loop_lag_ms for row in observed.spool), default=0)
    yield f"the gateway's event loop was up to {lag_ms:,.0f} ms late"
    yield f"counted as dropped: {_listed(observed.dropped)}"
    for name, times in sorted(Counter(fault.name for fault in observed.faults).items()):
        hit = sum(fault.hit for fault in observed.faults if fault.name == name)
        yield f"{name}: {times} times, hit {hit:,} requests"
    for held in filter(None, (observed.before, observed.warm, observed.after)):
        yield (
            f"at rest after {held.requests:,} requests: {held.resident_bytes / 1e6:.1f} MB, "
            f"{held.blocks:,} blocks, {_listed(held.counts)}, series {held.series:,}"
        )
    resident, blocks = growth(observed.warm or observed.before, observed.after)
    when = "in the second half" if observed.warm else "while caches fill, so not judged"
    yield f"memory per request, {when}: {resident:+.0f} bytes, {blocks:+.3f} blocks"


def kill_figures(killed):
    lost_s = [seconds for kill in killed.kills for seconds in kill.lost_s]
    yield (
        f"{killed.store}: {len(killed.kills)} kills under traffic lost {len(lost_s):,} of "
        f"{sum(kill.answered for kill in killed.kills):,} records, "
        f"the oldest from {max(lost_s, default=0):.2f} s before"
    )


def failures(checks, observed, where=""):
    for check in checks:
        if breaches := list(check(observed)):
            name = check.__name__.replace("_", " ")
            examples = "".join(f"\n  {breach}" for breach in breaches[:_EXAMPLES])
            yield f"FAILED: {where}{name} ({len(breaches):,}){examples}"
