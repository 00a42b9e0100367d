"""The size and the lesion count of each predicted structure: the rows of volumes.csv."""

import numpy as np

from autoseg.datasets.labels import Labels
from autoseg.evaluation.masks import structure_masks
from autoseg.volumes.label_maps import components
from autoseg.volumes.volume import Volume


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
