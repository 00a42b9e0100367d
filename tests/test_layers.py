"""The fast layers against torch's own, in float64 and the plain layout."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

from autoseg.networks.blocks import conv
from autoseg.networks.layers import (
    Dropout,
    MaxPool,
    MeanPool,
    PReLU,
    UpConv,
    UpJoinConv,
    UpsampledConv,
    join,
    resize_slices,
)
from autoseg.networks.norm import InstanceNorm, _NormaliseBatch

CHANNELS_LAST = torch.channels_last_3d
precisions = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_agrees(layer, stock, shape, dtype):
    """`stock(layer, x)` is the definition. Compares the output and every gradient."""
    x = torch.randn(shape).to(dtype)
    exact, exact_x = copy.deepcopy(layer).double(), x.double().requires_grad_()
    expected = stock(exact, exact_x)
    outer = torch.randn_like(expected)
    wanted = torch.autograd.grad(expected, [exact_x, *exact.parameters()], outer)

    layer, x = layer.to(memory_format=CHANNELS_LAST), x.to(memory_format=CHANNELS_LAST)
    # torch 2.10 would reuse the weights that it cast without gradients.
    with torch.autocast("cpu", enabled=dtype == torch.bfloat16, cache_enabled=False):
        with torch.no_grad():
            predicted = layer(x)
        result = layer(x.requires_grad_())
    found = torch.autograd.grad(result, [x, *layer.parameters()], outer.to(dtype))
    assert result.dtype == dtype
    # Without AVX-512, torch falls back on a bfloat16 kernel of another layout.
    if dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported():
        assert result.is_contiguous(memory_format=CHANNELS_LAST)
    tolerance = 0.02 if dtype == torch.bfloat16 else 1e-5
    for own, other in zip([predicted, result, *found], [expected, expected, *wanted], strict=True):
        assert (own - other).norm() <= tolerance * other.norm()


@precisions
@pytest.mark.parametrize("stride", [(1, 1, 1), (2, 2, 2), (1, 2, 2)])
@pytest.mark.parametrize("taps", [3, 5, 7])
def test_convolution_on_axes_around_the_kernels_length(taps, stride, dtype):
    for axis in range(3):
        for length in range(1, taps + 2):
            shape = [6, 6, 6]
            shape[axis] = length
            assert_agrees(conv(3, 4, [taps] * 3, stride), nn.Conv3d.forward, (2, 3, *shape), dtype)


@precisions
@pytest.mark.parametrize("dilation", [2, 3, 6, 18])
def test_dilated_convolution_on_a_small_map(dilation, dtype):
    layer = conv(4, 4, (1, 3, 3), dilation=dilation)
    assert_agrees(layer, nn.Conv3d.forward, (2, 4, 1, 7, 5), dtype)


@precisions
@pytest.mark.parametrize("depth", [1, 2, 4])
@pytest.mark.parametrize("factors", [(2, 2, 2), (1, 2, 2), (2, 1, 2), (1, 1, 1)])
def test_upsampled_convolution(factors, depth, dtype):
    def stock(layer, x):
        return nn.Conv3d.forward(layer, functional.interpolate(x, scale_factor=factors))

    assert_agrees(UpsampledConv(6, 4, factors), stock, (2, 6, depth, 5, 6), dtype)


@precisions
@pytest.mark.parametrize("stride", [(2, 2, 2), (1, 2, 2), (2, 1, 3)])
def test_strided_layers(stride, dtype):
    shape = (2, 6, 4, 10, 6)
    assert_agrees(UpConv(6, 4, stride), nn.ConvTranspose3d.forward, shape, dtype)
    assert_agrees(MeanPool(stride), lambda _, x: functional.avg_pool3d(x, stride), shape, dtype)
    assert_agrees(MaxPool(stride), lambda _, x: functional.max_pool3d(x, stride), shape, dtype)


@precisions
@pytest.mark.parametrize("shape", [(3, 6, 4, 10, 6), (1, 6, 9, 5, 3), (2, 6, 1, 7, 5)])
@pytest.mark.parametrize(("kind", "stock"), [(InstanceNorm, nn.InstanceNorm3d), (PReLU, nn.PReLU)])
def test_layers_with_a_weight_a_channel(kind, stock, shape, dtype):
    layer = kind(6)
    for parameter in layer.parameters():
        nn.init.normal_(parameter)
    assert_agrees(layer, stock.forward, shape, dtype)


def test_instance_norm_is_exact_on_a_large_tile_of_air():
    x = torch.full((1, 4, 96, 96, 96), 3.3)
    x[:, :, 80:] += torch.randn(1, 4, 16, 96, 96)
    error = InstanceNorm(4)(x.to(memory_format=CHANNELS_LAST)) - functional.instance_norm(
        x.double()
    )
    assert error.abs().max() < 1e-4


def test_slices_are_resized_each_on_its_own():
    x = torch.randn(2, 3, 4, 5, 6)
    expected = functional.interpolate(x, (4, 10, 18), mode="trilinear")
    torch.testing.assert_close(resize_slices(x, expected), expected)


@precisions
@pytest.mark.parametrize("outputs", [3, 20])
def test_a_head(outputs, dtype):
    assert_agrees(conv(8, outputs), nn.Conv3d.forward, (2, 8, 3, 4, 5), dtype)


@precisions
@pytest.mark.parametrize("stride", [(2, 2, 2), (1, 2, 2), (2, 1, 2)])
@pytest.mark.parametrize("kernel", [(3, 3, 3), (1, 3, 3)])
def test_a_step_up_folded_into_its_convolution(kernel, stride, dtype):
    up, after = UpConv(6, 4, stride), conv(8, 4, kernel, bias=False)
    nn.init.normal_(up.bias)  # large, since it must end at the borders
    folded = UpJoinConv(up, after).to(dtype, memory_format=CHANNELS_LAST)
    for shape in [(1, 1, 1), (1, 5, 4), (2, 1, 3), (3, 2, 1), (4, 6, 5)]:
        coarse = torch.randn(2, 6, *shape)
        upper = nn.ConvTranspose3d.forward(up, coarse)
        skip = torch.randn_like(upper)
        expected = nn.Conv3d.forward(after, torch.cat([upper, skip], 1))
        with torch.no_grad():
            found = folded(*(x.to(dtype, memory_format=CHANNELS_LAST) for x in (coarse, skip)))
        tolerance = 0.02 if dtype == torch.bfloat16 else 1e-5
        assert (found - expected).norm() <= tolerance * expected.norm()


def test_joining_is_concatenation_with_its_gradients_and_types():
    parts = [torch.randn(2, 3, 2, 4, 5).bfloat16(), torch.randn(2, 1, 2, 4, 5)]
    parts, outer = [part.requires_grad_() for part in parts], torch.randn(2, 4, 2, 4, 5)
    found, expected = (
        (joined, *torch.autograd.grad(joined, parts, outer))
        for joined in (join(*parts), torch.cat(parts, 1))
    )
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


@pytest.mark.parametrize("share", [0.1, 0.5])
def test_dropout_drops_its_share_independently_and_keeps_the_mean(share):
    layer, ones = Dropout(share), torch.ones(3, 5, 31, 31, 31)
    result = layer(ones)
    dropped = result == 0
    assert dropped.float().mean() == pytest.approx(share, abs=0.003)
    assert (dropped[:, 1:] & dropped[:, :-1]).float().mean() == pytest.approx(share**2, abs=0.003)
    assert result.mean() == pytest.approx(1, abs=0.01)
    assert torch.equal(layer.eval()(ones), ones)


def test_instance_norm_does_not_depend_on_the_number_of_threads():
    x, before, results = torch.randn(1, 32, 40, 24, 40), torch.get_num_threads(), []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        results.append(InstanceNorm(32)(x))
    torch.set_num_threads(before)
    assert torch.equal(*results)


def test_instance_norm_on_a_batch_of_many_slices():
    assert_agrees(InstanceNorm(32), nn.InstanceNorm3d.forward, (21, 32, 1, 56, 40), torch.float32)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.01)])
def test_the_instance_norm_of_a_gpu_matches_torchs_in_float64(dtype, tolerance):
    torch.manual_seed(0)
    x = (torch.randn(3, 4, 6, 7, 8) + 20 * torch.randn(3, 4, 1, 1, 1)).to(dtype)
    leaves, outer = (x, torch.randn(4), torch.randn(4)), torch.randn_like(x)

    def with_gradients(norm, inputs):
        result = norm(*(t.requires_grad_() for t in inputs))
        return result, *torch.autograd.grad(result, inputs, outer.to(result.dtype))

    exact = with_gradients(
        lambda x, weight, bias: torch.nn.functional.instance_norm(x, weight=weight, bias=bias),
        [t.double() for t in leaves],
    )
    for ours, right in zip(with_gradients(_NormaliseBatch.apply, leaves), exact, strict=True):
        assert (ours - right).norm() < tolerance * right.norm()
