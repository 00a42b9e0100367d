"""The two public COVID-19 CT sets of the DM²T-Net paper, as they are downloaded."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from autoseg.datasets.cases import Case, find_images, list_scans, stem_of
from autoseg.errors import raise_faults
from autoseg.experiment_planning.converters.conversion import (
    Conversion,
    by_name,
    folders_named,
    orphans,
)
from autoseg.volumes.io import read_volume
from autoseg.volumes.volume import Volume

LABELS = {"infection": 1}
RADIOPAEDIA_WINDOW_HU = (-1250, 250)


def p20(source: Path, unlabelled: Path | None = None) -> Conversion:
    scans, masks = (
        by_name(
            (_short_name(stem_of(path)), path)
            for folder in folders_named(source, pattern)
            for path in list_scans(folder)
        )
        for pattern in ("COVID-19-CT-Seg_20cases|ct_scans", "Infection_Mask")
    )
    unmasked = [
        f"{path} has no mask of the case {name} in Infection_Mask. Download the masks again."
        for name, path in scans.items()
        if name not in masks
    ]
    raise_faults(unmasked + orphans(masks, scans))
    cases = [Case(name, (path,), masks[name]) for name, path in scans.items()]
    if unlabelled is not None:
        extra = find_images(Path(unlabelled), 1)
        cases += [Case(_short_name(name), paths) for name, paths in extra.items()]
    return Conversion(
        "COVID19P20",
        cases,
        ("CT",),
        LABELS,
        patients={case.name: _patient(case.name) for case in cases},
        strata={name: name.partition("_")[0] for name in scans},
        read_scan=_read_in_hounsfield,
    )


def mosmed(source: Path) -> Conversion:
    masks = by_name(
        (stem_of(path).removesuffix("_mask"), path)
        for folder in folders_named(source, "masks")
        for path in list_scans(folder)
    )
    scans = by_name(
        (stem_of(path), path)
        for folder in folders_named(source, "CT-0|CT-1|CT-2|CT-3|CT-4")
        for path in list_scans(folder)
    )
    raise_faults(orphans(masks, scans))
    cases = [
        Case(name, (path,), masks.get(name))
        for name, path in scans.items()
        if name in masks or path.parent.name.upper() != "CT-0"  # CT-0: no signs of pneumonia
    ]
    return Conversion("MosMed", cases, ("CT",), LABELS)


def _short_name(stem: str) -> str:
    """A much-used copy of P20 has longer names for the scans than for the masks."""
    return re.sub(r"(?<=_)org_(covid-19-pneumonia-)?|-dcm$", "", stem)


def _patient(name: str) -> str:
    """In radiopaedia_<case>_<study>_<series>, the case is the patient."""
    match = re.match(r"radiopaedia_\d+", name)
    return match[0] if match else name


def _read_in_hounsfield(path: Path) -> Volume:
    """Radiopaedia's scans were windowed and stored as 0 to 255. Chest CT in HU has air below 0."""
    scan = read_volume(path)
    if scan.data.min() < 0 or scan.data.max() > 255.5:
        return scan
    low, high = RADIOPAEDIA_WINDOW_HU
    return replace(scan, data=scan.data.astype(np.float32) * ((high - low) / 255) + low)
