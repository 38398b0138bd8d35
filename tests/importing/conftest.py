import json
from pathlib import Path

import pytest

from tests.support.commands import tailgate


class Desk:
    """A folder to import from and into."""

    def write(self, content, name="log.csv"):
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
        return name

    def take(self, content, *flags, name="log.csv"):
        return tailgate("import", self.write(content, name), *flags)

    def stored(self, store="tailgate.db"):
        assert tailgate("export", "stored.jsonl", "--records", store).code == 0
        return [json.loads(line) for line in Path("stored.jsonl").read_bytes().splitlines()]

    def values(self, content, fields, *flags):
        ran = self.take(content, *flags)
        assert ran.code == 0, ran.text
        return [tuple(row[field] for field in fields.split()) for row in self.stored()]

    def refusal(self, content, *flags):
        ran = self.take(content, *flags)
        assert ran.code == 2, ran.text
        assert not list(Path().glob("tailgate.db*"))
        return ran.text


@pytest.fixture
def desk(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Desk()
