"""The voxels of the training cases, and boxes cut from them: on the disk, or held on a GPU."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from autoseg.device import send
from autoseg.errors import InputError
from autoseg.experiment_planning.cache import CachedCase, CaseArrays


class Store:
    def __init__(
        self, cases: Sequence[CachedCase], labelled: bool = True, coarse: Sequence[str] = ()
    ) -> None:
        """`coarse` names a cascade's .npy mask for each case."""
        self.cases = [replace(case, labelled=case.labelled and labelled) for case in cases]
        self.labelled, self.coarse = labelled, coarse
        self.shapes = np.array([case.shape for case in cases])
        self.channels, self.maps = cases[0].members["image"][2][0], labelled + bool(coarse)
        self._starts = np.r_[0, self.shapes.prod(1).cumsum()]  # of each case in `_held`
        self._held: list[Tensor] = []

    @property
    def bytes(self) -> int:
        return 2 * (self.channels + self.maps) * int(self._starts[-1])

    def locations(self, number: int) -> dict[int, np.ndarray]:
        return self._open(number).locations if self.labelled else {}

    def keep_on(self, device: torch.device) -> None:
        """Hold all cases on `device`, end to end, so that a batch needs no transfer."""
        length = self._starts[-1] + self.shapes[:, 2].max()  # a row may be read past its end
        self._held = [
            torch.zeros(count, length, dtype=dtype, device=device)
            for count, dtype in ((self.channels, torch.float16), (self.maps, torch.int16))
        ]
        for number, shape in enumerate(self.shapes):
            whole = self._read([number], np.zeros((1, 3), int), shape[None])
            for held, part in zip(self._held, whole, strict=True):
                held[:, self._starts[number] : self._starts[number + 1]] = part[0].flatten(1)

    def cut(self, cases: np.ndarray, corners: np.ndarray, sizes: np.ndarray) -> list[Tensor]:
        """Boxes of (B, 3) `sizes` that lie inside their cases, padded with zeros to the largest.

        Gives float16 images (B, C, d, h, w), and int16 maps (B, L, d, h, w): the label indices
        if there are any, then a cascade's coarse ones.
        """
        if not self._held:
            return self._read(cases.tolist(), corners, sizes)
        device, (depth, height, width) = self._held[0].device, sizes.max(0).tolist()
        _, rows, columns = self.shapes[cases].T
        steps = np.stack([rows * columns, columns, np.ones_like(rows)], 1)
        first = self._starts[cases] + (corners * steps).sum(1)
        start, slice_step, row_step = send(np.stack([first, *steps.T[:2]]), device)[..., None, None]
        z, y = torch.arange(depth, device=device)[:, None], torch.arange(height, device=device)
        row_starts = (start + z * slice_step + y * row_step).clamp_max_(self._starts[-1])
        padding = ~inside(sizes, device)
        return [
            held.unfold(1, width, 1)[:, row_starts].transpose(0, 1).masked_fill_(padding, 0)
            for held in self._held
        ]

    def _read(self, cases: list[int], corners: np.ndarray, sizes: np.ndarray) -> list[Tensor]:
        images = np.zeros((len(cases), self.channels, *sizes.max(0)), np.float16)
        maps = np.zeros((len(cases), self.maps, *sizes.max(0)), np.int16)
        for place, number in enumerate(cases):
            box = tuple(map(slice, corners[place], corners[place] + sizes[place]))
            filled = tuple(map(slice, sizes[place]))
            arrays = self._open(number)
            images[place, :, *filled] = arrays.image[:, *box]
            if arrays.label is not None:
                maps[place, 0, *filled] = arrays.label[box]
            if self.coarse:
                maps[place, -1, *filled] = np.load(self.coarse[number], mmap_mode="r")[box]
        return [torch.from_numpy(images), torch.from_numpy(maps)]

    def _open(self, number: int) -> CaseArrays:
        case = self.cases[number]
        try:
            return case.open()
        except Exception as error:
            raise InputError(
                f"Loading case {case.name} failed: {error!r}. If {case.path} is damaged, delete "
                "it; then run the same command again."
            ) from error


def inside(sizes: np.ndarray, device: torch.device) -> Tensor:
    """(B, 1, d, h, w): which voxels of boxes that were padded to the largest are their own."""
    own = send(sizes, device)
    z, y, x = (
        torch.arange(size, device=device) < own[:, axis, None]
        for axis, size in enumerate(sizes.max(0).tolist())
    )
    return (z[:, :, None, None] & y[:, None, :, None] & x[:, None, None])[:, None]
