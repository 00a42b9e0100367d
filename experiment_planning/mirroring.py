"""Which axes may be mirrored without one class taking the place of another."""

from collections.abc import Sequence

import numpy as np

from autoseg.experiment_planning.facts import CaseFacts

SIZE_RATIO = 4  # beyond it, size tells two classes apart
STEADY = 0.8  # share of the cases in which the same class is on the same side
APART = 0.25  # of their extent; nearer centres mean that one class surrounds the other
LEADING = 0.5  # of the offset along the axis that parts them most


def swapping_axes(cases: Sequence[CaseFacts]) -> dict[int, tuple[int, int]]:
    """For each canonical axis that must not be mirrored, two label values that it would swap.

    Those are classes of like size that lie side by side along it, nearly always in one order. But a
    class that lies around or within a third, as a ventricle in its wall, is told apart by that
    from one that does not.
    """
    values = sorted({value for facts in cases for value in facts.voxels})
    column = {value: index for index, value in enumerate(values)}
    centres, extents = np.zeros((2, len(values), len(cases), 3))
    volumes = np.zeros((len(values), len(cases)))
    for row, facts in enumerate(cases):
        for value in facts.voxels:
            centres[column[value], row] = facts.centre_mm[value]
            extents[column[value], row] = facts.extent_mm[value]
            volumes[column[value], row] = facts.ml(value)
    present = volumes > 0
    seen = present.sum(1)
    size, extent = volumes.sum(1) / seen, extents.sum(1) / seen[:, None]
    usual = centres.sum(1) / seen[:, None]

    def offsets_from(one: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The classes of like size, their (others, cases, 3) offsets, and in how many cases."""
        others = np.flatnonzero(np.abs(np.log(size / size[one])) <= np.log(SIZE_RATIO))
        others = others[others != one]
        # Classes that share no scan, such as a left and a right knee, meet at their usual places.
        together = present[others] & present[one]
        counted = np.where(together.any(1, keepdims=True), together, present[others] | present[one])
        here = np.where(present[one, :, None], centres[one], usual[one])
        there = np.where(present[others, :, None], centres[others], usual[others, None])
        return others, (there - here) * counted[..., None], counted.sum(1)[:, None]

    def is_nested(one: int) -> bool:
        others, offsets, _ = offsets_from(one)
        near = (np.abs(offsets) < APART * np.minimum(extent[one], extent[others, None])).all(2)
        return bool(((near & present[one] & present[others]).sum(1) >= STEADY * seen[one]).any())

    nested = np.array([is_nested(one) for one in range(len(values))])
    swaps: dict[int, tuple[int, int]] = {}
    for one in range(len(values)):
        others, offsets, count = offsets_from(one)
        offset = np.abs(offsets.sum(1)) / count
        steady = np.maximum((offsets > 0).sum(1), (offsets < 0).sum(1)) >= STEADY * count
        steady &= offset >= APART * (extent[one] + extent[others]) / 2
        steady &= (nested[others] == nested[one])[:, None]
        parted = steady & (offset >= LEADING * (offset * steady).max(1, keepdims=True))
        for other, axis in np.argwhere(parted).tolist():
            swaps.setdefault(axis, (values[one], values[others[other]]))
        if len(swaps) == 3:
            break
    return swaps
