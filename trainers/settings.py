"""The settings that every trainer has, and the reading of `--set key=value`."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Annotated, Any, TypeVar

from pydantic import Field

from autoseg.errors import InputError
from autoseg.experiment_planning.plan import Shape, Size
from autoseg.records import Record, parse, plain

Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]
# These say how a run is carried out, not what it is, so they may change when it resumes.
EXECUTION_KEYS = ("workers", "precision", "compile", "cuda_graphs", "tensorboard")


@dataclass(frozen=True, kw_only=True)
class Settings(Record):
    """A method subclasses this to change defaults and to add its own. None means derived."""

    rate: Positive = 3e-4
    patch: Shape | None = None
    batch: Size | None = None  # labelled patches a step, over all ranks
    foreground: Share = 0.5  # share of patches placed on a labelled structure
    workers: Annotated[int, Field(ge=0, le=256)] | None = None  # loader processes
    precision: str | None = None
    compile: bool | None = None
    cuda_graphs: bool | None = None
    tensorboard: bool = False

    def defining(self) -> dict[str, Any]:
        return {key: value for key, value in plain(self).items() if key not in EXECUTION_KEYS}


S = TypeVar("S", bound=Settings)


def read_settings(kind: type[S], given: Mapping[str, Any], trainer: str) -> S:
    keys = sorted(field.name for field in fields(kind))
    if unknown := sorted(set(given) - set(keys)):
        raise InputError(
            f"{trainer} has no setting {', '.join(unknown)}. Choose from: {', '.join(keys)}."
        )
    return parse(kind, {key: typed(value) for key, value in given.items()}, "--set")


def typed(value: Any) -> Any:
    """Text as JSON if it is that. A list needs no brackets, as in patch=32,64,64."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(f"[{value.strip('[]')}]" if "," in value else value)
    except ValueError:
        return value
