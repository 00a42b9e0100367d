"""The state of an unfinished run."""

import io
import pickle
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from autoseg.errors import InputError
from autoseg.files import atomic
from autoseg.records import check_version

FILE = "checkpoint.pt"
FORMAT_VERSION = 1


@dataclass
class Position:
    step: int = 0  # steps taken
    done: float = 0.0  # share of the run
    seconds: float = 0.0  # spent on those steps


def save_checkpoint(folder: Path, position: Position, parts: dict[str, Any]) -> None:
    """`parts` are named objects with a `state_dict`."""
    states = {name: part.state_dict() for name, part in parts.items()}
    buffer = io.BytesIO()  # torch's own writer reports a full disk as a RuntimeError
    torch.save({"format_version": FORMAT_VERSION, "position": vars(position), **states}, buffer)
    with atomic(folder / FILE, durable=True) as partial:
        partial.write_bytes(buffer.getbuffer())


def load_checkpoint(folder: Path, parts: dict[str, Any]) -> Position:
    """Restore `parts` in place. Without a checkpoint, the run is at its start."""
    path = folder / FILE
    if not path.exists():
        return Position()
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load does not verify the checksums
            if archive.testzip():
                raise zipfile.BadZipFile
        stored = torch.load(path, map_location="cpu", weights_only=True)
        check_version(stored, FORMAT_VERSION, path)
        for name, part in parts.items():
            if stored[name]:  # a gradient scaler that was off has no state
                part.load_state_dict(stored[name])
        _lay_out_as_weights(parts["optimiser"])
        return Position(**stored["position"])
    except (
        zipfile.BadZipFile, pickle.UnpicklingError, RuntimeError, KeyError, TypeError, ValueError
    ) as error:  # fmt: skip
        raise InputError(
            f"{path} is damaged or is not a checkpoint of this run ({type(error).__name__}). "
            "Restore it from a copy, or delete it to train from the start."
        ) from None


def _lay_out_as_weights(optimiser: torch.optim.Optimizer) -> None:
    """Moments keep the layout that they were stored in, and fused kernels assume the weight's."""
    for weight, state in optimiser.state.items():
        for key, value in state.items():
            if torch.is_tensor(value) and value.ndim and value.shape == weight.shape:
                state[key] = torch.empty_like(weight, dtype=value.dtype).copy_(value)
