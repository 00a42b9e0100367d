"""Small phantoms, named and laid out as the two COVID-19 sets are when they are downloaded."""

from pathlib import Path

import numpy as np

from autoseg.datasets.phantoms import chest_phantom
from tests.synthetic import save_nifti

RADIOPAEDIA = (
    "10_85902_1", "10_85902_3", "14_85914_0", "27_86410_0", "29_86490_1", "29_86491_1",
    "36_86526_0", "40_86625_0", "4_85506_1", "7_85703_0",
)  # fmt: skip
SHAPE = (16, 32, 32)


def _phantom(rng, shape):
    image, mask = chest_phantom(rng, shape)
    return image.data[0], mask.data[0], image.spacing_mm


def windowed(hu):
    """As Radiopaedia's scans are stored."""
    return np.rint((np.clip(hu, -1250, 250) + 1250) / 1500 * 255).astype(np.uint8)


def make_p20(folder, per_source=4, shape=SHAPE, long_names=False, seed=0):
    """`long_names` gives the much-used copy with ct_scans/. The first two Radiopaedia scans are
    one patient's."""
    folder, rng = Path(folder), np.random.default_rng(seed)
    names = {f"coronacases_{n:03}": f"coronacases_org_{n:03}" for n in range(1, per_source + 1)}
    for study in RADIOPAEDIA[:per_source]:
        names[f"radiopaedia_{study}"] = f"radiopaedia_org_covid-19-pneumonia-{study}-dcm"
    for short, long in names.items():
        hu, mask, spacing = _phantom(rng, shape)
        scan = windowed(hu) if short.startswith("radiopaedia") else hu
        if long_names:
            paths = f"ct_scans/{long}.nii", f"infection_mask/{short}.nii", f"lung_mask/{short}.nii"
        else:
            parts = "COVID-19-CT-Seg_20cases", "Infection_Mask", "Lung_Mask"
            paths = [f"{part}/{short}.nii.gz" for part in parts]
        for path, data in zip(paths, (scan, mask, (hu < -400).astype(np.uint8)), strict=True):
            save_nifti(folder / path, data, spacing)
    return folder


def make_p20_unlabelled(folder, count=2, shape=SHAPE, seed=1):
    rng = np.random.default_rng(seed)
    for number in range(count):
        hu, _, spacing = _phantom(rng, shape)
        save_nifti(Path(folder) / f"unlabelled_{number:02}.nii.gz", hu, spacing)
    return Path(folder)


def make_mosmed(folder, labelled=5, unlabelled=4, healthy=2, shape=SHAPE, seed=2):
    folder, rng = Path(folder), np.random.default_rng(seed)
    grades = dict.fromkeys(range(1, healthy + 1), 0)
    grades |= dict.fromkeys(range(255, 255 + labelled), 1)
    grades |= {1000 + number: 1 + number % 4 for number in range(unlabelled)}
    for study, grade in grades.items():
        hu, mask, spacing = _phantom(rng, shape)
        save_nifti(folder / f"studies/CT-{grade}/study_{study:04}.nii.gz", hu, spacing)
        if 255 <= study < 1000:
            save_nifti(folder / f"masks/study_{study:04}_mask.nii.gz", mask, spacing)
    return folder
