"""The memory that a training step takes, and the largest patch and batch that fit a limit.

The step is run on torch's meta device, whose tensors have sizes but no values.
"""

import copy
import math
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from autoseg import ranks
from autoseg.device import Hardware
from autoseg.experiment_planning.plan import Configuration
from autoseg.experiment_planning.topology import divisors
from autoseg.networks.base import NetworkSpec
from autoseg.networks.registry import sketch_network
from autoseg.trainers.base import Trainer
from autoseg.trainers.data.batches import Batch
from autoseg.trainers.teacher import Teacher

META = torch.device("meta")
USABLE_SHARE = 0.8  # the rest is for CUDA's context, cuDNN's workspace and gaps between tensors
WEIGHT_BYTES = 20  # itself, two moments of the optimiser, its update and a teacher's copy
FEED_BYTES = 48  # per voxel and channel of a batch: the boxes, the grid and the patches
LEAST_BYTES, MOST_BYTES = 100, 16_000  # per voxel, for the narrowest and for any usual network
LOGIT_BYTES = 64  # at most, with all that a loss makes of it


class PeakBytes(TorchDispatchMode):
    """Follows the storage of every tensor that is made while it is active."""

    def __init__(self) -> None:
        super().__init__()
        self.peak = self.largest = self._now = 0
        self._alive: set[int] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        for made in result if isinstance(result, tuple | list) else [result]:
            if (
                isinstance(made, Tensor)
                and id(storage := made.untyped_storage()) not in self._alive
            ):
                self._alive.add(id(storage))
                self._now += storage.nbytes()
                self.largest = max(self.largest, storage.nbytes())
                weakref.finalize(storage, self._free, id(storage), storage.nbytes())
        self.peak = max(self.peak, self._now)
        return result

    def _free(self, key: int, size: int) -> None:
        self._alive.remove(key)
        self._now -= size


class StepMemory:
    def __init__(self, trainer: Trainer[Any], spec: NetworkSpec) -> None:
        self.dtype, self.channels = trainer.task.hardware.dtype, spec.arguments["in_channels"]
        self.trainer = copy.copy(trainer)
        self.trainer.task = replace(trainer.task, hardware=Hardware(META, torch.float32))
        vars(self.trainer).pop("loss", None)  # made anew, on the meta device
        self.network = sketch_network(spec)
        self.weights = WEIGHT_BYTES * sum(p.numel() for p in self.network.parameters())
        for layer in self.network.modules():  # as autocast would, which does not work there
            if isinstance(layer, nn.Conv2d | nn.Conv3d | nn.ConvTranspose3d | nn.Linear | nn.PReLU):
                layer.to(self.dtype).register_forward_pre_hook(self._cast)

    def _cast(self, _: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return inputs[0].to(self.dtype), *inputs[1:]

    def at_most(self, sizes: Configuration) -> int:
        """A generous guess, which spares small steps the second that measuring takes."""
        each = MOST_BYTES + LOGIT_BYTES * self.trainer.labels.outputs
        return 4 * self.weights + each * math.prod(self._shape(sizes))

    def measure(self, sizes: Configuration) -> int:
        """Bytes on one rank, late in the run, when every part of a method trains."""
        count, *patch = shape = self._shape(sizes)
        taught = self.trainer.has_teacher
        feed = FEED_BYTES * math.prod(shape) * (self.channels + 1) * (1 + taught)
        image = torch.empty(count, self.channels, *patch, device=META)
        batch = Batch(image, image.new_empty(shape, dtype=torch.int16), image if taught else None)
        teacher = Teacher(self.network, 1) if taught else None
        self.network.zero_grad()
        try:
            self.trainer.begin_step(self.network, 1.0)
            with PeakBytes() as step:
                self.trainer.step(self.network.forward_scales, teacher, batch, 1.0)[
                    "loss"
                ].backward()
        except Exception:  # a plug-in may need values; any true fault shows in the first real step
            return self.weights + LEAST_BYTES * math.prod(shape)
        return self.weights + feed + step.peak + step.largest // 2  # large tensors leave large gaps

    @staticmethod
    def _shape(sizes: Configuration) -> tuple[int, ...]:
        return math.ceil(sizes.batch / ranks.world_size()), *sizes.patch


def shrink_to_fit(
    sizes: Configuration,
    measure: Callable[[Configuration], int],
    limit: float,
    fixed: Callable[[str], bool],
) -> tuple[Configuration, int]:
    """Lower the batch and then the patch, as far as they are not `fixed`; and the bytes then.

    Spacing and strides stay, and so does the network.
    """
    while (needed := measure(sizes)) > limit:
        smaller = _smaller(sizes, limit / needed, fixed)
        if smaller == sizes:
            break
        sizes = smaller
    return sizes, needed


def _smaller(sizes: Configuration, share: float, fixed: Callable[[str], bool]) -> Configuration:
    fewest = max(2, ranks.world_size())
    if sizes.batch > fewest and not fixed("batch"):
        return replace(sizes, batch=max(fewest, int(sizes.batch * share)))
    patch, steps = list(sizes.patch), divisors(sizes.strides)
    while not fixed("patch") and math.prod(patch) > share * math.prod(sizes.patch):
        # Two voxels stay at the coarsest level, or its norms would have nothing to go by.
        axes = [axis for axis in range(3) if patch[axis] >= 3 * steps[axis]]
        if not axes:
            break
        longest = max(axes, key=lambda axis: patch[axis] * (sizes.spacing_mm[axis] or 0))
        patch[longest] -= steps[longest]
    return replace(sizes, patch=(patch[0], patch[1], patch[2]))
