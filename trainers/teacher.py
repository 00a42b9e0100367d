"""The mean teacher: a running average of the student's weights, for any network."""

import copy
import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from autoseg.networks.base import Network, memory_format


class Scales(nn.Module):
    """Makes `forward_scales` the forward pass, which is all that DDP and torch.compile see."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network, self.format = network, memory_format(network)

    def forward(self, x: Tensor) -> list[Tensor]:
        return self.network.forward_scales(x.clone(memory_format=self.format))


class Teacher:
    """`network` is the average, which is saved. `running` is what teaches, with its weights."""

    def __init__(self, student: Network, decay: float, batch_statistics: bool = False) -> None:
        self.network = copy.deepcopy(student).eval().requires_grad_(False)
        self.running = _on_batch_statistics(self.network) if batch_statistics else self.network
        self.scales: Any = Scales(self.running)
        self.decay = decay
        self._own, self._students = _averaged(self.network), _averaged(student)

    @torch.no_grad()
    def __call__(self, x: Tensor) -> list[Tensor]:
        return self.scales(x)

    @torch.no_grad()
    def update(self, teaching: bool = True) -> None:
        """teacher = decay * teacher + (1 - decay) * student, in one fused call.

        Until it teaches it is the student, or in a short run it would start half untrained.
        """
        torch._foreach_lerp_(self._own, self._students, 1 - self.decay if teaching else 1.0)


def _on_batch_statistics(network: Network) -> Network:
    """A twin with the very same weights, but running statistics of its own to overwrite."""
    twin = copy.deepcopy(network, {id(weight): weight for weight in network.parameters()})
    for module in twin.modules():
        if isinstance(module, _BatchNorm):
            module.train()
    return twin


def _averaged(network: Network) -> list[Tensor]:
    """Weights, and the running statistics of norms too."""
    return [t for t in (*network.parameters(), *network.buffers()) if t.is_floating_point()]


def consistency_ramp(done: float) -> float:
    """Rises from exp(-5) to 1 over the run. In a replayed step, `done` is a tensor."""
    return math.e ** (-5 * (1 - done) ** 2)
