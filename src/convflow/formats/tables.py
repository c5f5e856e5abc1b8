"""Tables of numbers, in CSV files as spreadsheets and people save them."""

import codecs
import csv
import io
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import pairwise
from pathlib import Path
from typing import NoReturn

import numpy as np

from convflow.errors import InputError
from convflow.formats.numerals import parse_number
from convflow.ir.dtypes import Array

_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_SPOILT = re.compile(r"^(n/?a|null|none|-+|\?|#n/a|#[a-z/0]+[!?]|#{3,})$|(^|[\s<>~])-?\d+[.,]\d+\W*$", re.IGNORECASE)
_TOTAL = re.compile(r"(grand )?(totals?|sum|summe|gesamt|average|mean):?", re.IGNORECASE)
_NAMED_COLUMNS = 8
_SAMPLE_CHARACTERS = 1 << 16


@dataclass(frozen=True)
class TableOptions:
    """`columns` are headings, or numbers from 1. `decimal` is "." or ",", or None to find out."""

    columns: Sequence[str] = ()
    decimal: str | None = None
    skip_rows: int = 0


@dataclass
class Table:
    """`values` is [rows, columns]. `remarks` tell of whatever was left out."""

    values: Array
    remarks: list[str] = field(default_factory=list)


@dataclass
class _Row:
    line: int
    cells: list[str]

    def __getitem__(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""

    @cached_property
    def numeric(self) -> frozenset[int]:
        return frozenset(column for column, cell in enumerate(self.cells) if _is_number(cell))

    def resembles(self, data: "_Row", numeric: frozenset[int]) -> bool:
        """Whether this is a row like `data`, though it has no numbers: it has spoilt ones, or a like date or label."""
        if any(_SPOILT.search(self[column]) for column in numeric):
            return True
        forms = ((re.sub(r"\d+", "0", cell), re.sub(r"\d+", "0", data[at])) for at, cell in enumerate(self.cells))
        return any(ours == theirs and "0" in ours for ours, theirs in forms)


@lru_cache(maxsize=4096)
def _is_number(cell: str) -> bool:
    return parse_number(cell, ".") is not None or parse_number(cell, ",") is not None


def read_table(path: Path, options: TableOptions) -> Table:
    try:
        return _Reader(_decoded(path.read_bytes()), options).table()
    except (InputError, csv.Error, UnicodeError) as error:
        raise InputError(f"{path}: {error}") from None


def _decoded(data: bytes) -> str:
    encoding = next((name for mark, name in _BYTE_ORDER_MARKS.items() if data.startswith(mark)), None)
    if encoding is None and 4 * data.rstrip(b"\0").count(0) > len(data):
        encoding = "utf-16-le" if data[1::2].count(0) > data[::2].count(0) else "utf-16-be"
    try:
        text = data.decode(encoding or "utf-8")
    except UnicodeDecodeError:
        text = data.decode(encoding or "cp1252", errors="replace")
    return re.sub("[\ufeff\u200b\u200e\u200f\0]", "", text).rstrip("\x1a")


def _rows(text: str, delimiter: str) -> list[_Row]:
    """Without the empty ones and the comments."""
    lines = io.StringIO(text, newline=None)
    reader = csv.reader(
        (line.strip() + "\n" for line in lines) if delimiter == " " else lines,
        delimiter=delimiter,
        skipinitialspace=True,
    )
    rows = (_Row(reader.line_num, [cell.strip() for cell in cells]) for cells in reader)
    return [row for row in rows if any(row.cells) and not (row[0].startswith("# ") and not row.numeric)]


def _find_delimiter(text: str, decimal: str | None) -> str:
    """Of those that split most lines, the one that leaves the most text in numbers."""
    scores: dict[str, int] = {}
    for delimiter in "\t;|, ".replace(decimal or ".", ""):
        rows = _rows(text[:_SAMPLE_CHARACTERS], delimiter)
        counted = [row for row in rows if row.numeric]
        # A space also separates thousands and words, so it is the last resort.
        needless = delimiter == " " and (any(scores.values()) or _is_one_column(text))
        if not needless and 2 * sum(len(row.cells) > 1 for row in counted) > len(counted):
            scores[delimiter] = sum(len(row[column]) for row in counted for column in row.numeric)
    return max(scores, key=scores.__getitem__, default=";" if decimal == "," else ",")


def _is_one_column(text: str) -> bool:
    return any(row.numeric for row in _rows(text[:_SAMPLE_CHARACTERS], ";"))


class _Reader:
    def __init__(self, text: str, options: TableOptions) -> None:
        self.options, self.remarks = options, list[str]()
        stated = re.match(r'"?sep=(.)"?\s*[\r\n]', text, re.IGNORECASE)
        self.delimiter = stated[1] if stated else _find_delimiter(text, options.decimal)
        self.skipped = max(options.skip_rows, int(bool(stated)))
        self.rows = [row for row in _rows(text, self.delimiter) if row.line > self.skipped]

    def table(self) -> Table:
        patterns = Counter(row.numeric for row in self.rows if row.numeric)
        if not patterns:
            raise InputError("it has no numbers; save the sheet as CSV, with one number in each cell")
        usual = max(patterns, key=lambda pattern: (patterns[pattern], len(pattern)))
        start = next(index for index, row in enumerate(self.rows) if row.numeric >= usual and not self.is_title(index))
        while start and self.is_spoilt(start - 1, self.rows[start], usual):
            start -= 1
        headings, rows = self.rows[:start], self.without_footer(self.rows[start:], usual)
        self.refuse_split_decimals(headings, rows)
        columns = self.chosen(headings) if self.options.columns else self.found(headings, rows)
        if headings:
            widest = max(headings, key=lambda row: sum(bool(row[column]) for column in columns))
            names = ", ".join(widest[column] or str(column + 1) for column in columns[:_NAMED_COLUMNS])
            self.remarks.append(f"read {names}{', ...' * (len(columns) > _NAMED_COLUMNS)} from line {rows[0].line} on")
        above = headings[-1].line if headings else self.skipped
        if len(columns) == 1 and (gaps := rows[-1].line - above - len(rows)):
            self.remarks.append(f"passed over {gaps} lines without a number; write NaN where a value is missing")
        return Table(self.values(rows, columns), self.remarks)

    def is_spoilt(self, index: int, below: _Row, usual: frozenset[int]) -> bool:
        """Whether a row above the first whole one is data too, and must not be passed over as a heading."""
        row = self.rows[index]
        if row.numeric:
            return not self.is_title(index)
        is_rule = index > 0 and not "".join(row.cells).strip("-=")
        return not is_rule and row.resembles(below, usual)

    def is_title(self, index: int) -> bool:
        """Whether a row stands above a wider row of headings, as in `Year,2024`."""
        filled = sum(map(bool, self.rows[index].cells))
        below = self.rows[index + 1 : index + 8]
        return any(
            not row.numeric and sum(map(bool, row.cells)) > filled and following.numeric
            for row, following in pairwise(below)
        )

    def without_footer(self, rows: list[_Row], usual: frozenset[int]) -> list[_Row]:
        def is_footer(row: _Row) -> bool:
            is_note = not row.numeric and not row.resembles(rows[0], usual)
            return is_note or any(_TOTAL.fullmatch(cell) for cell in row.cells)

        end = len(rows)
        while end > 1 and is_footer(rows[end - 1]):
            end -= 1
        if end < len(rows):
            self.remarks.append(f"left out the notes or totals from line {rows[end].line} on")
        return rows[:end]

    def refuse_split_decimals(self, headings: list[_Row], rows: list[_Row]) -> None:
        """`1,5` is two whole numbers, unless something hints at one column with a decimal comma."""
        if self.delimiter != "," or self.options.decimal:
            return
        if all(len(row.cells) <= 2 and re.fullmatch(r"-?[\d.]+\|\d*", f"{row[0]}|{row[1]}") for row in rows):
            widths = {len(row.cells) for row in (*headings[-1:], *rows)}
            if widths == {1, 2}:
                self.ambiguous(
                    row := next(row for row in (*rows, rows[0]) if row[1] or row is rows[-1]), ",".join(row.cells)
                )

    def ambiguous(self, row: _Row, text: str) -> NoReturn:
        raise InputError(f"line {row.line}: {text!r} can be read two ways; say which with --decimal . or --decimal ,")

    def chosen(self, headings: list[_Row]) -> list[int]:
        named = {cell.casefold(): column for row in headings for column, cell in enumerate(row.cells) if cell}
        columns = []
        for name in self.options.columns:
            column = named.get(name.strip().casefold(), int(name) - 1 if name.isdecimal() else -1)
            if column < 0:
                raise InputError(f"it has no column {name!r}; give numbers from 1, or headings: {', '.join(named)}")
            columns.append(column)
        return columns

    def found(self, headings: list[_Row], rows: list[_Row]) -> list[int]:
        """The columns with any numbers, but for the index that pandas and R write under an empty heading."""
        columns = sorted(set[int]().union(*(row.numeric for row in rows)))
        heading = max(headings, key=lambda row: sum(map(bool, row.cells)), default=_Row(0, []))
        counts = [row[0] for row in rows]
        is_count = any(counts == [str(first + step) for step in range(len(rows))] for first in (0, 1))
        if is_count and not heading[0] and heading[1] and len(columns) > 1:
            self.remarks.append("left out the row numbers in column 1")
            columns.remove(0)
        elif not headings and len(rows) > 1 and rows[0].cells == [*map(str, range(max(len(columns), 2)))]:
            self.remarks.append(f"took line {rows[0].line} as data; if it numbers the columns, add --skip-rows")
        filled = {
            column
            for row in (heading, *rows)
            for column, cell in enumerate(row.cells)
            if cell and column not in row.numeric
        }
        for column in sorted(filled.difference(columns)):
            self.remarks.append(f"left out column {heading[column] or column + 1!r}, which holds no numbers")
        return columns

    def values(self, rows: list[_Row], columns: list[int]) -> Array:
        for row in rows:
            for column in columns:
                if column not in row.numeric:
                    found = f"holds {row[column]!r}, which is not a number" if row[column] else "is empty"
                    raise InputError(
                        f"line {row.line}, column {column + 1} {found}; correct it (NaN is allowed), or choose "
                        "other --columns"
                    )
        cells = [(row, row[column]) for row in rows for column in columns]
        marks = self.options.decimal or (".," if any("," in cell or "." in cell for _, cell in cells) else ".")
        readings = {mark: [parse_number(cell, mark) for _, cell in cells] for mark in marks}
        whole = [numbers for numbers in readings.values() if None not in numbers]
        if not whole:
            mark = min(readings, key=lambda mark: readings[mark].count(None))
            row, cell = cells[readings[mark].index(None)]
            raise InputError(f"line {row.line}: {cell!r} does not have the decimal mark {mark!r}; use one throughout")
        for (row, cell), first, last in zip(cells, whole[0], whole[-1], strict=True):
            # Points mark thousands only where semicolons separate.
            if first != last and first == first and ("," in cell or self.delimiter == ";"):
                self.ambiguous(row, cell)
        values = np.array(whole[0])
        return (values.astype(np.float64) if values.dtype == object else values).reshape(len(rows), len(columns))
