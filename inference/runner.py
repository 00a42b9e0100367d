"""A model's networks made ready for one device: tiles in, their mean logits out."""

import copy
import itertools
import math

import torch
from torch import Tensor, nn

from autoseg.device import Hardware, is_out_of_memory
from autoseg.errors import InputError
from autoseg.inference.folder import Model
from autoseg.networks.base import is_built_in, memory_format, move_to
from autoseg.networks.fold import fold_norms, fold_ups

CPU_BATCH_VOXELS = 2**17  # small tiles share a call's overhead; more only spills out of the cache
GPU_BATCH_VOXELS = 2**24  # enough to keep a card busy
ACTIVATION_BYTES = 1024  # a voxel of a tile, for the widest usual networks, with room to spare


class Runner:
    """Averages logits over the folds and, if asked, over every mirror image of the tile."""

    def __init__(self, model: Model, hardware: Hardware) -> None:
        if model.card.preprocessing.imported:
            hardware = hardware.for_imported_weights()
        self.card, self.hardware = model.card, hardware
        self.networks = [_prepare(network, hardware) for network in model.networks]
        self._formats = {network: memory_format(network) for network in self.networks}

    def batch_size(self, tile: tuple[int, ...]) -> int:
        fastest = CPU_BATCH_VOXELS if self.hardware.device.type == "cpu" else GPU_BATCH_VOXELS
        a_voxel = ACTIVATION_BYTES + 16 * self.card.labels.outputs  # logits in four copies
        fitting = self.hardware.free_bytes() // 2 // a_voxel
        return max(1, min(fastest, fitting) // math.prod(tile))

    def flips(self, mirror: bool) -> list[tuple[int, ...]]:
        """The dimensions of a batch to flip, for each pass."""
        dims = [a + 2 for a in self.card.mirror_axes if mirror and self.card.patch[a] > 1]
        return [some for n in range(len(dims) + 1) for some in itertools.combinations(dims, n)]

    def __call__(self, tiles: Tensor, mirror: bool) -> Tensor:
        """(B, C, d, h, w) on any device -> (B, outputs, d, h, w) on the networks' device."""
        tiles = tiles.to(self.hardware.device)
        passes = list(itertools.product(self.flips(mirror), self.networks))
        first = self._forward(self.networks[0], tiles)
        if len(passes) == 1:
            return first
        total = first.to(torch.float32, copy=True)
        for dims, network in passes[1:]:
            total += self._mirrored(network, tiles, dims, first)
        return total.div_(len(passes))

    def _mirrored(
        self, network: nn.Module, tiles: Tensor, dims: tuple[int, ...], first: Tensor
    ) -> Tensor:
        """The logits of `first` stand in for the planes that a shift pushes out of the tile."""
        if not (dims and self.card.shift_mirrored):
            return self._forward(network, tiles.flip(dims)).flip(dims)
        steps = [int(a + 2 not in dims and size > 1) for a, size in enumerate(self.card.patch)]
        kept = [slice(0, size - step) for size, step in zip(tiles.shape[2:], steps, strict=True)]
        moved = [slice(step, None) for step in steps]
        shifted, logits = torch.zeros_like(tiles), first.clone()
        shifted[:, :, *moved] = tiles[:, :, *kept]
        logits[:, :, *kept] = self._forward(network, shifted.flip(dims)).flip(dims)[:, :, *moved]
        return logits

    def _forward(self, network: nn.Module, tiles: Tensor) -> Tensor:
        try:
            with self.hardware.autocast():
                # A copy, since a plug-in may write to its input.
                logits = network(tiles.clone(memory_format=self._formats[network]))
        except (RuntimeError, ValueError) as error:
            if is_out_of_memory(error):
                raise
            raise self._misfit(tiles, str(error)) from error
        if logits.shape != (len(tiles), self.card.labels.outputs, *tiles.shape[2:]):
            raise self._misfit(tiles, f"it returns the shape {tuple(logits.shape)}")
        return logits

    def _misfit(self, tiles: Tensor, cause: str) -> InputError:
        return InputError(
            f"The network {self.card.network.name} failed on a tile of {tuple(tiles.shape[2:])} "
            f'on {self.hardware}: {cause}. Check "patch" and "tile" in its model.json.'
        )


def _prepare(network: nn.Module, hardware: Hardware) -> nn.Module:
    # A copy, so that the caller may go on training, saving or exporting the original.
    network = copy.deepcopy(network).eval().requires_grad_(False)
    fold_norms(network)
    if hardware.device.type == "cpu":  # where the gain is measured
        fold_ups(network)
    move_to(network, hardware.device)
    for module in network.modules() if is_built_in(network) else ():
        # Autocast would cast these at every call. Norms stay in float32.
        if isinstance(module, nn.Conv3d | nn.ConvTranspose3d):
            module.to(hardware.dtype)
    return network
