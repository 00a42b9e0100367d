"""Batches for each step, cut in this process or in loader workers, to the same effect."""

import random
import signal
import warnings
from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from autoseg import ranks
from autoseg.errors import InputError
from autoseg.trainers.data.cascade import coarse_channels
from autoseg.trainers.data.sampling import Cut, HostTransform, Sampler

CPU = torch.device("cpu")


@dataclass(frozen=True)
class Batch:
    image: Tensor  # (B, C, D, H, W), float32, channels last
    label: Tensor  # (B, D, H, W), class indices
    unlabelled: Tensor | None = None  # as `image`


@dataclass(frozen=True)
class Batches(Dataset[Any]):
    """Maps a step to this rank's cuts, a list for each sampler."""

    samplers: tuple[Sampler, ...]  # the labelled cases, then the unlabelled if they are used
    size: int  # patches from each sampler, over all ranks
    seed: int
    host_transform: HostTransform | None = None
    coarse_classes: int = 0  # foreground values of a cascade's coarse mask
    corrupt_coarse: bool = True

    def _picks(self, step: int, stream: int) -> Iterator[tuple[int, np.random.Generator, int]]:
        for place in ranks.share(range(self.size)):
            rng = np.random.default_rng([self.seed, step, stream, place])
            yield self.samplers[stream].pick(rng), rng, step * self.size + place

    def __getitem__(self, step: int) -> list[list[Cut]] | InputError:
        cuts: list[list[Cut]] = [[] for _ in self.samplers]
        for stream, sampler in enumerate(self.samplers):
            for index, rng, serial in self._picks(step, stream):
                try:
                    cuts[stream].append(self._on_host(sampler, sampler.cut(index, rng, serial)))
                except Exception as error:  # returned, since a worker's raise becomes a traceback
                    case = sampler.cases[index]
                    return InputError(
                        f"Loading case {case.name} for step {step + 1} failed: {error!r}. If "
                        f"{case.path} is damaged, delete it; then run the same command again."
                    )
        return cuts

    def _on_host(self, sampler: Sampler, cut: Cut) -> Cut:
        """A host transform needs the finished patch, so the worker then does all the work."""
        if self.host_transform is None:
            return cut
        image, labels = sampler.finish(cut, CPU)
        seed = int(cut.rng.integers(2**32))
        np.random.seed(seed)  # batchgenerators draws from the global generators
        random.seed(seed)
        changed = np.ascontiguousarray(self.host_transform(image.numpy()), np.float32)
        return replace(cut, image=torch.from_numpy(changed), labels=labels)

    def assemble(self, cuts: list[list[Cut]] | InputError, device: torch.device) -> Batch:
        if isinstance(cuts, InputError):
            raise cuts
        stacks = [
            [self._patch(sampler, cut, device) for cut in own]
            for sampler, own in zip(self.samplers, cuts, strict=True)
        ]
        image, *unlabelled = (
            torch.stack([image for image, _ in patches]).to(memory_format=torch.channels_last_3d)
            for patches in stacks
        )
        return Batch(image, torch.stack([labels[0] for _, labels in stacks[0]]), *unlabelled)

    def _patch(self, sampler: Sampler, cut: Cut, device: torch.device) -> tuple[Tensor, Tensor]:
        if self.host_transform is None:
            image, labels = sampler.finish(cut, device)
        else:
            image, labels = (t.to(device, non_blocking=True) for t in (cut.image, cut.labels))
        if self.coarse_classes:
            rng = cut.rng if self.corrupt_coarse else None
            image = torch.cat([image, coarse_channels(labels[-1], self.coarse_classes, rng)])
        return image, labels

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
                    collate_fn=_unchanged,
                    pin_memory=device.type == "cuda",
                    worker_init_fn=_leave_interrupts_to_parent,
                )
            )
        try:
            yield from (self.assemble(cuts, device) for cuts in loader)
        except (ConnectionError, EOFError) as error:  # it died while it handed over a batch
            raise RuntimeError(f"DataLoader worker exited unexpectedly ({error!r}).") from error
        finally:
            loader._shutdown_workers()  # a traceback would keep the loader, and so them, alive

    def case_names(self, step: int) -> list[str]:
        return [
            sampler.cases[index].name
            for stream, sampler in enumerate(self.samplers)
            for index, _, _ in self._picks(step, stream)
        ]


def _unchanged(cuts: Any) -> Any:
    return cuts


def _leave_interrupts_to_parent(_: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
