"""Opens a log, whatever saved it, and tells its format from its content."""

import gzip
import io
import re
import zlib
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import IO, cast

import polars as pl

from tailgate.importing.delimited import read_delimited
from tailgate.importing.json_rows import is_json, read_json
from tailgate.importing.origin import Origin
from tailgate.importing.problems import LogError, Remarks
from tailgate.importing.table import LINE, ROWS_AT_ONCE, Table, Wanted
from tailgate.spelling import text_encoding

_LONGEST_LINE = 512 * 2**20
_BLOCK = 2**20
_NOT_LOGS = {
    (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"): "is a workbook or a ZIP archive; save it as CSV",
    (b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"BZh9"): "is compressed, and not with gzip; unpack it",
    (b"SQLite format 3",): "is a database. If it is a store, `tailgate export` from it first",
}


def read_table(
    path: Path, wanted: Wanted, encoding: str | None, remarks: Remarks, origin: Origin
) -> Table:
    try:
        with path.open("rb") as file:
            start = file.peek(16)
            if start.startswith(b"PAR1"):
                while block := file.read(_BLOCK):
                    origin.see(block)
                return _read_parquet(path, wanted, remarks)
            stream = gzip.GzipFile(fileobj=file) if start.startswith(b"\x1f\x8b") else file
            start = stream.peek(16)
            for marks, cause in _NOT_LOGS.items():
                if start.startswith(marks):
                    raise LogError(cause)
            watched = origin.watching(cast(IO[bytes], stream))
            lines = _lines(watched, encoding or text_encoding(start))
            head = list(islice(lines, 50))
            if not any(map(str.strip, head)):
                raise LogError("is empty")
            read = read_json if is_json(head) else read_delimited
            return read(head, chain(head, lines), wanted, remarks)
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise LogError("is a gzip file that is damaged or cut short") from None
    except UnicodeError:
        raise LogError(f"is not in the encoding {encoding}") from None
    except OSError as error:
        raise LogError(f"cannot be read: {error.strerror}") from None


def _lines(stream: IO[bytes], encoding: str) -> Iterator[str]:
    try:
        # A byte that isn't text is harmless in a prompt, and is reported in a value that is used.
        text = io.TextIOWrapper(stream, encoding, errors="replace", newline="")
    except LookupError:
        raise LogError(f"--encoding {encoding} is unknown; write cp1252 or shift_jis") from None
    with text:
        while line := text.readline(_LONGEST_LINE):
            if len(line) == _LONGEST_LINE:
                raise LogError("has a line of more than 512 MiB; save it as JSON Lines")
            yield line.lstrip("\ufeff\x1a")  # files that were joined have a mark at each seam


def _read_parquet(path: Path, wanted: Wanted, remarks: Remarks) -> Table:
    remarks.place = "row"
    try:
        source = pl.scan_parquet(path, glob=False, hive_partitioning=False)
        leaves = dict(_leaves(source.collect_schema()))
        table = Table(dict.fromkeys(leaves))
        used = [column.alias(name) for name, column in leaves.items() if wanted(name)]
        rows, step = source.select(pl.len()).collect().item(), 5 * ROWS_AT_ONCE
        for start in range(0, rows if used else 0, step):
            frame = source.slice(start, step).select(used).collect()
            for chunk in frame.with_row_index(LINE, start + 1).iter_slices(ROWS_AT_ONCE):
                table.chunks.append(chunk)
    except pl.exceptions.PolarsError as error:
        cause = re.sub(r"\s+", " ", str(error))[:200]
        raise LogError(f"is a Parquet file that cannot be read: {cause}") from None
    return table


def _leaves(
    schema: dict[str, pl.DataType], parent: pl.Expr | None = None, path: str = ""
) -> Iterator[tuple[str, pl.Expr]]:
    for key, kind in schema.items():
        column = pl.selectors.by_name(key).as_expr() if parent is None else parent.struct[key]
        if isinstance(kind, pl.Struct):
            inner = {field.name: cast(pl.DataType, field.dtype) for field in kind.fields}
            yield from _leaves(inner, column, f"{path}{key}.")
        elif kind.is_nested():
            as_json = pl.struct(column.alias("v")).struct.json_encode().str.slice(5).str.head(-1)
            yield path + key, as_json
        elif kind == pl.Duration:
            yield path + key, column.dt.total_microseconds().cast(pl.String) + "us"
        else:
            yield path + key, column
