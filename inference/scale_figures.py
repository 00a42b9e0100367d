"""What a student and its teacher make of one patch, at every supervised scale."""

from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from PIL import Image

from autoseg.datasets.cases import Case
from autoseg.evaluation.figures import PIXELS, panel_grid
from autoseg.evaluation.overlays import fit_pixels, to_grey
from autoseg.experiment_planning.preprocess import preprocess, preprocess_labels
from autoseg.inference.decode import to_probabilities
from autoseg.inference.folder import load_model
from autoseg.inference.layout import TEACHER
from autoseg.inference.position import with_position
from autoseg.inference.weights import restore_network
from autoseg.volumes.checks import decoding
from autoseg.volumes.io import read_channels, read_labels


def draw_scales(fold: Path, case: Case, structure: int) -> bytes:
    """A PNG of one structure's probability, on the slice where its reference is largest."""
    assert case.label is not None
    model = load_model(fold)
    card, labels = model.card, model.card.labels
    volume = read_channels(case.images, len(card.preprocessing.channels))
    image, placement = preprocess(volume, card.preprocessing)
    image = with_position(torch.from_numpy(image), card.position_axis).numpy()
    drawn = read_labels(case.label, volume, case.segments)
    indices = preprocess_labels(drawn.data[0], labels, placement)
    output = structure + (not labels.has_regions)
    patch, reference = _patch_around(image, labels.membership()[indices, output], card.patch)
    height = (reference.sum(axis=(1, 2)).argmax() + 0.5) / len(reference)  # as a share of the depth
    pixels = fit_pixels(np.multiply(card.patch, placement.spacing_after)[1:], PIXELS)

    def panel(grey: np.ndarray) -> Image.Image:
        plane = np.flip(grey[int(height * len(grey))])  # as in the overlays
        return Image.fromarray(plane.astype(np.uint8)).resize(pixels, Image.Resampling.NEAREST)

    with decoding(fold / TEACHER):
        state = safetensors.torch.load_file(fold / TEACHER)
    teacher, rows = restore_network(card.network, state, fold / TEACHER), {}
    for name, network in (("Student", model.networks[0]), ("Teacher", teacher)):
        with torch.inference_mode():
            heads = network.forward_scales(torch.from_numpy(patch)[None])
        scales = [255 * to_probabilities(head[0], labels)[output].numpy() for head in heads]
        rows[name] = [panel(grey) for grey in (to_grey(patch[0]), 255 * reference, *scales)]
    return panel_grid(["Patch", "Reference", *(f"P{n + 1}" for n in range(len(heads)))], rows)


def _patch_around(
    image: np.ndarray, reference: np.ndarray, size: tuple[int, ...]
) -> tuple[np.ndarray, np.ndarray]:
    """The patch of (C, D, H, W) and of (D, H, W) round the middle one of the reference's voxels."""
    padding = [(0, max(0, want - have)) for want, have in zip(size, reference.shape, strict=True)]
    image, reference = np.pad(image, [(0, 0), *padding]), np.pad(reference, padding)
    marked = np.flatnonzero(reference)
    shape = np.array(reference.shape)
    centre = np.unravel_index(marked[len(marked) // 2], shape) if marked.size else shape // 2
    start = np.clip(centre - np.array(size) // 2, 0, shape - size)
    box = tuple(map(slice, start, start + size))
    return np.ascontiguousarray(image[:, *box]), reference[box]
