"""Where and when a set of requests lies, beside all the others."""

import json

import numpy as np

from tailgate.diagnosis.arrays import Flags, Rows
from tailgate.diagnosis.requests import Requests
from tailgate.diagnosis.timeline import best_run

_COVERS = 0.7
_TIMES_THE_REST = 3


def standing_out(codes: Rows, rows: Rows, most: int | None = None) -> list[int]:
    """The few groups that hold most of these rows, far beyond their part of all requests."""
    everyone = np.bincount(codes)
    theirs = np.bincount(codes[rows], minlength=len(everyone))
    rates = theirs / np.maximum(everyone, 1)
    candidates = [int(n) for n in np.argsort(-rates) if theirs[n] >= max(1, 0.02 * len(rows))]
    groups = int((everyone > 0).sum())
    best: tuple[float, list[int]] = (0.0, [])
    for count in range(1, min(len(candidates), most or max(1, groups // 2), groups - 1) + 1):
        chosen = candidates[:count]
        inside, among = theirs[chosen].sum(), everyone[chosen].sum()
        rest = (len(rows) - inside) / (len(codes) - among)
        by_chance = among / len(codes)
        # The bar rises with the number of groups that get a chance to pass it.
        surprise = (inside - by_chance * len(rows)) / np.sqrt(
            len(rows) * by_chance * (1 - by_chance)
        )
        clear = inside / among >= _TIMES_THE_REST * rest and rates[chosen[-1]] >= 2 * rest
        sure = surprise >= 2.2 + 0.4 * count * np.log(groups)
        if clear and sure and inside >= _COVERS * len(rows) and surprise > best[0]:
            best = (surprise, chosen)
    return best[1]


def named_group(requests: Requests, key: str, rows: Rows) -> str | None:
    codes, names = requests.groups(key)
    found = standing_out(codes, rows, most=1)
    return names[found[0]] if found and names[found[0]] != "none" else None


def shared_labels(requests: Requests, replicas: list[int]) -> dict[str, str]:
    """The labels that these replicas have and no other has."""
    names = requests.groups("replica")[1]
    latest = requests.frame.select("replica", "replica_labels").drop_nulls()
    labels = {
        name: json.loads(text) for name, text in latest.unique("replica", keep="last").iter_rows()
    }
    chosen = {names[number] for number in replicas}
    first = labels.get(names[replicas[0]], {})
    return {
        key: value
        for key, value in first.items()
        if key != "rank"  # it is no place: every server has the same ranks
        and {name for name, own in labels.items() if own.get(key) == value} == chosen
        and len(labels) > len(chosen)
    }


def stretch(is_hit: Flags) -> slice | None:
    """Of requests in order of time: the part that holds these, if it is clearly only a part."""
    count = int(is_hit.sum())
    if count < 3:
        return None
    run = best_run(is_hit.astype(float) - 0.5 * count / len(is_hit))
    inside, part = int(is_hit[run].sum()), (run.stop - run.start) / len(is_hit)
    if inside < 0.8 * count or part > 0.8:
        return None
    rest = (count - inside) / (len(is_hit) - (run.stop - run.start))
    clear = inside / (run.stop - run.start) >= 4 * rest
    surprise = (inside - part * count) / np.sqrt(count * part * (1 - part))
    return run if clear and surprise >= 3 else None
