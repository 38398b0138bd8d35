"""Records in which `watch` finds one incident."""

from datetime import UTC, datetime, timedelta

from tests.diagnosis import formula


def healthy_then_a_slow_replica():
    """Three minutes that end now, in two parts. In the last 40 s, `slow` is three times slower."""
    records = formula.fleet(540, replicas=3, every_s=1 / 3)
    now = datetime.now(UTC)
    shift, onset = now - records[-1].started_at, now - timedelta(seconds=40)
    healthy, faulty = [], []
    for record in records:
        record.started_at += shift
        record.replica = record.replica.replace("r1", "slow")
        if record.replica == "slow" and record.started_at >= onset:
            formula.slow_down(record, 3)
        (faulty if record.started_at >= onset else healthy).append(record)
    return healthy, faulty
