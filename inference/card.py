"""model.json: all that prediction needs beside the weights."""

from dataclasses import dataclass, field
from typing import Any, Literal

from autoseg.datasets.labels import Labels
from autoseg.experiment_planning.plan import Axis, Preprocessing, Shape
from autoseg.networks.base import NetworkSpec
from autoseg.records import Record


@dataclass(frozen=True)
class Choices(Record):
    """What prediction does by default."""

    mirror: bool = False
    keep_largest: tuple[tuple[int, ...], ...] = ()  # in turn, for the union of each set of values


@dataclass(frozen=True, kw_only=True)
class Provenance(Record):
    version: str = ""
    dataset: str = ""
    trainer: str = ""
    configuration: str = ""
    fold: str = ""
    seed: int = 0
    settings: dict[str, Any] = field(default_factory=dict)
    reasons: dict[str, str] = field(default_factory=dict)
    data_digest: str = ""
    trained_on: tuple[str, ...] = ()  # image digests, those of a fine-tuned parent included
    steps: int = 0
    seconds: float = 0.0
    parameters: int = 0


@dataclass(frozen=True, kw_only=True)
class ModelCard(Record):
    format_version: Literal[1] = 1
    labels: Labels
    preprocessing: Preprocessing
    patch: Shape
    mirror_axes: tuple[Axis, ...]
    network: NetworkSpec
    cascade: bool = False  # the model in previous_stage/ adds one input channel a foreground value
    choices: Choices = Choices()
    provenance: Provenance = field(default_factory=Provenance)
    scores: dict[str, float | None] = field(default_factory=dict)
