"""One optimisation step, in the precision and on the devices at hand. It never waits on a GPU."""

import importlib.util
import os
import shutil
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from autoseg import ranks
from autoseg.networks.base import Network
from autoseg.trainers.base import Trainer
from autoseg.trainers.data.batches import Batch
from autoseg.trainers.engine.joint import share_batch_norms
from autoseg.trainers.teacher import Scales, Teacher

# Compiling takes a minute or two, which shorter runs would not win back.
COMPILE_FROM_SECONDS = 600
COMPILE_FROM_STEPS = 5000


class Learner:
    def __init__(self, trainer: Trainer[Any], network: Network, seed: int) -> None:
        self.trainer, self.seed, self.hardware = trainer, seed, trainer.task.hardware
        device, shared = self.hardware.device, ranks.world_size() > 1
        on_gpu = device.type == "cuda"
        if on_gpu:
            torch.backends.cudnn.benchmark = True  # every step has the same shapes
        network.to(device, memory_format=torch.channels_last_3d)  # type: ignore[call-overload]
        self.network = network.train()
        decay = trainer.teacher_decay()
        self.teacher = None if decay is None else Teacher(network, decay)
        self.optimiser = trainer.optimiser(network)
        self.rates = [group["lr"] for group in self.optimiser.param_groups]
        self.scaler = torch.amp.GradScaler(
            device.type, enabled=self.hardware.dtype == torch.float16
        )
        if self.scaler.is_enabled():
            _start_momentum(self.optimiser)
        self.student: nn.Module = Scales(network)
        if shared:
            ranks.join()
            share_batch_norms(network, device)
            self.student = DistributedDataParallel(
                self.student, find_unused_parameters=trainer.staged
            )
        if self._compiles():
            # CUDA graphs remove the launch overhead, which is most of a small network's step.
            mode = "reduce-overhead" if on_gpu and not shared else None
            # All networks run through Scales.forward. Earlier folds would use up its allowance of
            # graphs, and the teacher's smaller batch would make the student's sizes symbolic.
            torch.compiler.reset()
            self.student.compile(mode=mode, dynamic=False)
            if self.teacher:
                self.teacher.scales.compile(dynamic=False)

    def _compiles(self) -> bool:
        if self.trainer.settings.compile is not None:
            return self.trainer.settings.compile
        budget = self.trainer.task.budget
        long = (budget.seconds or 0) >= COMPILE_FROM_SECONDS or (
            budget.steps or 0
        ) >= COMPILE_FROM_STEPS
        return long and _can_compile(self.hardware.device)

    def parts(self) -> dict[str, Any]:
        """All that a checkpoint holds."""
        parts = {"network": self.network, "optimiser": self.optimiser, "scaler": self.scaler}
        return parts | ({"teacher": self.teacher.network} if self.teacher else {})

    def step(self, batch: Batch, step: int, done: float) -> dict[str, Tensor]:
        self._reseed(step)
        factor = self.trainer.schedule(done)
        for group, rate in zip(self.optimiser.param_groups, self.rates, strict=True):
            group["lr"] = rate * factor
        self.trainer.begin_step(self.network, done)
        self.optimiser.zero_grad()
        with self.hardware.autocast():
            losses = self.trainer.step(self.student, self.teacher, batch, done)
        self.scaler.scale(losses["loss"]).backward()
        if self.trainer.gradient_clip:
            self.scaler.unscale_(self.optimiser)
            nn.utils.clip_grad_norm_(self.network.parameters(), self.trainer.gradient_clip)
        self.scaler.step(self.optimiser)
        self.scaler.update()
        if self.teacher:
            self.teacher.update()
        return {name: value.detach() for name, value in losses.items()}

    def _reseed(self, step: int) -> None:
        """Dropout and noise follow from the step, so a checkpoint needs no generator state."""
        seed = int(np.random.default_rng([self.seed, step, ranks.rank()]).integers(2**63))
        torch.default_generator.manual_seed(seed)
        if self.hardware.device.type in ("cuda", "mps"):
            torch.get_device_module(self.hardware.device).manual_seed(seed)

    @torch.no_grad()
    def held_out_loss(self, batch: Batch) -> float:
        self.network.eval()
        with self.hardware.autocast():
            heads = self.network.forward_scales(batch.image)
            loss = self.trainer.supervised_loss(heads, batch.label)
        self.network.train()
        return float(loss)

    def is_finite(self) -> bool:
        checks = [t.isfinite().all() for t in self.network.state_dict().values()]
        return bool(torch.stack(checks).all())


def _can_compile(device: torch.device) -> bool:
    """Triton needs a card from Volta on, and a C compiler, which many containers lack."""
    return (
        device.type == "cuda"
        and torch.cuda.get_device_capability(device) >= (7, 0)
        and importlib.util.find_spec("triton") is not None
        and any(shutil.which(name) for name in (os.environ.get("CC", "gcc"), "clang"))
    )


def _start_momentum(optimiser: torch.optim.Optimizer) -> None:
    """Fused SGD leaves its momentum uninitialised if the scaler skips its first step."""
    if isinstance(optimiser, torch.optim.SGD):
        for group in optimiser.param_groups:
            for p in group["params"] if group["momentum"] else ():
                optimiser.state[p]["momentum_buffer"] = torch.zeros_like(p)
