"""nnU-Net's state dicts, made here by its documented names and run by plain functions."""

import pytest
import torch
from torch.nn import functional

from autoseg.errors import InputError
from autoseg.networks.nnunet_weights import from_nnunet
from autoseg.networks.registry import build_network

WIDTHS = [4, 6, 8]


def architecture(axes=3, residual=False, **changes):
    arguments = {
        "n_stages": 3,
        "features_per_stage": WIDTHS,
        "kernel_sizes": [[3] * axes] * 3,
        "strides": [[1] * axes, [2] * axes, [2] * axes],
        "n_blocks_per_stage" if residual else "n_conv_per_stage": [1, 2, 1],
        "n_conv_per_stage_decoder": [2, 1],
        "conv_op": f"torch.nn.modules.conv.Conv{axes}d",
        "conv_bias": True,
        "norm_op": f"torch.nn.modules.instancenorm.InstanceNorm{axes}d",
        "norm_op_kwargs": {"eps": 1e-5, "affine": True},
        "dropout_op": None,
        "dropout_op_kwargs": None,
        "nonlin": "torch.nn.LeakyReLU",
        "nonlin_kwargs": {"inplace": True},
    }
    name = "ResidualEncoderUNet" if residual else "PlainConvUNet"
    return {"network_class_name": f"some.module.{name}", "arch_kwargs": arguments | changes}


def run_reference(x, residual=False):
    """The logits, and the weights that were drawn on the way."""
    axes, state = x.ndim - 2, {}
    convolve, up, pool = (
        getattr(functional, f"{name}{axes}d") for name in ("conv", "conv_transpose", "avg_pool")
    )

    def draw(key, *shape):
        return state.setdefault(key, torch.randn(shape) * 0.5)

    def normed(x, key, width, stride=1, taps=3):
        weight = draw(f"{key}.conv.weight", width, x.shape[1], *[taps] * axes)
        bias = draw(f"{key}.conv.bias", width) if taps == 3 else None
        affine = {part: draw(f"{key}.norm.{part}", width) for part in ("weight", "bias")}
        return functional.instance_norm(convolve(x, weight, bias, stride, taps // 2), **affine)

    def block(*arguments):
        return functional.leaky_relu(normed(*arguments), 0.01)

    x, skips = block(x, "encoder.stem.convs.0", WIDTHS[0]) if residual else x, []
    for stage, (width, count) in enumerate(zip(WIDTHS, [1, 2, 1], strict=True)):
        for i in range(count):
            stride, key = 2 if stage and not i else 1, f"encoder.stages.{stage}"
            if residual:
                key += f".blocks.{i}"
                body = normed(block(x, f"{key}.conv1", width, stride), f"{key}.conv2", width)
                x = normed(pool(x, 2), f"{key}.skip.1", width, 1, 1) if stride == 2 else x
                x = functional.leaky_relu(body + x, 0.01)
            else:
                x = block(x, f"{key}.0.convs.{i}", width, stride)
        skips.append(x)
    for k, (width, count) in enumerate([(WIDTHS[1], 2), (WIDTHS[0], 1)]):
        weight = draw(f"decoder.transpconvs.{k}.weight", x.shape[1], width, *[2] * axes)
        x = up(x, weight, draw(f"decoder.transpconvs.{k}.bias", width), stride=2)
        x = torch.cat([x, skips[1 - k]], 1)
        for i in range(count):
            x = block(x, f"decoder.stages.{k}.convs.{i}", width)
        head = f"decoder.seg_layers.{k}"
        logits = convolve(x, draw(f"{head}.weight", 3, width, *[1] * axes), draw(f"{head}.bias", 3))
    return logits, state


@pytest.mark.parametrize("residual", [False, True])
@pytest.mark.parametrize("axes", [2, 3])
def test_logits_agree(axes, residual):
    torch.manual_seed(0)
    x = torch.randn(2, 2, *[8, 12, 16][-axes:])
    expected, state = run_reference(x, residual)
    state |= {f"decoder.{key}": value for key, value in state.items() if key.startswith("encoder")}
    state["encoder.stages.0.0.convs.0.all_modules.0.weight"] = torch.zeros(1)
    wrapped = {f"module.{key}": value for key, value in state.items()}
    spec, weights = from_nnunet(architecture(axes, residual), wrapped, 2, 3)
    network = build_network(spec)
    network.load_state_dict(weights)
    found = network(x.view(2, 2, -1, 12, 16)).view_as(expected)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"norm_op": "torch.nn.BatchNorm3d"}, "BatchNorm3d"),
        ({"nonlin": "torch.nn.GELU"}, "GELU"),
        ({"nonlin_kwargs": {"negative_slope": 0.2}}, "0.2"),
        ({"norm_op_kwargs": {"eps": 1e-3, "affine": True}}, "0.001"),
        ({"nonlin_first": True}, "nonlin_first"),
        ({"n_stages": 4}, "4 stages"),
        ({"features_per_stage": [4, 6, 10]}, "does not fit"),
    ],
)
def test_other_architectures_are_refused(changes, cause):
    _, state = run_reference(torch.randn(1, 2, 8, 8, 8))
    with pytest.raises(InputError, match=cause):
        from_nnunet(architecture(**changes), state, 2, 3)


def test_other_networks_and_weights_are_refused():
    _, state = run_reference(torch.randn(1, 2, 8, 8, 8))
    with pytest.raises(InputError, match="Primus"):
        from_nnunet(architecture() | {"network_class_name": "a.Primus"}, state, 2, 3)
    extra = {"encoder.stages.0.0.convs.0.norm.running_mean": torch.zeros(4)}
    with pytest.raises(InputError, match="running_mean"):
        from_nnunet(architecture(), state | extra, 2, 3)
    del state["decoder.seg_layers.1.bias"]
    with pytest.raises(InputError, match="does not fit"):
        from_nnunet(architecture(), state, 2, 3)
