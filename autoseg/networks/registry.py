"""Networks by name: autoseg's own, and those in the entry point group autoseg.networks."""

from importlib.metadata import EntryPoint, entry_points
from types import MethodType

import torch

from autoseg.errors import InputError
from autoseg.networks.base import Network, NetworkSpec

GROUP = "autoseg.networks"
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
            network = build(**spec.arguments)
    except (TypeError, ValueError, LookupError, ArithmeticError, RuntimeError) as error:
        raise InputError(
            f"The network {spec.name} cannot be built from {spec.arguments}: {error}. "
            "Correct the settings, or the model's model.json."
        ) from error
    if not hasattr(network, "forward_scales"):  # a plain torch module has one head
        network.forward_scales = MethodType(Network.forward_scales, network)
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
