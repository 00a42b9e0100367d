"""One small scan and its mask, in each format that autoseg reads."""

from pathlib import Path

import nibabel as nib
import numpy as np
import SimpleITK as sitk
import tifffile
from PIL import Image

from autoseg.volumes.io import write_volume
from autoseg.volumes.volume import Volume
from tests.dicom_files import merge_into_enhanced, rectangle, write_rtstruct, write_series


def write_scans(folder: Path, scan: Volume) -> None:
    for ending in (".nii", ".nrrd", ".mha"):
        write_volume(scan, folder / f"a{ending}")
    hu = scan.data[0].astype(np.int16)
    nib.AnalyzeImage(hu.T, None).to_filename(folder / "a.hdr")
    sitk.WriteImage(sitk.GetImageFromArray(hu), folder / "a.gipl")
    stack = {"axes": "ZYX", "spacing": 2.0, "unit": "mm"}
    tifffile.imwrite(folder / "imagej.tif", hu, imagej=True, resolution=(2, 2), metadata=stack)
    stack = {"axes": "ZYX", "PhysicalSizeX": 500, "PhysicalSizeY": 500, "PhysicalSizeZ": 2000}
    tifffile.imwrite(folder / "ome.tif", hu, ome=True, compression="zlib", metadata=stack)
    Image.fromarray(hu[0].astype(np.uint8)).save(folder / "a.jpg")
    write_series(folder / "series", hu)[1][0].rename(folder / "series/slice")
    merge_into_enhanced(write_series(folder / "enhanced", hu)[1], folder / "enhanced/frames")


def write_segments(path: Path, mask: Volume) -> None:
    """As Slicer saves them: two named segments, each in a layer of its own."""
    write_volume(mask, path)
    plain = sitk.ReadImage(path)
    layers = sitk.Compose(plain, plain * 0)
    for number, name in enumerate(("lesion", "other")):
        for key, value in (("Name", name), ("Layer", number), ("LabelValue", 1)):
            layers.SetMetaData(f"Segment{number}_{key}", str(value))
    sitk.WriteImage(layers, path)


def write_contoured_series(folder: Path, scan: Volume) -> None:
    series, _ = write_series(folder, scan.data[0])
    contours = [rectangle(z, (2, 9), (3, 8)) for z in (1, 2)]
    write_rtstruct(folder / "contours", series, {"lesion": contours})
