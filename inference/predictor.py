"""One scan to one mask. Validation and `autoseg_predict` both come through here."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from autoseg.device import Hardware, choose_hardware, is_out_of_memory
from autoseg.errors import InputError
from autoseg.experiment_planning.preprocess import (
    Placement,
    first_mask_channels,
    input_voxels,
    place,
    preprocess,
)
from autoseg.experiment_planning.ranges import Reason, Traits, explain, why_unlike
from autoseg.inference.card import Choices
from autoseg.inference.decode import mask_dtype, resample_slabs, to_values
from autoseg.inference.model import Model, check_alike, merge_alike, vote
from autoseg.inference.position import with_position
from autoseg.inference.postprocess import postprocess
from autoseg.inference.probabilities import ProbabilityMaps
from autoseg.inference.runner import Runner
from autoseg.inference.sliding import slide
from autoseg.inference.tiling import plan_tiles
from autoseg.networks.registry import MODULES
from autoseg.processes import free_memory
from autoseg.progress import log
from autoseg.volumes.folders import without_units
from autoseg.volumes.io import as_volume, image_like
from autoseg.volumes.volume import Volume

T = TypeVar("T")
HOST = torch.device("cpu")
LIGHT_LOGITS = 2**23  # on the scan's grid
LIGHT_WORK = 2**21  # voxels through a network: some seconds at most, which Ctrl-C has to wait


class Predictor:
    """Segments scans with one model or an ensemble.

    Models that take the same tiles average their logits. Unlike ones average probabilities on the
    scan's grid, each network counting once. `mirror` and `postprocessing` default to the models'
    own choices.
    """

    def __init__(
        self,
        models: Model | Sequence[Model],
        hardware: Hardware | None = None,
        mirror: bool | None = None,
        *,
        postprocessing: Choices | None = None,
    ) -> None:
        models = merge_alike([models] if isinstance(models, Model) else models)
        check_alike(models)
        self.hardware = hardware or choose_hardware()
        self.labels = models[0].card.labels
        self.channels = len(models[0].card.preprocessing.channels)
        self.postprocessing = postprocessing or vote(models)
        self._members = [_Member(model, self.hardware, mirror) for model in models]

    def __str__(self) -> str:
        networks = sum(len(member.runner.networks) for member in self._members)
        choices = replace(self.postprocessing, mirror=any(m.mirror for m in self._members))
        return f"{networks} network{'s' * (networks > 1)} on {self.hardware}, {choices.describe()}"

    def is_light(self, volume: Volume) -> bool:
        """Whether it takes so little time and memory that several like it may run at once."""
        small = math.prod(volume.shape) * self.labels.outputs <= LIGHT_LOGITS
        return small and sum(member.work(volume) for member in self._members) <= LIGHT_WORK

    def reasons(self, volume: Volume) -> list[Reason]:
        """Why a scan is certainly not what these models know; empty for any other."""
        found = (reason for member in self._members for reason in member.reasons(volume))
        return list(dict.fromkeys(found))

    def check(self, volume: Volume, force: bool = False) -> None:
        """Refuse a scan that there are `reasons` against. With `force`, only tell them."""
        if reasons := self.reasons(volume):
            fault = (
                f"{volume.name} is far from what the model knows. "
                f"{explain(reasons, 'its training scans')}"
            )
            if not force:
                raise InputError(f"{fault} To predict anyway, add --force (force=True in Python).")
            log.warning(fault)

    def segment(self, image: Any, *, force: bool = False) -> Any:
        """Label values (Z, Y, X) for a Volume; for a nibabel or SimpleITK image, one like it.

        A scan that is far from the training scans is refused, unless `force` is set.
        """
        volume = as_volume(image)
        self.check(volume, force)
        return image_like(self.mask(volume), image)

    def mask(self, volume: Volume) -> np.ndarray:
        """The label values. This and what follows take the scan unchecked."""
        return self.postprocess(self.raw_mask(volume), volume)

    def postprocess(self, mask: np.ndarray, volume: Volume) -> np.ndarray:
        return postprocess(mask, self.postprocessing, volume.voxel_ml)

    def raw_mask(self, volume: Volume) -> np.ndarray:
        """The label values before postprocessing."""
        if len(self._members) > 1:
            return self.decide(self.probability_maps(volume))
        return self._within_memory(self._single_mask, volume)

    def probabilities(self, volume: Volume) -> np.ndarray:
        """(outputs, Z, Y, X) in float32."""
        return np.fromiter(
            self.probability_maps(volume), (np.float32, volume.shape), self.labels.outputs
        )

    def probability_maps(self, volume: Volume) -> ProbabilityMaps:
        """The same, output by output, from a temporary file if memory is short."""
        return self._within_memory(self._mean_probabilities, volume)

    def decide(self, probabilities: Iterable[np.ndarray]) -> np.ndarray:
        return to_values(probabilities, self.labels, 0.5)

    def _within_memory(self, work: Callable[[Volume, bool], T], volume: Volume) -> T:
        """Run `work(volume, on_host)` on the device, and again with host memory if need be."""
        for on_host in (False, True):
            if on_host:
                log.info(f"Memory ran out on {volume.name}; trying again with sums on the host.")
            try:
                with torch.inference_mode():
                    return work(volume, on_host)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
        raise InputError(
            f"Even tile by tile, {volume.name} does not fit in memory on {self.hardware.device}. "
            "Free some, raise the job's limit, or predict with --device cpu on a larger machine."
        )

    def _single_mask(self, volume: Volume, on_host: bool) -> np.ndarray:
        placement, pieces = self._members[0].logits(volume, on_host)
        mask = np.empty(placement.cropped_shape, mask_dtype(self.labels))
        for piece, logits in pieces:
            mask[piece] = to_values(logits, self.labels, 0.0)
        return placement.restore(mask)

    def _mean_probabilities(self, volume: Volume, on_host: bool) -> ProbabilityMaps:
        size = 4 * len(self._members) * self.labels.outputs * math.prod(volume.shape)
        maps = ProbabilityMaps(self.labels, volume.shape, on_host or size > free_memory() // 2)
        networks = sum(len(member.runner.networks) for member in self._members)
        for member in self._members:
            maps.add(*member.logits(volume, on_host), len(member.runner.networks) / networks)
        return maps


class _Member:
    """One model of an ensemble, with the stage before it if it is a cascade."""

    def __init__(self, model: Model, hardware: Hardware, mirror: bool | None) -> None:
        self.card, self.runner = model.card, Runner(model, hardware)
        self.device = hardware.device
        self.mirror = model.card.choices.mirror if mirror is None else mirror
        check_alike([model, *model.previous])
        self.previous = (
            Predictor(model.previous, hardware, self.mirror) if model.card.cascade else None
        )

    def reasons(self, volume: Volume) -> list[Reason]:
        preprocessing = self.card.preprocessing
        scan = replace(self._seen(volume), data=input_voxels(volume, preprocessing))
        return why_unlike(Traits.of(scan), self.card.known, preprocessing.channels)

    def work(self, volume: Volume) -> float:
        """The voxels of all passes; infinite where scans must take turns anyway."""
        # A plug-in network may keep state while it runs.
        if self.device != HOST or self.card.cascade or self.card.network.name not in MODULES:
            return math.inf
        axes = plan_tiles(self.card, place(self._seen(volume), self.card.preprocessing).shape)
        passes = len(self.runner.networks) * len(self.runner.flips(self.mirror))
        return passes * math.prod(axis.tile * len(axis.starts) for axis in axes)

    def logits(
        self, volume: Volume, on_host: bool
    ) -> tuple[Placement, Iterator[tuple[slice, Tensor]]]:
        """`on_host` leaves the device nothing to hold but the networks and one tile."""
        image, placement = self._input(volume, HOST if on_host else self.device)
        axes = plan_tiles(self.card, placement.shape)
        batch = 1 if on_host else self.runner.batch_size(tuple(axis.tile for axis in axes))
        network = partial(self.runner, mirror=self.mirror)
        slabs = slide(image, axes, network, self.card.labels.outputs, batch)
        return placement, resample_slabs((_finite(slab, volume) for slab in slabs), placement)

    def _seen(self, volume: Volume) -> Volume:
        return volume if self.card.reads_units else without_units(volume)

    def _input(self, volume: Volume, device: torch.device) -> tuple[Tensor, Placement]:
        to_device = partial(torch.as_tensor, device=device)
        first = self.previous.mask(volume) if self.previous else None
        image, placement = preprocess(self._seen(volume), self.card.preprocessing, to_device, first)
        image = with_position(image, self.card.position_axis)
        if first is None:
            return image, placement
        one_hot = first_mask_channels(first, volume, self.card.labels, placement)
        return torch.cat([image, to_device(one_hot)]), placement


def _finite(logits: Tensor, volume: Volume) -> Tensor:
    # The extremes show any NaN or infinity, in one pass and with no copy.
    if not (logits.amin().isfinite() and logits.amax().isfinite()):
        raise InputError(
            f"The network's output for {volume.name} is not finite, so there is no mask. Check "
            "the scan's intensities and the model's training log, or set AUTOSEG_PRECISION=float32."
        )
    return logits
