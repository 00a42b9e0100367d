"""Batches for each step, cut in this process or in loader workers, to the same effect."""

import random
import signal
import sys
import warnings
from collections.abc import Callable, Generator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from autoseg import ranks
from autoseg.device import send
from autoseg.errors import InputError
from autoseg.inference.position import position_values
from autoseg.trainers.data.cascade import coarse_channels
from autoseg.trainers.data.intensities import vary
from autoseg.trainers.data.sampling import Places, Sampler
from autoseg.trainers.data.store import inside
from autoseg.trainers.data.warping import reach, warp

# Runs in a loader worker on one finished patch: (C, D, H, W) float32 -> the same.
HostTransform = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Batch:
    image: Tensor  # (B, C, D, H, W), float32, channels last
    label: Tensor  # (B, D, H, W), class indices
    unlabelled: Tensor | None = None  # as `image`
    unvaried: Tensor | None = None  # `unlabelled` with its own intensities, for a teacher


@dataclass(frozen=True)
class Cut:
    """The boxes of the scans that one sampler's patches need, and how to make the patches."""

    image: Tensor  # see Store.cut
    maps: Tensor
    places: Places
    corners: np.ndarray  # (B, 3), of the boxes in their scans
    sizes: np.ndarray  # (B, 3)
    rng: np.random.Generator

    def pin_memory(self) -> "Cut":
        """Called by torch's loader, so that the copy to a GPU need not block."""
        return replace(self, image=self.image.pin_memory(), maps=self.maps.pin_memory())


@dataclass(frozen=True)
class Batches(Dataset[Any]):
    """Maps a step to this rank's cut for each sampler. It follows from the seed and the step."""

    samplers: tuple[Sampler, ...]  # the labelled cases, then the unlabelled if they are used
    size: int  # patches from each sampler, over all ranks
    seed: int
    host_transform: HostTransform | None = None
    coarse_classes: int = 0  # foreground values of a cascade's coarse mask
    corrupt_coarse: bool = True

    def places(self, step: int, stream: int) -> Places:
        """Every rank draws the whole batch, and keeps its share."""
        rng = np.random.default_rng([self.seed, step, stream])
        drawn = self.samplers[stream].draw(rng, self.size, step * self.size)
        return Places(*(values[ranks.rank() :: ranks.world_size()] for values in drawn))

    def __getitem__(self, step: int) -> list[Cut] | InputError:
        try:
            return [self._cut(step, stream) for stream in range(len(self.samplers))]
        except InputError as error:
            return error  # returned, since a worker's raise becomes a traceback

    def _cut(self, step: int, stream: int) -> Cut:
        sampler, places = self.samplers[stream], self.places(step, stream)
        ends, span = sampler.store.shapes[places.cases] - 1, reach(places, sampler.patch)
        corners = np.floor(places.centres - span).clip(0, ends).astype(int)
        sizes = np.ceil(places.centres + span).clip(0, ends).astype(int) + 1 - corners
        image, maps = sampler.store.cut(places.cases, corners, sizes)
        rng = np.random.default_rng([self.seed, step, stream, 1 + ranks.rank()])
        cut = Cut(image, maps, places, corners, sizes, rng)
        if self.host_transform is None:
            return cut
        # A host transform needs the finished patches, so the worker then does all the work.
        image, maps = _warped(sampler, cut)
        image = _varied(sampler, image, rng)
        seed = int(rng.integers(2**32))
        np.random.seed(seed)  # batchgenerators draws from the global generators
        random.seed(seed)
        changed = np.array([self.host_transform(patch) for patch in image.numpy()], np.float32)
        return replace(cut, image=torch.from_numpy(changed), maps=maps)

    def assemble(self, cuts: list[Cut] | InputError, device: torch.device) -> Batch:
        if isinstance(cuts, InputError):
            raise cuts
        (image, _, maps), *unlabelled = (
            self._patches(sampler, cut, device)
            for sampler, cut in zip(self.samplers, cuts, strict=True)
        )
        return Batch(image, maps[:, 0], *(unlabelled[0][:2] if unlabelled else ()))

    def _patches(self, sampler: Sampler, cut: Cut, device: torch.device) -> list[Tensor]:
        """The images, the same before `vary`, and the maps."""
        plain, maps = (values.to(device, non_blocking=True) for values in (cut.image, cut.maps))
        images = [plain, plain]
        if self.host_transform is None:
            plain, maps = _warped(sampler, replace(cut, image=plain, maps=maps))
            images = [_varied(sampler, plain, cut.rng), plain]
        if self.coarse_classes:
            rng = cut.rng if self.corrupt_coarse else None
            coarse = coarse_channels(maps[:, -1], self.coarse_classes, rng)
            images = [torch.cat([image, coarse], 1) for image in images]
        return [*(image.to(memory_format=torch.channels_last_3d) for image in images), maps]

    def stream(
        self, first: int, device: torch.device, workers: int
    ) -> Generator[Batch, None, None]:
        """The batches from step `first` on."""
        steps = range(first, 2**62)
        if not workers:
            yield from (self.assemble(self[step], device) for step in steps)
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # on worker counts
            loader: Any = iter(
                DataLoader(
                    self,
                    batch_size=None,
                    sampler=steps,
                    num_workers=workers,
                    collate_fn=_shared,
                    pin_memory=device.type == "cuda",
                    worker_init_fn=_leave_signals_to_parent,
                )
            )
        try:
            yield from (self.assemble(cuts, device) for cuts in loader)
        except (ConnectionError, EOFError) as error:  # it died while it handed over a batch
            raise RuntimeError(f"DataLoader worker exited unexpectedly ({error!r}).") from error
        finally:
            try:
                loader._shutdown_workers()  # a traceback would keep the loader, and so them, alive
            finally:
                for worker in loader._workers:
                    worker.kill()  # one that is still busy ignores SIGTERM

    def case_names(self, step: int) -> list[str]:
        names = (
            sampler.store.cases[number].name
            for stream, sampler in enumerate(self.samplers)
            for number in self.places(step, stream).cases
        )
        return list(dict.fromkeys(names))


def _warped(sampler: Sampler, cut: Cut) -> tuple[Tensor, Tensor]:
    """The patches, on the cut's device: float32 (B, C, D, H, W), and (B, L, D, H, W) indices."""
    image, places = cut.image, cut.places
    if (axis := sampler.position_axis) is not None:
        ends = np.stack([cut.corners[:, axis], sampler.store.shapes[places.cases, axis]])
        corner, size = send(ends, image.device).view(2, -1, 1, 1, 1, 1)
        ramp = position_values(image, axis, corner, size)
        image = torch.cat([image, ramp * inside(cut.sizes, image.device)], 1)
    return warp(
        image, cut.maps, places._replace(centres=places.centres - cut.corners), sampler.patch
    )


def _varied(sampler: Sampler, image: Tensor, rng: np.random.Generator) -> Tensor:
    wanted = sampler.augmentation
    return vary(image, wanted.intensity_changes(), rng, wanted.masked)


def _shared(cuts: Any) -> Any:
    """Left to the worker's queue, a failure would drop the batch, and the run would wait for it."""
    try:
        for cut in () if isinstance(cuts, InputError) else cuts:
            cut.image.share_memory_()
            cut.maps.share_memory_()
    except RuntimeError as error:
        return InputError(
            f"A loader worker has no space for a batch in shared memory: {error}. Enlarge "
            "/dev/shm (--shm-size in Docker), or add --set workers=0."
        )
    return cuts


def _leave_signals_to_parent(_: int) -> None:
    """A terminal, torchrun or Slurm signals every process. The parent saves, then ends these."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    sys.excepthook = lambda *_: None  # all that reaches it is that the parent was killed
