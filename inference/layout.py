"""Where the parts of a model folder lie. Nothing here needs a network to be built."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from autoseg.datasets.cases import some
from autoseg.errors import InputError
from autoseg.inference.card import ModelCard
from autoseg.progress import log
from autoseg.records import read_record

CARD = "model.json"
WEIGHTS = "weights.safetensors"
TEACHER = "teacher.safetensors"
PREVIOUS_STAGE = "previous_stage"

TRIAL_SHARE = 2 / 3  # of a run's most steps; a fold with fewer was only a trial

Folds = Sequence[str | int] | None  # numbers or "all"; None for the default ones


def read_card(folder: str | Path) -> ModelCard:
    return read_record(ModelCard, ordinary(Path(folder) / CARD))


def ordinary(path: Path) -> Path:
    """`path`, if it is an ordinary file or a link to one. Reading a pipe would wait for ever."""
    if path.is_symlink() and not path.exists():
        raise InputError(
            f"{path} is a link to {path.readlink()}, which does not exist. Fetch the model's "
            "files, or copy it again with `cp -rL`."
        )
    if not path.is_file():
        raise InputError(
            f"{path} is missing or is not an ordinary file. Get the whole model folder."
        )
    return path


def finished_folds(run: Path, marker: str = CARD) -> list[Path]:
    """Every numbered fold that holds the file `marker`, else fold_all if it does."""
    return _numbered_else_all(_folds(run, marker))


def default_folds(run: Path, marker: str = CARD) -> list[Path]:
    """As `finished_folds`, but without short trials beside a longer training."""
    folds = _folds(run, marker)
    if marker == CARD and len(folds) > 1:
        made = {fold: read_card(fold).provenance for fold in folds}
        longest = max(made.values(), key=lambda each: each.steps)
        # In the same --time, a slower machine takes fewer steps. That makes no trial.
        length = longest.settings.get("length", object())
        folds = [
            fold
            for fold, each in made.items()
            if each.steps >= TRIAL_SHARE * longest.steps or each.settings.get("length") == length
        ]
    return _numbered_else_all(folds)


def _folds(run: Path, marker: str) -> list[Path]:
    # A broken link counts, or a fold that was not fetched would drop out of the ensemble unsaid.
    folders = (folder for folder in run.glob("fold_*") if os.path.lexists(folder / marker))
    return [folder for folder in folders if re.fullmatch("fold_([0-9]+|all)", folder.name)]


def _numbered_else_all(folds: list[Path]) -> list[Path]:
    numbered = [fold for fold in folds if fold.name != "fold_all"]
    return sorted(numbered, key=lambda fold: int(fold.name.removeprefix("fold_"))) or folds


def choose_folds(folder: Path, folds: Folds, marker: str) -> list[Path]:
    """`folder` if it is one fold, else those named, else the default ones."""
    if not folder.is_dir():
        raise InputError(f"The model {folder} is not a folder. Name a run's folder or a fold's.")
    if os.path.lexists(folder / marker):
        if any(f"fold_{fold}" not in (folder.name, folder.resolve().name) for fold in folds or ()):
            raise InputError(f"{folder} is one fold already. Leave out -f, or name its parent.")
        return [folder]
    named = [folder / f"fold_{fold}" for fold in dict.fromkeys(folds or ())]
    chosen = named or default_folds(folder, marker)
    missing = [fold for fold in chosen if not os.path.lexists(fold / marker)]
    if missing or not chosen:
        others = ", ".join(sorted(fold.name for fold in _folds(folder, marker))) or "none"
        raise InputError(
            f"{missing[0] if missing else folder} holds no finished model: it has no {marker}. "
            f"Finished folds there: {others}. Finish the training, or name another model or fold."
        )
    if not named and (trials := sorted({*finished_folds(folder, marker)} - {*chosen})):
        log.info(
            f"Leaving out {some(fold.name for fold in trials)} of {folder}: "
            f"{some(fold.name for fold in chosen)} trained for longer. -f names the folds to use."
        )
    return chosen
