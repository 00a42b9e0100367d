"""What the values of a label map mean, and which network outputs stand for them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Annotated

import numpy as np
from pydantic import Field

from autoseg.limits import MAX_CLASSES, MAX_LABEL_VALUE
from autoseg.records import Record
from autoseg.volumes.boxes import values_in
from autoseg.volumes.colours import FIRST_COLOUR

LabelValue = Annotated[int, Field(ge=0, le=MAX_LABEL_VALUE)]
WHITE = 255  # what drawing tools give the foreground


@dataclass(frozen=True)
class Structure(Record):
    """A foreground class, or a region made of several label values."""

    name: str
    values: Annotated[tuple[LabelValue, ...], Field(min_length=1)]

    @property
    def label(self) -> str:
        """For tables: the value, or a region's values joined by +."""
        return "+".join(map(str, self.values))


@dataclass(frozen=True)
class Labels(Record):
    """Classes have a softmax output each, after the background's; regions have a sigmoid each.

    Inside autoseg a label map holds indices into `values`; users only ever see the values.
    """

    structures: Annotated[tuple[Structure, ...], Field(min_length=1, max_length=MAX_CLASSES)]
    region_order: tuple[LabelValue, ...] | None = None  # painted for each region, in turn
    ignore: LabelValue | None = None  # unannotated voxels

    def __post_init__(self) -> None:
        members = [s.values for s in self.structures]
        if self.region_order is None:
            if members != [(value,) for value in self.values[1:]]:
                raise ValueError(f"classes need one value each, rising from 1, not {members}")
        elif len(self.region_order) != len(members):
            raise ValueError(f"{len(members)} regions cannot be painted as {self.region_order}")
        if self.ignore in self.values:
            raise ValueError(f"the ignore label {self.ignore} is also a class")

    @cached_property
    def values(self) -> tuple[int, ...]:
        """Every value that a mask may hold, rising from the background's 0."""
        members = (value for structure in self.structures for value in structure.values)
        return tuple(sorted({0, *members, *(self.region_order or ())}))

    @property
    def has_regions(self) -> bool:
        return self.region_order is not None

    @property
    def outputs(self) -> int:
        return len(self.structures) + (not self.has_regions)

    @property
    def ignore_index(self) -> int:
        return len(self.values)

    @property
    def alias(self) -> int | None:
        """With a single class, the other value that a two-valued mask may have for it."""
        other = 1 if WHITE in self.values else WHITE
        return other if len(self.values) == 2 and other != self.ignore else None

    def is_alias(self, value: int) -> bool:
        """A mask that is painted in one colour also shows the single class, unless that is one."""
        is_colour = self.values[1] < FIRST_COLOUR <= value != self.ignore
        return value == self.alias or (len(self.values) == 2 and is_colour)

    def as_declared(self, label_map: np.ndarray) -> np.ndarray:
        """A mask of 0 and an alias gets the class's own value. Any other is left as it is."""
        if not self.is_alias(int(label_map.max())) or len(values_in(label_map)) > 1:
            return label_map
        return (label_map != 0) * np.min_scalar_type(self.values[1]).type(self.values[1])

    def membership(self) -> np.ndarray:
        """Whether each index, the ignore index last, belongs to each output: (indices, outputs)."""
        members = [s.values for s in self.structures]
        members = members if self.has_regions else [(0,), *members]
        return np.array([[value in m for m in members] for value in (*self.values, None)])
