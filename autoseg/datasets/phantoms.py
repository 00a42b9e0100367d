"""Synthetic chest CT with ground-glass lesions, for the demo and for tests.

The lesions are as dense as the edges of vessels and lungs, and the lungs differ from scan to scan
by nearly as much as a lesion adds. So no threshold finds them, but a small network soon does.
"""

from pathlib import Path

import numpy as np
from scipy import ndimage

from autoseg.datasets.writing import writing_dataset
from autoseg.records import write_json
from autoseg.volumes.io import write_volume
from autoseg.volumes.volume import REVERSE, Volume

FIELD_MM = (200, 320, 320)
AIR, FAT, MUSCLE, BLOOD, BONE = -1000, -100, 40, 60, 600  # HU
NOISE_HU = 45

Shape = tuple[int, int, int]
Point = tuple[float, float, float] | np.ndarray  # (z, y, x); the field spans -1 to 1 on each axis


def chest_phantom(rng: np.random.Generator, shape: Shape) -> tuple[Volume, Volume]:
    """An int16 scan in HU and its lesion mask, in the canonical orientation."""
    zoom, shift = rng.uniform(0.96, 1.1, 3), rng.uniform(-0.04, 0.04, 3)
    grid = np.ix_(
        *(np.linspace(-1, 1, n + 2)[1:-1] * zoom[i] + shift[i] for i, n in enumerate(shape))
    )
    hu, lungs = _chest(rng, grid)
    _, y, _ = grid
    # Lung is denser towards the back, where it bears its own weight.
    tissue = rng.uniform(-900, -760) - 50 * y + 15 * _texture(rng, shape)
    lesions = _lesions(rng, grid, lungs)
    tissue = tissue + lesions * (rng.uniform(170, 280) + 30 * _texture(rng, shape))
    tissue += _vessels(rng, shape) * (BLOOD - tissue)
    hu = ndimage.gaussian_filter(np.where(lungs, tissue, hu), (0.4, 0.6, 0.6))
    hu = np.maximum(hu + rng.normal(0, NOISE_HU, shape), -1024)
    affine = REVERSE @ np.diag([*np.divide(FIELD_MM, shape), 1])
    return Volume(hu.astype(np.int16)[None], affine), Volume(lesions.astype(np.uint8)[None], affine)


def write_phantom_dataset(
    folder: Path, labelled: int, unlabelled: int, test: int, shape: Shape, seed: int
) -> Path:
    """Write a raw data set to `folder`, unless this very one is there already."""
    parts = ["Tr"] * labelled + ["Un"] * unlabelled + ["Ts"] * test
    origin = {
        "kind": "phantoms",
        "cases": [labelled, unlabelled, test],
        "shape": shape,
        "seed": seed,
    }
    with writing_dataset(folder, origin) as needed:
        if needed:
            for number, part in enumerate(parts):
                image, mask = chest_phantom(np.random.default_rng([seed, number]), shape)
                write_volume(image, folder / f"images{part}" / f"phantom_{number:03}_0000.nii.gz")
                if part != "Un":
                    write_volume(mask, folder / f"labels{part}" / f"phantom_{number:03}.nii.gz")
            description = {
                "channel_names": {"0": "CT"},
                "labels": {"background": 0, "lesion": 1},
                "numTraining": labelled,
                "file_ending": ".nii.gz",
                "origin": origin,
            }
            write_json(folder / "dataset.json", description)
    return folder


def _radius(grid: tuple[np.ndarray, ...], centre: Point, radii: Point) -> np.ndarray:
    """Below 1 inside the ellipsoid."""
    return np.sqrt(
        sum(((axis - c) / r) ** 2 for axis, c, r in zip(grid, centre, radii, strict=True))
    )


def _texture(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """Smooth noise with a deviation of 1."""
    noise = ndimage.gaussian_filter(rng.normal(size=shape), np.divide(shape, 32), mode="wrap")
    return noise / noise.std()


def _chest(rng: np.random.Generator, grid: tuple[np.ndarray, ...]) -> tuple[np.ndarray, np.ndarray]:
    """The HU of all but the lungs, and where the lungs are."""
    z, y, _ = grid
    trunk = _radius(grid, (0, 0, 0), (4, 0.72, 0.92))
    ribs = (np.abs(trunk - 0.86) < 0.03) & (np.sin(14 * z + 4 * y + rng.uniform(0, 7)) > 0.2)
    spine = _radius(grid, (0, -0.44, 0), (np.inf, 0.14, 0.12)) < 1
    heart = _radius(grid, (-0.35, 0.2, -0.12), (0.55, 0.28, 0.28)) < 1
    trachea = (_radius(grid, (0, 0.05, 0), (np.inf, 0.05, 0.05)) < 1) & (z > 0.3)
    hu = np.select(
        [trunk >= 1, trachea, ribs | spine, heart, trunk > 0.92],
        [AIR, AIR, BONE, BLOOD, FAT],
        MUSCLE,
    )
    left, right = (_radius(grid, (-0.05, 0, x), (0.95, 0.52, 0.33)) < 1 for x in (-0.43, 0.43))
    return hu, (left | right) & (trunk < 0.8) & ~heart & ~spine


def _lesions(
    rng: np.random.Generator, grid: tuple[np.ndarray, ...], lungs: np.ndarray
) -> np.ndarray:
    lesions = np.zeros(lungs.shape, bool)
    ragged = 1 + 0.15 * _texture(rng, lungs.shape)
    for index in rng.choice(np.argwhere(lungs), rng.integers(2, 6)):
        centre = np.array([axis.flat[i] for axis, i in zip(grid, index, strict=True)])
        lesions |= _radius(grid, centre, rng.uniform(0.13, 0.25, 3) * (1.5, 1, 1)) < ragged
    return lesions & lungs


def _vessels(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    """The share of each voxel that is blood: trees that fork outwards from either lung's root."""
    blood = np.zeros(shape)
    sides = np.repeat([-1, 1], 6)
    tips = np.outer(sides, (0, 0, 0.16))
    headings = rng.normal(0, (1.6, 1, 0.3), (len(sides), 3)) + np.outer(sides, (0, 0, 0.8))
    for filled in (1.0, 0.8, 0.55):
        ends = tips + 0.27 * headings / np.linalg.norm(headings, axis=1, keepdims=True)
        points = np.linspace(tips, ends, max(shape) // 2).reshape(-1, 3)
        voxels = np.clip(((points + 1) / 2 * shape).astype(int), 0, np.subtract(shape, 1))
        np.maximum.at(blood, tuple(voxels.T), filled)
        headings = np.repeat(ends - tips, 2, axis=0) + rng.normal(0, 0.15, (2 * len(tips), 3))
        tips = np.repeat(ends, 2, axis=0)
    return blood
