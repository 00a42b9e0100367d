"""The window, patch and protocol of each paper's experiments."""

from dataclasses import dataclass
from typing import Literal

from autoseg.errors import InputError
from autoseg.experiment_planning.plan import Shape

Paper = Literal["dm2t", "vestibule"]


@dataclass(frozen=True)
class Preset:
    paper: Paper
    source: str
    window_hu: tuple[float, float]  # mapped to [0, 1]
    patch: Shape
    folds: int | None  # None: one fixed split into training, validation and test cases
    levels: int | None = None  # each halves every axis; None: as the spacing suggests
    spacing_mm: tuple[float, float, float] | None = None  # along the patch's axes; None: the median


BATCH = 2  # labelled patches, in both papers
BATCH_2D = 16  # slices; the papers give none for their 2D baselines
HELD_OUT = 10 / 102  # of a fixed split, for validation and again for test
LUNG_HU, BONE_HU = (-1000.0, 400.0), (-1300.0, 2700.0)
PRESETS = {
    "p20": Preset("dm2t", "DM²T-Net on COVID-19-P20", LUNG_HU, (64, 160, 160), 2, levels=5),
    "mosmed": Preset(
        "dm2t",
        "DM²T-Net on MosMedData",
        LUNG_HU,
        (32, 160, 160),
        5,
        levels=5,
        spacing_mm=(8.0, 1.62, 1.62),  # the paper gives none; this is from its authors' code
    ),
    "vestibule": Preset("vestibule", "the hybrid vestibule network", BONE_HU, (8, 224, 224), None),
}


def find_preset(name: str) -> Preset:
    if name not in PRESETS:
        raise InputError(f'"preset" is {name!r}. Choose from {", ".join(PRESETS)}.')
    return PRESETS[name]
