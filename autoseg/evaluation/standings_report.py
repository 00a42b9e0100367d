"""Tables of methods, written as Markdown, CSV and HTML."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from autoseg.evaluation.figures import Picture
from autoseg.evaluation.html import write_page
from autoseg.evaluation.scores import METRICS, TOLERANCE_MM
from autoseg.evaluation.standings import Table
from autoseg.evaluation.tables import markdown_table, markdown_text, number, write_csv
from autoseg.files import atomic, write_text

PAGE = "comparison.html"
HOW_TO_READ = (
    "Each cell is the mean ± the standard deviation between cases. NSD is at "
    f"{TOLERANCE_MM:g} mm. The interval is the mean Dice's, by bootstrap. p tests a "
    "method's Dice against the best one's (Wilcoxon signed-rank, Holm-corrected over all pairs); "
    "it does not cover the variation between seeds."
)


class Cell(NamedTuple):
    text: str
    value: float  # to sort by
    best: bool = False


@dataclass(frozen=True)
class Comparison:
    """All that a comparison found. Printed, it is the Markdown of its tables."""

    title: str
    folder: Path
    tables: Sequence[Table]
    notes: Sequence[str]
    metrics: Sequence[str]  # those shown; the CSV files have all

    @property
    def page(self) -> Path:
        return self.folder / PAGE

    def __str__(self) -> str:
        parts = [f"# {markdown_text(self.title)}"]
        for table in self.tables:
            cells = {**score_columns(table, self.metrics), **cost_columns(table)}
            rows = [
                [row.method, *(column[index].text for column in cells.values())]
                for index, row in enumerate(table.rows)
            ]
            parts += [f"## {markdown_text(table.title)} ({len(table.cases)} cases)"]
            parts += [markdown_table(["Method", *cells], rows), *map(markdown_text, table.notes)]
        return "\n\n".join([*parts, HOW_TO_READ, *map(markdown_text, self.notes)])


def score_columns(table: Table, metrics: Sequence[str]) -> dict[str, list[Cell]]:
    """Dice always comes first, with its interval and its test."""
    dice = [row.metrics["dice"] for row in table.rows]
    p_values = [table.p_holm("dice", table.ranked[0].method, row.method) for row in table.rows]
    return {
        "Dice": _metric_column(table, "dice"),
        "95% interval": [Cell(f"{number(e.low)} to {number(e.high)}", e.low) for e in dice],
        "p": [Cell("<0.001" if p < 0.001 else number(p), p) for p in p_values],
        **{METRICS[key].heading: _metric_column(table, key) for key in metrics},
    }


def _metric_column(table: Table, key: str) -> list[Cell]:
    metric, found = METRICS[key], [row.metrics[key] for row in table.rows]
    best = (max if metric.is_share else min)(estimate.mean for estimate in found)
    texts = [f"{number(e.mean, metric.digits)} ± {number(e.std, metric.digits)}" for e in found]
    return [Cell(text, e.mean, e.mean == best) for text, e in zip(texts, found, strict=True)]


def cost_columns(table: Table) -> dict[str, list[Cell]]:
    costs = [row.cost for row in table.rows]
    columns = {
        "Size (MB)": ([cost.megabytes for cost in costs], 2),
        "s a volume": ([cost.seconds_per_volume for cost in costs], 2),
        "s a slice": ([cost.seconds_per_slice for cost in costs], 4),
        "Steps": ([cost.steps for cost in costs], 0),
        "Training (min)": ([cost.training_seconds / 60 for cost in costs], 1),
    }
    return {
        heading: [Cell(number(value, digits), value) for value in values]
        for heading, (values, digits) in columns.items()
        if not np.isnan(values).all()
    }


def write_comparison(comparison: Comparison, pictures: Sequence[Picture]) -> None:
    folder, tables = comparison.folder, comparison.tables
    for earlier in folder.glob("figure_*.png"):
        earlier.unlink()
    for picture in pictures:
        with atomic(folder / f"figure_{picture.name}.png") as partial:
            partial.write_bytes(picture.png)
    write_csv(folder / "comparison.csv", [row for table in tables for row in _csv_rows(table)])
    tests = [{"table": table.title, **asdict(test)} for table in tables for test in table.tests]
    write_csv(folder / "paired_tests.csv", tests)
    write_text(folder / "comparison.md", f"{comparison}\n")
    write_page(
        comparison.page,
        PAGE,
        title=comparison.title,
        notes=comparison.notes,
        how_to_read=HOW_TO_READ,
        tables=[(t, score_columns(t, comparison.metrics), cost_columns(t)) for t in tables],
        pictures=pictures,
    )


def _csv_rows(table: Table) -> list[dict[str, object]]:
    return [
        {
            "table": table.title,
            "method": row.method,
            "cases": len(table.cases),
            **{
                f"{metric}_{part}": value
                for metric, estimate in row.metrics.items()
                for part, value in asdict(estimate).items()
            },
            "megabytes": row.cost.megabytes,
            **asdict(row.cost),
        }
        for row in table.rows
    ]
