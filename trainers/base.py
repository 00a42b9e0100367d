"""What a method is: the base class whose hooks the one training loop calls."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Generic

import torch
from torch import Tensor

from autoseg.device import Hardware, Speed
from autoseg.experiment_planning.plan import Configuration
from autoseg.experiment_planning.planned import Planned
from autoseg.experiment_planning.presets import Paper, find_preset
from autoseg.experiment_planning.topology import fit_topology, round_up
from autoseg.networks.base import Network, NetworkSpec
from autoseg.trainers.augmentation import Augmentation, is_flat
from autoseg.trainers.budget import Budget
from autoseg.trainers.data.batches import Batch, HostTransform
from autoseg.trainers.losses import Loss
from autoseg.trainers.settings import S, Settings
from autoseg.trainers.teacher import Teacher

Student = Callable[[Tensor], list[Tensor]]  # patches -> the logits of each head, the result first
THREE_D = ("3d", "3d_lowres", "3d_cascade")
TWO_D = ("2d",)


@dataclass(frozen=True)
class Task:
    """What a trainer may base its choices on."""

    planned: Planned
    configuration: str
    labelled: tuple[str, ...]  # the training cases
    unlabelled: int  # how many further scans there are without labels
    budget: Budget
    hardware: Hardware
    speed: Speed  # of all devices together; kept when a run resumes elsewhere
    # A stopped run of version 0.1, whose weights need that version's choices.
    begun_by_0_1: bool = False

    @property
    def is_2d(self) -> bool:
        return self.planned.plan.configurations[self.configuration].kind in TWO_D

    def follows(self, paper: Paper) -> bool:
        """Whether a preset asks for this paper to the letter, where autoseg would else depart."""
        preset = self.planned.plan.preset
        return preset is not None and find_preset(preset).paper == paper and not self.begun_by_0_1


class Trainer(Generic[S]):
    """By default: the plan's patch, flips, Dice + cross-entropy and Adam at a constant rate.

    `done` is always the share of the run that is over, from 0 to 1. A trainer keeps no state
    between steps, which is what lets any run resume exactly.
    """

    settings_type: ClassVar[type[Settings]] = Settings
    configurations: ClassVar[tuple[str, ...]] = (*THREE_D, *TWO_D)
    default_budget: ClassVar[Budget] = Budget(steps=5000)
    gradient_clip: ClassVar[float | None] = None  # largest gradient norm
    staged: ClassVar[bool] = False  # `begin_step` freezes parts, and needs the method's own network
    teacher_from: ClassVar[float] = 0.0  # share of the run before which `step` gets no teacher

    def __init__(self, task: Task, settings: S) -> None:
        self.task, self.settings = task, settings
        self.plan = task.planned.plan
        self.labels = self.plan.labels
        self.reasons: dict[str, str] = {}  # shown to the user and stored with the model
        self.configuration = self.configure()

    def configure(self) -> Configuration:
        """Spacing, patch, batch and strides; see `reshaped`."""
        return self.reshaped()

    def network(self) -> NetworkSpec:
        """See `spec`."""
        raise NotImplementedError(f"{type(self).__name__} must say which network it trains")

    def optimiser(self, network: Network) -> torch.optim.Optimizer:
        return torch.optim.Adam(network.parameters(), self.settings.rate, fused=True)

    def schedule(self, done: float) -> float:
        """The factor on the learning rate."""
        return 1.0

    def foreground_share(self) -> float:
        return self.settings.foreground

    def augmentation(self) -> Augmentation:
        return Augmentation()

    def mirror_axes(self) -> Sequence[int]:
        """Those that the plan does not allow are dropped."""
        return self.plan.mirror_axes

    def position_axis(self) -> int | None:
        """An axis along which the network is told where each voxel lies."""
        return None

    def host_transform(self) -> HostTransform | None:
        """Further changes to a patch's intensities, in numpy. Must be picklable."""
        return None

    def build_loss(self) -> Loss:
        return Loss.of(
            self.labels, self.task.hardware.device, batch_dice=self.configuration.batch_dice
        )

    def head_weights(self, heads: int) -> Sequence[float]:
        return [1 / heads] * heads

    def teacher_decay(self) -> float | None:
        """With a decay, `step` gets a mean teacher and a batch with unlabelled patches."""
        return None

    def teacher_on_batch_statistics(self) -> bool:
        """Whether its batch norms go by its own batch, and not by averaged running statistics."""
        return False

    def tiling(self) -> dict[str, Any]:
        """Fields of the model card that change how prediction lays its tiles."""
        return {}

    def begin_step(self, network: Network, done: float) -> Hashable:
        """For methods that train in stages. Returns the stage, so that a GPU records each one."""
        return None

    def step(
        self, student: Student, teacher: Teacher | None, batch: Batch, done: float
    ) -> dict[str, Tensor]:
        """Scalars to log; the one named "loss" is minimised. Call `student` once."""
        supervised = self.supervised_loss(student(batch.image), batch.label)
        return {"loss": supervised, "supervised": supervised}

    @cached_property
    def loss(self) -> Loss:
        return self.build_loss()

    def supervised_loss(self, heads: Sequence[Tensor], label: Tensor) -> Tensor:
        return self.weighted([self.loss(logits, label) for logits in heads])

    def weighted(self, losses: Sequence[Tensor]) -> Tensor:
        # A head of weight 0 stays in the graph, since DDP expects a gradient for every parameter.
        pairs = zip(self.head_weights(len(losses)), losses, strict=True)
        return torch.stack([weight * loss for weight, loss in pairs]).sum()

    @property
    def has_teacher(self) -> bool:
        return self.teacher_decay() is not None

    @property
    def flat(self) -> bool:
        """Whether the patch's slices are too few or too thick to be mixed with each other."""
        return is_flat(self.configuration.patch, self.configuration.spacing_mm)

    @property
    def in_channels(self) -> int:
        coarse = len(self.labels.values) - 1 if self.configuration.previous_stage else 0
        return len(self.plan.channels) + (self.position_axis() is not None) + coarse

    def spec(self, name: str, **arguments: Any) -> NetworkSpec:
        """The network `name` with this task's input and output channels."""
        channels = {"in_channels": self.in_channels, "out_channels": self.labels.outputs}
        return NetworkSpec(name, channels | arguments)

    def chosen(self, key: str, wish: Any = None) -> Any:
        """A value of the configuration: --set wins, then a preset or an edit, then `wish`."""
        if (given := getattr(self.settings, key, None)) is not None:
            return given
        if wish is None or self.plan.is_fixed(self.task.configuration, key):
            return getattr(self.plan.configurations[self.task.configuration], key)
        return wish

    def is_fixed(self, key: str) -> bool:
        """Whether --set, a preset or an edit gives this value of the configuration."""
        given = getattr(self.settings, key, None) is not None
        return given or self.plan.is_fixed(self.task.configuration, key)

    def reshaped(
        self,
        *,
        spacing_mm: Sequence[float | None] | None = None,
        patch: Sequence[int] | None = None,
        batch: int | None = None,
        max_levels: int | None = None,
    ) -> Configuration:
        """The plan's configuration with this method's wishes, and strides that fit them."""
        name = self.task.configuration
        planned = self.plan.configurations[name]
        spacing = tuple(self.chosen("spacing_mm", spacing_mm))
        size = tuple(self.chosen("patch", patch))
        kernels, strides = planned.kernels, planned.strides
        resized = (spacing, size) != (planned.spacing_mm, planned.patch)
        edited = self.is_fixed("strides") or self.is_fixed("kernels")
        if self.task.begun_by_0_1:
            edited = self.is_fixed("strides") and not resized
        if edited:
            size = round_up(size, strides)
        elif resized:
            size, kernels, strides = fit_topology(spacing, size, max_levels)
        else:
            kernels, strides = kernels[:max_levels], strides[:max_levels]
        return replace(
            planned,
            spacing_mm=spacing,
            patch=size,
            batch=self.chosen("batch", batch),
            kernels=kernels,
            strides=strides,
        )
