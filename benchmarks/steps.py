"""Training steps through autoseg's own path, beside the same network in plain PyTorch."""

import copy
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import nn

from autoseg.device import Hardware, choose_hardware
from autoseg.experiment_planning.planned import load_planned
from autoseg.networks import layers, norm
from autoseg.trainers.assembly import Assembly, assemble
from autoseg.trainers.data.batches import Batch
from autoseg.trainers.data.feeding import Feed, make_feed
from autoseg.trainers.engine.learner import Learner
from autoseg.trainers.identity import new_record
from autoseg.trainers.registry import find_trainer
from autoseg.trainers.request import make_request
from autoseg.trainers.roles import assign_roles
from autoseg.trainers.teacher import Teacher

Step = Callable[[], object]
DONE = 0.9  # late in the run, when every part of a staged method trains


@dataclass(frozen=True)
class Contest:
    parts: Assembly
    feed: Feed
    hardware: Hardware

    @classmethod
    def of(cls, raw: Path, root: Path, trainer: str, device: str, **settings: Any) -> "Contest":
        """`trainer` as it is by default on fold 0 of a planned data set."""
        configuration = find_trainer(trainer)[1].configurations[0]
        request = make_request(load_planned(raw, root), configuration, trainer, settings)
        hardware, roles = choose_hardware(device), assign_roles(request.planned, "0", None)
        parts = assemble(request, "0", roles, hardware, new_record({}, hardware), resumed=False)
        feed = make_feed(parts.trainer, parts.card, roles, root, 0, parts.step_bytes)
        return cls(parts, feed, hardware)

    def ours(self) -> Step:
        """Sampling and augmentation included."""
        learner = Learner(self.parts.trainer, copy.deepcopy(self.parts.network), seed=0)
        stream = enumerate(self.feed.batches.stream(0, self.hardware.device, self.feed.workers))

        def step() -> None:
            number, batch = next(stream)
            learner.step(batch, number, DONE)

        return step

    def plain(self, autocast: bool) -> Step:
        """torch's stock layers, layout and Adam, on one batch that is ready on the device."""
        trainer, device = self.parts.trainer, self.hardware.device
        network = stock(copy.deepcopy(self.parts.network)).to(device)
        trainer.begin_step(network, DONE)
        decay = trainer.teacher_decay()
        teacher = None if decay is None else Teacher(network, decay)
        optimiser = torch.optim.Adam(network.parameters(), 1e-4)
        drawn = self.feed.batches.assemble(self.feed.batches[0], device)
        batch = Batch(*(t if t is None else _planar(t) for t in vars(drawn).values()))

        @mock.patch.object(layers, "eager_cpu", lambda _: False)  # so that `join` is torch.cat
        def step() -> None:
            optimiser.zero_grad()
            with torch.autocast(device.type, self.hardware.dtype if autocast else None, autocast):
                loss = trainer.step(network.forward_scales, teacher, batch, DONE)["loss"]
            loss.backward()
            optimiser.step()
            if teacher:
                teacher.update()

        return step

    def seconds(self, step: Step, warm_up: int, count: int) -> float:
        """The mean time of a step."""
        for _ in range(warm_up):
            step()
        self.hardware.synchronize()
        began = time.perf_counter()
        for _ in range(count):
            step()
        self.hardware.synchronize()
        return (time.perf_counter() - began) / count


def _planar(tensor: torch.Tensor) -> torch.Tensor:
    """A fresh copy, since one channel counts as either layout and would keep its strides."""
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


class _Upsampled(nn.Conv3d):
    factors: tuple[int, ...]

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(nn.functional.interpolate(x, scale_factor=self.factors))


def stock(network: Any) -> Any:
    """Swap each of autoseg's layers for the torch layer that it stands in for."""
    for module in network.modules():
        if isinstance(module, nn.Conv3d | nn.ConvTranspose3d):  # some networks set the layout
            module.register_forward_pre_hook(lambda _, inputs: inputs[0].contiguous())
        if isinstance(module, layers.UpsampledConv):
            module.__class__ = _Upsampled
        elif isinstance(module, layers.MeanPool):
            module.forward = nn.AvgPool3d(module.stride).forward
        elif type(module).__module__ in (layers.__name__, norm.__name__):
            module.__class__ = next(
                c for c in type(module).mro() if c.__module__.startswith("torch")
            )
    return network
