"""plans.json, which people edit: what they changed, whether it holds, and keeping it."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from autoseg.errors import InputError, raise_faults
from autoseg.experiment_planning.plan import Configuration, Plan
from autoseg.experiment_planning.presets import PRESETS
from autoseg.experiment_planning.topology import divisors, fit_topology, round_up
from autoseg.files import write_text
from autoseg.records import parse, plain, read_record

PLANS = "plans.json"
OPTIONS = ("folds", "memory_gb", "preset", "transpose")  # other values are derived from these
WHOLE = ("channels", "labels", "mirror_axes")  # edits of these, or of a configuration, stay whole
MOST_LEVELS = 12
LARGEST_KERNEL = 9


def read_plan(path: Path) -> Plan:
    plan = read_record(Plan, path)
    parse(Plan, plan.as_planned, f'{path}, in "as_planned", which is not for editing')
    if plan.preset not in (None, *PRESETS):
        raise InputError(f'{path}: "preset" is {plan.preset!r}. Choose from {", ".join(PRESETS)}.')
    return plan


def write_plan(path: Path, plan: Plan) -> None:
    """With each list of numbers on one line, which is far easier to edit."""
    text = json.dumps(plain(plan), indent=1, ensure_ascii=False)
    lists = re.compile(r'\[\n[^\[\]{}"]*\]')
    write_text(path, lists.sub(lambda match: json.dumps(json.loads(match[0])), text) + "\n")


def baseline(plan: Plan) -> Plan:
    """The plan as the planner made it."""
    return parse(Plan, plan.as_planned, "as_planned")


def with_baseline(plan: Plan, planned: Plan) -> Plan:
    values = plain(planned)
    for key in ("reasons", "as_planned", "asked", "splits_digest"):
        del values[key]
    return replace(plan, as_planned=values)


def edited_parts(plan: Plan) -> list[str]:
    """Those of `WHOLE`, and the configurations, that were changed, added or removed."""
    planned = baseline(plan)
    keys = [key for key in WHOLE if getattr(plan, key) != getattr(planned, key)]
    return keys + [
        f"configurations.{name}"
        for name in planned.configurations | plan.configurations
        if plan.configurations.get(name) != planned.configurations.get(name)
    ]


def keep_edits(earlier: Plan, fresh: Plan) -> Plan:
    """`fresh` with the edited parts of `earlier`, which keep their old baseline too."""
    parts = edited_parts(earlier)

    def taking_from(source: Plan) -> Plan:
        configurations = {
            name: origin.configurations[name]
            for name in fresh.configurations | source.configurations
            for origin in [source if f"configurations.{name}" in parts else fresh]
            if name in origin.configurations
        }
        whole = {key: getattr(source, key) for key in WHOLE if key in parts}
        return replace(fresh, configurations=configurations, **whole)

    return with_baseline(taking_from(earlier), taking_from(baseline(earlier)))


def settle(plan: Plan, source: Path) -> Plan:
    """The plan to train with: where only a patch or a spacing was edited, the levels follow it."""
    planned = baseline(plan)
    configurations, baselines = dict(plan.configurations), dict(planned.configurations)
    for name, edited in plan.configurations.items():
        before = baselines.get(name)
        if before is None or (edited.kernels, edited.strides) != (before.kernels, before.strides):
            continue
        resized = (edited.patch, edited.spacing_mm) != (before.patch, before.spacing_mm)
        patch, kernels, strides = fit_topology(edited.spacing_mm, edited.patch)
        # The planned levels stay if they are a paper's, or if only they suit the new patch.
        suited = round_up(edited.patch, edited.strides) == edited.patch
        if resized and not (suited and (plan.preset or patch != edited.patch)):
            configurations[name] = replace(edited, kernels=kernels, strides=strides)
            baselines[name] = replace(before, kernels=kernels, strides=strides)
    plan = replace(plan, configurations=configurations)
    raise_faults([f"{source}: {fault}" for fault in _faults(plan)])
    return with_baseline(plan, replace(planned, configurations=baselines))


def _faults(plan: Plan) -> Iterator[str]:
    if not plan.configurations:
        yield '"configurations" is {}. Plan again with --overwrite.'
    for name, configuration in plan.configurations.items():
        key = f'"configurations.{name}'
        if not re.fullmatch(r"[a-z0-9_]{1,40}", name):
            yield f'{key}" is not a usable name. Keep to a-z, 0-9 and _.'
        yield from (f"{key}.{fault}" for fault in _configuration_faults(configuration))
        if (stage := configuration.previous_stage) is not None:
            first = [n for n, other in plan.configurations.items() if not other.previous_stage]
            if stage not in first:
                yield f'{key}.previous_stage" is {stage!r}. Choose from {first}, or null.'


def _configuration_faults(configuration: Configuration) -> Iterator[str]:
    patch, kernels, strides = configuration.patch, configuration.kernels, configuration.strides
    if not 1 <= len(strides) <= MOST_LEVELS or len(kernels) != len(strides):
        yield (
            f'strides" has {len(strides)} entries and "kernels" has {len(kernels)}. Give each one '
            f"for every level, from 1 to {MOST_LEVELS}."
        )
        return
    if strides[0] != (1, 1, 1) or max(map(max, strides)) > 2:
        yield f'strides" is {plain(strides)}. Use only 1 and 2, and begin with [1, 1, 1].'
    elif (suited := round_up(patch, strides)) != patch:
        yield (
            f'patch" is {list(patch)}, but its strides divide by {list(divisors(strides))}. '
            f"Set it to {list(suited)}."
        )
    if any(size % 2 == 0 or size > LARGEST_KERNEL for kernel in kernels for size in kernel):
        yield f'kernels" is {plain(kernels)}. Use odd sizes up to {LARGEST_KERNEL}.'
    if configuration.spacing_mm[0] is None and patch[0] != 1:
        yield (
            f'patch" is {list(patch)}, but a "spacing_mm" that begins with null means 2D. '
            "Begin the patch with 1, or give a spacing."
        )
