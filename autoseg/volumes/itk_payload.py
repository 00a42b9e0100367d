"""Whether a NRRD or MetaImage file holds all its voxels.

ITK asks for the memory before it looks, and returns garbage for a damaged compressed MetaImage.
"""

import re
from pathlib import Path
from typing import BinaryIO

from isal import isal_zlib

from autoseg.volumes.checks import DEFLATE_RATIO, damaged

CHUNK_BYTES = 2**14  # inflates to 17 MB at most
ZLIB_OR_GZIP = 32 + isal_zlib.MAX_WBITS


def check_payload(path: Path, voxels: int, voxel_bytes: int) -> None:
    fields, offset = _text_header(path)
    name = fields.get("elementdatafile") or fields.get("datafile") or "LOCAL"
    file, offset = (path, offset) if name.upper() == "LOCAL" else (path.parent / name, 0)
    if not file.is_file():
        raise damaged(path, f"its voxels are said to be in {name!r}, which is not one file there")
    stored, needed = file.stat().st_size - offset, voxels * voxel_bytes
    encoding = fields.get("encoding", "raw").lower()
    if fields.get("compresseddata", "").lower().startswith(("t", "1")):
        with file.open("rb") as stream:
            stream.seek(offset)
            whole = _inflates_to(stream, needed)
    elif encoding == "raw" and fields.get("binarydata", "true").lower().startswith(("t", "1")):
        whole = stored >= needed
    else:  # text, or NRRD's gzip, whose checksum ITK verifies
        whole = stored * DEFLATE_RATIO >= needed
    if not whole:
        raise damaged(file, f"it is truncated, or does not hold the {voxels} voxels of its header")


def _text_header(path: Path) -> tuple[dict[str, str], int]:
    """The fields, named in lower case without spaces, and where the header ends."""
    fields = {}
    nrrd = path.suffix.lower() in (".nrrd", ".nhdr")
    with path.open("rb") as stream:
        for line in stream:
            key, *value = re.split("[:=]", line.decode(errors="surrogateescape"), maxsplit=1)
            fields["".join(key.lower().split())] = "".join(value).strip()
            if "elementdatafile" in fields or (nrrd and not line.strip()):
                break
        return fields, stream.tell()


def _inflates_to(stream: BinaryIO, needed: int) -> bool:
    inflater, size = isal_zlib.decompressobj(ZLIB_OR_GZIP), 0
    while not inflater.eof and size <= needed and (chunk := stream.read(CHUNK_BYTES)):
        size += len(inflater.decompress(chunk))
    return inflater.eof and size == needed
