"""For models whose reader, one of nnU-Net's, takes a scan's axes as they are stored."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from autoseg.datasets.cases import some
from autoseg.errors import InputError
from autoseg.experiment_planning.preprocess import PICTURE_READER
from autoseg.inference.model import Model
from autoseg.inference.pipeline import run_cases
from autoseg.progress import log
from autoseg.volumes.io import read_volume
from autoseg.volumes.orientation import Orientation

TOWARDS = ("SI", "AP", "RL")  # along each canonical axis, and against it


def check_stored_order(models: Sequence[Model], cases: Mapping[str, Sequence[Path]]) -> None:
    """The model does not record its training scans' order, but of two orders one must be wrong."""
    stages = (stage.card.preprocessing for model in models for stage in (model, *model.previous))
    if all(stage.reorient or stage.imported == PICTURE_READER for stage in stages):
        return
    # A scan that cannot be read is refused later, without stopping the others.
    found, _ = run_cases(
        list(cases),
        lambda case: read_volume(cases[case][0]),
        lambda volume: _axis_codes(Orientation.of(volume.affine)),
        lambda case, _, codes: (codes, case),
        "Checking",
    )
    orders = defaultdict(list)
    for codes, case in sorted(found):
        orders[codes].append(case)
    need = (
        "This model depends on the order in which a scan's axes are stored, since nnU-Net trained "
        "it without reorienting."
    )
    if len(orders) > 1:
        listed = "; ".join(f"{codes}: {some(names)}" for codes, names in orders.items())
        raise InputError(
            f"{need} These scans are stored in {len(orders)} orders ({listed}). Store them all as "
            "its training scans were. If those were mixed too, give --force."
        )
    for codes in orders:
        log.info(f"{need} The input is stored as {codes}; its training scans must have been too.")


def _axis_codes(orientation: Orientation) -> str:
    """Where x, y and z point, as nibabel writes it: RAS, LPS and so on."""
    turns = sorted(zip(orientation.axes, orientation.flips, TOWARDS, strict=True), reverse=True)
    return "".join(letters[flip] for _, flip, letters in turns)
