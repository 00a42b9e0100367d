"""Small data sets that are easy to learn, written with plain nibabel."""

import json
from pathlib import Path

import nibabel as nib
import numpy as np


def save_nifti(path, data, spacing=(2, 1, 1)):
    """Store (Z, Y, X) `data` with (z, y, x) `spacing`, already in the canonical orientation."""
    affine = np.diag([*spacing[::-1], 1.0])
    affine[:3, 3] = -12, 7, 30
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.save(nib.Nifti1Image(data.T, affine), path)
    return path


def blob_case(rng, shape=(24, 40, 32), classes=2, channels=("CT",), speckle=0):
    """An int16 image (C, Z, Y, X) and its uint8 mask: an off-centre ellipsoid for each class.

    The share `speckle` of the background is as bright as a class, so that only a voxel's
    surroundings tell what it is.
    """
    grid = np.stack(np.meshgrid(*((np.arange(n) + 0.5) / n for n in shape), indexing="ij"), -1)
    mask = np.zeros(shape, np.uint8)
    for value in range(1, classes + 1):
        # The classes lie in a row along Y, so they never overlap.
        centre = np.array([0.42, 0.1 + 0.75 * (value - 0.5) / classes, 0.6])
        centre += rng.uniform(-1, 1, 3) * (0.08, 0.04 / classes, 0.08)
        radii = rng.uniform(0.8, 1, 3) * (0.28, 0.32 / classes, 0.24)
        mask[(((grid - centre) / radii) ** 2).sum(-1) < 1] = value
    levels = mask
    if speckle:
        decoys = rng.integers(1, classes + 1, shape) * (rng.random(shape) < speckle)
        levels = np.where(mask, mask, decoys)
    image = [
        (-100 if name.upper() == "CT" else 200) + 150.0 * levels + rng.normal(0, 20, shape)
        for name in channels
    ]
    return np.stack(image).astype(np.int16), mask


def make_dataset(
    root,
    cases=6,
    shape=(24, 40, 32),
    spacing=(2, 1, 1),
    classes=2,
    channels=("CT",),
    unlabelled=0,
    test=0,
    seed=0,
    name="Dataset001_Blobs",
    speckle=0,
):
    """Write `root/raw/name` with case_00..., extra_00... (unlabelled) and test_00...; return it."""
    folder = Path(root) / "raw" / name
    rng = np.random.default_rng(seed)
    parts = [("Tr", "case", cases), ("Un", "extra", unlabelled), ("Ts", "test", test)]
    for part, prefix, count in parts:
        for number in range(count):
            case = f"{prefix}_{number:02}"
            image, mask = blob_case(rng, shape, classes, channels, speckle)
            for index, channel in enumerate(image):
                save_nifti(folder / f"images{part}/{case}_{index:04}.nii.gz", channel, spacing)
            if part != "Un":
                save_nifti(folder / f"labels{part}/{case}.nii.gz", mask, spacing)
    description = {
        "channel_names": dict(enumerate(channels)),
        "labels": {"background": 0, **{f"blob{v}": v for v in range(1, classes + 1)}},
        "numTraining": cases,
        "file_ending": ".nii.gz",
    }
    (folder / "dataset.json").write_text(json.dumps(description, indent=1))
    return folder
