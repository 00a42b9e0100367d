"""What goes with each reference label map: its prediction, its scan and its dataset.json."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from autoseg.datasets.cases import Case, find_masks, list_scans, no_scans, some, stem_of
from autoseg.datasets.description import labels_from_json, read_keys
from autoseg.datasets.labels import Labels
from autoseg.errors import InputError
from autoseg.volumes.folders import absolute
from autoseg.volumes.io import check_exists


class Pairing(NamedTuple):
    cases: list[Case]
    predictions: dict[str, Path]
    notes: list[str]


def pair_cases(
    reference: Path, prediction: Path, images: str | Path | None, only_predicted: bool
) -> Pairing:
    """Match by case name. Two single files are a pair whatever their names."""
    references, predictions = _masks(reference), _masks(prediction)
    if reference.is_file() and prediction.is_file():
        predictions = dict.fromkeys(references, prediction)
    missing = [name for name in references if name not in predictions]
    if len(missing) == len(references):
        raise InputError(
            f"{prediction} has no mask for {some(missing)} in {reference}; it has "
            f"{some(predictions)}. Give each mask the name of its reference."
        )
    if missing and not only_predicted:
        raise InputError(
            f"{prediction} has no mask for {some(missing)} in {reference}. Predict what is "
            "missing, or leave it out of the scores with --only-predicted."
        )
    extra = [name for name in predictions if name not in references]
    notes = [
        f"Not scored, for lack of a {lacking}: {some(names)}."
        for lacking, names in (("prediction", missing), ("reference", extra))
        if names
    ]
    names = [name for name in references if name in predictions]
    scans = _scans(names, reference, images)
    cases = [Case(name, scans.get(name, ()), references[name]) for name in names]
    return Pairing(cases, predictions, notes)


def find_labels(reference: Path, given: str | Path | None) -> Labels | None:
    """From the dataset.json given, else from one in the references' folder or its parent."""
    folder = _folder(reference)
    beside = (at / "dataset.json" for at in (folder, folder.parent))
    path = Path(given) if given else next(filter(Path.exists, beside), None)
    return None if path is None else labels_from_json(read_keys(path), path)


def _folder(reference: Path) -> Path:
    return absolute(reference if reference.is_dir() else reference.parent)


def _masks(path: Path) -> dict[str, Path]:
    check_exists(path)
    masks = find_masks(path) if path.is_dir() else {stem_of(path): path}
    if not masks:
        raise no_scans(path)
    return masks


def _scans(
    names: Sequence[str], reference: Path, images: str | Path | None
) -> dict[str, tuple[Path]]:
    """The first channel of each case. Only scans that the user named have to be there."""
    folder = _folder(reference)
    if images is None:
        beside = folder.parent / folder.name.replace("labels", "images", 1)
        if beside == folder or not beside.is_dir():
            return {}
    place = beside if images is None else Path(images)
    check_exists(place)
    if place.is_file() and len(names) == 1:
        return {names[0]: (place,)}
    files = {stem_of(path): path for path in (list_scans(place) if place.is_dir() else [])}
    scans = {
        name: (path,) for name in names if (path := files.get(name, files.get(f"{name}_0000")))
    }
    if images is not None and (missing := [name for name in names if name not in scans]):
        raise InputError(f"{place} has no scan for {some(missing)}. Add it, or leave out --images.")
    return scans
