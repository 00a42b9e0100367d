"""Networks by name: autoseg's own, and those in the entry point group autoseg.networks."""

from importlib.metadata import EntryPoint, entry_points
from types import MethodType
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from autoseg.errors import InputError
from autoseg.networks.base import Network, NetworkSpec

GROUP = "autoseg.networks"
LAZY_PATCH = (32, 64, 64)  # lazy layers get their weights from a first input
MODULES = {
    "QuickUNet": "quick",
    "MDACNN": "mda",
    "PlainUNet": "nnunet",
    "ResidualUNet": "nnunet",
    "UNet": "unet",
    "UNetPlusPlus": "unet",
    "DLA": "dla",
    "VNet": "vnet",
    "DeepLabV3Plus": "deeplab",
    "Vestibule2D": "vestibule",
    "HybridVestibule": "vestibule",
    "DSD": "dense",
}


def build_network(spec: NetworkSpec) -> Network:
    """The name only selects from what is installed, so a stranger's model imports nothing."""
    known = {point.name: point for point in entry_points(group=GROUP)}
    known |= {n: EntryPoint(n, f"autoseg.networks.{m}:{n}", GROUP) for n, m in MODULES.items()}
    if spec.name not in known:
        raise InputError(
            f"Unknown network {spec.name!r}. Choose from {', '.join(sorted(known))}, or install "
            "the package that provides it."
        )
    build = known[spec.name].load()
    try:
        with torch.no_grad():  # or a weight that is derived, as by weight_norm, cannot be copied
            return _completed(build(**spec.arguments), spec)
    except (TypeError, ValueError, LookupError, ArithmeticError, RuntimeError) as error:
        raise InputError(
            f"The network {spec.name} cannot be built from {spec.arguments}: {error}. "
            "Correct the settings, or the model's model.json."
        ) from error


def _completed(network: Any, spec: NetworkSpec) -> Any:
    if not hasattr(network, "forward_scales"):  # a plain torch module has one head
        network.forward_scales = MethodType(Network.forward_scales, network)
    if any(map(is_lazy, network.state_dict(keep_vars=True).values())):
        network.eval().forward_scales(torch.zeros(1, spec.arguments["in_channels"], *LAZY_PATCH))
        network.train()
    return network


def sketch_network(spec: NetworkSpec) -> Network:
    """On the meta device, where weights have shapes but take no memory."""
    try:
        with torch.device("meta"):
            return build_network(spec)
    except InputError:
        if spec.name in MODULES:
            raise
    return build_network(spec).to("meta")  # this plug-in needs the values of what it computes
