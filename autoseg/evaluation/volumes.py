"""The size and the lesion count of each predicted structure: the rows of volumes.csv."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path

import numpy as np

from autoseg.datasets.cases import stem_of
from autoseg.datasets.labels import Labels
from autoseg.evaluation.masks import structure_masks
from autoseg.evaluation.tables import read_csv
from autoseg.volumes.label_maps import components
from autoseg.volumes.volume import Volume

VOLUMES_FILE = "volumes.csv"
TRAINED_ON = "trained_on"  # a column: whether the model learnt from that very scan


def structure_volumes(
    name: str, mask: np.ndarray, affine: np.ndarray, labels: Labels
) -> list[dict[str, object]]:
    """A row for each structure of a (Z, Y, X) map of label values."""
    voxel_ml = Volume(mask[None], affine).voxel_ml
    masks = structure_masks([mask], labels)
    return [
        {
            "case": name,
            "label": structure.label,
            "name": structure.name,
            "volume_ml": int(np.count_nonzero(voxels)) * voxel_ml,
            "lesions": components(voxels)[1],
        }
        for structure, (voxels,) in zip(labels.structures, masks, strict=True)
    ]


def training_scans(masks: Mapping[str, Path]) -> list[str]:
    """The cases whose masks, by the tables beside them, are of their model's training scans."""

    @cache
    def marked(table: Path) -> set[str]:
        rows = read_csv(table) if table.is_file() else []
        return {row.get("case", "") for row in rows if row.get(TRAINED_ON) == str(True)}

    return [
        name
        for name, mask in masks.items()
        if stem_of(mask) in marked(mask.with_name(VOLUMES_FILE))
        or marked(mask.with_name(f"{stem_of(mask)}_{VOLUMES_FILE}"))
    ]
