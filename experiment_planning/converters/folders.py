"""A folder of scans and a folder of masks, paired by name."""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from autoseg.datasets.cases import (
    Case,
    count_channel_files,
    find_images,
    find_masks,
    group_channels,
    list_scans,
    no_scans,
)
from autoseg.datasets.description import labels_from_json
from autoseg.datasets.segments import match_segments
from autoseg.errors import InputError, raise_faults
from autoseg.experiment_planning.converters.conversion import Conversion, by_name, orphans
from autoseg.volumes.folders import name_left_out, visible
from autoseg.volumes.io import read_labels

SCAN_WORDS = "image|img|scan|volume"
MASK_WORDS = "mask|label|seg|segmentation|annotation|gt"
ROLE = re.compile(
    rf"^(?:{SCAN_WORDS}|{MASK_WORDS})(?:[-_. ]+|(?=\d))|[-_. ]+(?:{SCAN_WORDS}|{MASK_WORDS})$",
    re.IGNORECASE,
)


def folders(
    source: Path,
    masks: Path | None = None,
    unlabelled: Path | None = None,
    channels: Sequence[str] = (),
    labels: Mapping[str, int] | None = None,
) -> Conversion:
    """`source` holds both folders, or is that of the scans if `masks` is given."""
    scan_folder = source if masks else _subfolder(source, SCAN_WORDS)
    mask_folder = Path(masks) if masks else _subfolder(source, MASK_WORDS)
    if scan_folder.resolve() == mask_folder.resolve():
        raise InputError(f"{mask_folder} is the folder of the scans. Give the masks their own.")
    mask_files, scans = find_masks(mask_folder), list_scans(scan_folder)
    if not scans or not mask_files:
        raise no_scans(mask_folder if scans else scan_folder)
    names = {*mask_files, *map(_bare, mask_files)}
    count = len(channels) or count_channel_files(scans, names)
    faults: list[str] = []
    images = group_channels(scans, count, faults, whole=names)
    raise_faults(faults)
    # A mask has its scan's name, or the same but for a word that tells the two apart.
    if mask_files.keys() <= images.keys():
        paired = mask_files
    else:
        owners = by_name((_bare(name), paths[0]) for name, paths in images.items())
        name_of = {paths[0]: name for name, paths in images.items()}
        paired = by_name(
            (name_of[owners[_bare(name)]] if _bare(name) in owners else name, path)
            for name, path in mask_files.items()
        )
    raise_faults(orphans(paired, images))
    cases = [Case(name, paths, paired.get(name)) for name, paths in images.items()]
    if unlabelled is not None:
        cases += [Case(name, paths) for name, paths in find_images(Path(unlabelled), count).items()]
    name = source.parent.name if masks else source.name
    name_left_out(scan_folder, scans, [mask_folder])
    given = labels_from_json({"labels": labels}, "The classes given") if labels else None
    segments, _ = match_segments(paired.values(), given)
    read_label = partial(read_labels, segments=segments)
    return Conversion(name, cases, tuple(channels), dict(labels or segments), read_label=read_label)


def _bare(name: str) -> str:
    return ROLE.sub("", name)


def _subfolder(source: Path, words: str) -> Path:
    pattern = re.compile(f"(?:{words})s?(?:Tr)?", re.IGNORECASE)
    found = [path for path in visible(source) if path.is_dir() and pattern.fullmatch(path.name)]
    if len(found) != 1:
        raise InputError(
            f"{source} has {len(found)} folders named like {words.replace('|', 's/, ')}s/, where "
            "one is needed. Give the folder of the scans as the source, and the other with --masks."
        )
    return found[0]
