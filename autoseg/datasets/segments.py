"""Which class each named segment in a set of label maps is."""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from autoseg.datasets.description import labels_from_json
from autoseg.datasets.labels import Labels
from autoseg.errors import InputError
from autoseg.volumes.formats.slicer import Segment, name_key, numbers_agree, segments_of
from autoseg.volumes.io import SegmentValues


def match_segments(
    paths: Collection[Path], labels: Labels | None
) -> tuple[SegmentValues, Labels | None]:
    """What `read_labels` needs for these files, and the labels, which their names may give.

    Where all files number their segments alike, the numbers count, whatever the classes are called.
    """
    found: dict[Path, list[Segment]] = {}
    for path in paths:
        with suppress(InputError):  # reading its voxels refuses it, among the other faults
            found[path] = segments_of(path)
    segments = {segment for listed in found.values() for segment in listed}
    if numbers_agree(segments, _classes(labels) if labels else {}):
        return (), labels
    if labels is None:
        named = next(path for path, listed in found.items() if listed)
        if plain := [path for path, listed in found.items() if not listed]:
            raise InputError(
                f"Files such as {named} number their segments in different ways, and {plain[0]} "
                'has numbers without names. Give each name its number under "labels" in a '
                "dataset.json."
            )
        names = {name_key(name): name for name in sorted(segment.name for segment in segments)}
        names.pop("background", None)
        numbered = {names[key]: value for value, key in enumerate(sorted(names), 1)}
        labels = labels_from_json({"labels": numbered}, f"The segments of files such as {named}")
    return tuple(_classes(labels).items()), labels


def _classes(labels: Labels) -> dict[str, int]:
    """A region of several values is left out, since a segment could be any of them."""
    single = {s.name: s.values[0] for s in labels.structures if len(s.values) == 1}
    return {"background": 0} | single | ({} if labels.ignore is None else {"ignore": labels.ignore})
