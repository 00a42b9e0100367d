"""A model as an ONNX file, for use without Python or torch."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor, nn

from autoseg.errors import InputError, needs_extra
from autoseg.files import atomic
from autoseg.inference.card import ModelCard
from autoseg.inference.folder import load_model
from autoseg.inference.layout import Folds
from autoseg.networks.fold import fold_norms
from autoseg.records import plain, write_json

MAX_WEIGHT_BYTES = 2**31 - 2**26  # an ONNX file is a protocol buffer, which ends at 2 GB


class _MeanLogits(nn.Module):
    def __init__(self, networks: list[nn.Module]) -> None:
        super().__init__()
        self.networks = nn.ModuleList(networks)

    def forward(self, image: Tensor) -> Tensor:
        first, *others = (network(image) for network in self.networks)
        return sum(others, first) / len(self.networks) if others else first


def export(
    model: str | Path, output: str | Path, *, folds: Folds = None, overwrite: bool = False
) -> tuple[Path, Path]:
    """Write the network for a batch of patches, and a JSON file of all that goes around it."""
    path = Path(output)
    if path.suffix != ".onnx":
        raise InputError(f"The output {path} is no ONNX file. End its name in .onnx.")
    description = path.with_suffix(".json")
    for file in (path, description):
        if file.exists() and not overwrite:
            raise InputError(f"{file} exists. Choose another name, or add --overwrite.")
    if description.parent.resolve().is_relative_to(Path(model).resolve()) and description.exists():
        raise InputError(f"{description} may be a part of the model. Choose another name.")
    with needs_extra("onnx"):
        import onnxscript  # noqa: F401  (torch's exporter runs on it)
    loaded = load_model(model, folds)
    network = _MeanLogits([fold_norms(network) for network in loaded.networks]).eval()
    if sum(parameter.nbytes for parameter in network.parameters()) > MAX_WEIGHT_BYTES:
        raise InputError(f"The folds in {model} exceed ONNX's limit of 2 GB. Choose fewer with -f.")
    # Two patches, because the exporter would fix a batch of one as a constant.
    example = torch.zeros(2, loaded.card.network.arguments["in_channels"], *loaded.card.patch)
    with _quietly(), atomic(path) as partial:
        torch.onnx.export(
            network,
            (example,),
            partial,
            input_names=["image"],
            output_names=["logits"],
            dynamic_shapes=({0: "batch"},),
            external_data=False,
            verbose=False,
        )
        write_json(description, _describe(loaded.card))
    return path, description


def _describe(card: ModelCard) -> dict[str, object]:
    fields = plain(card)
    kept = ("format_version", "preprocessing", "patch", "overlap", "cascade", "mirror_axes")
    return {
        "input": ["batch", card.network.arguments["in_channels"], *card.patch],
        "output": ["batch", card.labels.outputs, *card.patch],
        "activation": "sigmoid" if card.labels.has_regions else "softmax",
        "output_values": card.labels.region_order or card.labels.values,
        **{key: fields[key] for key in (*kept, "position_axis", "labels", "choices")},
    }


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter warns of its own deprecations, and of torchvision's absence."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
