"""From a fingerprint to a plan, with a reason for each decision."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from autoseg.datasets.dataset import Dataset, labels_by_value
from autoseg.datasets.labels import Labels
from autoseg.experiment_planning.channels import CT, channel_names, plan_channel
from autoseg.experiment_planning.fingerprint import Fingerprint
from autoseg.experiment_planning.mirroring import swapping_axes
from autoseg.experiment_planning.plan import Channel, Configuration, Plan, Spacing, dimensions
from autoseg.experiment_planning.plan_file import baseline
from autoseg.experiment_planning.presets import BATCH, BATCH_2D, Preset, find_preset
from autoseg.experiment_planning.sizing import Sizer, target_spacing
from autoseg.experiment_planning.topology import fit_topology
from autoseg.progress import log

AXIS_NAMES = ("inferior-superior", "posterior-anterior", "left-right")  # the canonical axes
Reasons = dict[str, str]


@dataclass(frozen=True)
class Options:
    """What the user asked for. The planner decides whatever is None."""

    folds: int | None = None
    memory_gb: float = 8.0
    preset: str | None = None
    transpose: tuple[int, int, int] | None = None


def make_plan(dataset: Dataset, fingerprint: Fingerprint, options: Options) -> Plan:
    """All but the number of folds, which comes with the splits."""
    preset = find_preset(options.preset) if options.preset else None
    reasons: Reasons = {}
    labels = dataset.labels or labels_by_value(values_found(fingerprint))
    channels = _channels(dataset, fingerprint, preset, reasons)
    natural = choose_transpose(fingerprint)
    transpose = options.transpose or natural
    how = (
        "as set in plans.json" if transpose != natural else "the axis across the slices comes first"
    )
    reasons["transpose"] = f"{how}: {', '.join(AXIS_NAMES[axis] for axis in transpose)}"
    sizer = Sizer.of(fingerprint, transpose, labels, options.memory_gb)
    mirror_axes = _mirror_axes(fingerprint, labels, transpose, preset, reasons)
    reasons["spacing_mm"] = target_spacing(fingerprint)[1]
    return Plan(
        dataset=dataset.name,
        channels=channels,
        labels=labels,
        transpose=transpose,
        mirror_axes=tuple(axis for axis in mirror_axes if axis or sizer.shape[0] > 1),
        configurations=_fixed(sizer, preset, reasons) if preset else _sized(sizer, reasons),
        folds=1,
        preset=options.preset,
        memory_gb=options.memory_gb,
        reasons=reasons,
        asked=("folds",) * bool(options.folds) + ("transpose",) * (transpose != natural),
    )


def from_labels_of(
    plan: Plan, dataset: Dataset, fingerprint: Fingerprint, names: Collection[str]
) -> Plan:
    """`plan` with the windows and mirror axes that these cases' labels alone give. Edits stay."""
    cases = {
        name: facts if name in names else replace(facts, intensities=())
        for name, facts in fingerprint.cases.items()
    }
    preset, planned = find_preset(plan.preset) if plan.preset else None, baseline(plan)
    own = _channels(dataset, replace(fingerprint, cases=cases), preset, {})
    channels = tuple(
        channel if stored == unedited else stored
        for stored, unedited, channel in zip(plan.channels, planned.channels, own, strict=True)
    )
    if preset or plan.mirror_axes != planned.mirror_axes:
        return replace(plan, channels=channels)
    swaps = swapping_axes([cases[name] for name in names])
    axes = range(0 if "3d" in planned.configurations else 1, 3)
    kept = tuple(axis for axis in axes if plan.transpose[axis] not in swaps)
    return replace(plan, channels=channels, mirror_axes=kept)


def values_found(fingerprint: Fingerprint) -> list[int]:
    return sorted({value for facts in fingerprint.cases.values() for value in facts.voxels})


def choose_transpose(fingerprint: Fingerprint) -> tuple[int, int, int]:
    """The coarsest axis first; in a set of single slices, the axis across them."""
    spacing, _ = target_spacing(fingerprint)
    shape = np.median([facts.shape for facts in fingerprint.cases.values()], axis=0)
    first = max(range(3), key=lambda axis: (shape[axis] == 1, spacing[axis]))
    second, third = (axis for axis in range(3) if axis != first)
    return first, second, third


def _channels(
    dataset: Dataset, fingerprint: Fingerprint, preset: Preset | None, reasons: Reasons
) -> tuple[Channel, ...]:
    channels = []
    for index, name in enumerate(channel_names(dataset.channel_names, fingerprint)):
        channel, reason = plan_channel(name, index, fingerprint)
        if preset and name == CT:
            low, high = preset.window_hu
            channel = replace(channel, low=low, high=high, mean=low, std=high - low)
            reason = f"the window of {preset.source}, mapped to [0, 1]"
        elif preset:
            reason += "; the preset's window is for CT alone"
        if dataset.channel_names is None:
            air = "as the scans hold" if name == CT else "as no scan holds"
            reason += f"; without dataset.json, inferred as {name} {air} air in HU"
        channels.append(channel)
        reasons[f"channels.{index}"] = reason
    return tuple(channels)


def _mirror_axes(
    fingerprint: Fingerprint,
    labels: Labels,
    transpose: Sequence[int],
    preset: Preset | None,
    reasons: Reasons,
) -> list[int]:
    swaps = swapping_axes(list(fingerprint.cases.values()))
    why = "; ".join(
        f"{AXIS_NAMES[axis]} would swap {value_name(labels, one)} and {value_name(labels, other)}"
        for axis, (one, other) in sorted(swaps.items())
    )
    if preset:
        reasons["mirror_axes"] = f"all, as in {preset.source}" + (why and f", though {why}")
        if swaps:
            log.warning(
                f'The preset mirrors every axis, but {why}. See "mirror_axes" in plans.json.'
            )
        return [0, 1, 2]
    reasons["mirror_axes"] = (
        f"the others are left out: {why}" if swaps else "all, since none would swap two classes"
    )
    return [position for position, axis in enumerate(transpose) if axis not in swaps]


def value_name(labels: Labels, value: int) -> str:
    return next((s.name for s in labels.structures if s.values == (value,)), f"label {value}")


def _spacings(
    sizer: Sizer, reasons: Reasons, given_mm: Sequence[float] | None = None
) -> dict[str, Spacing]:
    depth, height, width = given_mm or sizer.spacing_mm
    if sizer.shape[0] > 1:
        return {"3d": (depth, height, width), "2d": (None, height, width)}
    reasons["3d"] = "Not planned, since the scans are single slices."
    return {"2d": (None, height, width)}


def _sized(sizer: Sizer, reasons: Reasons) -> dict[str, Configuration]:
    planned = {name: sizer.size(spacing) for name, spacing in _spacings(sizer, reasons).items()}
    planned["2d"] = replace(planned["2d"], batch_dice=True)
    if full := planned.get("3d"):
        seen = f"a 3d patch holds {min(sizer.share_seen(full), 1):.0%} of the median scan"
        if coarse := sizer.low_resolution(full):
            planned["3d"], planned["3d_lowres"] = replace(full, batch_dice=True), coarse
            reasons["3d_lowres"] = f"{seen}, so the spacing grows until a patch holds a quarter"
        else:
            reasons["3d_lowres"] = f"Not planned, since {seen}."
            reasons["3d_cascade"] = "Not planned, since there is no 3d_lowres."
    for name, configuration in planned.items():
        median = dimensions(sizer.shape_at(configuration.spacing_mm).round().astype(int).tolist())
        reasons[f"{name}.patch"] = (
            f"as much of the median scan of {median} voxels as fits {sizer.memory_gb:g} GB"
        )
        reasons[f"{name}.batch"] = "fills the memory left, up to 5% of the data set and at least 2"
    reasons["strides"] = "each axis is halved down to 4 voxels, a coarse one once the rest catch up"
    reasons["kernels"] = "3 voxels, but 1 along an axis that is still twice as coarse as the finest"
    reasons["batch_dice"] = "on where a patch sees too little of a scan to hold every class"
    if "3d_lowres" in planned:
        planned["3d_cascade"] = replace(planned["3d"], previous_stage="3d_lowres")
        reasons["3d_cascade"] = "as 3d, with the mask of 3d_lowres as a further input"
    return planned


def _fixed(sizer: Sizer, preset: Preset, reasons: Reasons) -> dict[str, Configuration]:
    planned = {}
    for name, spacing in _spacings(sizer, reasons, preset.spacing_mm).items():
        flat = spacing[0] is None
        patch, kernels, strides = fit_topology(spacing, preset.patch, preset.levels)
        if preset.levels and not flat:
            patch, kernels = preset.patch, ((3, 3, 3),) * preset.levels
            strides = ((1, 1, 1), *((2, 2, 2),) * (preset.levels - 1))
        planned[name] = Configuration(
            spacing, patch, BATCH_2D if flat else BATCH, kernels, strides, batch_dice=flat
        )
    if preset.spacing_mm:
        reasons["spacing_mm"] = f"that of {preset.source}"
    reasons["patch"] = f"that of {preset.source}; 2d takes one slice of it"
    reasons["batch"] = f"{BATCH} labelled patches, or {BATCH_2D} slices"
    reasons["strides"] = (
        f"{preset.levels} levels that halve every axis, as in the paper"
        if preset.levels
        else "as the spacing suggests; the paper's network brings its own"
    )
    reasons["3d_lowres"] = reasons["3d_cascade"] = "Not planned under a preset."
    return planned
