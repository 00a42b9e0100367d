"""`compare`, the function behind autoseg_compare."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from autoseg import ranks
from autoseg.datasets.cases import Case, some
from autoseg.device import Hardware, choose_hardware
from autoseg.errors import InputError
from autoseg.evaluation.figures import Picture
from autoseg.evaluation.scores import METRICS
from autoseg.evaluation.standings import Table, tabulate
from autoseg.evaluation.standings_report import Comparison, write_comparison
from autoseg.experiment_planning.planned import Planned, load_planned
from autoseg.files import locked
from autoseg.inference.choosing import TUNED, is_tuned
from autoseg.inference.comparison_choice import Chosen, choose
from autoseg.inference.comparison_figures import draw_figures
from autoseg.inference.comparison_runs import Run, Scored, find_runs, mean_slices
from autoseg.inference.comparison_transfer import score_on
from autoseg.inference.selection import record_best

FOLDER = "comparison"


@dataclass(frozen=True)
class Contest:
    """Runs scored on one set of cases, and the table that they make."""

    scored: list[Scored]
    cases: Mapping[str, Case]
    planned: Planned
    table: Table

    def figures(self) -> list[Picture]:
        return draw_figures(self.scored, self.table, self.cases, self.planned.plan.labels)


def compare(
    dataset: str | int | Path,
    *,
    root: str | Path | None = None,
    methods: Sequence[str] = (),
    on: str | int | Path | None = None,
    quick: bool = False,
    device: str | None = None,
) -> Comparison:
    """Compare a data set's finished runs, and record the best model or ensemble for prediction.

    `methods` names run folders, and defaults to all. `quick` predicts nothing: the best single
    run is recorded as it is. With `on`, the runs are scored on that data set instead, and
    nothing is recorded.
    """
    hardware, planned = choose_hardware(device), load_planned(dataset, root)
    name = planned.dataset.name
    runs = find_runs(planned.workspace.results(name), methods)
    if on is not None:
        other = load_planned(on, root)
        return publish(
            name, transfer_folder(planned, other), [on_other(runs, planned, other, device)]
        )
    validation, test = (held_out(runs, planned, part) for part in ("validation", "test"))
    if not (contests := [contest for contest in (validation, test) if contest]):
        raise InputError(
            f"No run of {name} has held-out scores. Train a numbered fold, or score the runs on "
            "another data set with --on."
        )
    notes = _choose_and_record(validation, None if quick else hardware) if validation else []
    return publish(name, comparison_folder(planned), contests, notes)


def publish(
    title: str,
    folder: Path,
    contests: Sequence[Contest],
    notes: Sequence[str] = (),
    metrics: Sequence[str] = tuple(METRICS),
) -> Comparison:
    """Write every contest's table, and the figures of the first."""
    comparison = Comparison(title, folder, [contest.table for contest in contests], notes, metrics)

    def write() -> None:
        with locked(folder):
            write_comparison(comparison, contests[0].figures())

    ranks.on_first(write)
    return comparison


def comparison_folder(planned: Planned) -> Path:
    return planned.workspace.results(planned.dataset.name) / FOLDER


def transfer_folder(planned: Planned, other: Planned) -> Path:
    return comparison_folder(planned) / f"on_{other.dataset.name}"


def held_out(runs: Sequence[Run], planned: Planned, part: str) -> Contest | None:
    """The runs' "validation" or "test" scores; None if no run has any."""
    slices, dataset = mean_slices(planned), planned.dataset
    every = [run.scored(part, slices) for run in runs]
    if not (scored := [member for member in every if member.places]):
        return None
    cases = dataset.train if part == "validation" else dataset.train | dataset.test
    for member in scored:
        if gone := sorted(member.places.keys() - cases.keys()):
            raise InputError(
                f"{member.run.folder} was scored on {some(gone)}, which {dataset.folder} no longer "
                "has. Train it again, or leave it out with --methods."
            )
    table = tabulate(part.capitalize(), [member.entry for member in scored], dataset.patients)
    notes = list(table.notes)
    if without := [member.run.title for member in every if not member.places]:
        notes.append(f"Left out, for lack of {part} scores: {some(without)}.")
    tuned = [m.run.title for m in scored if any(map(is_tuned, m.run.cards.values()))]
    if part == "validation" and tuned:
        notes.append(f"{some(tuned)}: {TUNED}")
    if part == "test" and any(len(member.run.cards) > 1 for member in scored):
        notes.append("Each case has the mean of its scores under the single folds' models.")
    return Contest(scored, cases, planned, replace(table, notes=notes))


def on_other(runs: Sequence[Run], planned: Planned, other: Planned, device: str | None) -> Contest:
    scored = score_on(runs, other, transfer_folder(planned, other), mean_slices(planned), device)
    title = f"Trained on {planned.dataset.name}, scored on {other.dataset.name}"
    table = tabulate(title, [member.entry for member in scored], other.dataset.patients)
    note = f"All folds predict together. Times are those of one fold on {planned.dataset.name}."
    return Contest(scored, other.dataset.train, other, replace(table, notes=[note]))


def _choose_and_record(validation: Contest, hardware: Hardware | None) -> list[str]:
    """Without `hardware` nothing is predicted. Returns what to tell the user."""
    table = validation.table
    if hardware is None:
        best = next(m.run for m in validation.scored if m.run.title == table.ranked[0].method)
        chosen = Chosen([best], None, [])
    else:
        chosen = choose(validation.scored, table, validation.cases, hardware)
    record_best(chosen.runs[0].folder.parent, [run.folder for run in chosen.runs], chosen.choices)
    how = f", with {chosen.choices.describe()}" if chosen.choices else ""
    titles = " + ".join(run.title for run in chosen.runs)
    return [*chosen.reasons, f"autoseg_predict now uses {titles}{how}."]
