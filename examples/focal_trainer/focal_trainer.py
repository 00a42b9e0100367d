"""A trainer and a network of one's own: dilated convolutions, trained with Dice + focal loss."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from autoseg.networks.base import Network, NetworkSpec
from autoseg.trainers.base import THREE_D, Trainer
from autoseg.trainers.losses import Loss, probabilities
from autoseg.trainers.settings import Settings


class DilatedNet(Network):
    def __init__(self, *, in_channels: int, out_channels: int, width: int) -> None:
        super().__init__()
        self.layers = nn.Sequential()
        for inputs, dilation in ((in_channels, 1), (width, 2), (width, 4)):
            self.layers.append(nn.Conv3d(inputs, width, 3, padding=dilation, dilation=dilation))
            self.layers.extend([nn.BatchNorm3d(width), nn.ReLU()])
        self.layers.append(nn.Conv3d(width, out_channels, 1))

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(x)


@dataclass(frozen=True, kw_only=True)
class FocalSettings(Settings):
    """Each field can be changed with --set, as in --set gamma=1."""

    rate: float = 1e-2
    gamma: float = 2.0
    width: int = 16


class FocalTrainer(Trainer[FocalSettings]):
    settings_type = FocalSettings
    configurations = THREE_D

    def network(self) -> NetworkSpec:
        return self.spec("DilatedNet", width=self.settings.width)

    def build_loss(self) -> Loss:
        return Loss.of(self.labels, self.task.hardware.device, cross_entropy=0, batch_dice=True)

    def supervised_loss(self, heads: Sequence[Tensor], label: Tensor) -> Tensor:
        target = self.loss.target(label)
        right = (probabilities(heads[0], self.labels) * target.shares).clamp_min(1e-6)
        focal = -(target.shares * (1 - right) ** self.settings.gamma * right.log()).sum(1).mean()
        return self.loss.against(heads[0], target) + focal
