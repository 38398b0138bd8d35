"""The cost and SLO sections in words."""

from tailgate.diagnosis.sections.cost import Cost
from tailgate.diagnosis.sections.slos import Attainment
from tailgate.views.report.words import LABELS, money, sentence
from tailgate.views.text import duration, percent


def cost(section: Cost) -> str:
    if not section.models:
        return "No request has both a price and the token counts that it needs."
    text = f"These requests cost {money(section.total)}"
    if (saved := section.saved_by_cache) and saved > 0:
        text += f"; caching saved {money(saved)}, or {percent(saved / (saved + section.total))}"
    elif saved:
        text += f"; caching added {money(-saved)}, as writes cost more than reads saved"
    if section.unpriced_requests:
        text += f". Left out: {section.unpriced_requests:,} without a price or token counts"
    return f"{text}."


def attained(section: Attainment) -> str:
    """With enough digits to tell it from the target."""
    return f"{int(section.attainment * 10_000 + 1e-9) / 100:g}%"


def limits(section: Attainment) -> str:
    kept = [f"{LABELS[name]} {duration(ms)}" for name, ms in section.limits_ms.items()]
    return ", ".join(kept) or "no failure"


def slo(section: Attainment) -> str:
    state = "kept" if section.attainment >= section.target else "missed"
    text = (
        f"{section.request_class} {state} its SLO: {attained(section)} against a target of "
        f"{section.target * 100:g}%, with {section.budget_used:,.0%} of the error budget used"
    )
    if section.missed_by:
        top = max(section.missed_by, key=lambda name: section.missed_by[name])
        text += ". Most misses " + ("failed" if top == "failed" else f"are on {LABELS[top]}")
    return sentence(text)
