"""A network that nnU-Net trained, as one of autoseg's. What is not understood is refused."""

import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import torch
from pydantic import Field
from torch import Tensor

from autoseg.errors import InputError
from autoseg.networks.base import NetworkSpec
from autoseg.networks.nnunet import SLOPE
from autoseg.networks.norm import EPS
from autoseg.networks.registry import build_network
from autoseg.records import Record, parse

SOURCE = "The architecture in nnU-Net's plans.json"
NETWORKS = {"PlainConvUNet": "PlainUNet", "ResidualEncoderUNet": "ResidualUNet"}
Count = Annotated[int, Field(ge=1, le=64)]


@dataclass(frozen=True, kw_only=True)
class Arguments(Record):
    """nnU-Net's `arch_kwargs`."""

    n_stages: Annotated[int, Field(ge=2, le=16)]
    features_per_stage: tuple[Annotated[int, Field(ge=1)], ...]
    kernel_sizes: tuple[tuple[Literal[1, 3, 5, 7], ...], ...]
    strides: tuple[tuple[Count, ...], ...]
    n_conv_per_stage: tuple[Count, ...] = ()
    n_blocks_per_stage: tuple[Count, ...] = ()
    n_conv_per_stage_decoder: tuple[Count, ...]
    conv_op: str
    conv_bias: bool
    norm_op: str
    norm_op_kwargs: dict[str, Any]
    dropout_op: None = None
    dropout_op_kwargs: Any = None
    nonlin: str
    nonlin_kwargs: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        per_stage = [self.features_per_stage, self.kernel_sizes, self.strides, self.encoder_blocks]
        lengths = {len(self.n_conv_per_stage_decoder) + 1, *map(len, per_stage)}
        if lengths != {self.n_stages}:
            raise ValueError(f"the lists do not all describe {self.n_stages} stages")
        axes = len(self.strides[0])
        if axes not in (2, 3) or {*map(len, self.kernel_sizes + self.strides)} != {axes}:
            raise ValueError("kernels and strides must all have two axes, or all three")
        if set(self.strides[0]) != {1}:
            raise ValueError(f"the first stage's stride is {self.strides[0]}; autoseg reads only 1")
        layers = [_last_part(name) for name in (self.conv_op, self.norm_op, self.nonlin)]
        norm = {"eps": EPS} | self.norm_op_kwargs
        slope = (self.nonlin_kwargs or {}).get("negative_slope", SLOPE)
        found = [*layers, norm, slope]
        known = [f"Conv{axes}d", f"InstanceNorm{axes}d", "LeakyReLU", {"eps": EPS, "affine": True}]
        if found != [*known, SLOPE]:
            raise ValueError(f"the layers are {found}; autoseg reads only {[*known, SLOPE]}")

    @property
    def encoder_blocks(self) -> tuple[int, ...]:
        return self.n_conv_per_stage + self.n_blocks_per_stage


def from_nnunet(
    architecture: dict[str, Any], state: dict[str, Tensor], in_channels: int, out_channels: int
) -> tuple[NetworkSpec, dict[str, Tensor]]:
    """From a configuration's `architecture` and a checkpoint's `network_weights`."""
    name = _last_part(str(architecture.get("network_class_name")))
    if name not in NETWORKS:
        raise InputError(
            f"{SOURCE} is {name}, but autoseg reads only {' and '.join(NETWORKS)}. "
            "Predict with nnU-Net itself."
        )
    given = parse(Arguments, architecture.get("arch_kwargs"), SOURCE)
    arguments = {
        "in_channels": in_channels,
        "out_channels": out_channels,
        "kernels": [[1, *kernel][-3:] for kernel in given.kernel_sizes],
        "strides": [[1, *stride][-3:] for stride in given.strides],
        "widths": list(given.features_per_stage),
        "encoder_blocks": list(given.encoder_blocks),
        "decoder_blocks": list(given.n_conv_per_stage_decoder[::-1]),
    }
    spec = NetworkSpec(NETWORKS[name], arguments)
    with torch.device("meta"):
        shapes = {key: value.shape for key, value in build_network(spec).state_dict().items()}
    weights = {
        own: value.unsqueeze(2) if value.ndim == 4 else value
        for key, value in state.items()
        if (own := _own_key(key, given.n_stages))
    }
    if not given.conv_bias:
        weights |= {k: torch.zeros(s) for k, s in shapes.items() if re.match(r"ups.*bias", k)}
    found = {key: value.shape for key, value in weights.items()}
    if odd := sorted(key for key in shapes | found if shapes.get(key) != found.get(key)):
        raise InputError(
            f"nnU-Net's checkpoint does not fit the {name} of its plans.json: {len(odd)} weights "
            f"are missing, unknown or of another shape, such as {', '.join(odd[:3])}. Check that "
            "both come from one run; a trainer that builds its own network cannot be read."
        )
    return spec, weights


def _own_key(key: str, stages: int) -> str | None:
    """None for aliases, and for the weights that autoseg's network does without."""
    key = key.removeprefix("module.")
    if "all_modules" in key or key.startswith("decoder.encoder.") or key.endswith(".conv.bias"):
        return None
    if match := re.fullmatch(r"decoder\.(transpconvs|stages|seg_layers)\.(\d+)\.(.+)", key):
        part = {"transpconvs": "ups", "stages": "decoder", "seg_layers": "heads"}[match[1]]
        level = stages - 2 - int(match[2])  # nnU-Net counts its decoder from the coarsest
        if part == "heads" and level == stages - 2 > 0:
            return None
        key = f"{part}.{level}.{match[3].removeprefix('convs.')}"
    for theirs, ours in [
        (r"^encoder\.stem\.convs\.0", "stem"),
        (r"^encoder\.stages\.(\d+)\.(0\.convs|blocks)", r"encoder.\1"),
        (r"\.conv1\.", ".body.0."),
        (r"\.conv2\.", ".body.1."),
        (r"\.skip\.\d\.", ".shortcut.1."),
        (r"\.conv\.(?=weight$)", ".0."),
        (r"\.norm\.(?=(weight|bias)$)", ".1."),
    ]:
        key = re.sub(theirs, ours, key)
    return key


def _last_part(name: str) -> str:
    return name.rpartition(".")[2]
