"""Opens a trace, whatever saved it, and tells its format from its content."""

import io
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice
from operator import attrgetter
from pathlib import Path
from typing import IO

from tailgate.load.traces.azure import read_azure
from tailgate.load.traces.mooncake import read_mooncake
from tailgate.load.traces.request import LineError, TraceError, TraceRequest
from tailgate.spelling import text_encoding

LARGEST_FILE = 256 * 2**20
LONGEST_LINE = 2**20
_BLOCK = 2**20
_PASTED_FENCE = re.compile(r"```\w*\s*")
_NOT_TEXT = {
    b"\x1f\x8b": "is compressed. Unpack it first.",
    b"PK\x03\x04": "is a workbook or a ZIP archive. Save it as CSV, or unpack it.",
    b"PAR1": "is a Parquet file. Convert it to CSV or JSON Lines.",
    b"version https://git-lfs": "is a Git LFS pointer. Fetch the trace with `git lfs pull`.",
}


def read_trace(path: str | Path) -> list[TraceRequest]:
    """Every request in order of arrival, the first at 0 s, or TraceError."""
    return from_zero(sorted(requests_in(path), key=attrgetter("at_s")))


def from_zero(requests: Sequence[TraceRequest]) -> list[TraceRequest]:
    start = requests[0].at_s
    return [replace(request, at_s=round(request.at_s - start, 6)) for request in requests]


def requests_in(path: str | Path) -> Iterator[TraceRequest]:
    """In the file's order and holding none, with times from some start. Raises TraceError."""
    try:
        with _opened(Path(path)) as text:
            lines = partial(_lines, text)
            is_json = any(line.lstrip().startswith(("{", "[{")) for line in islice(lines(), 50))
            requests = read_mooncake(lines()) if is_json else read_azure(lines)
            if (first := next(requests, None)) is None:
                raise TraceError("holds no requests.")
            yield first
            yield from requests
    except OSError as error:
        raise TraceError(f"{path}: cannot be read ({error.strerror}).") from None
    except TraceError as error:
        raise TraceError(f"{path}: {error}") from None


@contextmanager
def _opened(path: Path) -> Iterator[IO[str]]:
    with ExitStack() as files:
        file: IO[bytes] = files.enter_context(path.open("rb"))
        if not path.is_file():  # a pipe can't be read twice
            pipe, file = file, files.enter_context(tempfile.TemporaryFile())
            while file.tell() <= LARGEST_FILE and (block := pipe.read(_BLOCK)):
                file.write(block)
        size = file.seek(0, io.SEEK_END)
        file.seek(0)
        start = file.read(max(map(len, _NOT_TEXT)))
        for mark, cause in _NOT_TEXT.items():
            if start.startswith(mark):
                raise TraceError(cause)
        if size > LARGEST_FILE:
            raise TraceError(
                f"is larger than {LARGEST_FILE >> 20} MiB. Take its beginning: "
                "head -n 500000 FILE > PART"
            )
        # A byte of some legacy code page is harmless in a title, and an error in any value we read.
        yield files.enter_context(io.TextIOWrapper(file, text_encoding(start), errors="replace"))


def _lines(text: IO[str]) -> Iterator[str]:
    text.seek(0)
    for number, line in enumerate(iter(partial(text.readline, LONGEST_LINE + 1), ""), 1):
        if len(line) > LONGEST_LINE:
            raise LineError(
                number, f"this is over {LONGEST_LINE >> 20} MiB. Write one request on each line."
            )
        # Files that were joined have a mark at each seam. DOS tools end a file with Ctrl-Z.
        line = line.lstrip("\ufeff").rstrip("\n\x1a")
        yield "" if _PASTED_FENCE.fullmatch(line) else line
