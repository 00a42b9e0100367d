"""Planning again without losing a user's edits or changing the folds under a trained model."""

from dataclasses import replace
from pathlib import Path

from autoseg.datasets.cases import find_masks, some
from autoseg.datasets.dataset import Dataset
from autoseg.errors import InputError
from autoseg.experiment_planning.channels import close_to
from autoseg.experiment_planning.plan import Plan
from autoseg.experiment_planning.plan_file import baseline, edited_parts, keep_edits, with_baseline
from autoseg.experiment_planning.planner import Options
from autoseg.experiment_planning.presets import find_preset
from autoseg.experiment_planning.splits import (
    Splits,
    find_nnunet_splits,
    make_splits,
    read_splits,
)
from autoseg.progress import log
from autoseg.records import digest
from autoseg.volumes.folders import visible


def choose_options(
    earlier: Plan | None,
    path: Path,
    folds: int | None,
    memory_gb: float | None,
    preset: str | None,
) -> Options:
    """What is asked for now, else what was asked for before or edited into the plan."""
    if earlier is None:
        return Options(folds, memory_gb or Options.memory_gb, preset)
    planned = baseline(earlier)
    asked = {
        key: getattr(earlier, key)
        for key in ("folds", "transpose")
        if key in earlier.asked or getattr(earlier, key) != getattr(planned, key)
    }
    options = Options(
        folds or asked.get("folds"),
        memory_gb or earlier.memory_gb,
        preset or earlier.preset,
        asked.get("transpose"),
    )
    if options.folds == 1:
        raise InputError(f'{path}: "folds" is 1, but must be at least 2. Correct it.')
    edits = edited_parts(earlier)
    derived_from = (options.memory_gb, options.preset, earlier.transpose)
    if edits and derived_from != (planned.memory_gb, planned.preset, planned.transpose):
        raise InputError(
            f"{path} has edits in {some(edits)}, made before the preset, the memory or the "
            "transpose changed. Undo them and make them again afterwards, or discard all edits "
            "with --overwrite."
        )
    # Edited patches and mirror axes mean the axes that they were written for.
    return replace(options, transpose=earlier.transpose) if edits else options


def carry_over(earlier: Plan | None, fresh: Plan, path: Path, results: Path) -> Plan:
    if earlier is None:
        return with_baseline(fresh, fresh)
    before = baseline(earlier).channels
    if len(before) == len(fresh.channels) and all(map(close_to, before, fresh.channels)):
        fresh = replace(fresh, channels=before)
    # Stopped runs go on as planned: more axes are only ever a small gain.
    if earlier.transpose == fresh.transpose and (earlier.preset, fresh.preset) == (None, None):
        axes = tuple(axis for axis in fresh.mirror_axes if axis in baseline(earlier).mirror_axes)
        fresh = replace(fresh, mirror_axes=axes)
    if any(results.glob("*/fold_*")):
        fresh = _keep_spacing(baseline(earlier), fresh)
    if edits := edited_parts(earlier):
        log.info(f"Keeping the edits of {some(edits)} in {path}; --overwrite discards them.")
    return keep_edits(earlier, fresh)


def _keep_spacing(earlier: Plan, fresh: Plan) -> Plan:
    """In version 0.1 every preset took the median spacing, and its runs must be able to go on."""
    if not (fresh.preset and find_preset(fresh.preset).spacing_mm):
        return fresh
    same = (earlier.preset, earlier.transpose) == (fresh.preset, fresh.transpose)
    if not same or earlier.configurations == fresh.configurations:
        return fresh
    reason = "the one that earlier runs trained at; --overwrite takes the preset's"
    log.info(f"The spacing stays {reason}.")
    reasons = fresh.reasons | {"spacing_mm": reason}
    return replace(fresh, configurations=earlier.configurations, reasons=reasons)


def choose_splits(
    dataset: Dataset, path: Path, earlier: Plan | None, options: Options, overwrite: bool
) -> tuple[Splits, Path, str]:
    """The splits, the file that answers for them, and the reason."""
    stored = read_splits(path) if path.exists() and not overwrite else None
    if theirs := find_nnunet_splits(dataset):
        splits, source, reason = read_splits(theirs), theirs, f"as in nnU-Net's {theirs.name}"
    else:
        preset = find_preset(options.preset) if options.preset else None
        (splits, reason), source = make_splits(dataset, options.folds, preset), dataset.folder
    if stored and stored != splits and (earlier is None or digest(stored) != earlier.splits_digest):
        _check_count(stored, path, options, "discard it with --overwrite")
        return stored, path, f"as written by hand in {path.name}"
    _check_count(splits, source, options, "remove that file")
    return splits, source, reason


def _check_count(splits: Splits, source: Path, options: Options, way_out: str) -> None:
    if options.folds not in (None, len(splits)):
        raise InputError(
            f"{options.folds} folds were asked for, but {source} has {len(splits)}. "
            f"Give --folds {len(splits)} to keep those, or {way_out}."
        )


def check_trained_folds(splits: Splits, path: Path, results: Path) -> None:
    """Refuse `splits` if a run in `results` has used other folds."""
    stored = read_splits(path) if path.exists() else None
    upset = []
    for run in sorted(results.glob("*/fold_*")):
        number = run.name.removeprefix("fold_")
        if not (number.isdecimal() and run.is_dir() and visible(run)):
            continue
        fold = slice(int(number), int(number) + 1)
        if stored is not None:
            changed = stored[fold] != splits[fold]
        else:  # the old splits are gone, but a finished run shows which cases it held out
            scored = find_masks(run / "validation") if (run / "validation").is_dir() else {}
            changed = not scored.keys() <= {name for split in splits[fold] for name in split.val}
        if changed:
            upset.append(str(run))
    if upset:
        raise InputError(
            f"Planning again would change the folds in {path}, on which {some(upset, 3)} "
            "trained. Use another workspace with --root, or give --overwrite to change them all "
            "the same, which discards any edits too."
        )
