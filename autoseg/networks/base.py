"""What the loop and the predictor expect of a network."""

from dataclasses import dataclass
from typing import Any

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
