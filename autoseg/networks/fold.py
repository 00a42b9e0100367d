"""Layers merged into their neighbours, for prediction."""

from itertools import pairwise
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.utils import fuse_conv_bn_weights

from autoseg.networks.base import is_built_in
from autoseg.networks.layers import UpJoinConv
from autoseg.networks.nnunet import PlainUNet

ModuleT = TypeVar("ModuleT", bound=nn.Module)


def fold_norms(network: ModuleT) -> ModuleT:
    """Fold, in place, each batch norm that follows a convolution in an nn.Sequential.

    The network is left in evaluation mode, and can no longer be trained or saved as a model.
    A plug-in stays as it is: its layers may be shared, hooked or more than their class suggests.
    """
    if not is_built_in(network):
        return network.eval()
    for chain in [module for module in network.modules() if isinstance(module, nn.Sequential)]:
        for index, (conv, norm) in enumerate(pairwise(list(chain)), start=1):
            if isinstance(conv, nn.Conv3d | nn.ConvTranspose3d) and isinstance(
                norm, nn.BatchNorm3d
            ):
                if norm.running_mean is None or norm.running_var is None:
                    continue
                with torch.no_grad():
                    weight, conv.bias = fuse_conv_bn_weights(
                        conv.weight, conv.bias, norm.running_mean, norm.running_var, norm.eps,
                        norm.weight, norm.bias, transpose=conv.transposed,
                    )  # fmt: skip
                    conv.weight.copy_(weight)  # keeps the memory format
                chain[index] = nn.Identity()
    return network.eval()


def fold_ups(network: nn.Module) -> None:
    """In nnU-Net's networks, fold each step up into the convolution that follows it, in place."""
    if isinstance(network, PlainUNet) and is_built_in(network):
        levels: Any = zip(list(network.ups), network.decoder, strict=True)
        for index, (up, (block, *_)) in enumerate(levels):
            network.ups[index], block[0] = UpJoinConv(up, block[0]), nn.Identity()
