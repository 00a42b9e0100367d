"""One random change to the bytes of a file. Each returns the new bytes and says what it did."""

import json
import re
import struct
import warnings
from collections.abc import Callable, Iterator
from io import BytesIO
from random import Random
from typing import Any

import nibabel as nib
import numpy as np
import pydicom
import tifffile

Mutator = Callable[[bytes, Random], tuple[bytes, str]]

INTEGERS = (
    -(2**31),
    -1,
    0,
    1,
    2,
    3,
    4,
    5,
    7,
    8,
    16,
    64,
    128,
    255,
    1000,
    4096,
    30_000,
    2**31,
    2**70,
)
FLOATS = (0.0, -1.0, 0.5, 1e-30, 1e-3, 0.05, 999.0, 1e30, 1e308, np.nan, np.inf, -np.inf)
TEXTS = ("", " ", "0", "CT", "3d", "ignore", "../x", "=1+1", "<b>é", "a\0b", "\ud800", "x" * 5000)
OTHERS = (None, True, False, [], {}, [[]], [None], {"0": 1}, [1, 2], [0, 0, 0])
NIFTI_FIELDS = (
    "sizeof_hdr", "dim", "dim", "dim", "intent_code", "datatype", "bitpix", "pixdim", "pixdim",
    "vox_offset", "scl_slope", "scl_inter", "xyzt_units", "qform_code", "sform_code", "quatern_b",
    "quatern_d", "qoffset_x", "srow_x", "srow_y", "srow_z",
)  # fmt: skip
HEADER_BYTES = 900  # covers the header of each of the small files


def damage(content: bytes, rng: Random) -> tuple[bytes, str]:
    """Cut the file short, or overwrite, drop or add a byte near its start."""
    at = rng.randrange(min(len(content), HEADER_BYTES))
    if rng.random() < 0.2:
        return content[:at], f"cut at byte {at}"
    new, dropped = rng.choice([(rng.randbytes(1), 1)] * 4 + [(b"", 1), (rng.randbytes(1), 0)])
    return content[:at] + new + content[at + dropped :], f"{dropped} bytes at {at} became {new!r}"


def nifti_field(content: bytes, rng: Random) -> tuple[bytes, str]:
    kind = nib.Nifti1Header.template_dtype
    header = np.frombuffer(content, kind, 1).copy()
    name = rng.choice(NIFTI_FIELDS)
    field = header[name].reshape(-1)
    index = rng.randrange(min(len(field), 5))
    field[index] = _extreme(field.dtype, rng)
    return header.tobytes() + content[kind.itemsize :], f"{name}[{index}] = {field[index]}"


def text_number(content: bytes, rng: Random) -> tuple[bytes, str]:
    """Replace a number in a header that is text."""
    end = re.search(b"\n\n|ElementDataFile|$", content).start()
    found = rng.choice(list(re.finditer(rb"-?\d[\d.]*", content[:end])))
    value = str(rng.choice(INTEGERS + FLOATS)).encode()
    line = content[: found.start()].rpartition(b"\n")[2]
    return content[: found.start()] + value + content[found.end() :], f"{line + value!r}"


def binary_number(content: bytes, rng: Random) -> tuple[bytes, str]:
    """Overwrite a big-endian number among the first 256 bytes, where GIPL and JPEG have theirs."""
    at = rng.randrange(rng.choice((32, 256)))
    kind = np.dtype(rng.choice((">u1", ">u2", ">u2", ">f4")))
    new = _extreme(kind, rng).tobytes()
    return content[:at] + new + content[at + len(new) :], f"bytes at {at} became {new!r}"


def tiff_tag(content: bytes, rng: Random) -> tuple[bytes, str]:
    """Replace a number in the description, or a tag's count or value, on the first two pages."""
    with tifffile.TiffFile(BytesIO(content)) as file:
        tag = rng.choice([*file.pages[0].tags, *file.pages.get(1).tags])
        text = file.pages[0].tags["ImageDescription"]
        if rng.random() < 0.3:
            new, change = text_number(text.value.encode(), rng)
            entry = struct.pack("<II", len(new), len(content))  # its count, and where it now is
            return content[: text.offset + 4] + entry + content[text.offset + 12 :] + new, change
    part, at = rng.choice([("count", tag.offset + 4), *[("value", tag.valueoffset)] * 3])
    value = _extreme(np.dtype("<u4"), rng)
    return content[:at] + value.tobytes() + content[at + 4 :], f"{part} of {tag.name} = {value}"


def dicom_element(content: bytes, rng: Random) -> tuple[bytes, str]:
    """Remove, empty, shorten or replace one element at any depth."""
    data, written, places = pydicom.dcmread(BytesIO(content)), BytesIO(), {}
    data.walk(lambda item, one: places.setdefault(one.keyword, []).append((item, one)))
    item, element = rng.choice(places[name := rng.choice(list(places))])
    is_list = element.VM > 1 or element.VR == "SQ"
    values = list(element.value) if is_list else [element.value]
    options = {"DS": FLOATS, "IS": INTEGERS[:-2], "US": INTEGERS[2:-2], "CS": TEXTS[:5]}
    action = rng.choice(("remove", "empty", "shorten", *["replace"] * 4 * (element.VR in options)))
    with warnings.catch_warnings(action="ignore"):
        if action == "remove":
            del item[element.tag]
        elif action == "replace":
            index = rng.randrange(len(values))
            values[index] = rng.choice(options[element.VR])
            element.value, action = values, f"[{index}] = {values[index]!a}"
        elif action == "shorten" and element.VR in ("OB", "OW"):
            element.value = element.value[:-2]
        else:
            element.value = values[:-1] if is_list and action == "shorten" else None
        data.save_as(written)
    return written.getvalue(), f"{name} {action}"


def _extreme(kind: np.dtype, rng: Random) -> np.ndarray:
    with np.errstate(all="ignore"):
        return np.array(rng.choice(FLOATS if kind.kind == "f" else INTEGERS[:-1])).astype(kind)


def json_value(content: bytes, rng: Random) -> tuple[bytes, str]:
    """Replace, remove, rename or repeat one entry at any depth."""
    data = json.loads(content)
    parent, key, path = rng.choice(list(_entries(data, "")))
    action = rng.choice(("similar", "similar", "similar", "any", "remove", "copy"))
    if action == "remove":
        del parent[key]
        change = "removed"
    elif action == "copy" and isinstance(parent, list):
        parent.append(parent[key])
        change = "repeated"
    elif action == "copy":
        name = rng.choice(TEXTS)
        parent[name] = parent.pop(key)
        change = f"renamed {name!a:.30}"
    else:
        alike = {int: INTEGERS, float: FLOATS, str: TEXTS}.get(type(parent[key]), OTHERS)
        parent[key] = rng.choice(
            alike if action == "similar" else INTEGERS + FLOATS + TEXTS + OTHERS
        )
        change = f"= {parent[key]!a:.30}"
    return json.dumps(data).encode(), f"{path[1:]} {change}"


def _entries(node: Any, path: str) -> Iterator[tuple[Any, Any, str]]:
    if isinstance(node, dict | list):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield node, key, f"{path}.{key}"
            yield from _entries(node[key], f"{path}.{key}")
