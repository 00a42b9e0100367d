"""The page that shows a data set and its plan. The template draws the charts as SVG."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from autoseg.evaluation.html import write_page
from autoseg.experiment_planning.channels import foreground_intensities
from autoseg.experiment_planning.fingerprint import shape_at
from autoseg.experiment_planning.oddities import odd_cases
from autoseg.experiment_planning.plan import Configuration, dimensions
from autoseg.experiment_planning.planned import Planned
from autoseg.experiment_planning.planner import AXIS_NAMES, value_name

REPORT = "report.html"
TEMPLATE = Path(__file__).with_name("templates") / "planning.html"
BARS = 31


@dataclass(frozen=True)
class Histogram:
    """Places and heights run from 0 to 1."""

    title: str
    caption: str
    heights: list[float]
    ticks: list[tuple[float, str]]
    marks: list[float]  # what the plan chose


def write_report(planned: Planned) -> None:
    plan = planned.plan
    main = next(iter(plan.configurations.values()))
    write_page(
        planned.folder / REPORT,
        TEMPLATE,
        title=f"Plan for {plan.dataset}",
        plan=plan,
        dataset=planned.dataset,
        dimensions=dimensions,
        axes=[AXIS_NAMES[axis] for axis in plan.transpose],
        grids=_grid_charts(planned, main),
        intensities=[_intensity_chart(planned, index) for index in range(len(plan.channels))],
        classes=[_class_row(planned, value) for value in plan.labels.values[1:]],
        odd=odd_cases(planned.fingerprint, plan),
    )


def _histogram(
    title: str,
    caption: str,
    values: ArrayLike,
    marks: list[float],
    weights: ArrayLike | None = None,
) -> Histogram:
    low, high = np.min([np.min(values), *marks]), np.max([np.max(values), *marks])
    margin = (high - low) / 20 or abs(high) / 2 or 1
    low, high = low - margin, high + margin
    counts, _ = np.histogram(values, BARS, (low, high), weights=weights)
    steps = 10 ** np.floor(np.log10((high - low) / 6)) * np.array([1, 2, 5, 10])
    step = steps[steps >= (high - low) / 6][0]
    ticks = step * np.arange(np.ceil(low / step), np.floor(high / step) + 1) + 0.0
    return Histogram(
        title,
        caption,
        (counts / counts.max()).tolist(),
        [((tick - low) / (high - low), f"{tick:.6g}") for tick in ticks],
        [(mark - low) / (high - low) for mark in marks],
    )


def _grid_charts(planned: Planned, main: Configuration) -> list[Histogram]:
    cases, transpose = planned.fingerprint.cases.values(), planned.plan.transpose
    shapes = np.array([shape_at(facts, transpose, main.spacing_mm) for facts in cases])
    spacings, sizes = [], []
    for position, axis in enumerate(transpose):
        name, target, patch = AXIS_NAMES[axis], main.spacing_mm[position], main.patch[position]
        found = [facts.spacing_mm[axis] for facts in cases]
        caption = f"in mm; the line is the target, {target:.4g}" if target else "in mm"
        spacings.append(_histogram(f"Spacing, {name}", caption, found, [target] if target else []))
        caption = f"in voxels, resampled; the line is the patch, {patch}"
        sizes.append(_histogram(f"Size, {name}", caption, shapes[:, position], [patch]))
    return spacings + sizes


def _intensity_chart(planned: Planned, index: int) -> Histogram:
    channel = planned.plan.channels[index]
    values, weights = foreground_intensities(planned.fingerprint, index)
    caption, marks = "the foreground, as stored", []
    if channel.scheme == "log":
        caption, values = "the foreground, as log(1 + x)", np.log1p(np.maximum(values, 0))
    if channel.scheme in ("window", "log"):
        marks = [channel.low, channel.high]
        caption += f"; the lines are the window, {channel.low:.5g} to {channel.high:.5g}"
    # Without the rarest values, which would squeeze the rest into one bar.
    ends = np.quantile(values, [0.002, 0.998], weights=weights, method="inverted_cdf")
    return _histogram(channel.name, caption, values.clip(*ends), marks, weights)


def _class_row(planned: Planned, value: int) -> dict[str, Any]:
    cases = [facts for facts in planned.fingerprint.cases.values() if value in facts.voxels]
    row = {"value": value, "name": value_name(planned.plan.labels, value), "cases": len(cases)}
    if not cases:
        return row
    extent = np.median([facts.extent_mm[value] for facts in cases], axis=0)
    return row | {
        "ml": np.quantile([facts.ml(value) for facts in cases], [0, 0.5, 1]).tolist(),
        "components": float(np.median([facts.components[value] for facts in cases])),
        "extent": dimensions(extent[list(planned.plan.transpose)].round(1)),
    }
