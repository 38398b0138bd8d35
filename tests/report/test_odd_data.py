"""Records as odd as an import can make them still give a report, in every form."""

import json
import random
from datetime import UTC, datetime, timedelta

import pytest
from msgspec.structs import replace

from tailgate.config import Settings
from tailgate.record import COLUMNS
from tailgate.report.build import load_report
from tailgate.report.contents import report_json
from tailgate.store.query import Selection
from tailgate.store.records import RecordStore
from tailgate.views.html import report_html
from tailgate.views.terminal import print_report
from tests.report.stores import story, write_store
from tests.report.tables import START

SETTINGS = Settings(prices={"*": {"input": 3, "cached": 1, "output": 9}}, slos={"interactive": {}})
OPTIONAL = [
    name for name in COLUMNS if name not in ("record_id", "started_at", "source", "outcome")
]
TIMES = ("ttft_ms", "upstream_ttft_ms", "decode_ms", "tpot_ms", "max_gap_ms", "total_ms")
TOKENS = ("input_tokens", "cached_tokens", "cache_write_tokens", "output_tokens")
ODDITIES = {
    "one instant": lambda n, rng: {"started_at": START},
    "all alike": lambda n, rng: dict.fromkeys(TIMES + TOKENS, 100),
    "all zero": lambda n, rng: dict.fromkeys(TIMES + TOKENS, 0),
    "all failed": lambda n, rng: {"outcome": "upstream_error"},
    "holes": lambda n, rng: dict.fromkeys(rng.sample(OPTIONAL, len(OPTIONAL) // 2)),
    "extremes": lambda n, rng: {rng.choice(TIMES + TOKENS): rng.choice((0, 1, 10**12))},
    "decades": lambda n, rng: {"started_at": datetime(1971, 1, 1, tzinfo=UTC) + timedelta(n * 99)},
    "many names": lambda n, rng: {
        "model": f"m{n % 30}" if n % 3 else None,
        "replica": f"r{n % 40}",
        "template": f"t{n}",
    },
    "warm-ups": lambda n, rng: {"source": "warmup"},
}


@pytest.mark.parametrize("oddity", ODDITIES)
def test_every_form_is_made(tmp_path, capsys, oddity):
    rng = random.Random(0)
    records = [replace(r, **ODDITIES[oddity](n, rng)) for n, r in enumerate(story()[330:530])]
    store = RecordStore(str(write_store(tmp_path, records)))
    for aggregate_only in (False, True):
        report = load_report(store, Selection(), UTC, aggregate_only, SETTINGS)
        assert json.loads(json.dumps(report_json(report), allow_nan=False))["requests"] == 200
        print_report(report)
        for text in (capsys.readouterr().out, report_html(report)):
            assert "200" in text
            assert not {"nan", "inf", "nan%"} & set(text.split())
