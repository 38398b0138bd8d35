"""A file's rows, before their meaning is known: CSV, JSON or Parquet, however it was saved.

The form is told from the content. Libraries find the encoding and the delimiter. What is left to
do here is to tell rows from what people put around them: titles, comments and totals.
"""

import csv
import gzip
import hashlib
import io
import json
import math
import re
import tempfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import IO, Any, cast

import charset_normalizer
import polars as pl

from tailgate.importing.columns import MS_PER, UNIT_WORDS, LogError, unit_in

LINE = "\0line"  # the column of each row's place in the file
ROWS_AT_ONCE = 10_000
LONGEST_LINE = 512 * 2**20

_BLOCK = 2**16
_HEAD_LINES = 50  # among which the header is looked for
_LONGEST_HEADER = 100_000
_LONGEST_CELL = 64 * 2**20  # a prompt may fill one
_LONGEST_FOOTER = 10
_DEEPEST_KEY = 5
_MOST_NAMES = 2000
_HASH_DIGITS = 32

_GZIP, _PARQUET = b"\x1f\x8b", b"PAR1"
_UNREADABLE = {
    (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"): "is a workbook or a ZIP archive; save it as CSV",
    (b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"BZh9"): "is compressed, and not with gzip; unpack it",
    (b"SQLite format 3",): "is a database. If it is a store, `tailgate export` from it first",
    (b"version https://git-lfs",): "is a Git LFS pointer; fetch the file with `git lfs pull`",
}
# A few accented names can't tell one code page from another, so only the common one is a candidate.
_CODE_PAGE = "cp1252"
_WIDE_ENCODINGS = ["utf_16", "utf_32", "utf_16_le", "utf_16_be"]
_MOST_NULS = 0.1  # of the characters in UTF-8; in UTF-16 every digit and comma brings one
_MOST_MESS = 0.6  # prompts of random tokens look garbled in their true encoding too

_DELIMITERS = "\t;|,"  # a name may hold a comma, so the others come first
_ANY_DELIMITER = re.compile(f"[{_DELIMITERS}]")
_NO_NAME = re.compile(r"[\d.,:/ TZ+-]+")
_DECORATION = re.compile(r"[-=+:| ]*|```\w*")
_TOTALS = re.compile(
    r"(grand |sub)?total[se]?|sum(me|ma)?|gesamt\w*|average|avg|mean|median|min|max|count", re.I
)

# What `kubectl logs --prefix --timestamps` puts before a line.
_PREFIX = r"(?:\[pod/\S+\] )?(?:\d{4}-\S+Z )?"
_OBJECT = re.compile(rf'\s*{_PREFIX}(?=\{{\s*["}}])')
_ARRAY = re.compile(r"\[\s*[{\]]")
_MESSAGE = re.compile(rf"{_PREFIX}(?:[\d-]+ [\d:,]+ [A-Z]+ [\w.]+: |tailgate )|\s*(?:#|//|```)")
_BETWEEN_OBJECTS = re.compile(r"(?:[\s,\[\]]|```\w*|(?:#|//).*)*")

Row = tuple[int, dict[str, Any]]  # with its line
Wanted = Callable[[str], bool]  # by a column's name
_Cells = tuple[int, list[str]]


@dataclass
class Remarks:
    """What the user should be told of how a file was read."""

    place: str = "line"  # what rows are counted in
    bad_rows: int = 0
    first_bad: tuple[int, str] | None = None
    # Rows that are no requests. Each key is a noun, with {s} where its plural has one.
    left_out: Counter[str] = field(default_factory=Counter)
    notes: list[str] = field(default_factory=list)

    def bad(self, line: int, cause: str, rows: int = 1) -> None:
        self.bad_rows += rows
        self.first_bad = min(self.first_bad or (line, cause), (line, cause))

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)


class Origin:
    """Knows a file by its bytes, so that importing it again with other flags corrects its records.

    An import is named SIZE:HASH:FLAGS, the last a hash too. A file that begins with all the bytes
    of an earlier one is that log, grown.
    """

    def __init__(self, imports: Iterable[str] = ()) -> None:
        sized = ((name.partition(":")[0], name) for name in imports)
        self._unmet = sorted(((int(n), name) for n, name in sized if n.isdecimal()), reverse=True)
        self._hash = hashlib.sha256()
        self._size = 0
        self._earlier: list[str] = []

    def see(self, data: bytes) -> None:
        while self._unmet and self._unmet[-1][0] <= self._size + len(data):
            size, name = self._unmet.pop()
            then = self._hash.copy()
            then.update(data[: size - self._size])
            if name.startswith(f"{size}:{then.hexdigest()[:_HASH_DIGITS]}:"):
                self._earlier.append(name)
        self._hash.update(data)
        self._size += len(data)

    def name(self, flags: str) -> str:
        of_flags = hashlib.sha256(ascii(flags).encode()).hexdigest()[:8]
        return f"{self._size}:{self._hash.hexdigest()[:_HASH_DIGITS]}:{of_flags}"

    def read_otherwise(self, flags: str) -> list[str]:
        """The earlier imports of this file that had other flags."""
        same = self.name(flags).rpartition(":")[2]
        return [name for name in self._earlier if not name.endswith(f":{same}")]


class Chunks:
    """Frames, kept compressed so that a whole log can be checked before any of it is stored."""

    def __init__(self) -> None:
        self._packed: list[bytes] = []

    def append(self, frame: pl.DataFrame) -> None:
        if frame.height:
            frame.write_ipc(buffer := io.BytesIO(), compression="zstd")
            self._packed.append(buffer.getvalue())

    def __iter__(self) -> Iterator[pl.DataFrame]:
        return map(pl.read_ipc, self._packed)

    def __len__(self) -> int:
        return len(self._packed)

    def drain(self) -> Iterator[pl.DataFrame]:
        while self._packed:
            yield pl.read_ipc(self._packed.pop(0))


@dataclass
class Table:
    names: dict[str, None] = field(default_factory=dict)  # of all columns, in order
    chunks: Chunks = field(default_factory=Chunks)  # of the wanted columns only, and LINE


@dataclass
class Source:
    """An open file. Its rows can be read more than once."""

    file: IO[bytes]
    encoding: str | None  # None for Parquet
    wanted: Wanted
    remarks: Remarks
    longest_line: int
    header: list[str] = field(default_factory=list)  # of a CSV file, once its rows are asked for
    delimiter: str | None = None
    header_line: int | None = None

    def rows(self) -> Iterator[Row]:
        if self.encoding is None:
            source = self._parquet()  # most files are only peeked at, and then read by columns
            frames = chain([source.head(2).collect()], _slices(source.slice(2)))
            return enumerate(chain.from_iterable(f.iter_rows(named=True) for f in frames), 1)
        head = [line[:_LONGEST_HEADER] + line[_LONGEST_HEADER:][-4:] for line in self._head()]
        if not any(map(str.strip, head)):
            raise LogError("is empty")
        if _is_json(head):
            return _json_rows(head, self._lines(), self.remarks)
        line, self.delimiter, cells = _find_header(head, self.wanted)
        body = _cells(self._lines(), line, self.delimiter, cells, self.remarks)
        self.header = [" ".join(name.split()) for name in cells]
        while not self.header[-1]:
            self.header.pop()
        if units := _units_under("".join(head[line : line + 1]).split(self.delimiter)):
            named = zip_longest(self.header, units[: len(self.header)], fillvalue="")
            self.header = [f"{n} ({u})" if u and not unit_in(n) else n for n, u in named]
            body = islice(body, 1, None)
        self.header_line = line
        return self._fitted(_without_footer(body, self.remarks))

    def refuse_twin_columns(self) -> None:
        for name, count in Counter(self.header).items():
            if count > 1 and name and self.wanted(name):
                raise LogError(f"two columns are named {name!r}; rename one", self.header_line)

    def table(self, rows: Iterable[Row]) -> Table:
        """Of the file's own rows. Parquet has columns already, and is read by them."""
        if self.encoding is not None:
            return tabulate(rows, self.wanted, self.header)
        source = self._parquet()
        leaves = dict(_parquet_leaves(source.collect_schema()))
        table = Table(dict.fromkeys(leaves))
        if used := [column.alias(name) for name, column in leaves.items() if self.wanted(name)]:
            for frame in _slices(source.select(used).with_row_index(LINE, 1)):
                table.chunks.append(frame)
        return table

    def _parquet(self) -> pl.LazyFrame:
        self.remarks.place = "row"
        self.file.seek(0)
        return pl.scan_parquet(self.file)

    def _head(self) -> Iterator[str]:
        return islice(self._lines(), _HEAD_LINES)

    def _lines(self) -> Iterator[str]:
        self.file.seek(0)
        # A byte that isn't text is harmless in a prompt, and is reported in a value that is used.
        text = io.TextIOWrapper(self.file, self.encoding, errors="replace", newline="")
        try:
            for number, line in enumerate(iter(partial(text.readline, self.longest_line), ""), 1):
                if len(line) == self.longest_line:
                    size = self.longest_line >> 20
                    raise LogError(f"this is over {size} MiB; put one request on each line", number)
                yield line.lstrip("\ufeff\x1a")  # files that were joined have a mark at each seam
        finally:
            if not self.file.closed:
                text.detach()  # which would otherwise close the file

    def _fitted(self, rows: Iterator[_Cells]) -> Iterator[Row]:
        width = len(self.header)
        for line, cells in rows:
            if len(cells) < width:
                self.remarks.bad(line, f"there are {len(cells)} cells, but the header has {width}")
            elif any(map(str.strip, cells[width:])):
                advice = f"quote any value that holds {self.delimiter!r}"
                self.remarks.bad(line, f"there are more cells than the header's {width}; {advice}")
            else:
                yield line, dict(zip(self.header, cells, strict=False))


@contextmanager
def open_source(
    path: Path,
    wanted: Wanted,
    remarks: Remarks,
    *,
    encoding: str | None = None,
    origin: Origin | None = None,
    largest: int | None = None,
    longest_line: int = LONGEST_LINE,
) -> Iterator[Source]:
    """Raises LogError, also for what goes wrong while the rows are read."""
    try:
        with ExitStack() as files:
            raw = files.enter_context(path.open("rb"))
            packed = raw.peek(len(_GZIP)).startswith(_GZIP)
            file = cast(IO[bytes], gzip.GzipFile(fileobj=raw) if packed else raw)
            copy = None if raw.seekable() else files.enter_context(tempfile.TemporaryFile())
            sample = _scan(file, copy, origin, largest)
            file = copy or file
            file.seek(0)
            start = file.read(_BLOCK)
            for marks, cause in _UNREADABLE.items():
                if start.startswith(marks):
                    raise LogError(cause)
            found = None if start.startswith(_PARQUET) else _encoding(encoding, sample, remarks)
            yield Source(file, found, wanted, remarks, longest_line)
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise LogError("is a gzip file that is damaged or cut short") from None
    except UnicodeError:
        raise LogError(f"is not in the encoding {encoding}") from None
    except pl.exceptions.PolarsError as error:
        cause = " ".join(str(error).split())[:200]
        raise LogError(f"is a Parquet file that cannot be read: {cause}") from None
    except OSError as error:
        raise LogError(f"cannot be read: {error.strerror}") from None


def _scan(
    file: IO[bytes], copy: IO[bytes] | None, origin: Origin | None, largest: int | None
) -> bytes:
    """Reads the file through, and returns its first stretch that is more than plain ASCII."""
    sample, size, is_whole = bytearray(), 0, False
    while block := file.read(_BLOCK):
        size += len(block)
        if largest and size > largest:
            advice = "take its beginning: head -n 500000 FILE > PART"
            raise LogError(f"is larger than {largest >> 20} MiB; {advice}")
        if origin:
            origin.see(block)
        if copy:  # a pipe can't be read twice
            copy.write(block)
        if not is_whole and (sample or not block.isascii() or b"\0" in block):
            sample += block
            is_whole = block[-1:].isascii()  # or else the block may end inside a character
    return bytes(sample)


def _encoding(named: str | None, sample: bytes, remarks: Remarks) -> str:
    if named:
        try:
            return io.TextIOWrapper(io.BytesIO(), named).encoding
        except LookupError:
            raise LogError(f"--encoding {named} is unknown; write cp1251 or shift_jis") from None
    # The library ranks by how tidy the text looks, and would take odd but valid UTF-8 for cp1252.
    # Other encodings seldom spell UTF-8 by chance, so most of its characters being whole is proof.
    text = sample.decode(errors="replace")
    not_ascii = len(text) - len(text.encode("ascii", errors="ignore"))
    if 2 * text.count("\ufffd") <= not_ascii and text.count("\0") <= _MOST_NULS * len(text):
        return "utf_8"
    candidates = [_CODE_PAGE, *_WIDE_ENCODINGS * (b"\0" in sample)]
    found = charset_normalizer.from_bytes(sample, cp_isolation=candidates, threshold=_MOST_MESS)
    if (best := found.best()) is None:
        raise LogError("is not in UTF-8, UTF-16 or cp1252; name its encoding with --encoding")
    if best.encoding == _CODE_PAGE:
        remarks.note("The file is not UTF-8 and was read as cp1252; --encoding says otherwise.")
    return best.encoding


def _find_header(head: Sequence[str], wanted: Wanted) -> tuple[int, str, list[str]]:
    """The row with the most known names, or failing that the first of the widest."""
    ranked = []
    for number, line in enumerate(head, 1):
        text = line.lstrip("#").rstrip("\r\n")
        names = {" ".join(cell.strip(' "').split()) for cell in _ANY_DELIMITER.split(text)} - {""}
        known = sum(map(wanted, names))
        if (known or len(names) > 1) and not any(map(_NO_NAME.fullmatch, names)):
            ranked.append((known * (len(names) > 1), len(names), -number, text))
    if not ranked or "\0" in (best := max(ranked))[-1]:
        raise LogError("is neither JSON, Parquet nor CSV with a header row that names its columns")
    *_, negated_line, text = best
    sniffer = csv.Sniffer()
    sniffer.preferred = list(_DELIMITERS)
    # Quoted names are taken out, and the comma gives a file of one column a delimiter too.
    delimiter = sniffer.sniff(re.sub(r'"[^"]*"|["\']', "", text) + ",", _DELIMITERS).delimiter
    cells = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True))
    return -negated_line, delimiter, cells


def _units_under(cells: list[str]) -> list[str]:
    """Empty unless the row gives the columns' units. A cell that is no unit of time is empty."""
    words = [cell.strip(' "()[]\r\n').lower() for cell in cells]
    units = [word if word in UNIT_WORDS else "" for word in words]
    return units if any(units) and not re.search(r"\d", "".join(words)) else []


def _cells(
    lines: Iterator[str], header_line: int, delimiter: str, header: list[str], remarks: Remarks
) -> Iterator[_Cells]:
    csv.field_size_limit(_LONGEST_CELL)
    body = islice(lines, header_line, None)
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        line = header_line + reader.line_num + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error:
            cause = "a quotation mark is unmatched or misplaced"
            if header_line + reader.line_num > line:  # the rows that it swallowed can't be counted
                raise LogError(cause, line) from None
            remarks.bad(line, cause)
            continue
        if cells != header and not all(_DECORATION.fullmatch(cell.strip()) for cell in cells):
            if cells[0].startswith("#") and _is_prose(cells):
                remarks.left_out["comment{s}"] += 1
            else:
                yield line, cells


def _is_prose(cells: list[str]) -> bool:
    return not any(re.fullmatch(r"[\d., ]*\d *", cell) for cell in cells[1:])


def _without_footer(rows: Iterable[_Cells], remarks: Remarks) -> Iterator[_Cells]:
    """Only the file's last rows can be totals or notes: an app may be called Total."""
    held: list[tuple[str, _Cells]] = []
    labels: set[str] = set()  # that requests have begun with
    for row in rows:
        first = next(cell for cell in row[1] if cell.strip()).strip()
        kind = None
        if first[0].isalpha() or first[0] in "(*":
            if first not in labels and _TOTALS.fullmatch(first.rstrip(": ")):
                kind = "row{s} of totals"
            elif " " in first and _is_prose(row[1]) and sum(map(bool, row[1])) <= 2:
                kind = "footnote{s}"
        if kind and len(held) < _LONGEST_FOOTER:
            held.append((kind, row))
            continue
        for _, earlier in held:
            labels.add(earlier[1][0].strip())
            yield earlier
        held.clear()
        yield row
    remarks.left_out.update(kind for kind, _ in held)


def _is_json(head: Sequence[str]) -> bool:
    lines = [line for line in head if line.strip() and not _MESSAGE.match(line)]
    start = "".join(lines).lstrip()
    objects = sum(bool(_OBJECT.match(line)) for line in lines)
    return start.startswith("{") or bool(_ARRAY.match(start)) or 2 * objects > len(lines)


def _json_rows(head: Sequence[str], lines: Iterator[str], remarks: Remarks) -> Iterator[Row]:
    """By the standard library's decoder, since Python programs write NaN and Infinity."""
    start = "".join(line for line in head if not _MESSAGE.match(line)).lstrip()
    is_by_line = not _ARRAY.match(start) and any(
        _OBJECT.match(line) and line.rstrip().endswith(("}", "},")) and not line[0].isspace()
        for line in head
    )
    for line, value in _json_lines(lines, remarks) if is_by_line else _json_values("".join(lines)):
        if isinstance(value, dict):
            yield line, value
        else:
            remarks.bad(line, "this is not a JSON object")


def _json_lines(lines: Iterator[str], remarks: Remarks) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(lines, 1):
        start = _OBJECT.match(line)
        if not start and _MESSAGE.match(line):
            remarks.left_out["line{s} of messages"] += 1
        elif line.strip():
            try:
                yield number, json.loads(line[start.end() if start else 0 :].rstrip(", \t\r\n"))
            except (ValueError, RecursionError):
                remarks.bad(number, "this is not a whole JSON object")


def _json_values(text: str) -> Iterator[tuple[int, Any]]:
    """The items of an array, or several documents in a row, each with its line."""
    decoder, line, counted, end = json.JSONDecoder(), 1, 0, 0
    while (gap := _BETWEEN_OBJECTS.match(text, end)) and (start := gap.end()) < len(text):
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise LogError(f"this is not valid JSON: {error.msg}", error.lineno) from None
        except (ValueError, RecursionError):
            raise LogError("this JSON is too deep, or has too long a number", line) from None
        yield line, value


def tabulate(rows: Iterable[Row], wanted: Wanted, names: Iterable[str] = ()) -> Table:
    """Each row is cut down to its wanted values at once, so that no prompt is held for long."""
    table = Table(dict.fromkeys(filter(None, names)))

    def narrowed(row: dict[str, Any]) -> dict[str, Any]:
        flat = flattened(row, wanted)
        if len(table.names) < _MOST_NAMES and not flat.keys() <= table.names.keys():
            table.names.update(dict.fromkeys(filter(None, flat)))
        return {name: value for name, value in flat.items() if value is not None and wanted(name)}

    narrow = ((line, narrowed(row)) for line, row in rows)
    while chunk := list(islice(narrow, ROWS_AT_ONCE)):
        lines, found = zip(*chunk, strict=True)
        used = dict.fromkeys(chain.from_iterable(found))
        table.names.update(used)
        columns = [_series(name, [row.get(name) for row in found]) for name in used]
        table.chunks.append(pl.DataFrame([pl.Series(LINE, lines), *columns]))
    return table


def flattened(row: dict[str, Any], wanted: Wanted, path: str = "") -> dict[str, Any]:
    """Nested keys are joined with dots. An object that is wanted by its own name is kept too."""
    if not path and dict not in map(type, row.values()):
        return row
    flat: dict[str, Any] = {}
    for key, nested in row.items():
        name, value = path + key, plain_value(nested)
        is_entered = type(value) is dict and key != "replica_labels"
        if is_entered and path.count(".") < _DEEPEST_KEY:
            flat |= flattened(value, wanted, name + ".")
        if not is_entered or wanted(name):
            flat[name] = value
    return flat


def plain_value(value: Any) -> Any:
    """Of a measure such as {"value": 1.5, "unit": "s"}. Anything else stays as it is."""
    if type(value) is not dict or value.keys() != {"value", "unit"}:
        return value
    number, unit = value["value"], UNIT_WORDS.get(str(value["unit"]).lower())
    if unit and type(number) in (int, float) and abs(number) < math.inf:
        return f"{number * MS_PER[unit] / MS_PER['ns']:.0f}ns"  # with no decimal mark to ask about
    return number


def _series(name: str, values: list[Any]) -> pl.Series:
    kinds = set(map(type, values)) - {type(None)}
    try:
        if kinds <= {int, float} or kinds in ({str}, {bool}):
            return pl.Series(_as_text(name), values, pl.Float64 if float in kinds else None)
    except (OverflowError, TypeError, ValueError):
        pass
    texts = [None if value is None else _as_text(value) for value in values]
    return pl.Series(_as_text(name), texts, pl.String)


def _as_text(value: Any) -> str:
    try:
        is_json = isinstance(value, dict | list | bool)
        text = json.dumps(value, ensure_ascii=False, default=str) if is_json else str(value)
    except RecursionError:
        return "?"
    return text.encode(errors="replace").decode()  # JSON can spell half a surrogate pair


def _slices(source: pl.LazyFrame) -> Iterator[pl.DataFrame]:
    step = 5 * ROWS_AT_ONCE  # each slice opens its row groups anew
    for start in range(0, source.select(pl.len()).collect().item(), step):
        yield from source.slice(start, step).collect().iter_slices(ROWS_AT_ONCE)


def _parquet_leaves(
    schema: dict[str, pl.DataType], parent: pl.Expr | None = None, path: str = ""
) -> Iterator[tuple[str, pl.Expr]]:
    for key, kind in schema.items():
        column = pl.selectors.by_name(key).as_expr() if parent is None else parent.struct[key]
        if isinstance(kind, pl.Struct):
            inner = {field.name: cast(pl.DataType, field.dtype) for field in kind.fields}
            yield from _parquet_leaves(inner, column, f"{path}{key}.")
        elif kind.is_nested():
            as_object = pl.struct(column.alias("v")).struct.json_encode()
            yield path + key, as_object.str.strip_prefix('{"v":').str.strip_suffix("}")
        elif kind == pl.Duration:
            yield path + key, column.dt.total_microseconds().cast(pl.String) + "us"
        else:
            yield path + key, column
