"""What benchmarks share in their output: targets, figures and Markdown tables."""

import sys


def progress(text):
    print(text, file=sys.stderr)


def target(goal, value, met):
    return {"goal": goal, "value": value, "met": bool(met)}


def verdict(judged):
    return f"{judged['goal']}: {figure(judged['value'])}, {'met' if judged['met'] else 'MISSED'}"


def figure(value):
    if not isinstance(value, float):
        return f"{value:,}" if isinstance(value, int) else str(value)
    return f"{value:,.{2 if abs(value) < 10 else 1 if abs(value) < 100 else 0}f}"


def percentile(values, percent):
    """The nearest rank, so always a value that was seen."""
    ordered = sorted(values)
    return ordered[-(-len(ordered) * percent // 100) - 1]


def print_table(head, rows):
    for row in (head, ["---"] * len(head), *rows):
        print("|", " | ".join(map(figure, row)), "|", flush=True)
