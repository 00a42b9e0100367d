"""model.json: all that prediction needs beside the weights."""

import json
import math
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import Field, TypeAdapter, ValidationError

from autoseg.datasets.cases import some
from autoseg.datasets.labels import Labels, LabelValue
from autoseg.experiment_planning.plan import Axis, Preprocessing, Shape
from autoseg.experiment_planning.ranges import Ranges
from autoseg.networks.base import NetworkSpec
from autoseg.networks.registry import MODULES
from autoseg.records import Record

MAX_TILE_VOXELS = 2**26  # three times the patch that nnU-Net plans for a 40 GB card
MAX_OVERLAP = 0.9
STRIDES = TypeAdapter(tuple[Shape, ...])

Groups = tuple[Annotated[tuple[LabelValue, ...], Field(min_length=1)], ...]


@dataclass(frozen=True)
class Choices(Record):
    """What prediction does by default."""

    mirror: bool = False
    keep_largest: Groups = ()  # in turn, for the union of each set of values
    # By label value: components smaller than this go, except the largest.
    remove_below_ml: tuple[tuple[LabelValue, Annotated[float, Field(ge=0)]], ...] = ()

    def describe(self) -> str:
        groups = ", then of ".join("+".join(map(str, group)) for group in self.keep_largest)
        limits = some((f"{value} ({ml:.2g} ml)" for value, ml in self.remove_below_ml), 5)
        steps = [f"keeping the largest component of label {groups}"] if groups else []
        steps += [f"removing small stray components of label {limits}"] if limits else []
        mirroring = "mirroring" if self.mirror else "no mirroring"
        return ", ".join([mirroring, *(steps or ["keeping every component"])])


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
    position_axis: Axis | None = None  # adds a channel after the scan's own; see position.py
    overlap: Annotated[float, Field(ge=0, le=MAX_OVERLAP)] = 0.5  # of tiles, as a share of `patch`
    # The largest tile, for a network whose result does not depend on the tile's size (only local
    # operations and batch norm). Larger tiles repeat less work in their overlaps.
    tile: Shape | None = None
    # A mirrored pass also moves the tile by a voxel along the other axes. The strides then fall
    # elsewhere, so the passes err less alike.
    shift_mirrored: bool = False
    # False for models that saw a TIFF's pixels, or a NRRD's lengths, as mm whatever the file said.
    reads_units: bool = False
    ranges: Ranges | None = None  # of its scans; models of nnU-Net or version 0.1 have none
    stitches_only: bool = False  # a paper's protocol: training chooses no mirroring or clean-up
    choices: Choices = Choices()
    choices_before_validation: Choices | None = None  # see choosing.untuned
    provenance: Provenance = field(default_factory=Provenance)
    scores: dict[str, float | None] = field(default_factory=dict)

    @property
    def known(self) -> Ranges:
        return self.ranges or Ranges.from_windows(self.preprocessing)

    def __post_init__(self) -> None:
        tile = self.tile or self.patch
        if any(t < p for t, p in zip(tile, self.patch, strict=True)):
            raise ValueError(f"the tile {tile} is smaller than the patch {self.patch}")
        if math.prod(tile) > MAX_TILE_VOXELS:
            raise ValueError(f"a patch of {tile} is over the limit of {MAX_TILE_VOXELS} voxels")
        if len(set(self.mirror_axes)) != len(self.mirror_axes):
            raise ValueError(f"the mirror axes {self.mirror_axes} repeat an axis")
        # Tiles grow by the strides, and a wrong one passes every check of the weights' shapes.
        ours = self.tile or self.network.name in MODULES  # a plug-in may mean something else by it
        strides = self.network.arguments.get("strides", ()) if ours else ()
        try:
            STRIDES.validate_json(json.dumps(strides), strict=True)
        except ValidationError:
            raise ValueError(
                f'the network\'s "strides" are {strides}, not triples of sizes'
            ) from None
        channels = len(self.preprocessing.channels)
        if self.ranges and {len(t.lowest) for t in vars(self.ranges).values()} != {channels}:
            raise ValueError(f'"ranges" is not of {channels} channel(s)')
        added = (self.position_axis is not None) + (len(self.labels.values) - 1) * self.cascade
        needed = {
            "in_channels": channels + added,
            "out_channels": self.labels.outputs,
        }
        for key, count in needed.items():
            if (found := self.network.arguments.get(key)) != count:
                raise ValueError(f'the network\'s "{key}" is {found!r}, but {count} are needed')
