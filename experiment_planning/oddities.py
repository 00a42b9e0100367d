"""Cases that are accepted but unlike the others, and so worth a look."""

from collections import defaultdict

import numpy as np

from autoseg.experiment_planning.fingerprint import Fingerprint
from autoseg.experiment_planning.plan import Plan, dimensions
from autoseg.experiment_planning.planner import value_name

GRID_RATIO = 2  # from the median spacing or field of view along an axis
VOLUME_RATIO = 10  # from the median volume of a class
USUAL = 0.9  # share of the cases that hold a class which is missed elsewhere


def odd_cases(fingerprint: Fingerprint, plan: Plan) -> dict[str, list[str]]:
    """What is odd about each labelled case that stands out. Sizes are along the plan's axes."""
    notes = defaultdict(list)
    cases = fingerprint.cases
    spacings = np.array([facts.spacing_mm for facts in cases.values()])[:, plan.transpose]
    shapes = np.array([facts.shape for facts in cases.values()])[:, plan.transpose]
    for what, sizes in (("spacing", spacings), ("field of view", spacings * shapes)):
        median = np.median(sizes, axis=0)
        for name, size, odd in zip(cases, sizes, _far(sizes, median, GRID_RATIO), strict=True):
            if odd.any():
                notes[name].append(f"{what} {dimensions(size)} mm, usually {dimensions(median)}")

    for value in plan.labels.values[1:]:
        ml = {name: facts.ml(value) for name, facts in cases.items() if value in facts.voxels}
        structure = value_name(plan.labels, value)
        if ml:
            volumes = np.array(list(ml.values()))
            median = np.median(volumes)
            for name, odd in zip(ml, _far(volumes, median, VOLUME_RATIO), strict=True):
                if odd:
                    notes[name].append(f"{structure} is {ml[name]:.4g} ml, usually {median:.4g}")
        if len(ml) >= USUAL * len(cases):
            for name in (name for name in cases.keys() - ml.keys() if cases[name].voxels):
                notes[name].append(f"no {structure}")

    for name, facts in cases.items():
        if not facts.voxels:
            notes[name].append("the label map is all background")
        for channel, (low, high) in zip(plan.channels, facts.ranges, strict=True):
            if low == high:
                notes[name].append(f"channel {channel.name} is {low:g} throughout")
    return dict(sorted(notes.items()))


def _far(values: np.ndarray, median: np.ndarray | np.floating, ratio: float) -> np.ndarray:
    return (values > ratio * median) | (values < median / ratio)
