"""Where the parts of a model folder lie. Nothing here needs a network to be built."""

import re
from collections.abc import Sequence
from pathlib import Path

from autoseg.errors import InputError
from autoseg.inference.card import ModelCard
from autoseg.records import read_record

CARD = "model.json"
WEIGHTS = "weights.safetensors"
TEACHER = "teacher.safetensors"
PREVIOUS_STAGE = "previous_stage"

Folds = Sequence[str | int] | None  # numbers or "all"; None for every finished one


def read_card(folder: str | Path) -> ModelCard:
    return read_record(ModelCard, inside(Path(folder) / CARD, Path(folder)))


def inside(path: Path, root: Path) -> Path:
    """`path`, if it is an ordinary file or folder that no link takes out of `root`."""
    if not (path.is_file() or path.is_dir()):
        raise InputError(
            f"{path} is missing or is not an ordinary file. Get the whole model folder."
        )
    if not path.resolve().is_relative_to(root.resolve()):
        raise InputError(
            f"{path} is a link to {path.resolve()}, outside the model folder. If you trust it, "
            "copy the folder with `cp -rL`."
        )
    return path


def finished_folds(run: Path, marker: str = CARD) -> list[Path]:
    """Every numbered fold that holds the file `marker`, else fold_all if it does."""
    found = {
        path.parent.name.removeprefix("fold_"): path.parent for path in run.glob(f"fold_*/{marker}")
    }
    numbered = sorted((name for name in found if re.fullmatch("[0-9]+", name)), key=int)
    return [found[name] for name in numbered or ["all"] if name in found]


def choose_folds(folder: Path, folds: Folds, marker: str) -> list[Path]:
    """`folder` if it is one fold, else those named, else the finished ones."""
    if not folder.is_dir():
        raise InputError(f"The model {folder} is not a folder. Name a run's folder or a fold's.")
    if (folder / marker).exists():
        if folds and {f"fold_{fold}" for fold in folds} != {folder.resolve().name}:
            raise InputError(f"{folder} is one fold already. Leave out -f, or name its parent.")
        return [folder]
    finished = finished_folds(folder, marker)
    chosen = [folder / f"fold_{fold}" for fold in dict.fromkeys(folds or ())] or finished
    missing = [fold for fold in chosen if not (fold / marker).exists()]
    if missing or not chosen:
        others = ", ".join(fold.name for fold in finished) or "none"
        raise InputError(
            f"{missing[0] if missing else folder} holds no finished model: it has no {marker}. "
            f"Finished folds there: {others}. Finish the training, or name another model or fold."
        )
    return chosen
