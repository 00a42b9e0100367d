"""Tables as CSV and Markdown, in which users' text stays text."""

import csv
import io
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from autoseg.files import write_text

Row = Mapping[str, object]

# A spreadsheet runs a cell that starts so, unless a quote comes first. Text that starts with a
# quote gets another, so that reading can always take one away.
_FORMULA = re.compile(r"\s*[=+\-@]|['\t\r]")


def number(value: float | None, digits: int = 3) -> str:
    return "–" if value is None or math.isnan(value) else f"{value:.{digits}f}"


def write_csv(path: Path, rows: Sequence[Row]) -> None:
    """The columns are the rows' keys. NaN and None become empty cells."""
    columns = list(dict.fromkeys(key for row in rows for key in row))
    text = io.StringIO()
    table: list[Sequence[object]] = [
        columns,
        *([row.get(column) for column in columns] for row in rows),
    ]
    csv.writer(text).writerows(map(_csv_cell, line) for line in table)
    write_text(path, text.getvalue())


def read_csv(path: Path) -> list[dict[str, str]]:
    """The rows that `write_csv` wrote, as text."""
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as stream:
        lines = [[cell.removeprefix("'") for cell in line] for line in csv.reader(stream)]
    return [dict(zip(lines[0], line, strict=False)) for line in lines[1:]]


def _csv_cell(value: object) -> object:
    if isinstance(value, str):
        return f"'{value}" if _FORMULA.match(value) else value
    if isinstance(value, float):
        return "" if math.isnan(value) else f"{value:.9g}"
    return value


def markdown_text(text: str) -> str:
    """`text` on one line, with its markup disarmed. An underscore inside a word is none."""
    return re.sub(r"[\\`*\[\]<>|&$~]|\b_|_\b", r"\\\g<0>", " ".join(text.split()))


def markdown_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Padded, so that it also reads well on a terminal."""
    lines = [[markdown_text(cell) for cell in line] for line in (header, *rows)]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
