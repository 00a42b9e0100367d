"""Sums over the batches of all ranks, so that several processes compute what one would."""

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from autoseg import ranks
from autoseg.networks.layers import BatchNorm3d


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: object, value: Tensor) -> Tensor:
        total = value.clone(memory_format=torch.contiguous_format)
        torch.distributed.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: object, *gradients: Tensor) -> Tensor:
        return _Sum.forward(ctx, gradients[0])


def over_ranks(value: Tensor) -> Tensor:
    return value if ranks.world_size() == 1 or value.is_meta else _Sum.apply(value)


class _HostSyncBatchNorm(_BatchNorm):
    """torch's own runs only on a GPU."""

    def _check_input_dim(self, _: Tensor) -> None:
        pass

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        if not self.training or self.running_mean is None or self.running_var is None:
            return super().forward(x)
        last = x.float().movedim(1, -1)
        rows = last.flatten(0, -2)
        count = len(rows) * ranks.world_size()  # every rank has as many patches
        mean = over_ranks(rows.sum(0)) / count
        variance = over_ranks((rows - mean).square().sum(0)) / count
        self.running_mean.lerp_(mean.detach(), self.momentum or 0.1)
        self.running_var.lerp_(variance.detach() * count / (count - 1), self.momentum or 0.1)
        last = (last - mean) * (variance + self.eps).rsqrt()
        return (last * self.weight + self.bias if self.affine else last).movedim(-1, 1).to(x.dtype)


def share_batch_norms(network: nn.Module, device: torch.device) -> None:
    """In place; the weights and their names stay as they are. So do subclasses, which do more."""
    for name, module in list(network.named_modules(remove_duplicate=False)):
        if type(module) not in (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, BatchNorm3d):
            continue
        if device.type == "cuda":
            network.set_submodule(name, nn.SyncBatchNorm.convert_sync_batchnorm(module))
        else:
            module.__class__ = _HostSyncBatchNorm  # type: ignore[assignment]
