"""Trainers by name: those built in, and those of the entry point group `autoseg.trainers`."""

from importlib.metadata import EntryPoint, entry_points
from typing import TYPE_CHECKING, Any

from autoseg.errors import InputError
from autoseg.inference.selection import trainer_key

if TYPE_CHECKING:
    from autoseg.trainers.base import Trainer

GROUP = "autoseg.trainers"
MODULES = {
    "Auto": "auto",
    "DM2T": "dm2t",
    "HybridVestibule": "vestibule",
    "nnUNet": "nnunet",
    "UAMT": "uamt",
    "UNet": "baselines",
    "UNetPlusPlus": "baselines",
    "DLA": "baselines",
    "VNet": "baselines",
    "DeepLabV3Plus": "vestibule_baselines",
    "Vestibule2D": "vestibule_baselines",
    "DSD": "vestibule_baselines",
}


def find_trainer(name: str) -> tuple[str, type["Trainer[Any]"]]:
    """The trainer's proper name and its class. Case and an ending `Trainer` are ignored."""
    points = [
        *(EntryPoint(n, f"{GROUP}.methods.{m}:{n}Trainer", GROUP) for n, m in MODULES.items()),
        *entry_points(group=GROUP),
    ]
    found = [point for point in points if trainer_key(point.name) == trainer_key(name)]
    if not found:
        choices = ", ".join(point.name for point in points)
        raise InputError(f"There is no trainer {name!r}. Choose from: {choices}.")
    if len({point.value for point in found}) > 1:
        raise InputError(
            f"{' and '.join(point.value for point in found)} are all named {name!r}. "
            "Rename your own trainer's entry point."
        )
    return found[0].name, found[0].load()
