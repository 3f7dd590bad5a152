"""Small tables, as people and spreadsheets save them."""

import csv
import io
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from charset_normalizer import from_bytes

from trojbench.api.errors import InputError

DELIMITERS = ",;\t|"
ENCODINGS = ["utf_8", "utf_16", "cp1252"]
LARGEST_BYTES = 2**26
BLANKS = frozenset({"", "-", "–", "—", "na", "n/a", "#n/a", "nan", "none", "null"})  # noqa: RUF001
TRUTHS = dict.fromkeys(("1", "true", "t", "yes", "y", "poisoned"), True) | dict.fromkeys(
    ("0", "false", "f", "no", "n", "clean"), False
)


@dataclass(frozen=True)
class Row:
    """One row's cells by lower-case column name. A column that the table lacks reads as empty."""

    file: Path
    line: int
    cells: dict[str, str]

    def __getitem__(self, column: str) -> str:
        return self.cells.get(column, "")

    def optional(self, column: str) -> str | None:
        return None if self[column].lower() in BLANKS else self[column].replace("\xa0", " ")

    def error(self, problem: str) -> InputError:
        return InputError(f"{self.file}, line {self.line}: {problem}")

    def truth(self, column: str) -> bool:
        number = whole_number(self[column])
        word = self[column].lower() if number is None else str(number)
        if word not in TRUTHS:
            raise self.error(f"{column} must be 1 or 0, yes or no, or true or false, not {self[column]!r}.")
        return TRUTHS[word]

    def index(self, column: str) -> int | None:
        if self.optional(column) is None:
            return None
        number = whole_number(self[column])
        if number is None:
            raise self.error(f"{column} must be a class index (0, 1, 2, ...) or empty, not {self[column]!r}.")
        return number


def whole_number(text: str) -> int | None:
    """3, also as 3.0 or 3,00. Not 3.000, which may be three thousand."""
    match = re.fullmatch(r"\+?(\d{1,9})(?:[.,]0{1,2})?", text)
    return int(match[1]) if match else None


def read_text(file: Path) -> str:
    if not file.is_file():
        raise InputError(f"{file} is not a file." if file.exists() else f"The file {file} does not exist.")
    if file.stat().st_size > LARGEST_BYTES:
        raise InputError(f"{file} is larger than the limit of {LARGEST_BYTES >> 20} MB for a table.")
    # The first encoding that is valid, not the likeliest: a few Chinese letters in UTF-8 pass for cp1252.
    readings = from_bytes(file.read_bytes(), cp_isolation=ENCODINGS, threshold=math.inf)
    text = min(readings, key=lambda reading: ENCODINGS.index(reading.encoding), default=None)
    if text is None or "\0" in str(text):
        raise InputError(f"{file} is not a text file. Save it as CSV in UTF-8.")
    return str(text)


def split_lines(file: Path, text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """The number and the trimmed cells of each line that has any."""
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            if any(trimmed := [cell.strip() for cell in cells]):
                yield reader.line_num, trimmed
    except csv.Error as error:
        raise InputError(f"{file}, line {reader.line_num}: {error}.") from None


def read_table(file: Path, required: Sequence[str]) -> list[Row]:
    """The rows under the first line that names the required columns."""
    text = read_text(file)
    for delimiter in DELIMITERS:
        lines = split_lines(file, text, delimiter)
        for _, cells in lines:
            header = [cell.lower() for cell in cells]
            if set(required) <= set(header):
                return _rows(file, header, lines)
    raise InputError(f"{file} needs a header line with the columns {' and '.join(required)}.")


def _rows(file: Path, header: list[str], lines: Iterator[tuple[int, list[str]]]) -> list[Row]:
    if repeated := [name for name in header if name and header.count(name) > 1]:
        raise InputError(f"{file} has two columns named {repeated[0]}.")
    rows = []
    for line, cells in lines:
        row = Row(file, line, dict(zip(header, cells, strict=False)))
        if any(cells[len(header) :]):
            raise row.error("there are more cells than columns. Put quotes around a value that holds commas.")
        if [cell.lower() for cell in cells] != header:
            rows.append(row)
    return rows
