"""From the structures of RT Structure Sets to classes, and to label maps."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from autoseg.errors import InputError, raise_faults
from autoseg.progress import log
from autoseg.volumes.dicom.slices import read_file
from autoseg.volumes.outlines import skipped_slices
from autoseg.volumes.rtstruct import StructureSet, structure_set
from autoseg.volumes.volume import Volume

Classes = dict[str, set[str]]  # each one's name, and its structures' names in folded case


def choose_classes(wanted: Sequence[str], structure_sets: list[StructureSet]) -> Classes:
    found = {name.casefold(): name for contours in structure_sets for name in contours.contours}
    classes = {} if wanted else {found[key]: {key} for key in sorted(found)}
    for text in wanted:
        name, _, members = text.partition("=")
        parts = members.split(",") if members else [name]
        classes.setdefault(name, set()).update(part.strip().casefold() for part in parts)
    asked = set().union(*classes.values())
    if unknown := sorted(asked - found.keys()):
        raise InputError(
            f"No RTSTRUCT has the structures {unknown}. Choose from {sorted(found.values())}."
        )
    faults = []
    for contours in structure_sets:
        held = {name.casefold() for name in contours.contours}
        absent = [name for name, members in classes.items() if not members & held]
        if len(absent) == len(classes):
            faults.append(
                f"{contours.source} has none of {absent}, only {list(contours.contours)}. Give "
                "each spelling, as in --structures tumour=GTV,GTV_1, or remove the file."
            )
        elif absent:
            log.warning(f"{contours.source} lacks {absent}, which will count as background there.")
    raise_faults(faults)
    return classes


def label_values(classes: Classes) -> dict[str, int]:
    """The classes count from 1. The ignore label follows them, unless it is one of them."""
    names = ["ignore" if name.lower() == "ignore" else name for name in classes]
    return {"ignore": len(names) + 1} | {name: value for value, name in enumerate(names, 1)}


def paint(classes: Classes, path: Path, like: Volume) -> Volume:
    """The largest class first, so that a tumour shows within its organ.

    Where a class skips slices, their background is ignored. So are larger classes, but only where
    the class is likely to lie.
    """
    contours, grid = structure_set(read_file(path)), like.header
    ignore = label_values(classes)["ignore"]
    mask = np.zeros(grid.stored_shape, np.min_scalar_type(len(classes) + 1))
    layers = []
    for value, (title, members) in enumerate(classes.items(), 1):
        drawn, likely = np.zeros((2, *mask.shape), bool)
        for name in (name for name in contours.contours if name.casefold() in members):
            inside = contours.rasterise(name, grid)
            drawn |= inside
            for gap, pixels in skipped_slices(inside):
                likely[gap] |= pixels
        if (skipped := likely.any(axis=(1, 2))).any():
            log.info(f'{path}: "{title}" skips {skipped.sum()} slices, which count as not drawn.')
            mask[skipped] = ignore
        layers.append((value, np.flatnonzero(drawn), np.flatnonzero(likely)))
    for value, voxels, unsure in sorted(layers, key=lambda layer: -sum(map(len, layer[1:]))):
        mask.flat[unsure] = ignore
        mask.flat[voxels] = value
    return replace(like, data=grid.place_labels(mask)[None], source=path)
