import os
from datetime import UTC, datetime

from tailgate.record import Record


def record(**fields):
    served = {"pool": "p", "replica": "r", "model": "m", "dialect": "chat", "total_ms": 100.0}
    identity = {"record_id": os.urandom(16).hex(), "started_at": datetime.now(UTC)}
    return Record(**(served | identity | fields))
