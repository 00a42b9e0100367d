"""What the loop and the predictor expect of a network."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from autoseg.records import Record


@dataclass(frozen=True)
class NetworkSpec(Record):
    name: str
    arguments: dict[str, Any]  # plain JSON; always has in_channels and out_channels


class Network(nn.Module):
    """Maps (B, in_channels, D, H, W) to logits (B, out_channels, D, H, W). 2D nets do too."""

    def forward_scales(self, x: Tensor) -> list[Tensor]:
        """The logits of every supervised head, the result first."""
        return [self(x)]


def is_built_in(network: nn.Module) -> bool:
    """Only then is it known what each layer does, so that it may be merged, cast or laid out."""
    homes = [type(module).__module__ for module in network.modules()]
    stock = all(home.startswith(("autoseg.", "torch.nn.modules.")) for home in homes)
    return stock and homes[0].startswith("autoseg.")


def memory_format(network: nn.Module) -> torch.memory_format:
    """Of its input and its kernels. Channels-last is faster, but breaks a plug-in's `view`."""
    return torch.channels_last_3d if is_built_in(network) else torch.contiguous_format


def move_to(network: nn.Module, device: torch.device) -> None:
    network.to(device, memory_format=memory_format(network))  # type: ignore[call-overload]
