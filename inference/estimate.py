"""How long validation will take, so that a trainer can leave it the time."""

import math
import time
from collections.abc import Sequence

import numpy as np
import torch

from autoseg import ranks
from autoseg.device import Hardware
from autoseg.experiment_planning.facts import CaseFacts
from autoseg.experiment_planning.fingerprint import shape_at
from autoseg.inference.model import Model
from autoseg.inference.runner import Runner
from autoseg.inference.tiling import plan_tiles

# The host's share, on a server core: reading, resampling, scoring and the report.
FIXED_SECONDS = 0.6
SECONDS_A_CASE = 0.012
SECONDS_A_VOXEL = 60e-9  # of the scan
SECONDS_A_LOGIT = 4e-9  # on the scan's grid
SLOW_CALL_SECONDS = 1.0  # a call this long is not repeated: its warming up is small beside it


def estimate_seconds(
    model: Model, cases: Sequence[CaseFacts], hardware: Hardware
) -> tuple[float, float]:
    """The time of `validate` on these cases: unmirrored, and mirrored."""
    if not cases:
        return 0.0, 0.0
    stages = [_network_seconds(stage, cases, hardware) for stage in (model, *model.previous)]
    plain, mirrored = np.sum(stages, axis=0)
    voxels = sum(math.prod(case.shape) for case in cases)
    export = SECONDS_A_LOGIT * voxels * model.card.labels.outputs * len(stages)
    host = SECONDS_A_CASE * len(cases) + SECONDS_A_VOXEL * voxels
    without = FIXED_SECONDS + host + (plain + export) / ranks.world_size()
    added = (mirrored - plain) / ranks.world_size() if model.card.mirror_axes else 0
    return float(without), float(without + added)


def _network_seconds(
    model: Model, cases: Sequence[CaseFacts], hardware: Hardware
) -> tuple[float, float]:
    """For all tiles of all cases, without and with mirroring, from the time of one batch."""
    card, runner = model.card, Runner(model, hardware)
    grid = card.preprocessing.transpose, card.preprocessing.spacing_mm
    tilings = [plan_tiles(card, shape_at(case, *grid)) for case in cases]
    voxels = [math.prod(axis.tile * len(axis.starts) for axis in axes) for axes in tilings]
    typical = tilings[np.argsort(voxels)[len(voxels) // 2]]
    tile = tuple(axis.tile for axis in typical)
    batch = min(runner.batch_size(tile), math.prod(len(axis.starts) for axis in typical))
    tiles = torch.zeros(batch, card.network.arguments["in_channels"], *tile)
    plain = _time_call(runner, tiles) * sum(voxels) / (batch * math.prod(tile))
    return plain, plain * len(runner.flips(mirror=True))


@torch.inference_mode()
def _time_call(runner: Runner, tiles: torch.Tensor) -> float:
    times: list[float] = []
    # On a GPU the first call is always slow, since it chooses its kernels.
    least = 1 if runner.hardware.device.type == "cpu" else 2
    while len(times) < least or (len(times) < 4 and sum(times) < SLOW_CALL_SECONDS):
        began = time.perf_counter()
        runner(tiles, mirror=False)
        runner.hardware.synchronize()
        times.append(time.perf_counter() - began)
    return min(times)
