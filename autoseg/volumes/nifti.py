"""NIfTI-1 and NIfTI-2 files: nibabel lays out the header, and ISA-L does the gzip."""

import math
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import numpy as np
from isal import igzip
from nibabel.nifti1 import Nifti1Header, Nifti1Image, data_type_codes
from nibabel.nifti2 import Nifti2Header, Nifti2Image

from autoseg.volumes.checks import LABEL_SLACK, MAX_EXTRA_BYTES, damaged
from autoseg.volumes.nifti_header import header_for, read_affine, read_plain_affine, read_shape
from autoseg.volumes.volume import Volume

CHUNK_BYTES = 2**18  # small enough to stay in the CPU's cache on its way through gzip
DEFLATE_RATIO = 1032  # the most that one byte of gzip data can expand to
HEADERS = {  # by the first field, which also gives the byte order
    struct.pack(f"{order}i", kind.sizeof_hdr): (kind, order)
    for kind in (Nifti1Header, Nifti2Header)
    for order in "<>"
}


def read(path: Path) -> Volume:
    with opened(path) as stream:
        header = read_header(stream, path)
        if header["magic"] != header.single_magic:
            raise damaged(path, f"its header field magic is {header['magic']}, not a NIfTI file's")
        return read_voxels(header, stream, path, path, least_offset=header.single_vox_offset)


def read_labels(path: Path) -> Volume:
    return without_rounding(read(path))


@contextmanager
def opened(path: Path) -> Iterator[Any]:
    with path.open("rb") as file:
        # By content, since browsers unpack downloads and keep the name. Only an .img begins with
        # voxels, which may look like anything.
        packed = file.peek(2)[:2] == b"\x1f\x8b" and path.suffix.lower() != ".img"
        yield igzip.IGzipFile(fileobj=file) if packed else file


def read_voxels(
    header: Nifti1Header, stream: Any, source: Path, file: Path, least_offset: int
) -> Volume:
    """`header` is that of `source`, and `stream` reads `file`, whose voxels begin no earlier than
    `least_offset`: that is the standard's reading of a smaller vox_offset.
    """
    shape, affine = read_shape(header, source), read_affine(header, source)
    dtype, offset = _stored_type(header, source), max(_offset(header, source), least_offset)
    ratio = DEFLATE_RATIO if isinstance(stream, igzip.IGzipFile) else 1
    if offset + math.prod(shape) * dtype.itemsize > file.stat().st_size * ratio:
        raise damaged(file, f"it is truncated, too short for {shape[::-1]} {dtype} voxels")
    stream.seek(offset)
    data = np.empty(shape, dtype)
    _fill(stream, data.reshape(-1).view(np.uint8), file)
    # gzip verifies its checksum only on reaching the end.
    if all(stream.read(CHUNK_BYTES) for _ in range(MAX_EXTRA_BYTES // CHUNK_BYTES)):
        raise damaged(file, f"it holds far more than the {shape[::-1]} voxels of its header")
    if not dtype.isnative:
        data = data.byteswap(inplace=True).view(dtype.newbyteorder())
    data = _colours(data) if dtype.names else _scaled(data, header)
    return Volume(data, affine, source, header, plain_affine=read_plain_affine(header, source))


def without_rounding(labels: Volume) -> Volume:
    """nibabel spreads floats over the range of a whole type, so that 1 comes back as 0.996.

    Each is then within half a step of the label that it was, and steps under 1 tell them apart.
    """
    step = abs(labels.header["scl_slope"].item())
    if not (labels.header.get_data_dtype().kind in "iu" and 0 < step < 1):
        return labels
    whole = np.rint(labels.data)
    near = np.abs(labels.data - whole) <= step / 2 + LABEL_SLACK
    return replace(labels, data=np.where(near, whole, labels.data))


def write(volume: Volume, path: Path) -> None:
    header = header_for(volume)
    with path.open("wb") as file:
        packed = path.suffix.lower() == ".gz"
        # No name and no time in the gzip header, so that equal masks are equal files.
        with igzip.IGzipFile("", "wb", 1, file, mtime=0) if packed else file as stream:
            stream.write(header.binaryblock + bytes(4))  # the zeros say: no extensions
            for channel in volume.data:
                step = max(1, CHUNK_BYTES // channel[0].nbytes)
                for start in range(0, len(channel), step):
                    stream.write(channel[start : start + step].tobytes())


def from_image(image: Nifti1Image) -> Volume:
    source = Path(name) if (name := image.get_filename()) else None
    image.update_header()
    header, where = image.header.copy(), source or "The image in memory"
    shape, affine = read_shape(header, where), read_affine(header, where)
    data = np.asanyarray(image.dataobj).T.reshape(shape)
    data = _colours(data) if data.dtype.names else data
    return Volume(data, affine, source, header, plain_affine=read_plain_affine(header, where))


def to_image(volume: Volume) -> Nifti1Image:
    header = header_for(volume)
    kind = Nifti2Image if isinstance(header, Nifti2Header) else Nifti1Image
    data = volume.data.reshape(header.get_data_shape()[::-1]).T
    return kind(data, header.get_best_affine(), header)


def read_header(stream: IO[bytes], path: Path) -> Nifti1Header:
    start = stream.read(4)
    if start not in HEADERS:
        raise damaged(path, "it does not begin with a NIfTI header" if start else "it is empty")
    kind, byte_order = HEADERS[start]
    block = start + stream.read(kind.sizeof_hdr - 4)
    if len(block) < kind.sizeof_hdr:
        raise damaged(path, "it is truncated within its header")
    # Unchecked, since nibabel's check silently replaces a voxel size of 0 and an unknown code.
    return kind(block, byte_order, check=False)


def _stored_type(header: Nifti1Header, path: Path) -> np.dtype:
    code = int(header["datatype"])
    name = data_type_codes.label.get(code, "unknown")
    # The layout of 128-bit floats depends on the machine that wrote them.
    if name in ("unknown", "none", "binary", "all", "float128", "complex256"):
        raise damaged(path, f"its header field datatype is {code} ({name}), which is not supported")
    dtype = header.get_data_dtype()
    if header["bitpix"] not in (0, 8 * dtype.itemsize):
        raise damaged(path, f"its header has datatype {name}, but bitpix {header['bitpix']}")
    return dtype


def _offset(header: Nifti1Header, path: Path) -> int:
    offset = header["vox_offset"].item()
    if not 0 <= offset <= MAX_EXTRA_BYTES:
        raise damaged(path, f"its header field vox_offset is {offset}")
    return int(offset)


def _fill(stream: Any, target: np.ndarray, path: Path) -> None:
    for start in range(0, len(target), CHUNK_BYTES):
        chunk = target[start : start + CHUNK_BYTES]
        if stream.readinto(chunk) < len(chunk):
            raise damaged(path, f"it is truncated, with less than {len(target)} bytes of voxels")


def _scaled(data: np.ndarray, header: Nifti1Header) -> np.ndarray:
    # As in the reference library: a value that is not finite counts as 0, and slope 0 as unset.
    stored = header["scl_slope"].item(), header["scl_inter"].item()
    slope, intercept = (value if math.isfinite(value) else 0.0 for value in stored)
    if slope == 0 or (slope, intercept) == (1, 0) or data.dtype.kind == "c":
        return data
    with np.errstate(all="ignore"):  # an overflow is refused later, as infinite voxels
        data = data.astype(np.float32, copy=False)
        data *= slope
        data += intercept
    return data


def _colours(data: np.ndarray) -> np.ndarray:
    return np.concatenate([data[colour] for colour in "RGB"])
