import asyncio

from tailgate.sim import VirtualClock, http


def test_callbacks_run_by_time_then_by_order_of_scheduling():
    clock, seen = VirtualClock(), []
    for when, name in ((2, "c"), (1, "a"), (1, "b")):
        clock.call_at(when, lambda name: seen.append((clock.now, name)), name)
    clock.call_at(1.5, seen.append, "cancelled").cancel()
    clock.run()
    assert seen == [(1, "a"), (1, "b"), (2, "c")]


def test_running_until_a_time_leaves_later_callbacks_and_never_goes_back():
    clock, seen = VirtualClock(), []
    clock.call_at(9, seen.append, "late")
    clock.run(until=5)
    clock.call_at(1, lambda: seen.append(clock.now))
    clock.run(until=6)
    assert (seen, clock.now, clock.next_due()) == ([5], 6, 9)


class FakeTime:
    now = 100.0

    def monotonic(self):
        return self.now

    time = monotonic


def ticking_clock(monkeypatch):
    fake, ticks = FakeTime(), []
    monkeypatch.setattr(http, "time", fake)
    clock = http.PacedClock()

    def tick():
        ticks.append(clock.now)
        clock.call_later(0.125, tick)

    clock.call_later(0.125, tick)
    return clock, fake, ticks


async def test_late_wake_ups_do_not_add_up(monkeypatch):
    clock, fake, ticks = ticking_clock(monkeypatch)
    for _ in range(10):
        fake.now += 0.2
        with clock.present():
            pass
    clock.close()
    assert ticks == [0.125 * n for n in range(1, 17)]


async def test_time_lost_to_a_stopped_process_is_not_made_up_in_a_burst(monkeypatch):
    clock, fake, ticks = ticking_clock(monkeypatch)
    fake.now += 30
    with clock.present():
        assert ticks == [30]
    clock.close()


async def test_the_event_loop_wakes_the_paced_clock():
    clock, rung = http.PacedClock(), asyncio.Event()
    clock.call_at(0.01, rung.set)
    await rung.wait()
    assert clock.now >= 0.01
