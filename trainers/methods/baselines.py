"""The supervised baselines of the DM²T-Net paper. All use Adam at 3e-4."""

from dataclasses import dataclass
from typing import ClassVar, TypeVar

from autoseg.experiment_planning.plan import Configuration, Size
from autoseg.experiment_planning.presets import BATCH, BATCH_2D
from autoseg.networks.base import NetworkSpec
from autoseg.trainers.base import THREE_D, TWO_D, Trainer
from autoseg.trainers.losses import Loss
from autoseg.trainers.settings import Settings


@dataclass(frozen=True, kw_only=True)
class BaselineSettings(Settings):
    width: Size | None = None  # of the first level; by default the network's own


B = TypeVar("B", bound=BaselineSettings)


class Baseline(Trainer[B]):
    """A named network on the plan's patch and strides, at the papers' batch size."""

    settings_type: ClassVar[type[Settings]] = BaselineSettings
    network_name: ClassVar[str]
    levels: ClassVar[int] = 5  # at most

    def configure(self) -> Configuration:
        batch = BATCH_2D if self.task.is_2d else BATCH
        return self.reshaped(batch=batch, max_levels=self.levels)

    def network(self) -> NetworkSpec:
        width = {"width": self.settings.width} if self.settings.width else {}
        strides = self.configuration.strides
        return self.spec(self.network_name, strides=strides, **width, **self.arguments())

    def arguments(self) -> dict[str, object]:
        """Those of the network beside its channels, strides and width."""
        # A network with 2D kernels of its own takes none from the plan.
        return {} if self.configurations == TWO_D else {"kernels": self.configuration.kernels}


class UNetTrainer(Baseline[BaselineSettings]):
    network_name = "UNet"


class UNetPlusPlusTrainer(Baseline[BaselineSettings]):
    network_name = "UNetPlusPlus"
    configurations = TWO_D


class DLATrainer(Baseline[BaselineSettings]):
    network_name = "DLA"
    configurations = TWO_D
    levels = 6


class VNetTrainer(Baseline[BaselineSettings]):
    network_name = "VNet"
    configurations = THREE_D

    def arguments(self) -> dict[str, object]:
        kernels = self.configuration.kernels
        return {"kernels": [[5 if k > 1 else 1 for k in kernel] for kernel in kernels]}

    def build_loss(self) -> Loss:
        joint = self.chosen("batch_dice", True)
        return Loss.of(self.labels, self.task.hardware.device, cross_entropy=0, batch_dice=joint)
