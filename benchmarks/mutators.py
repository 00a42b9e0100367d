"""One random change to the bytes of a file. Each returns the new bytes and says what it did."""

import json
import re
from collections.abc import Callable, Iterator
from random import Random
from typing import Any

import nibabel as nib
import numpy as np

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
    value = rng.choice(FLOATS if field.dtype.kind == "f" else INTEGERS[:-1])
    with np.errstate(all="ignore"):
        field[index] = np.array(value).astype(field.dtype)
    return header.tobytes() + content[kind.itemsize :], f"{name}[{index}] = {field[index]}"


def text_number(content: bytes, rng: Random) -> tuple[bytes, str]:
    """Replace a number in a header that is text."""
    end = re.search(b"\n\n|ElementDataFile|$", content).start()
    found = rng.choice(list(re.finditer(rb"-?\d[\d.]*", content[:end])))
    value = str(rng.choice(INTEGERS + FLOATS)).encode()
    line = content[: found.start()].rpartition(b"\n")[2]
    return content[: found.start()] + value + content[found.end() :], f"{line + value!r}"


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
