"""What commands create is their owner's alone, whatever the shell's umask."""

import stat
import subprocess

from tests.support.process import COMMAND


def test_a_store_an_export_and_a_page(tmp_path):
    (tmp_path / "log.csv").write_text("user,output_tokens,total_ms\nann,7,100\n")
    for command in ("import log.csv", "export all.parquet", "report --html report.html"):
        arguments = [*COMMAND, *command.split()]
        subprocess.run(arguments, cwd=tmp_path, umask=0, check=True, capture_output=True)
    made = {path.name: path for path in tmp_path.iterdir() if path.name != "log.csv"}
    assert made.keys() >= {"tailgate.db", "tailgate.db.key", "all.parquet", "report.html"}
    assert {stat.S_IMODE(path.stat().st_mode) for path in made.values()} == {0o600}
