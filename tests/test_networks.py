import copy

import pytest
import torch
from torch import nn

from autoseg.errors import InputError
from autoseg.networks.base import NetworkSpec
from autoseg.networks.dense import DenseUNet
from autoseg.networks.fold import fold_norms, fold_ups
from autoseg.networks.mda import DimensionAttention, ViewBlock
from autoseg.networks.registry import build_network
from autoseg.networks.vestibule import Stage, with_neighbours

CHANNELS_LAST = torch.channels_last_3d
PAPER_STRIDES = [(1, 1, 1), (2, 2, 2), (2, 2, 2), (1, 2, 2), (1, 2, 2), (1, 2, 2)]


def strides(levels, flat=False):
    return {"strides": [(1, 1, 1)] + [(1 if flat else 2, 2, 2)] * (levels - 1)}


def topology(levels, flat=False, taps=3):
    return strides(levels, flat) | {"kernels": [(1 if flat else taps, taps, taps)] * levels}


NNUNET = {"widths": [4, 8, 8, 8], "encoder_blocks": [1, 2, 2, 1], "decoder_blocks": [2, 1, 1]}
MDA = topology(3) | {"widths": [4, 8, 8]}
HYBRID = {"strides": PAPER_STRIDES[:4], "width": 4}
# The 3D patches reach depth 2, where oneDNN's bfloat16 fails, and in MDA-CNN's views odd sizes.
SOLID, FLAT = (8, 20, 12), (1, 24, 16)
SMALL = {
    "mda": ("MDACNN", MDA, SOLID),
    "mda-basic": ("MDACNN", MDA | {"attention": False, "multiscale": False}, SOLID),
    "mda-one-scale": ("MDACNN", MDA | {"multiscale": False, "binary": True}, SOLID),
    "quick": ("QuickUNet", topology(4) | {"widths": [4, 8, 8, 8], "heads": 3}, (16, 24, 16)),
    "plain": ("PlainUNet", topology(4) | NNUNET, (16, 24, 16)),
    "plain-2d": ("PlainUNet", topology(4, flat=True) | NNUNET, FLAT),
    "residual": ("ResidualUNet", topology(4) | NNUNET, (16, 24, 16)),
    "unet": ("UNet", topology(3) | {"width": 4}, SOLID),
    "unet++": ("UNetPlusPlus", strides(4, flat=True) | {"width": 4}, FLAT),
    "dla": ("DLA", strides(3, flat=True) | {"width": 2}, FLAT),
    "vnet": ("VNet", topology(3, taps=5) | {"width": 4}, SOLID),
    "deeplab": ("DeepLabV3Plus", strides(3, flat=True) | {"width": 4}, FLAT),
    "vestibule-2d": ("Vestibule2D", strides(4, flat=True) | {"width": 4}, FLAT),
    "dsd": ("DSD", topology(3) | {"width": 4}, SOLID),
    "hybrid": ("HybridVestibule", HYBRID, (8, 24, 16)),
    "hybrid-ab": ("HybridVestibule", HYBRID | {"parts": "A+B", "regions": True}, (8, 24, 16)),
    "hybrid-a": ("HybridVestibule", HYBRID | {"parts": "A"}, (8, 24, 16)),
}
every_network = pytest.mark.parametrize("key", SMALL)


def build(name, in_channels=1, out_channels=2, **arguments):
    channels = {"in_channels": in_channels, "out_channels": out_channels}
    return build_network(NetworkSpec(name, channels | arguments))


def small(key, **changes):
    """A network as it is after some training, with no weight at zero, and a batch for it."""
    torch.manual_seed(0)
    name, arguments, patch = SMALL[key]
    network = build(name, **arguments | changes).to(memory_format=CHANNELS_LAST)
    for parameter in network.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.1 + 0.1 * torch.rand_like(parameter)
    return network, torch.randn(2, 1, *patch).to(memory_format=CHANNELS_LAST)


def gradients(network, x, fast=False):
    torch.manual_seed(1)  # for dropout
    network.zero_grad()
    with torch.autocast("cpu", enabled=fast):
        heads = network.forward_scales(x)
    sum(-logits.float().log_softmax(1)[:, 1].mean() for logits in heads).backward()
    return {name: parameter.grad for name, parameter in network.named_parameters()}


@every_network
def test_a_gradient_reaches_every_parameter(key):
    found = gradients(*small(key))
    assert [name for name, grad in found.items() if grad is None or not grad.any()] == []


@every_network
def test_bfloat16_gradients_agree_with_float32(key):
    network, x = small(key)
    # Norms on the statistics of so few voxels would magnify the rounding.
    exact, fast = gradients(network.eval(), x), gradients(network, x, fast=True)
    errors = {name: (fast[name] - grad).norm() / grad.norm() for name, grad in exact.items()}
    assert {name: e for name, e in errors.items() if exact[name].ndim == 5 and not e < 0.5} == {}
    assert torch.stack(list(errors.values())).median() < 0.15


@every_network
def test_the_result_is_the_first_head_and_survives_folding(key):
    network, x = small(key)
    with torch.no_grad():
        network(x)  # moves the running statistics
        expected = network.eval().forward_scales(x)[0]
        assert expected.shape == (2, 2, *x.shape[2:])
        fold_ups(fold_norms(network))
        torch.testing.assert_close(network(x), expected, atol=1e-4, rtol=1e-4)


def test_folding_removes_the_norms():
    network = fold_norms(small("vnet")[0])
    assert not any(isinstance(module, nn.BatchNorm3d) for module in network.modules())


@every_network
@pytest.mark.skipif(
    not torch.ops.mkldnn._is_mkldnn_bf16_supported(),
    reason="no such kernels for this CPU",
)
def test_convolutions_get_bfloat16_in_channels_last(key):
    network, x = small(key)
    faults = []

    def check(module, inputs):
        (features,) = inputs
        laid_out = features.is_contiguous(memory_format=CHANNELS_LAST)
        if not laid_out or (features.dtype != torch.bfloat16 and features.shape[1] > 3):
            faults.append(module)

    for module in network.modules():
        if isinstance(module, nn.Conv3d):
            module.register_forward_pre_hook(check)
    with torch.autocast("cpu"):
        network.forward_scales(x)
    assert faults == []


@every_network
def test_nothing_is_made_on_the_host_or_read_back(key):
    network, x = small(key)
    heads = network.to("meta").forward_scales(x.to("meta"))
    sum(logits.sum() for logits in heads).backward()
    assert all(parameter.grad.is_meta for parameter in network.parameters())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@every_network
def test_cuda_agrees_with_the_cpu(key):
    network, x = small(key)
    expected = network.eval()(x)
    with torch.autocast("cuda"):
        found = network.cuda()(x.cuda())
    assert (found.cpu() - expected).norm() < 0.05 * expected.norm()


@pytest.mark.parametrize("key", ["plain-2d", "unet++", "dla", "deeplab", "vestibule-2d"])
def test_a_2d_network_keeps_slices_apart(key):
    network, x = small(key)
    stack = x.transpose(0, 2)
    torch.testing.assert_close(network.eval()(stack).transpose(0, 2), network(x))


@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [
        ("MDACNN", topology(5) | {"binary": True}, 18.79e6 / 4),  # the papers' megabytes
        ("HybridVestibule", {"strides": PAPER_STRIDES}, 95.4e6 / 4),
        ("DSD", topology(4), 9.86e6 / 4),
        ("UNet", topology(5, flat=True), 7.77e6),  # figures that fit only as parameter counts
        ("DeepLabV3Plus", strides(5, flat=True), 41e6),
    ],
)
def test_sizes_are_near_the_papers(name, arguments, expected):
    with torch.device("meta"):
        count = sum(parameter.numel() for parameter in build(name, **arguments).parameters())
    assert count == pytest.approx(expected, rel=0.2)


def test_dense_unet_has_the_shapes_of_the_papers_table():
    with torch.device("meta"):
        network, x = DenseUNet(3, PAPER_STRIDES), torch.empty(2, 3, 8, 224, 224)
    shapes = []
    for module in [network.encoder[0], *(m for stage in network.encoder[1:] for m in stage)]:
        module.register_forward_hook(lambda _, __, out: shapes.append(tuple(out.shape[1:4])))
    for module in network.ups:
        module.register_forward_hook(lambda _, __, out: shapes.append(tuple(out.shape[1:4])))
    network(x)
    assert shapes == [
        (96, 4, 112), (96, 2, 56), (192, 2, 56), (96, 2, 28), (224, 2, 28), (112, 2, 14),
        (496, 2, 14), (248, 2, 7), (504, 2, 7),
        (504, 2, 14), (224, 2, 28), (192, 2, 56), (96, 4, 112), (64, 8, 224),
    ]  # fmt: skip


def test_attention_follows_the_formula():
    attention = DimensionAttention(4)
    i, j, k = torch.randn(2, 4, 3, 6, 6), torch.randn(2, 4, 3, 3, 6), torch.randn(2, 4, 3, 6, 3)

    def gate(layer, features):
        means = features.flatten(2).sum(2) / 54
        return 1 / (1 + torch.exp(-(means @ layer.weight.T + layer.bias))).view(2, 4, 1, 1, 1)

    h = i + i * gate(attention.from_j, j)
    torch.testing.assert_close(attention(i, j, k), h + h * gate(attention.from_k, k))


def test_views_share_weights_but_not_statistics():
    together = ViewBlock(1, 4, (3, 3, 3), views=3)
    alone = copy.deepcopy(together)
    x = torch.randn(2, 1, 4, 6, 6)
    i, j, _ = together([x, x, 50 + x])
    alone([x, -9 * x, x])
    torch.testing.assert_close(i, j)
    torch.testing.assert_close(together.eval()([x] * 3)[0], alone.eval()([x] * 3)[0])


def test_mda_is_the_same_with_norms_that_span_several_gpus():
    network, x = small("mda")
    synced = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(network))
    torch.testing.assert_close(synced(x), network(x))


def test_mda_halves_one_axis_for_each_view_and_has_five_scales():
    with torch.device("meta"):
        network, x = build("MDACNN", **topology(5)), torch.empty(2, 1, 64, 160, 160)
    views = []
    network.encoder[0].register_forward_pre_hook(lambda _, inputs: views.extend(inputs[0]))
    sizes = [tuple(logits.shape[2:4]) for logits in network.forward_scales(x)]
    assert [view.shape[2:] for view in views] == [(64, 160, 160), (64, 80, 160), (64, 160, 80)]
    assert sizes == [(64, 160), (32, 80), (16, 40), (8, 20), (4, 10)]


def test_binary_mda_has_one_sigmoid_and_predicts_with_one_head():
    network, x = small("mda", binary=True)
    for head in network.heads[1:]:
        head.register_forward_hook(lambda *_: pytest.fail("a coarse head was computed"))
    logits = network(x)
    torch.testing.assert_close(logits.softmax(1)[:, 1], logits[:, 1].sigmoid())


def test_edge_slices_repeat_as_neighbours():
    x = torch.arange(4.0).view(1, 1, 4, 1, 1)
    assert with_neighbours(x).view(3, 4).tolist() == [[0, 0, 1, 2], [0, 1, 2, 3], [1, 2, 3, 3]]


@pytest.mark.parametrize(
    ("stage", "expected"),
    [
        (Stage.PLANAR, {"planar"}),
        (Stage.VOLUMETRIC, {"volumetric", "fusion", "head"}),
        (Stage.JOINT, {"planar", "volumetric", "fusion", "head"}),
    ],
)
def test_a_stage_touches_only_its_parts(stage, expected):
    network, x = small("hybrid")
    network.enter(stage)
    network.eval().train()  # as after a held-out batch
    before = copy.deepcopy(network.state_dict())
    trained = [name for name, grad in gradients(network, x).items() if grad is not None]
    moved = [name for name, value in network.state_dict().items() if not value.equal(before[name])]
    assert {name.split(".")[0] for name in trained} == expected
    assert {name.split(".")[0] for name in moved} == expected - {"head"}


def test_another_slice_axis_is_the_same_network_turned():
    network, x = small("hybrid")
    turned, _ = small("hybrid", slice_axis=2, strides=[s[::-1] for s in HYBRID["strides"]])
    torch.testing.assert_close(turned.eval()(x.transpose(2, 4)).transpose(2, 4), network.eval()(x))


def test_unknown_networks_and_arguments_are_refused():
    with pytest.raises(InputError, match=r"Choose from .*MDACNN"):
        build("os.system")
    with pytest.raises(InputError, match="depth"):
        build("UNet", depth=3, **topology(2))
