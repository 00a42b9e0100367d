"""What must be known of a NRRD or MetaImage file before ITK may read it.

ITK crashes or hangs on absurd numbers in a header, asks for memory before it looks for the voxels,
and may return garbage for damaged compressed data.
"""

import re
from pathlib import Path
from typing import BinaryIO

from isal import isal_zlib

from autoseg.volumes.checks import MAX_EXTRA_BYTES, MAX_ORIGIN_MM, damaged

NRRD_ENDINGS = (".nrrd", ".nhdr")
CHUNK_BYTES = 2**14  # inflates to 17 MB at most
TRAILING_BYTES = 2  # a line end that an editor has added
ZLIB_OR_GZIP = 32 + isal_zlib.MAX_WBITS
GEOMETRY_FIELDS = (
    "transformmatrix", "rotation", "orientation", "elementspacing", "elementsize", "offset",
    "position", "origin", "spacedirections", "spacings", "spaceorigin",
)  # fmt: skip
NUMBER = re.compile(r"\binf(?:inity)?\b|[0-9]*\.?[0-9]+(?:e[-+]?[0-9]+)?", re.IGNORECASE)


def check_header(path: Path) -> None:
    fields, _ = text_header(path)
    rank = fields.get("ndims") or fields.get("dimension")
    if rank not in ("2", "3", "4", "5"):
        raise damaged(path, f"its header gives {rank or 'no'} dimensions, and not 2 to 5")
    for key in fields.keys() & GEOMETRY_FIELDS:
        if any(float(number) > MAX_ORIGIN_MM for number in NUMBER.findall(fields[key])):
            raise damaged(path, f"its header field {key} is {fields[key]}")


def data_file(path: Path) -> Path:
    """Where the header says that its voxels are: maybe after itself."""
    fields, _ = text_header(path)
    name = fields.get("elementdatafile") or fields.get("datafile") or "LOCAL"
    return path if name.upper() == "LOCAL" else path.parent / name


def check_payload(path: Path, voxels: int, voxel_bytes: int) -> None:
    fields, offset = text_header(path)
    file = data_file(path)
    offset = offset if file == path else 0
    if not file.is_file():
        raise damaged(path, f"its voxels are said to be in {file}, which is not one file")
    stored, needed = file.stat().st_size - offset, voxels * voxel_bytes
    encoding = fields.get("encoding", "raw").lower()
    if encoding in ("gz", "gzip") or _is_true(fields.get("compresseddata", "false")):
        with file.open("rb") as stream:
            stream.seek(offset)
            whole = inflates_to(stream, needed, exactly=fields.get("byteskip", "0") == "0")
            # ITK inflates only as many bytes as a MetaImage declares, or a whole data file.
            declared = int(fields.get("compresseddatasize", stored * (file != path)))
            whole &= "encoding" in fields or stored - TRAILING_BYTES <= declared <= stored
    elif encoding == "raw" and _is_true(fields.get("binarydata", "true")):
        whole = stored >= needed
    else:  # numbers as text
        whole = stored >= voxels
    if not whole:
        raise damaged(file, f"it is truncated, or does not hold the {voxels} voxels of its header")


def text_header(path: Path) -> tuple[dict[str, str], int]:
    """The fields, named in lower case without spaces, the notes as `key:=`, and where they end."""
    fields = {}
    nrrd = path.suffix.lower() in NRRD_ENDINGS
    with path.open("rb") as stream:
        for line in stream:
            text = line.decode(errors="surrogateescape")
            key, *value = re.split("[:=]", text, maxsplit=1)
            # NRRD's `key:=value` is the writer's own note, whatever field it is named like.
            is_note = nrrd and text.startswith(f"{key}:=")
            name = f"{key}:=" if is_note else "".join(key.lower().split())
            fields[name] = "".join(value)[is_note:].strip()
            if "elementdatafile" in fields or (nrrd and not line.strip()):
                break
        return fields, stream.tell()


def _is_true(value: str) -> bool:
    return value.lower().startswith(("t", "1"))


def inflates_to(stream: BinaryIO, needed: int, *, exactly: bool) -> bool:
    inflater, size = isal_zlib.decompressobj(ZLIB_OR_GZIP), 0
    while (
        not inflater.eof
        and size <= needed + MAX_EXTRA_BYTES
        and (chunk := stream.read(CHUNK_BYTES))
    ):
        size += len(inflater.decompress(chunk))
    return inflater.eof and (size == needed if exactly else size >= needed)
