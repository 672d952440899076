"""Reads a user's data file a piece at a time: plain text, JSON, JSON Lines, CSV or Parquet, any but the last gzipped.

JSON and CSV are parsed by the standard library. The `datasets` library gives each column one type, which changes
what it reads: "2024-01-01" becomes a date, a message "42" a number, and a tool's argument 1 becomes 1.0.
"""

import csv
import gzip
import io
import json
import re
import tempfile
import zlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

from runtime.system.errors import Refusal
from runtime.system.files import refuse_lfs_pointer

MAX_BYTES = 2 * 2**30  # of a file, and of what it unpacks to
MAX_RECORD = 2**26  # characters
PIECE = 2**16  # characters read at a time
PARQUET_ROWS = 256  # rows read at a time
HEADER_LINES = 20  # a CSV file's header is among its first this many
DELIMITERS = {".csv": ",;\t|", ".tsv": "\t,;|"}  # a table of one column gets the first
GZIP_MAGIC, PARQUET_MAGIC = b"\x1f\x8b", b"PAR1\x15"
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # NUL, or what `surrogateescape` makes of a byte that is not UTF-8
OPENS_OBJECT = re.compile(r'[\s\[]*\{\s*"')
# An array of records. A list of messages is not that, but one record.
OPENS_ARRAY = re.compile(r'\s*\[(?!\s*\{\s*"(role"|content"|from"\s*:\s*"(system|human|user|gpt)"))')
BETWEEN_RECORDS = re.compile(r"[\s,]*")


@dataclass(frozen=True)
class Record:
    value: Any
    where: str  # the file, and the line or the record's number


@dataclass(frozen=True)
class Header:
    """Where a CSV file's column names are, and how its cells are parted."""

    line: int
    delimiter: str
    padded: bool  # a space follows each delimiter


def read_data(path: Path, columns: Collection[str]) -> Iterator[str | Record]:
    """A plain text's consecutive pieces, or any other file's records. Of a table, only `columns` are needed."""
    try:
        refuse_lfs_pointer(path)
        check_size(path, path.stat().st_size)
        with path.open("rb") as file:
            start = file.peek(len(PARQUET_MAGIC))
            if start.startswith(PARQUET_MAGIC):
                yield from parquet_records(path, columns)
                return
            pieces = text_pieces(path, unzipped(path, file) if start.startswith(GZIP_MAGIC) else file)
            head = "".join(islice(pieces, 2))
            pieces = chain([head], pieces)
            suffix = Path(path.name.lower().removesuffix(".gz")).suffix
            if suffix in JSON_SUFFIXES or looks_like_json(head):
                yield from json_records(path, pieces)
            elif suffix in DELIMITERS:
                yield from csv_records(path, pieces, find_header(path, head, columns, suffix), columns)
            else:
                yield from pieces
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise Refusal(f"{path} is damaged or cut short: {error}.") from error
    except OSError as error:
        raise Refusal(f"Cannot read {path}: {error.strerror}.") from error


def check_size(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise Refusal(f"{path} holds more than the limit of {MAX_BYTES / 2**30:g} GiB of data. Give a part of it.")


def unzipped(path: Path, file: io.BufferedReader) -> gzip.GzipFile:
    """Measured first, since unpacking is far quicker than parsing."""
    unpacked = gzip.GzipFile(fileobj=file)
    if file.seekable():
        check_size(path, unpacked.seek(MAX_BYTES + 1))
        unpacked.seek(0)
    return unpacked


def text_pieces(path: Path, file: io.BufferedReader | gzip.GzipFile) -> Iterator[str]:
    """The text without its BOM, and with every kind of line end as a newline."""
    text = io.TextIOWrapper(file, encoding="utf-8-sig", errors="surrogateescape")
    line, size = 1, 0
    while piece := text.read(PIECE):
        if fault := NOT_TEXT.search(piece):
            line += piece.count("\n", 0, fault.start())
            found = "a NUL" if fault[0] == "\0" else "a byte that is not UTF-8"
            raise Refusal(
                f"{path}, line {line}, holds {found}. Save it as UTF-8 text, or unpack it if it is an archive."
            )
        line += piece.count("\n")
        size += len(piece)
        check_size(path, size)  # a pipe has no size to ask for
        yield piece


def looks_like_json(head: str) -> bool:
    """Whether a file with another suffix starts as records do. An object that prose follows is plain text."""
    if not OPENS_OBJECT.match(head):
        return False
    head = head.lstrip()
    try:
        _, end = json.JSONDecoder().raw_decode(head)
    except ValueError, RecursionError:  # longer than the head, or broken, which is then reported
        return True
    return head[end:].lstrip()[:1] in ("", "{", "[", '"', ",")


def json_records(path: Path, pieces: Iterator[str]) -> Iterator[Record]:
    """The values of a file one after another, or those of its one array. `json.load` would hold them all at once."""
    decoder, text = json.JSONDecoder(), next(pieces)
    opening = OPENS_ARRAY.match(text)
    in_array = bool(opening)
    at = opening.end() if opening else 0
    line, number = 1 + text.count("\n", 0, at), 1

    def read_more() -> bool:
        """Doubles what is left to parse, so that a long record is not parsed many times."""
        nonlocal text, at
        more = "".join(islice(pieces, 1 + (len(text) - at) // PIECE))
        text, at = text[at:] + more, 0
        return bool(more)

    while True:
        gap = BETWEEN_RECORDS.match(text, at)
        assert gap
        line, at = line + gap[0].count("\n"), gap.end()
        if at == len(text):
            if read_more():
                continue
            if in_array:
                raise Refusal(f"{path} is cut short: its JSON array does not end.")
            return
        if in_array and text[at] == "]":
            in_array, at = False, at + 1
            continue
        where = f"{path}, record {number} on line {line}" if in_array else f"{path}, line {line}"
        try:
            value, end = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            may_go_on = text.find("\n", error.pos) < 0  # no JSON token spans two lines
            if may_go_on and len(text) - at > MAX_RECORD:
                raise Refusal(
                    f"{where} is not valid JSON, or is past the limit of {MAX_RECORD:,} characters."
                ) from error
            if may_go_on and read_more():
                continue
            raise Refusal(f"{where} is not valid JSON ({error.msg}). Mend or remove that record.") from error
        except (ValueError, RecursionError) as error:
            raise Refusal(f"{where} is nested too deeply, or holds a number too long to read.") from error
        yield Record(value, where)
        line, at, number = line + text.count("\n", at, end), end, number + 1


def column_name(cell: str) -> str:
    return cell.strip().strip('"').lower()


def find_header(path: Path, head: str, columns: Collection[str], suffix: str) -> Header:
    """The first line that names a known column. Spreadsheets may put a title above it, and have several delimiters."""
    lines = head.split("\n")[:HEADER_LINES]
    for number, line in enumerate(lines, 1):
        for delimiter in DELIMITERS[suffix]:
            if any(column_name(cell) in columns for cell in line.split(delimiter)):
                return Header(number, delimiter, padded=f"{delimiter} " in line)
    raise no_column(str(path), lines[0])


def whole_lines(path: Path, pieces: Iterator[str]) -> Iterator[str]:
    rest = ""
    for piece in pieces:
        *lines, last = piece.split("\n")
        for line in lines:
            yield f"{rest}{line}\n"
            rest = ""
        rest += last
        if len(rest) > MAX_RECORD:
            raise Refusal(f"{path} has a line past the limit of {MAX_RECORD:,} characters.")
    yield rest


def csv_records(path: Path, pieces: Iterator[str], header: Header, columns: Collection[str]) -> Iterator[Record]:
    """Every cell stays a string."""
    csv.field_size_limit(MAX_RECORD)
    lines = islice(whole_lines(path, pieces), header.line - 1, None)
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=header.padded, strict=True)
    where = f"{path}, line {header.line}"
    try:
        names = list(map(column_name, next(reader)))
        check_columns(where, names, columns)
        while True:
            where = f"{path}, line {header.line + reader.line_num}"
            row = next(reader, None)
            if row is None:
                return
            if not "".join(row).strip():
                continue
            if any(row[len(names) :]) or any(name in columns for name in names[len(row) :]):
                raise Refusal(
                    f"{where} has {len(row)} cells, and the header has {len(names)}. "
                    f"Give each column a cell, in double quotes if it holds {header.delimiter!r} or a line break."
                )
            yield Record(dict(zip(names, row, strict=False)), where)
    except csv.Error as error:
        raise Refusal(f"{where} is not valid CSV ({error}). Mend or remove that row.") from error


def no_column(where: str, found: str) -> Refusal:
    return Refusal(f"{where} has no column named text, messages, or prompt and completion. It has {found[:80]!r}.")


def check_columns(where: str, names: list[str], columns: Collection[str]) -> None:
    known = [name for name in names if name in columns]
    if not known:
        raise no_column(where, ",".join(names))
    if repeated := [name for name in known if known.count(name) > 1]:
        raise Refusal(f"{where} has two columns named {repeated[0]}. Rename one.")


def parquet_records(path: Path, columns: Collection[str]) -> Iterator[Record]:
    import datasets
    import pyarrow
    import pyarrow.parquet

    try:
        metadata = pyarrow.parquet.read_metadata(path)
        check_size(path, sum(metadata.row_group(index).total_byte_size for index in range(metadata.num_row_groups)))
        names = metadata.schema.to_arrow_schema().names
        check_columns(str(path), list(map(column_name, names)), columns)
        with tempfile.TemporaryDirectory() as scratch:
            link = Path(scratch, "data.parquet")  # `datasets` would take the user's name as a pattern or a URL
            link.symlink_to(path.absolute())
            wanted = [name for name in names if column_name(name) in columns]
            rows = datasets.IterableDataset.from_parquet(
                str(link), columns=wanted, batch_size=PARQUET_ROWS, cache_dir=scratch
            )
            size = 0
            for number, row in enumerate(rows, 1):
                size += len(str(row))  # the metadata counts a repeated value once
                check_size(path, size)
                yield Record({name: without_nulls(value) for name, value in row.items()}, f"{path}, record {number}")
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise Refusal(f"{path} is not a whole Parquet file: {str(error).splitlines()[0]}") from error


def without_nulls(value: Any) -> Any:
    """Parquet gives every object in a column the keys of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value
