"""From outlines that were drawn slice by slice to voxels."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
from skimage.measure import grid_points_in_poly

CENTRE_SLACK = 0.1  # of a pixel: what rounding in the file may have moved a point
HOLE_SHARE = 0.9  # of an outline's pixels; one drawn by hand may stray over the wall around it
INSIDE, ON_LINE = 1, 3  # in scikit-image's answer, where 0 is outside


def fill(outlines: Sequence[np.ndarray], shape: Sequence[int], exclusive: bool) -> np.ndarray:
    """The pixels whose centre is within or on the (points, 2) `outlines` of one slice.

    An outline within others is a hole, and its line stays part of the structure. Outlines that
    cross are joined, or with `exclusive`, cancel where they overlap.
    """
    distinct = {_identity(outline): outline for outline in map(_snapped, outlines)}
    regions = [_region(outline, shape) for outline in distinct.values()]
    plane = np.zeros(shape, bool)
    for box, codes in sorted(regions, key=lambda region: -np.count_nonzero(region[1])):
        part, within = plane[box], codes > 0
        if exclusive:
            part ^= within
        elif np.count_nonzero(part & within) >= HOLE_SHARE * np.count_nonzero(within):
            part[codes == INSIDE] = False
        else:
            part |= within
    return plane


def _snapped(outline: np.ndarray) -> np.ndarray:
    """One traced from a mask runs through pixel centres, which rounding must not push outside."""
    centres = outline.round()
    return centres if np.abs(outline - centres).max() <= CENTRE_SLACK else outline


def _is_traced(outline: np.ndarray) -> bool:
    return not (outline % 1).any()


def _identity(outline: np.ndarray) -> tuple[bytes, bool]:
    """The same for an outline that is stored twice, wherever it starts."""
    y, x = outline.T
    # Traced through centres, both sides of a thin ring may differ only in their direction.
    clockwise = _is_traced(outline) and y @ np.roll(x, 1) > x @ np.roll(y, 1)
    return np.unique(outline.round(3) + 0.0, axis=0).tobytes(), bool(clockwise)


def _region(outline: np.ndarray, shape: Sequence[int]) -> tuple[tuple[slice, ...], np.ndarray]:
    """The outline's box in the slice, and where each pixel of that lies."""
    low = np.floor(outline.min(axis=0)).clip(0, shape).astype(int)
    high = np.floor(outline.max(axis=0) + 1).clip(0, shape).astype(int)
    codes = grid_points_in_poly(high - low, outline - low, binarize=False)
    if _is_traced(outline):
        # scikit-image misses a line that is run there and back, as along a part one pixel wide.
        line = _centres_on((outline - low).astype(int))
        codes[*line[((line >= 0) & (line < codes.shape)).all(axis=1)].T] = ON_LINE
    return tuple(map(slice, low, high)), codes


def _centres_on(outline: np.ndarray) -> np.ndarray:
    edges = np.roll(outline, -1, axis=0) - outline
    counts = np.gcd(*edges.T).clip(1)
    return outline[0] + np.repeat(edges // counts[:, None], counts, axis=0).cumsum(axis=0)


def skipped_slices(inside: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
    """The gaps in a (Z, Y, X) structure that were left to interpolation, not found empty.

    Each comes with the (Y, X) pixels that are drawn on either side of it. A gap counts if it has
    two of three signs: it is one slice wide; its sides overlap; it borders a slice that was drawn
    without its neighbours, and there are more of those.
    """
    drawn = np.flatnonzero(inside.any(axis=(1, 2))).tolist()
    lone = {z for z in drawn if z - 1 not in drawn and z + 1 not in drawn}
    for below, above in pairwise(drawn):
        if width := above - below - 1:
            overlap = bool((inside[below] & inside[above]).any())
            sparse = len(lone) > 1 and (below in lone or above in lone)
            if (width == 1) + overlap + sparse >= 2:
                yield slice(below + 1, above), inside[below] | inside[above]
