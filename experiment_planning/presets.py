"""The window, patch and protocol of each paper's experiments."""

from dataclasses import dataclass

from autoseg.errors import InputError
from autoseg.experiment_planning.plan import Shape


@dataclass(frozen=True)
class Preset:
    source: str
    window_hu: tuple[float, float]  # mapped to [0, 1]
    patch: Shape
    folds: int | None  # None: one fixed split into training, validation and test cases
    levels: int | None = None  # each halves every axis; None: as the spacing suggests


BATCH = 2  # labelled patches, in both papers
BATCH_2D = 16  # slices; the papers give none for their 2D baselines
HELD_OUT = 10 / 102  # of a fixed split, for validation and again for test
PRESETS = {
    "p20": Preset("DM²T-Net on COVID-19-P20", (-1000.0, 400.0), (64, 160, 160), 2, levels=5),
    "mosmed": Preset("DM²T-Net on MosMedData", (-1000.0, 400.0), (32, 160, 160), 5, levels=5),
    "vestibule": Preset("the hybrid vestibule network", (-1300.0, 2700.0), (8, 224, 224), None),
}


def find_preset(name: str) -> Preset:
    if name not in PRESETS:
        raise InputError(f'"preset" is {name!r}. Choose from {", ".join(PRESETS)}.')
    return PRESETS[name]
