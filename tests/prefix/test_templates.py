import tracemalloc
from random import Random

import pytest

from tailgate.prefix import PrefixTracker
from tests.prefix.support import KEY, chat, completion, prose, tool

TOOLS = [tool(f"tool{n}") for n in range(8)]
TEXTS = {
    "one line": "You are the helpful assistant of a large bank, and you answer briefly.",
    "short": prose(400, 1),
    "medium": prose(2500, 2),
    "long": prose(60_000, 3),
    "unpunctuated": prose(5000, 4).replace(",", "").replace(".", ""),
    "chinese": "".join(map(chr, Random(5).choices(range(0x4E00, 0x5E00), k=600))),
}


def templates(prompts):
    tracker = PrefixTracker(KEY)
    return {tracker.read("m", parts).template for parts in prompts}


def drifts(count):
    rng = Random(0)
    for n in range(count):
        yield (
            f"2026-03-{n % 28 + 1:02} 10:{n:02}:07.{n * 37}"
            if n % 2
            else prose(rng.randint(3, 14), n)
        )


@pytest.mark.parametrize("text", TEXTS.values(), ids=TEXTS)
@pytest.mark.parametrize("where", [0, 0.3, 1])
def test_a_drifting_value_leaves_one_template(text, where):
    at = int(len(text) * where)
    assert len(templates(chat(f"{text[:at]} {d} {text[at:]}", "hi") for d in drifts(30))) == 1


def test_reordered_or_slightly_changed_tools_leave_one_template():
    shuffled = [chat("Help.", "hi", tools=Random(n).sample(TOOLS, 8)) for n in range(20)]
    dated = [chat("Help.", "hi", tools=[*TOOLS, {"description": d}]) for d in drifts(20)]
    assert len(templates(shuffled + dated)) == 1


@pytest.mark.parametrize("size", [40, 400, 2500, 20_000])
def test_different_system_prompts_differ_even_with_the_same_tools(size):
    assert len(templates(chat(prose(size, n), "hi", tools=TOOLS) for n in range(50))) == 50


def test_a_shared_preamble_does_not_merge_templates():
    assert len(templates(chat(TEXTS["medium"] + prose(2000, n), "hi") for n in range(20))) == 20


def test_different_tools_differ():
    prompts = [chat("Help.", "hi", tools=[tool(f"{n}a"), tool(f"{n}b")]) for n in range(20)]
    assert len(templates(prompts)) == 20


def test_prompts_without_system_or_tools_share_one_template():
    prompts = [chat("", prose(500, n)) for n in range(20)] + [completion("Once")]
    assert templates(prompts) == {"none"}


def test_the_header_wins():
    assert PrefixTracker(KEY).read("m", chat("Help.", "hi"), "billing").template == "billing"


def test_processes_agree_whatever_timestamp_they_saw_first():
    def name(minute, key=KEY):
        system = f"Now: 10:{minute:02}. {TEXTS['short']}"
        return PrefixTracker(key).read("m", chat(system, "hi")).template

    assert len({name(minute) for minute in range(30)}) == 1
    assert name(0) != name(0, b"another key")


def test_endless_templates_take_bounded_memory():
    tracker = PrefixTracker(KEY)
    prompts = [[("system", [prose(60, n).encode()])] for n in range(5000)]
    tracemalloc.start()
    held = []
    for batch in (prompts[:3000], prompts[3000:]):
        for parts in batch:
            tracker.read("m", parts)
        held.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert held[1] < held[0] * 1.25
