"""Label values for the colours of a painted mask: 1, then red, green and blue in three digits each.

A colour so has the same value in every file, none that a grey has, and one that people can read.
"""

import numpy as np

FIRST_COLOUR = 10**9
_PLACES = (10**6, 10**3, 1)


def to_labels(rgb: np.ndarray) -> np.ndarray:
    """From bytes of (3, ...) to (1, ...). A grey pixel keeps its level."""
    grey = (rgb == rgb[:1]).all(axis=0)
    if grey.all():
        return rgb[:1]
    values = sum(part * np.int32(place) for part, place in zip(rgb, _PLACES, strict=True))
    return np.where(grey, rgb[0], FIRST_COLOUR + values)[None]


def to_rgb(labels: np.ndarray) -> np.ndarray:
    """From (1, ...) values that all pass `is_paintable` to bytes of (3, ...)."""
    parts = [np.where(labels < 256, labels, labels // place % 1000) for place in _PLACES]
    return np.concatenate(parts).astype(np.uint8)


def is_paintable(value: int) -> bool:
    """Whether it is a grey's or a colour's."""
    parts = [value // place % 1000 for place in _PLACES]
    return value < 256 or (value // FIRST_COLOUR == 1 and min(parts) < max(parts) < 256)
