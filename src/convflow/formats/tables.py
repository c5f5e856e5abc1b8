"""Tables of numbers, in CSV files as spreadsheets and people save them."""

import csv
import re
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import NoReturn

import numpy as np

from convflow.errors import InputError
from convflow.formats.csv_rows import Row, decoded, find_delimiter, split_rows
from convflow.formats.numerals import parse_number
from convflow.ir.dtypes import Array

_SPOILT = re.compile(
    r"""^(n/?a | null | none | -+ | \?)$            # a missing value
    | ^(\#n/a | \#[a-z/0]+[!?] | \#{3,})$          # a spreadsheet's error
    | ^(about | approx\.? | ca\.? | ~)\s*-?\d+$    # a rough number
    | (^|[\s<>~])-?\d+[.,]\d+\W*$                  # a fraction after words or before marks
    """,
    re.IGNORECASE | re.VERBOSE,
)
_DATE_HEADING = re.compile(r"date|datum|fecha|date ?time", re.IGNORECASE)
_SERIAL_DATE = re.compile(r"[2-6]\d{4}([.,]\d+)?")  # days since 1900, as a spreadsheet saves a date that has no format
_TOTAL = re.compile(r"(grand )?(totals?|sum|summe|gesamt|average|mean):?", re.IGNORECASE)
_NAMED_COLUMNS = 8
_MOST_TITLE_ROWS = 7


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


def read_table(path: Path, options: TableOptions) -> Table:
    try:
        return _Reader(decoded(path.read_bytes()), options).table()
    except (InputError, csv.Error, UnicodeError) as error:
        raise InputError(f"{path}: {error}") from None


def _resembles(row: Row, data: Row, numeric: frozenset[int]) -> bool:
    """Whether `row` is like `data`, though it has no numbers: it has spoilt ones, or a like date or label."""
    if any(_SPOILT.search(row[column]) for column in numeric):
        return True
    forms = ((re.sub(r"\d+", "0", cell), re.sub(r"\d+", "0", data[at])) for at, cell in enumerate(row.cells))
    return any(ours == theirs and "0" in ours for ours, theirs in forms)


def _lost_numbers(only: Row, heading: Row) -> list[int]:
    """The columns of a table's `only` row that lack their number, which no other row can show."""
    return [
        column
        for column, cell in enumerate(only.cells)
        if column not in only.numeric
        and (_SPOILT.search(cell) if cell else column < max(only.numeric) and (heading[column] or not heading.cells))
    ]


class _Reader:
    """Tells the data from the titles, headings, labels and totals around it."""

    def __init__(self, text: str, options: TableOptions) -> None:
        self.options, self.remarks = options, list[str]()
        stated = re.match(r'"?sep=(.)"?\s*[\r\n]', text, re.IGNORECASE)
        self.delimiter = stated[1] if stated else find_delimiter(text, options.decimal)
        self.skipped = max(options.skip_rows, int(bool(stated)))
        self.rows = [row for row in split_rows(text, self.delimiter) if row.line > self.skipped]

    def table(self) -> Table:
        patterns = Counter(row.numeric for row in self.rows if row.numeric)
        if not patterns:
            raise InputError("it has no numbers; save the sheet as CSV, with one number in each cell")
        # The columns in which most rows have their numbers.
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
            warnings.warn(f"passed over {gaps} lines without a number; write NaN for a missing value", stacklevel=1)
        return Table(self.values(rows, columns), self.remarks)

    def is_spoilt(self, index: int, below: Row, usual: frozenset[int]) -> bool:
        """Whether a row above the first whole one is data too, and must not be passed over as a heading."""
        row = self.rows[index]
        if row.numeric:
            return not self.is_title(index)
        is_rule = index > 0 and not "".join(row.cells).strip("-=")
        return not is_rule and _resembles(row, below, usual)

    def is_title(self, index: int) -> bool:
        """Whether a row stands above a wider row of headings, as in `Year,2024`."""
        filled = sum(map(bool, self.rows[index].cells))
        below = self.rows[index + 1 : index + 1 + _MOST_TITLE_ROWS]
        return any(
            not row.numeric and sum(map(bool, row.cells)) > filled and following.numeric
            for row, following in pairwise(below)
        )

    def without_footer(self, rows: list[Row], usual: frozenset[int]) -> list[Row]:
        def is_footer(row: Row) -> bool:
            is_note = not row.numeric and not _resembles(row, rows[0], usual)
            return is_note or any(_TOTAL.fullmatch(cell) for cell in row.cells)

        end = len(rows)
        while end > 1 and is_footer(rows[end - 1]):
            end -= 1
        if end < len(rows):
            self.remarks.append(f"left out the notes or totals from line {rows[end].line} on")
        return rows[:end]

    def refuse_split_decimals(self, headings: list[Row], rows: list[Row]) -> None:
        """`1,5` is two whole numbers, unless something hints at one column with a decimal comma."""
        if self.delimiter != "," or self.options.decimal:
            return
        if all(len(row.cells) <= 2 and re.fullmatch(r"-?[\d.]+\|\d*", f"{row[0]}|{row[1]}") for row in rows):
            widths = {len(row.cells) for row in (*headings[-1:], *rows)}
            if widths == {1, 2}:
                row = next((row for row in rows if row[1]), rows[-1])
                self.ambiguous(row, ",".join(row.cells))

    def ambiguous(self, row: Row, text: str) -> NoReturn:
        raise InputError(f"line {row.line}: {text!r} can be read two ways; say which with --decimal . or --decimal ,")

    def chosen(self, headings: list[Row]) -> list[int]:
        named = {cell.casefold(): column for row in headings for column, cell in enumerate(row.cells) if cell}
        columns = []
        for name in self.options.columns:
            column = named.get(name.strip().casefold(), int(name) - 1 if name.isdecimal() else -1)
            if column < 0:
                raise InputError(f"it has no column {name!r}; give numbers from 1, or headings: {', '.join(named)}")
            columns.append(column)
        return columns

    def found(self, headings: list[Row], rows: list[Row]) -> list[int]:
        """The columns with any numbers, but for dates, and the index that pandas and R write under an empty heading."""
        columns = sorted(set[int]().union(*(row.numeric for row in rows)))
        heading = max(headings, key=lambda row: sum(map(bool, row.cells)), default=Row(0, []))
        counts = [row[0] for row in rows]
        is_count = any(counts == [str(first + step) for step in range(len(rows))] for first in (0, 1))
        if is_count and not heading[0] and heading[1] and len(columns) > 1:
            self.remarks.append("left out the row numbers in column 1")
            columns.remove(0)
        elif not headings and len(rows) > 1 and rows[0].cells == [*map(str, range(max(len(columns), 2)))]:
            self.remarks.append(f"took line {rows[0].line} as data; if it numbers the columns, add --skip-rows")
        for column in [*columns]:
            is_date = _DATE_HEADING.fullmatch(heading[column]) and all(_SERIAL_DATE.fullmatch(r[column]) for r in rows)
            if is_date and len(columns) > 1:
                self.remarks.append(f"left out the dates in column {heading[column]!r}; --columns can choose them")
                columns.remove(column)
        if len(rows) == 1:
            columns = sorted({*columns, *_lost_numbers(rows[0], heading)})
        self.remark_on_text(heading, rows, columns)
        return columns

    def remark_on_text(self, heading: Row, rows: list[Row], columns: list[int]) -> None:
        filled = {
            column
            for row in (heading, *rows)
            for column, cell in enumerate(row.cells)
            if cell and column not in row.numeric
        }
        for column in sorted(filled.difference(columns, *(row.numeric for row in rows))):
            self.remarks.append(f"left out column {heading[column] or column + 1!r}, which holds no numbers")

    def values(self, rows: list[Row], columns: list[int]) -> Array:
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
            # NaN differs from itself, and points mark thousands only where semicolons separate.
            if first != last and first == first and ("," in cell or self.delimiter == ";"):
                self.ambiguous(row, cell)
        values = np.array(whole[0])
        return (values.astype(np.float64) if values.dtype == object else values).reshape(len(rows), len(columns))
