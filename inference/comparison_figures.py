"""Which cases and which runs a comparison's figures show."""

from collections.abc import Mapping, Sequence

import numpy as np

from autoseg.datasets.cases import Case
from autoseg.datasets.labels import Labels
from autoseg.evaluation.figures import PIXELS, Picture, loss_curves, panel_grid, slice_row
from autoseg.evaluation.overlays import load_scene
from autoseg.evaluation.report import worst_first
from autoseg.evaluation.solids import error_views
from autoseg.evaluation.standings import Table
from autoseg.evaluation.summary import nanmean
from autoseg.inference.comparison_runs import Run, Scored
from autoseg.inference.layout import TEACHER
from autoseg.inference.scale_figures import draw_scales

MAX_METHODS = 10  # side by side
RANKS = {"median": 0.5, "worst": 0.0, "best": 1.0}  # the cases shown, by all methods' mean Dice


def draw_figures(
    scored: Sequence[Scored], table: Table, cases: Mapping[str, Case], labels: Labels
) -> list[Picture]:
    leading = [row.method for row in table.ranked[:MAX_METHODS]]
    shown = [member for member in scored if member.run.title in leading]
    dice = nanmean([member.entry.table(table.cases, "dice") for member in shown])
    if not (order := worst_first(dice)):
        return []
    picked: dict[int, str] = {}
    for rank, share in RANKS.items():
        picked.setdefault(order[round(share * (len(order) - 1))], rank)
    columns = ["Scan", "Reference", *(member.run.title for member in shown)]
    whole, zoomed, others = {}, {}, []
    for index in (index for index in order if index in picked):
        case, worst = cases[table.cases[index]], int(np.nanargmin(dice[index]))
        structure = labels.structures[worst]
        scene = load_scene(case, [member.mask(case) for member in shown], structure, labels)
        name = f"{case.name} ({picked[index]}), {structure.name}"
        whole[name], zoomed[name] = slice_row(scene, zoom=False), slice_row(scene, zoom=True)
        if picked[index] == "median":
            if len(scene.axes) == 3:
                caption = f"{name}. Green is under-segmented, red over-segmented, yellow right."
                png = panel_grid(columns[1:], error_views(scene, PIXELS))
                others.append(Picture("errors_3d", "Errors in 3D", caption, png))
            others += [picture for m in shown for picture in _scales(m, case, worst)]
    caption = "Each case's worst structure, on the slice that best shows the errors:"
    return [
        Picture("methods", "Methods side by side", caption, panel_grid(columns, whole), True),
        Picture("zoomed", "Zoomed overlays", caption, panel_grid(columns, zoomed), True),
        *others,
        *_curves([member.run for member in scored]),
    ]


def _scales(member: Scored, case: Case, structure: int) -> list[Picture]:
    """None for a cascade, whose input cannot be made from a scan alone."""
    run, place = member.run, member.places[case.name]
    # The fold that held the case out. Every fold did so with a case of another data set.
    fold = place.parent if place.parent in run.cards else next(iter(run.cards))
    if not (fold / TEACHER).exists() or run.cards[fold].cascade:
        return []
    caption = (
        f"The probability of {run.cards[fold].labels.structures[structure].name} from each head, "
        f"black for 0 and white for 1, in a patch of {case.name}."
    )
    title, png = f"Teacher and student: {run.title}", draw_scales(fold, case, structure)
    return [Picture(f"scales_{run.folder.name}", title, caption, png)]


def _curves(runs: Sequence[Run]) -> list[Picture]:
    logs = {run.title: next(iter(run.cards)) / "log.jsonl" for run in runs}
    if not (logs := {title: path for title, path in logs.items() if path.exists()}):
        return []
    caption = "Each method's first fold. Methods have different losses, so levels do not compare."
    return [Picture("curves", "Losses", caption, loss_curves(logs))]
