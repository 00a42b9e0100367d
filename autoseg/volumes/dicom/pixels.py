"""The values of slices: as they are stored, times the slope, plus the intercept."""

import os
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk
from pydicom import uid
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.pixels import get_decoder

from autoseg.volumes.checks import decoding
from autoseg.volumes.dicom.slices import Slice

THREADS = 4
PIXEL_KEYS = (
    "Rows", "Columns", "NumberOfFrames", "SamplesPerPixel", "PhotometricInterpretation",
    "PlanarConfiguration", "BitsAllocated", "BitsStored", "HighBit", "PixelRepresentation",
    *(f"{colour}PaletteColorLookupTable{part}"
      for colour in ("Red", "Green", "Blue") for part in ("Descriptor", "Data")),
)  # fmt: skip


def read_pixels(slices: list[Slice]) -> np.ndarray:
    """(colours, slices, rows, columns), in the stored type, int16 or float32."""
    by_file = defaultdict(list)
    for one in slices:
        by_file[one.path].append(one)
    # Threads would only hold each other up where there is nothing to decompress.
    threads = 1 if _syntax(slices[0].header) in uid.UncompressedTransferSyntaxes else THREADS
    with ThreadPoolExecutor(threads) as pool:
        files = pool.map(_read_planes, by_file.values())
        planes = {one: plane for file in files for one, plane in file.items()}
    return np.moveaxis(np.stack([planes[one] for one in slices]), -1, 0)


def _syntax(header: Any) -> Any:
    _, little_endian = header.original_encoding
    plain = uid.ImplicitVRLittleEndian if little_endian else uid.ExplicitVRBigEndian
    return header.file_meta.get("TransferSyntaxUID") or plain


def _read_planes(slices: list[Slice]) -> dict[Slice, np.ndarray]:
    """Of one file, each as (rows, columns, colours)."""
    first = slices[0]
    with decoding(first.path):
        frames = _decode(first.header, _encoded(first))
        return {one: _rescale(frames[one.frame], one.slope, one.intercept) for one in slices}


def _encoded(one: Slice) -> bytes:
    if one.pixel_bytes is None:
        return one.header.PixelData
    with one.path.open("rb") as stream:
        stream.seek(one.pixel_bytes.start)
        return stream.read(len(one.pixel_bytes))


def _decode(header: Any, encoded: bytes) -> np.ndarray:
    """(frames, rows, columns, colours) as stored: MONOCHROME1 is only about the display."""
    grey = "MONOCHROME" in (header.get("PhotometricInterpretation") or "MONOCHROME")
    count, syntax = int(header.get("NumberOfFrames") or 1), _syntax(header)
    if grey and not syntax.is_compressed:
        decoder: Any = get_decoder(syntax)  # whose annotations do not allow its own options
        frames, _ = decoder.as_array(
            encoded,
            rows=header.Rows,
            columns=header.Columns,
            number_of_frames=count,
            samples_per_pixel=1,
            photometric_interpretation="MONOCHROME2",
            bits_allocated=header.BitsAllocated,
            bits_stored=header.get("BitsStored") or header.BitsAllocated,
            pixel_representation=header.get("PixelRepresentation") or 0,
            pixel_keyword="PixelData",
        )
    else:
        frames = _decode_with_gdcm(header, encoded, grey)
    return frames.reshape(count, header.Rows, header.Columns, -1)


def _decode_with_gdcm(header: Any, encoded: bytes, grey: bool) -> np.ndarray:
    """SimpleITK's GDCM has every codec, but reads only files.

    It gets one of nothing but pixels, since it would act on other tags or fail over them.
    """
    bare = Dataset()
    for key in PIXEL_KEYS:
        if key in header:
            bare.add(header[key])
    if grey:
        bare.add_new("PhotometricInterpretation", "CS", "MONOCHROME2")
    bare.add_new("PixelData", "OW" if header.BitsAllocated > 8 else "OB", encoded)
    bare.SOPClassUID = uid.MultiFrameGrayscaleWordSecondaryCaptureImageStorage
    bare.SOPInstanceUID = "1"
    bare.file_meta = FileMetaDataset()
    bare.file_meta.TransferSyntaxUID = _syntax(header)
    handle, name = tempfile.mkstemp()
    try:
        with os.fdopen(handle, "wb") as stream:
            bare.save_as(stream, enforce_file_format=True)
        return sitk.GetArrayFromImage(sitk.ReadImage(name, imageIO="GDCMImageIO"))
    finally:
        Path(name).unlink()


def _rescale(plane: np.ndarray, slope: float, intercept: float) -> np.ndarray:
    if (slope, intercept) == (1, 0) and plane.dtype.itemsize <= 2:
        return plane
    values = plane * slope
    values += intercept
    whole = slope.is_integer() and intercept.is_integer()
    short = whole and values.min() >= -(2**15) and values.max() < 2**15
    return values.astype(np.int16 if short else np.float32)
