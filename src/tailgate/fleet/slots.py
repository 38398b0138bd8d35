"""Why an engine holds requests back: for slots that it doesn't state, or for something else."""

from tailgate.fleet.signals import Signals

_SCRAPES_IN_A_ROW = 3
_KV_HAS_ROOM_BELOW = 0.7
_BRISK_STEPS_PER_S = 4  # slower steps mean long prompts, and then requests wait for those instead
_TRUST_S = 30.0
_RETEST_S = 4.0
_REPORT_AGAIN_AFTER_S = 300.0


class SlotDetector:
    """Requests wait while memory is free and the same number run, and never have more run.

    A cap at that number would hide the proof that it is wrong, so now and then it is one higher.
    """

    def __init__(self) -> None:
        self.slots: int | None = None
        self._found_at = 0.0
        self._most_running = 0
        self._streak = 0

    def observe(self, before: Signals | None, after: Signals, elapsed_s: float, now: float) -> None:
        running = after.running or 0
        if running > self._most_running:
            self._most_running, self._streak, self.slots = running, 0, None
        held_back = running == self._most_running > 0 and bool(after.waiting)
        roomy = after.kv_usage is None or after.kv_usage < _KV_HAS_ROOM_BELOW
        steady = held_back and roomy and _steps_briskly(before, after, elapsed_s)
        self._streak = self._streak + 1 if steady else 0
        if self._streak >= _SCRAPES_IN_A_ROW and self.slots is None:
            self.slots, self._found_at = running, now

    def cap(self, now: float) -> int | None:
        if self.slots is None:
            return None
        return self.slots + ((now - self._found_at) % (_TRUST_S + _RETEST_S) > _TRUST_S)


class DeferralWatch:
    """Requests that vLLM keeps passing over, which neither a cap nor more slots would help."""

    def __init__(self) -> None:
        self.advice: str | None = None  # while it lasts
        self._streak = 0
        self._reported: tuple[str | None, float] = (None, 0.0)

    def observe(self, signals: Signals, now: float) -> str | None:
        """Returns the advice when it is news."""
        self._streak = self._streak + 1 if signals.deferred else 0
        self.advice = _advice(signals) if self._streak >= _SCRAPES_IN_A_ROW else None
        reported, at = self._reported
        if self.advice is None or (self.advice == reported and now - at < _REPORT_AGAIN_AFTER_S):
            return None
        self._reported = self.advice, now
        return self.advice


def _advice(signals: Signals) -> str:
    if signals.max_loras:
        return f"requests wait for a LoRA adapter; raise --max-loras from {signals.max_loras}"
    return (
        "requests wait for a LoRA adapter (--max-loras), a KV transfer (--kv-transfer-config) "
        "or a grammar (--structured-outputs-config)"
    )


def _steps_briskly(before: Signals | None, after: Signals, elapsed_s: float) -> bool:
    if before is None or before.generated_tokens is None or after.generated_tokens is None:
        return False
    steps = (after.generated_tokens - before.generated_tokens) / (after.running or 1)
    return steps >= _BRISK_STEPS_PER_S * elapsed_s and after.preemptions == before.preemptions
