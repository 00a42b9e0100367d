"""How Auto spends its budget: on steps, width, resolution and patch. Nothing here is timed."""

import math
from collections.abc import Sequence

import numpy as np

from autoseg.experiment_planning.topology import divisors, fit_topology
from autoseg.trainers.base import Task

Spacing = tuple[float | None, ...]

# A longer run takes more steps and larger ones in equal measure.
STEP_FLOPS_A_STEP = 7e6
# Nominal operations a voxel of a training step, at width 16 and for each output.
VOXEL_FLOPS, OUTPUT_FLOPS = 150e3, 2e3
WIDE_FROM_FLOPS = 1.5e11
SMALLEST_PATCH = 32**3
LEVELS = 6

# Two rough models of Dice lost, which coarser voxels trade against each other.
BOUNDARY_LOSS = 0.3  # times voxel size over thickness
RESAMPLING_LOSS = 0.004  # for any change at all, since it blurs
CONTEXT_LOSS = 0.045  # for each octave by which the needed view's side exceeds a patch's
CONTEXT_VOXELS = 1e5  # a patch larger than this already holds much of the context that it needs
VOXELS_ACROSS = 4  # three classes in four keep at least these, and the thinnest half as many
VIEW_SPANS, VIEW_MM = 2, 200  # a view this much wider than the foreground, and this wide, will do


def step_flops(task: Task) -> float:
    if task.budget.steps:
        return STEP_FLOPS_A_STEP * task.budget.steps
    assert task.budget.seconds
    flops, shortest = task.speed
    balanced = math.sqrt(STEP_FLOPS_A_STEP * flops * task.budget.seconds)
    return max(balanced, shortest * flops)


def choose_width(task: Task) -> int:
    """Many classes are no reason to widen: they need steps even more."""
    return 32 if step_flops(task) >= WIDE_FROM_FLOPS else 16


def voxel_flops(task: Task, width: int) -> float:
    return VOXEL_FLOPS * (width / 16) ** 1.7 + OUTPUT_FLOPS * task.planned.plan.labels.outputs


def expected_steps(task: Task, step_voxels: int, width: int) -> float:
    if task.budget.steps:
        return task.budget.steps
    assert task.budget.seconds
    flops, shortest = task.speed
    seconds = max(step_voxels * voxel_flops(task, width) / flops, shortest)
    return task.budget.seconds / seconds


def thickness_mm(task: Task) -> np.ndarray:
    """(classes, 3) along the network's axes; the lower quartile, so that small cases count."""
    plan, facts = task.planned.plan, task.planned.fingerprint.cases
    chords = [
        [facts[name].chord_mm[value] for name in task.labelled if value in facts[name].chord_mm]
        for value in plan.labels.values[1:]
    ]
    return np.array([np.percentile(c, 25, axis=0) for c in chords if c])[:, plan.transpose]


def span_mm(task: Task) -> np.ndarray:
    """(3,) along the network's axes: the median sides of the box around all classes."""
    spans = []
    for facts in (task.planned.fingerprint.cases[name] for name in task.labelled):
        if facts.extent_mm:
            centres = np.array([facts.centre_mm[value] for value in facts.extent_mm])
            reach = np.array(list(facts.extent_mm.values())) / 2
            spans.append((centres + reach).max(0) - (centres - reach).min(0))
    return np.median(spans, axis=0)[list(task.planned.plan.transpose)]


def needed_view(native: Spacing, shape: Sequence[int], span: np.ndarray) -> tuple[int, ...]:
    """The part of a scan of `shape` beyond which a patch would see nothing of use, in voxels."""
    wanted = np.maximum(VIEW_SPANS * span, VIEW_MM)
    return tuple(
        min(size, math.ceil(side / mm)) if mm else size
        for size, side, mm in zip(shape, wanted, native, strict=True)
    )


def choose_spacing(
    native: Spacing, shape: Sequence[int], thickness: np.ndarray, patch_voxels: float
) -> Spacing:
    """Coarsen the finest axes for as long as the wider view gains more than the borders lose.

    `shape` is the needed view's at `native`; `thickness` is as `thickness_mm` gives it.
    """
    axes = [axis for axis, mm in enumerate(native) if mm and shape[axis] > 1]
    fine, thick = np.array([native[axis] for axis in axes]), thickness[:, axes]
    voxels = math.prod(shape[axis] for axis in axes)
    # Few and far apart, so that folds and similar budgets share a cache.
    sizes = fine.min() * 2 ** (np.arange(16) / 3)
    thin = np.minimum(np.quantile(thick, 0.25, axis=0, method="lower"), 2 * thick.min(0))
    allowed = np.searchsorted(sizes[1:], thin / VOXELS_ACROSS, side="right")
    coarsest = np.maximum(fine, sizes[allowed])
    weight = CONTEXT_LOSS * min(1, math.sqrt(CONTEXT_VOXELS / patch_voxels))

    def loss(mm: np.ndarray) -> float:
        octaves = math.log2(max(1, voxels * np.prod(fine / mm) / patch_voxels)) / len(axes)
        blur = RESAMPLING_LOSS * (mm > fine).any()
        return BOUNDARY_LOSS * np.mean(mm / thick) + blur + weight * octaves

    best = min((np.clip(size, fine, coarsest) for size in sizes), key=loss)
    # An axis that is nearly coarse enough stays as it is.
    chosen = {
        a: round(float(mm), 2)
        for a, mm, old in zip(axes, best, fine, strict=True)
        if mm > 1.1 * old
    }
    return tuple(chosen.get(axis, mm) for axis, mm in enumerate(native))


def choose_patch(spacing: Spacing, shape: Sequence[int], voxels: float) -> tuple[int, ...]:
    """The largest patch within `voxels` that is about a cube in mm, cut down to the median scan."""
    mm = np.array([size or math.inf for size in spacing])
    longest = max(n * size for n, size in zip(shape, spacing, strict=True) if size)
    for side in longest * 0.97 ** np.arange(300):
        wanted = np.clip(side / mm, 1, shape).round().astype(int)
        step = np.array(divisors(fit_topology(spacing, wanted.tolist(), LEVELS)[2]))
        # To the nearest multiple, not the next, since padding teaches nothing.
        nearest = np.maximum((wanted / step - 1e-6).round(), 1).astype(int) * step
        patch = fit_topology(spacing, nearest.tolist(), LEVELS)[0]
        if math.prod(patch) <= voxels:
            break
    # Equal axes would grow all at once, which can leave half of the voxels unused.
    for axis in np.argsort(patch * mm, kind="stable"):
        if spacing[axis] and patch[axis] + step[axis] / 2 < shape[axis]:
            longer = np.add(patch, step * (np.arange(3) == axis)).tolist()
            grown = fit_topology(spacing, longer, LEVELS)[0]
            patch = grown if math.prod(grown) <= voxels else patch
    return patch
