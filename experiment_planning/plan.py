"""The plan: every decision about a data set, as plain data that people may edit."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import Field

from autoseg.datasets.labels import Labels
from autoseg.errors import InputError
from autoseg.records import Record, plain

Axis = Annotated[int, Field(ge=0, le=2)]
Size = Annotated[int, Field(ge=1, le=4096)]
Millimetres = Annotated[float, Field(gt=0, le=10_000)]
Shape = tuple[Size, Size, Size]
Scheme = Literal["window", "log", "zscore", "rescale", "rgb", "none"]
Spacing = tuple[Millimetres | None, Millimetres, Millimetres]  # None: slices stay as they are

LEAST_MEMORY_GB, MOST_MEMORY_GB = 0.1, 1024
ALIASES = {"3d_fullres": "3d", "3d_cascade_fullres": "3d_cascade"}  # nnU-Net's spellings


def configuration_name(alias: str) -> str:
    """The name under which a plan holds a configuration, if it has it."""
    return ALIASES.get(alias.lower(), alias.lower())


def dimensions(sizes: Iterable[float | None]) -> str:
    """A shape or a spacing for people, such as 2.5 x 0.76 x 0.76."""
    return " x ".join(
        "any" if n is None else str(n) if isinstance(n, int) else f"{n:.4g}" for n in sizes
    )


def _check_transpose(transpose: tuple[int, ...]) -> None:
    if sorted(transpose) != [0, 1, 2]:
        raise ValueError(f'"transpose" is {list(transpose)}, but must hold 0, 1 and 2 once each')


@dataclass(frozen=True)
class Channel(Record):
    """How one input channel's intensities become network input.

    window: clip to [low, high], then (x - mean) / std. log: the same on log(1 + max(x, 0)).
    zscore: by the scan's own mean and deviation. rescale: the scan's range to [0, 1].
    rgb: x / 255. none: as stored.
    """

    name: str
    scheme: Scheme
    low: float = 0.0
    high: float = 1.0
    mean: float = 0.0
    std: Annotated[float, Field(gt=0)] = 1.0
    masked: bool = False  # zscore only: statistics from inside the body, and 0 outside
    hounsfield: bool = False  # trained on HU, so a scan in other units is refused

    def __post_init__(self) -> None:
        if self.low >= self.high:
            raise ValueError(f'"low" is {self.low:g}, but must be under "high", {self.high:g}')


@dataclass(frozen=True)
class Preprocessing(Record):
    """All that shapes a network's input, and so the key of a cache."""

    channels: tuple[Channel, ...]
    transpose: tuple[Axis, Axis, Axis]
    spacing_mm: Spacing
    reorient: bool = True  # False for nnU-Net models that read scans in their stored orientation
    # For weights from nnU-Net: no floor under CT, no rounded spacings. In nnU-Net's own models it
    # is the name of their reader, and voxel sizes and resampling are nnU-Net's to the letter.
    imported: bool | str = False

    def __post_init__(self) -> None:
        _check_transpose(self.transpose)


@dataclass(frozen=True)
class Configuration(Record):
    """Sizes are along the transposed axes, slice axis first. A 2D patch is one slice deep."""

    spacing_mm: Spacing
    patch: Shape
    batch: Size
    kernels: tuple[Shape, ...]  # a level
    strides: tuple[Shape, ...]  # into each level; the first is (1, 1, 1)
    batch_dice: bool = False
    previous_stage: str | None = None  # the configuration whose mask is a further input

    @property
    def kind(self) -> str:
        """Which of the planner's entries it is like, whatever its own name."""
        return "2d" if self.spacing_mm[0] is None else "3d_cascade" if self.previous_stage else "3d"


@dataclass(frozen=True, kw_only=True)
class Plan(Record):
    """Scans are turned to (superior, anterior, right) and then transposed by `transpose`."""

    format_version: Literal[1] = 1
    dataset: str
    channels: tuple[Channel, ...]
    labels: Labels
    transpose: tuple[Axis, Axis, Axis]
    mirror_axes: tuple[Axis, ...]  # transposed axes
    configurations: dict[str, Configuration]  # 3d, 2d, and for large scans 3d_lowres, 3d_cascade
    folds: Annotated[int, Field(ge=1)]
    preset: str | None = None
    memory_gb: Annotated[float, Field(ge=LEAST_MEMORY_GB, le=MOST_MEMORY_GB)] = 8.0
    reasons: dict[str, str] = field(default_factory=dict)
    as_planned: dict[str, Any] = field(default_factory=dict)  # the planner's values, to see edits
    asked: tuple[str, ...] = ()  # of folds and transpose, those that the user set
    splits_digest: str = ""  # of the splits that the planner wrote, to see edits

    def __post_init__(self) -> None:
        _check_transpose(self.transpose)
        if len(set(self.mirror_axes)) < len(self.mirror_axes):
            raise ValueError(f'"mirror_axes" is {list(self.mirror_axes)}, which repeats an axis')

    def configuration(self, alias: str) -> Configuration:
        if (name := configuration_name(alias)) not in self.configurations:
            raise InputError(
                f"The plan of {self.dataset} has no configuration {alias!r}. Choose from "
                f"{', '.join(self.configurations)}. {self.reasons.get(name, '')}".strip()
            )
        return self.configurations[name]

    def preprocessing(self, configuration: Configuration) -> Preprocessing:
        return Preprocessing(self.channels, self.transpose, configuration.spacing_mm)

    def is_fixed(self, configuration: str, key: str) -> bool:
        """Whether a preset or the user set this key of a configuration, so no trainer may."""
        if self.preset is not None and key in ("spacing_mm", "patch"):
            return True
        planned = self.as_planned.get("configurations", {}).get(configuration, {})
        return plain(getattr(self.configurations[configuration], key)) != planned.get(key)
