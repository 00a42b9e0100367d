"""An ensemble's probabilities for one scan, which may be far larger than the memory."""

import tempfile
import weakref
import zipfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
from torch import Tensor

from autoseg.datasets.labels import Labels
from autoseg.errors import InputError
from autoseg.experiment_planning.preprocess import Placement
from autoseg.inference.decode import to_probabilities

Piece = Callable[[int], np.ndarray]  # some slices of the output with this index


class ProbabilityMaps:
    """Iterating gives each output's (Z, Y, X) float32 map in turn, summed over the models.

    `on_disk` keeps what the models gave in a temporary file. That is read and not mapped, since a
    mapped file counts against `ulimit -v` in full.
    """

    def __init__(self, labels: Labels, shape: tuple[int, ...], on_disk: bool) -> None:
        self.labels, self.shape = labels, shape
        self._keep = _Spill().keep if on_disk else lambda values: values.__getitem__
        self._models: list[tuple[Placement, float, list[tuple[slice, Piece]]]] = []

    def add(
        self, placement: Placement, pieces: Iterable[tuple[slice, Tensor]], share: float
    ) -> None:
        """`pieces` are one model's logits on its cropped grid."""
        kept = [
            (slices, self._keep(to_probabilities(logits, self.labels).mul_(share).cpu().numpy()))
            for slices, logits in pieces
        ]
        self._models.append((placement, share, kept))

    def __iter__(self) -> Iterator[np.ndarray]:
        return map(self._sum, range(self.labels.outputs))

    def save(self, path: Path) -> None:
        """As `np.savez(path, probabilities=...)` would, but one map at a time."""
        header = {
            "descr": np.dtype(np.float32).str,
            "fortran_order": False,
            "shape": (self.labels.outputs, *self.shape),
        }
        with (
            zipfile.ZipFile(path, "w") as archive,
            archive.open("probabilities.npy", "w", force_zip64=True) as stream,
        ):
            np.lib.format.write_array_header_1_0(stream, header)
            stream.writelines(one.data for one in self)

    def _sum(self, output: int) -> np.ndarray:
        total = np.zeros(self.shape, np.float32)
        for placement, share, pieces in self._models:
            cropped = placement.cut(total)
            for slices, piece in pieces:
                cropped[slices] += piece(output)
            if output == 0 and not self.labels.has_regions:  # what was cropped away is background
                total[~placement.restore(np.ones(placement.cropped_shape, bool))] += share
        return total


class _Spill:
    """A temporary file of (outputs, ...) float32 arrays. It lasts as long as any of its pieces."""

    def __init__(self) -> None:
        # Unbuffered, so that a full disk shows in `keep` and not when the file is closed.
        self.file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self.file.close)

    def keep(self, values: np.ndarray) -> Piece:
        start, size, shape = self.file.tell(), values[0].nbytes, values.shape[1:]
        rest = values.ravel().view(np.uint8)
        try:
            while len(rest):
                rest = rest[self.file.write(rest.data) :]
        except OSError as error:
            raise InputError(
                f"The probabilities fit neither in memory nor in {tempfile.gettempdir()}: "
                f"{error.strerror}. Set TMPDIR to a larger disk."
            ) from None

        def read(output: int) -> np.ndarray:
            self.file.seek(start + output * size)
            return np.frombuffer(self.file.read(size), np.float32).reshape(shape)

        return read
