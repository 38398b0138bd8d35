"""A request's time before its final attempt, in stages that add up."""

import msgspec

from tailgate.gateway.attempt import Attempt
from tailgate.gateway.dispatch import Dispatch
from tailgate.gateway.inbound import Inbound


def ms(seconds: float) -> float:
    return round(seconds * 1e6) / 1000  # rounding to places is several times slower


def early_stages(
    inbound: Inbound, dispatch: Dispatch | None, final: Attempt | None
) -> dict[str, float]:
    """Milliseconds for each stage that was reached."""
    if inbound.uploaded_at is None:
        return {"gateway": ms(inbound.waited_s)}
    stages = {"upload": ms(inbound.uploaded_at - inbound.at), "gateway": ms(inbound.waited_s)}
    if dispatch is None:
        return stages
    stages["wait"] = ms(dispatch.admission.wait_s)
    if final is None:
        return stages
    retry_s = retry_before_s = 0.0
    for attempt in dispatch.attempts:
        if attempt is final:
            retry_before_s = retry_s
        else:
            retry_s += attempt.length_s
    ours_s = final.started_at - inbound.uploaded_at - dispatch.admission.wait_s - retry_before_s
    stages["gateway"] = ms(max(0.0, ours_s))
    stages["retry"] = ms(retry_s)
    if final.sent_at is not None:
        stages["connect"] = ms(final.sent_at - final.started_at)
    return stages


def server_timing(stages: dict[str, float]) -> bytes:
    """`upload;dur=0.1, wait;dur=0.0`, by way of JSON: Python prints a fraction ten times slower."""
    listed = msgspec.json.encode(stages)[2:-1]
    return listed.replace(b'":', b";dur=").replace(b',"', b", ")
