"""What all drawing with Pillow shares."""

import io
from collections.abc import Sequence
from functools import cache

from PIL import Image, ImageFont

font = cache(ImageFont.load_default)


def side_by_side(pictures: Sequence[Image.Image], gap: int, colour: str) -> Image.Image:
    height = max(picture.height for picture in pictures)
    width = sum(picture.width + gap for picture in pictures) - gap
    strip, left = Image.new("RGB", (width, height), colour), 0
    for picture in pictures:
        strip.paste(picture, (left, (height - picture.height) // 2))
        left += picture.width + gap
    return strip


def encode(picture: Image.Image, kind: str) -> bytes:
    """As "png" or "jpeg". Colour keeps its full resolution, so thin outlines stay sharp."""
    stream = io.BytesIO()
    picture.save(stream, kind, quality=88, subsampling=0, compress_level=3)
    return stream.getvalue()
