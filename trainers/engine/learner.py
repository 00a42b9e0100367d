"""One optimisation step, in the precision and on the devices at hand. It never waits on a GPU."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from autoseg import ranks
from autoseg.device import is_out_of_memory, send
from autoseg.errors import InputError
from autoseg.networks.base import Network, is_built_in, move_to
from autoseg.progress import log
from autoseg.trainers.base import Trainer
from autoseg.trainers.data.batches import Batch
from autoseg.trainers.engine.joint import share_batch_norms
from autoseg.trainers.engine.replay import Replay
from autoseg.trainers.teacher import Scales, Teacher

T = TypeVar("T")


class Learner:
    def __init__(self, trainer: Trainer[Any], network: Network, seed: int) -> None:
        self.trainer, self.seed, self.hardware = trainer, seed, trainer.task.hardware
        device = self.hardware.device
        if device.type == "cuda":
            torch.backends.cudnn.benchmark = True  # every step has the same shapes
        move_to(network, device)
        self.network = network.train()
        decay, on_batch = trainer.teacher_decay(), trainer.teacher_on_batch_statistics()
        self.teacher = None if decay is None else Teacher(network, decay, on_batch)
        self.optimiser = trainer.optimiser(network)
        self.rates = [group["lr"] for group in self.optimiser.param_groups]
        self.scaler = torch.amp.GradScaler(
            device.type, enabled=self.hardware.dtype == torch.float16
        )
        if self.scaler.is_enabled():
            _start_momentum(self.optimiser)
        self._uncompiled: nn.Module = Scales(network)
        if ranks.world_size() > 1:
            ranks.join()
            share_batch_norms(network, device)
            if self.teacher and on_batch:
                share_batch_norms(self.teacher.running, device)
            self._uncompiled = DistributedDataParallel(
                self._uncompiled, find_unused_parameters=trainer.staged
            )
        self.student: Any = self._uncompiled
        self.replay = Replay() if self._replays() else None
        if trainer.settings.compile:
            self.compile()

    def _replays(self) -> bool:
        """A plug-in may draw or decide on the host, which a recording would repeat unchanged."""
        if self.hardware.device.type != "cuda" or ranks.world_size() > 1:
            return False
        if (asked := self.trainer.settings.cuda_graphs) is not None:
            return asked
        return type(self.trainer).__module__.startswith("autoseg.") and is_built_in(self.network)

    @property
    def compiled(self) -> bool:
        return self.student is not self._uncompiled

    def compile(self) -> None:
        """The next step compiles the networks, which takes minutes."""
        # All networks run through Scales.forward. Earlier folds would use up its allowance of
        # graphs, and the teacher's smaller batch would make the student's sizes symbolic.
        torch.compiler.reset()
        self._wrap(partial(torch.compile, dynamic=False))

    def _wrap(self, wrapper: Callable[[Any], Any]) -> None:
        self.student = wrapper(self._uncompiled)
        if self.teacher:
            self.teacher.scales = wrapper(Scales(self.teacher.running))

    def parts(self) -> dict[str, Any]:
        """All that a checkpoint holds."""
        parts = {"network": self.network, "optimiser": self.optimiser, "scaler": self.scaler}
        return parts | ({"teacher": self.teacher.network} if self.teacher else {})

    def step(self, batch: Batch, step: int, done: float) -> dict[str, Tensor]:
        return self._surely(partial(self._step, batch, step, done))

    def _surely(self, work: Callable[[], T]) -> T:
        """If replaying or compiling is what fails, do without it: they only save time."""
        try:
            return work()
        except Exception as error:
            cause = str(error).strip().partition("\n")[0]
            if is_out_of_memory(error) and self.replay:
                log.info("Going on without CUDA graphs, which need more memory than is free.")
                self.replay = None
            elif is_out_of_memory(error) or not self.compiled:
                raise
            elif self.trainer.settings.compile:
                raise InputError(
                    f"The compiled step failed: {cause}. Run it again with --set compile=false."
                ) from error
            else:
                log.info(f"Going on without torch.compile, which failed: {cause}")
                self._wrap(lambda module: module)
        self.optimiser.zero_grad()  # the gradients of a recorded step hold on to its memory
        return self._surely(work)

    def _step(self, batch: Batch, step: int, done: float) -> dict[str, Tensor]:
        self._reseed(step)
        stage, factor = self.trainer.begin_step(self.network, done), self.trainer.schedule(done)
        teacher = self.teacher if done >= self.trainer.teacher_from else None
        patches = [values for values in vars(batch).values() if values is not None]
        if self.replay is None:
            return self._update(teacher, done, factor, *patches)
        moving = send(np.array([done, factor], np.float32), self.hardware.device)
        kind = (stage, teacher, self.compiled)
        losses = self.replay(kind, partial(self._update, teacher), [*moving, *patches])
        self._set_rates(factor)  # as numbers again, for the log and the checkpoint
        return losses

    def _update(
        self, teacher: Teacher | None, done: Any, factor: Any, *patches: Tensor
    ) -> dict[str, Tensor]:
        """`done` and `factor` are numbers, or tensors in a step that is to be replayed."""
        self._set_rates(factor)
        self.optimiser.zero_grad()
        with self.hardware.autocast():
            losses = self.trainer.step(self.student, teacher, Batch(*patches), done)
        self.scaler.scale(losses["loss"]).backward()
        self.scaler.unscale_(self.optimiser)
        if self.trainer.gradient_clip:
            nn.utils.clip_grad_norm_(self.network.parameters(), self.trainer.gradient_clip)
        self.scaler.step(self.optimiser)
        self.scaler.update()
        if self.teacher:
            self.teacher.update(teaching=teacher is not None)
        return {name: value.detach() for name, value in losses.items()}

    def _set_rates(self, factor: float | Tensor) -> None:
        for group, rate in zip(self.optimiser.param_groups, self.rates, strict=True):
            group["lr"] = rate * factor
            if "capturable" in group:
                group["capturable"] = bool(self.replay) and torch.cuda.is_current_stream_capturing()

    def _reseed(self, step: int) -> None:
        """Dropout and noise follow from the step, so a checkpoint needs no generator state."""
        seed = int(np.random.default_rng([self.seed, step, ranks.rank()]).integers(2**63))
        torch.default_generator.manual_seed(seed)
        if self.hardware.device.type in ("cuda", "mps"):
            torch.get_device_module(self.hardware.device).manual_seed(seed)

    def held_out_loss(self, batch: Batch) -> float:
        return self._surely(partial(self._held_out_loss, batch))

    @torch.no_grad()
    def _held_out_loss(self, batch: Batch) -> float:
        self.network.eval()
        with self.hardware.autocast():
            heads = Scales(self.network)(batch.image)
            loss = self.trainer.supervised_loss(heads, batch.label)
        self.network.train()
        return float(loss)

    def is_finite(self) -> bool:
        checks = [t.isfinite().all() for t in self.network.state_dict().values()]
        return bool(torch.stack(checks).all())


def _start_momentum(optimiser: torch.optim.Optimizer) -> None:
    """Fused SGD leaves its momentum uninitialised if the scaler skips its first step."""
    if isinstance(optimiser, torch.optim.SGD):
        for group in optimiser.param_groups:
            for p in group["params"] if group["momentum"] else ():
                optimiser.state[p]["momentum_buffer"] = torch.zeros_like(p)
