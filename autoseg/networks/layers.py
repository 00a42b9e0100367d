"""Layers that compute what torch's own do, by routes that are fast and sound in channels-last.

Most of torch's slow or faulty routes are on the CPU; compilers and exporters get the stock ones.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

Axes = Sequence[int]  # one number each for D, H and W
SPACE = (2, 3, 4)  # the dimensions D, H and W of a batch
NARROW = 16  # channels; fewer do not fill a vector register


def eager_cpu(x: Tensor) -> bool:
    return x.is_cpu and not torch.compiler.is_compiling()


class Conv3d(nn.Conv3d):
    """nn.Conv3d with zero padding, given as numbers.

    When oneDNN has to pad an axis that is no longer than the kernel, it can return garbage weight
    gradients or corrupt the heap: in bfloat16 from depth 2 under 3x3x3, in float32 too at depths 5
    to 7 under a strided 7x7x7. So on the CPU such axes are padded beforehand.
    """

    def forward(self, x: Tensor) -> Tensor:
        if not x.is_cpu or torch.compiler.is_exporting():
            return super().forward(x)
        pointwise = self.kernel_size == self.stride == (1, 1, 1) and self.padding == (0, 0, 0)
        if pointwise and self.groups == 1 and self.out_channels < NARROW:
            rows = x.movedim(1, -1)  # for a head, oneDNN's backward pass is several times slower
            return functional.linear(rows, self.weight.flatten(1), self.bias).movedim(-1, 1)
        x, weight, padding = self._pad_short_axes(x)
        full = x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        if full and eager_cpu(x) and torch.backends.mkldnn.is_available():
            # torch would send a batch of one to its native kernel, up to eight times slower.
            return torch.mkldnn_convolution(
                x, weight, self.bias, padding, self.stride, self.dilation, self.groups
            )
        return functional.conv3d(
            x, weight, self.bias, self.stride, padding, self.dilation, self.groups
        )

    def _pad_short_axes(self, x: Tensor) -> tuple[Tensor, Tensor, list[int]]:
        """The input, the taps that can reach one of its voxels, and the padding still to do."""
        weight: Tensor = self.weight
        padding, margins = [int(p) for p in self.padding], [0, 0, 0]
        for axis, size in enumerate(x.shape[2:]):
            taps, step = self.kernel_size[axis], self.dilation[axis]
            span = step * (taps - 1) + 1
            # Without gradients, only an axis of one voxel goes wrong.
            if padding[axis] and size <= (span if torch.is_grad_enabled() else 1):
                centred = 2 * padding[axis] + 1 == span
                idle = centred * max(0, padding[axis] - size + step) // step
                weight = weight.narrow(2 + axis, idle, taps - 2 * idle) if idle else weight
                margins[axis], padding[axis] = padding[axis] - idle * step, 0
        if any(margins):
            x = functional.pad(x, [margin for margin in margins[::-1] for _ in range(2)])
        return x, weight, padding


class UpsampledConv(Conv3d):
    """Nearest-neighbour upsampling by 1 or 2 an axis, then a 3x3x3 convolution.

    On a doubled axis two of the three taps read the same voxel. With those taps summed it is a
    transposed convolution of the small input, which takes 8 products a voxel instead of 27.
    """

    def __init__(self, inputs: int, outputs: int, factors: Axes) -> None:
        super().__init__(inputs, outputs, 3, padding=1, bias=False)
        self.factors = tuple(factors)

    def forward(self, x: Tensor) -> Tensor:
        size = [n * factor for n, factor in zip(x.shape[2:], self.factors, strict=True)]
        # On small maps, summing the taps costs more than it saves, and short axes need the guard.
        if min(size) < 4 or x.shape[2:].numel() < self.out_channels or max(self.factors) != 2:
            return super().forward(functional.interpolate(x, size))
        kernel = self.weight.transpose(0, 1).flip(2, 3, 4)
        for axis in (2 + axis for axis, factor in enumerate(self.factors) if factor == 2):
            first, middle, last = kernel.unbind(axis)
            kernel = torch.stack([first, first + middle, middle + last, last], axis)
        kernel = kernel.contiguous(memory_format=torch.channels_last_3d)
        return functional.conv_transpose3d(x, kernel, self.bias, self.factors, padding=1)


class UpConv(nn.ConvTranspose3d):
    """A transposed convolution whose kernel is its stride, and so one matrix product."""

    def __init__(self, inputs: int, outputs: int, stride: Axes, bias: bool = True) -> None:
        d, h, w = stride
        super().__init__(inputs, outputs, (d, h, w), (d, h, w), bias=bias)

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        if not eager_cpu(x):
            return super().forward(x)
        matrix = self.weight.permute(2, 3, 4, 1, 0).flatten(0, 3)
        bias = None if self.bias is None else self.bias.repeat(len(matrix) // len(self.bias))
        cells = functional.linear(x.movedim(1, -1), matrix, bias).unflatten(-1, (*self.stride, -1))
        size = [n * s for n, s in zip(x.shape[2:], self.stride, strict=True)]
        return cells.permute(0, 1, 4, 2, 5, 3, 6, 7).reshape(len(x), *size, -1).movedim(-1, 1)


class UpJoinConv(nn.Module):
    """`conv(join(up(coarse), skip))` with a fifth fewer products, for prediction.

    The two kernels that `coarse` passes are multiplied out into one transposed convolution. Two
    channels of ones carry the bias of `up`, so that it too ends at the zero padding. (An odd
    number of channels is slow in bfloat16.)
    """

    @torch.no_grad()
    def __init__(self, up: UpConv, conv: Conv3d) -> None:
        super().__init__()
        assert up.bias is not None and conv.bias is None
        width = up.out_channels
        half = (up.bias / 2).view(1, -1, 1, 1, 1).expand(2, -1, *up.stride)
        first, second = conv.weight.split(width, 1)
        cells = torch.cat([up.weight, half])
        kernel = functional.conv3d(cells, first, padding=[n - 1 for n in conv.kernel_size])
        common: dict[str, Any] = {"padding": conv.padding, "bias": False, "device": "meta"}
        coarse: dict[str, Any] = {"kernel_size": kernel.shape[2:], "stride": up.stride}
        self.coarse = nn.ConvTranspose3d(len(kernel), width, **coarse, **common)
        self.skip = Conv3d(width, width, tuple(conv.kernel_size), **common)  # type: ignore[arg-type]
        self.coarse.weight, self.skip.weight = (nn.Parameter(w, False) for w in (kernel, second))

    def forward(self, coarse: Tensor, skip: Tensor) -> Tensor:
        ones = coarse.new_ones(()).expand(len(coarse), 2, *coarse.shape[2:])
        return self.skip(skip).add_(self.coarse(join(coarse, ones)))


class BatchNorm3d(nn.BatchNorm3d):
    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        return in_two_axes(super().forward, x)

    def _check_input_dim(self, _: Tensor) -> None:
        pass


def in_two_axes(norm: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """`norm(x)` for a batch norm, whose fast channels-last kernels on CUDA take only 2D maps."""
    if not x.is_cuda or torch.compiler.is_compiling():
        return norm(x)
    # Autograd would copy an ordinary view for the activation that follows in place.
    return torch.ops.aten._unsafe_view(norm(x.flatten(2, 3)), x.shape)


class PReLU(nn.PReLU):
    def forward(self, x: Tensor) -> Tensor:
        if not eager_cpu(x):
            return super().forward(x)
        # torch's kernel is not vectorised over channels.
        return torch.lerp(x.relu(), x, self.weight.to(x.dtype).view(-1, 1, 1, 1))


class Dropout(nn.Dropout):
    """torch's draws a number a value, on one thread. Here a draw of 64 bits decides four."""

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and eager_cpu(x)):
            return super().forward(x)
        draws = torch.empty(-(-x.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
        kept = draws.view(torch.int16)[: x.numel()] >= round(2**16 * self.p) - 2**15
        return x * kept.to(x.dtype).div_(1 - self.p).view(x.movedim(1, -1).shape).movedim(-1, 1)


class MaxPool(nn.MaxPool3d):
    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast("cpu", enabled=False):  # it would pool in float32, and return that
            return super().forward(x)


class MeanPool(nn.Module):
    """Means over cells that tile the input. avg_pool3d has no channels-last or bfloat16 kernel."""

    def __init__(self, stride: Axes) -> None:
        super().__init__()
        self.stride = tuple(stride)

    def forward(self, x: Tensor) -> Tensor:
        d, h, w = self.stride
        x = functional.avg_pool2d(x.flatten(2, 3), (h, w)).unflatten(2, (x.shape[2], -1))
        if d == 1:
            return x
        return functional.avg_pool2d(x.flatten(3), (d, 1)).unflatten(3, x.shape[3:])


def join(*features: Tensor) -> Tensor:
    """Concatenated along the channels."""
    return _Join.apply(*features) if eager_cpu(features[0]) else torch.cat(features, 1)


class _Join(torch.autograd.Function):
    """torch.cat calls memcpy for each voxel, which on large maps can be fifty times slower."""

    @staticmethod
    def forward(ctx: Any, *features: Tensor) -> Tensor:
        ctx.widths = [part.shape[1] for part in features]
        batch, _, *space = features[0].shape
        dtype = reduce(torch.promote_types, (part.dtype for part in features))
        joined = torch.empty(
            (batch, sum(ctx.widths), *space), dtype=dtype, memory_format=torch.channels_last_3d
        )
        for target, part in zip(joined.split(ctx.widths, 1), features, strict=True):
            target.copy_(part)
        return joined

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, ...]:
        return gradients[0].split(ctx.widths, 1)


def as_slices(x: Tensor) -> Tensor:
    """(B, C, D, H, W) as (B * D, C, 1, H, W); in channels-last a view."""
    return x.movedim(1, -1).flatten(0, 1).unsqueeze(1).movedim(-1, 1)


def restacked(slices: Tensor, depth: int) -> Tensor:
    """The inverse of `as_slices`."""
    return slices.movedim(1, -1).squeeze(1).unflatten(0, (-1, depth)).movedim(-1, 1)


def resize_slices(x: Tensor, like: Tensor) -> Tensor:
    """Bilinear, to the height and width of `like`. CUDA's trilinear kernel leaves channels-last."""
    slices = as_slices(x).squeeze(2)
    # A GPU sums the gradients in the input's precision. Only this one result stays in float32.
    slices = slices if x.is_cpu else slices.float()
    resized = functional.interpolate(slices, like.shape[3:], mode="bilinear")
    return restacked((resized if x.is_cpu else resized.to(x.dtype)).unsqueeze(2), x.shape[2])
