"""A 3D view of where a prediction falls short of the reference, and where it spills over."""

import numpy as np
from PIL import Image
from scipy import ndimage
from scipy.spatial.transform import Rotation

from autoseg.evaluation.overlays import COLOURS, Scene
from autoseg.volumes.boxes import crop_box

CELLS = 160  # along the diagonal of the box round all masks
# The turn about the patient's long axis, and then the tilt, in degrees.
VIEWPOINTS = {"front, left, above": (-35, -20), "back, right, below": (145, 20)}
LIGHT = np.array([0.45, 0.8, 0.4])  # its direction of travel: from the upper left


def error_views(scene: Scene, pixels: int) -> dict[str, list[Image.Image]]:
    """The reference and then each prediction, in the overlays' colours and at one scale."""
    box = crop_box(np.any([scene.reference, *scene.predictions], axis=0))
    reference = scene.reference[box].astype(np.uint8)
    solids = [
        reference,
        *(reference + 2 * mask[box].astype(np.uint8) for mask in scene.predictions),
    ]
    return {
        name: [
            _render(solid, scene.spacing_mm, angles).resize((pixels, pixels)) for solid in solids
        ]
        for name, angles in VIEWPOINTS.items()
    }


def _render(kinds: np.ndarray, spacing_mm: np.ndarray, angles: tuple[int, int]) -> Image.Image:
    """Resample to (down, depth, across) as the eye sees it, and shade what each ray meets first."""
    cell_mm = np.linalg.norm(kinds.shape * spacing_mm) / CELLS
    turn = Rotation.from_euler("XZ", angles, degrees=True).as_matrix()
    to_index = turn * cell_mm / spacing_mm[:, None]
    offset = (np.array(kinds.shape) + 1) / 2 - to_index @ np.full(3, (CELLS - 1) / 2)
    seen = ndimage.affine_transform(np.pad(kinds, 1), to_index, offset, (CELLS,) * 3, order=0)
    depth = (seen > 0).argmax(axis=1)
    first = np.take_along_axis(seen, depth[:, None], axis=1)[:, 0]
    # The smoothed depth, in which rays that meet nothing have no say.
    total, hits = (ndimage.gaussian_filter(1.0 * part, 1.5) for part in (depth, first > 0))
    down, across = np.gradient(total / np.maximum(hits, 1e-6))
    inward = np.stack([-down, np.ones_like(down), -across], axis=-1)
    facing = inward @ LIGHT / np.linalg.norm(inward, axis=-1)
    colours = COLOURS[first] * (0.35 + 0.65 * facing.clip(0, 1))[..., None]
    return Image.fromarray(np.where(first[..., None] > 0, colours, 255).astype(np.uint8))
